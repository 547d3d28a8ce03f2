use super::*;
use crate::testing::{chunks, jumble, release};
use crate::{Conversation, Message};

const OPEN: &str = THINK.open;
const CALL: &str = THINK.call;

fn split_as<'a>(
    format: ReasoningFormat,
    phase: Phase,
    pieces: impl IntoIterator<Item = &'a str>,
) -> [String; 2] {
    let (mut splitter, mut reasoning) =
        (Split { format, phase, is_constrained: false }.splitter(), String::new());
    let answer: String = pieces.into_iter().map(|piece| splitter.push(piece, &mut reasoning)).collect();
    let rest = splitter.finish(&mut reasoning);
    [reasoning, answer + &rest]
}

fn split<'a>(pieces: impl IntoIterator<Item = &'a str>, call_ends_it: bool) -> [String; 2] {
    split_as(ReasoningFormat::Qwen3, Phase::reasoning(call_ends_it), pieces)
}

const OPENING: Phase = Phase::Opening { open: 0, call_ends_it: true };

#[test]
fn the_model_may_open_reasoning_itself_or_write_channels() {
    use ReasoningFormat::{Gemma4, Harmony, Mistral};
    let call = "<|channel|>commentary to=functions.f<|message|>{}";
    for (format, text, expected) in [
        (Gemma4, "<|channel>thought\nHm.\n<channel|>\nYes.", ["Hm.", "\nYes."]),
        (Gemma4, "<|channel>thought\n<channel|>Yes.", ["", "Yes."]),
        (Gemma4, "<|channel>thought\nSo.<|tool_call>call", ["So.", "<|tool_call>call"]),
        (Gemma4, "<|tool_call>a<channel|>", ["", "<|tool_call>a<channel|>"]),
        (Mistral, "[THINK]a [[/THINK]b", ["a [", "b"]),
        (Mistral, "[TH", ["", "[TH"]),
        (
            Harmony,
            "<|channel|>analysis<|message|>a <<|end|><|start|>assistant<|channel|>final<|message|>b<|e",
            ["a <", "b<|e"],
        ),
        (
            Harmony,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>b<|end|><|st",
            ["a\nb", ""],
        ),
        (
            Harmony,
            "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ["", "a\nb"],
        ),
        (Harmony, "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", ["", call]),
        (Harmony, "<|channel|>analysis to=functions.f<|message|>{}", ["", call]),
        (Harmony, " to=functions.f<|channel|>commentary json<|message|>{}", ["", call]),
        (Harmony, "<|chat without a header", ["", "<|chat without a header"]),
    ] {
        assert_eq!(split_as(format, OPENING, [text]), expected, "{text:?}");
        assert_eq!(split_as(format, OPENING, text.split_inclusive(|_| true)), expected, "{text:?}");
    }
}

#[test]
fn any_cut_splits_as_the_whole_does_in_those_formats_too() {
    let mut rng = fastrand::Rng::with_seed(3);
    for format in [ReasoningFormat::Gemma4, ReasoningFormat::Mistral, ReasoningFormat::Harmony] {
        let Tags { open, label, close, call, .. } = *format.tags();
        let pieces = [
            open,
            open,
            label,
            close,
            call,
            &open[..2],
            &close[..3],
            "\n",
            "é",
            harmony::FINAL,
            " to=f",
            harmony::START,
        ];
        for _ in 0..10_000 {
            let text = jumble(&mut rng, &pieces, 8);
            assert_eq!(
                split_as(format, OPENING, chunks(&mut rng, &text)),
                split_as(format, OPENING, [&*text]),
                "{text:?}"
            );
        }
    }
}

#[test]
fn tags_and_the_line_feeds_around_them_are_left_out() {
    for (text, expected) in [
        ("<think>\nHm.\n\nSo.\n</think>\n\nYes.", ["Hm.\n\nSo.", "Yes."]),
        ("Hm.</think>\n\n\n Yes </think>", ["Hm.", "\n Yes </think>"]),
        ("\n<think>\n\n</think>Yes", ["", "Yes"]),
        ("a <think> <</think", ["a <think> <</think", ""]),
        ("<thin", ["<thin", ""]),
        ("Call.\n<tool_call>\n{", ["Call.", "<tool_call>\n{"]),
    ] {
        assert_eq!(split([text], true), expected, "{text:?}");
    }
    assert_eq!(split(["a<tool_call>b</think>c"], false), ["a<tool_call>b", "c"]);
}

#[test]
fn any_cut_of_any_text_splits_as_the_whole_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let text =
            jumble(&mut rng, &[OPEN, THINK.close, CALL, "\n", "\n", "<", "</th", "ink>", "<t", "é", " "], 8);
        let call_ends_it = rng.bool();
        assert_eq!(split(chunks(&mut rng, &text), call_ends_it), split([&*text], call_ends_it), "{text:?}");
    }
}

#[test]
fn what_real_templates_write_is_read_back() {
    let (mut rng, question) = (fastrand::Rng::with_seed(2), Message::new("user", "Why?"));
    for template in ["Qwen3-8B", "Qwen3.5-27B", "Qwen3.8-27B"].map(release) {
        let render = |messages: Vec<Message>| {
            let add_generation_prompt = messages.len() == 1;
            template
                .render(&Conversation { messages, add_generation_prompt, ..Conversation::default() })
                .unwrap()
        };
        for _ in 0..200 {
            let texts = [0; 2]
                .map(|_| jumble(&mut rng, &[OPEN, CALL, "</think", "\n", " ", "é"], 6).trim().to_owned());
            let answer =
                Message { reasoning: Some(texts[0].clone()), ..Message::new("assistant", &texts[1]) };
            let (prompt, whole) = (render(vec![question.clone()]), render(vec![question.clone(), answer]));
            let written = whole.strip_prefix(&prompt).unwrap().strip_suffix("<|im_end|>\n").unwrap();
            if !texts[0].starts_with(OPEN) {
                assert_eq!(split(chunks(&mut rng, written), false), texts, "{written:?}");
            }
        }
    }
}

#[test]
fn a_megabyte_of_line_feeds_is_not_held_as_text() {
    let (mut splitter, mut reasoning) = (Tagged::new(&THINK, Phase::reasoning(true)), String::new());
    for piece in ["\n"; 1 << 10].into_iter().chain(["a"]).chain(std::iter::repeat_n("\n", 1 << 20)) {
        splitter.push(piece, &mut reasoning);
        assert!(splitter.held.len() <= CALL.len());
    }
    splitter.push("b", &mut reasoning);
    assert_eq!(reasoning.len(), (1 << 20) + 2);
}

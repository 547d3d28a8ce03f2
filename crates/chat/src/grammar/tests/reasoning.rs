use serde_json::json;

use super::*;
use crate::{ReasoningFormat, ToolChoice, ToolFormat, ToolUse};

fn thinking(tags: Tags, guidance: &Guidance) -> Trial {
    let parsers = Parsers {
        tools: Some(ToolFormat::QwenXml),
        reasoning: Some(ReasoningFormat::Qwen3),
        ..Parsers::default()
    };
    let parameters =
        json!({ "properties": { "s": { "type": "string", "maxLength": 4 }, "n": { "enum": [1, 10] } } });
    Trial::new(tags, parsers, guidance, &[tool("f", parameters)]).unwrap()
}

fn forced() -> Guidance {
    Guidance { tools: Some(ToolUse { choice: ToolChoice::Required, parallel: true }), ..Guidance::default() }
}

#[test]
fn the_constraint_begins_when_reasoning_ends() {
    const CALL: &str = "<tool_call>\n<function=f>\n</function>\n</tool_call>";
    for tags in Tags::ALL {
        let auto = Some(ToolUse { choice: ToolChoice::Auto, parallel: true });
        let json = Guidance { tools: auto, ..structured(Format::JsonSchema(json!({ "const": {} }))) };
        thinking(tags, &json).assert_takes(
            &["<think>\n{ Hm <tool_call>\n</think>\n\n{}", "</think>{}", "a</th</think>\n{}"],
            &["{}", "Hm</think>", "Hm</think>no", "</think>\n\n\n{}", "</think> {}"],
        );
        thinking(tags, &forced()).assert_takes(
            &[&format!("Hm\n</think>\n\n{CALL}"), &format!("Hm\n{CALL}")],
            &["Hm", "Hm<tool_call>no", &format!("</think>So.{CALL}")],
        );
    }
}

#[test]
fn deepseek_r1_waits_for_its_own_tag_and_a_server_may_not_wait_at_all() {
    let parsers = Parsers {
        tools: Some(ToolFormat::Hermes),
        reasoning: Some(ReasoningFormat::DeepseekR1),
        ..Parsers::default()
    };
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
    let trial = Trial::new(Tags::Added, parsers.clone(), &forced(), &[tool("f", json!({}))]).unwrap();
    trial.assert_takes(&[&format!("<tool_call>?</think>{call}")], &[call]);

    let (parsers, whole) =
        (Parsers { constrain_reasoning: true, ..parsers }, structured(Format::Regex("a</think>b".into())));
    let trial = Trial::new(Tags::Added, parsers, &whole, &[]).unwrap();
    let reply = trial.read(&trial.sample(&mut Rng::with_seed(1)).unwrap());
    assert_eq!([reply.reasoning, reply.text], ["a", "b"]);
}

#[test]
fn the_answer_that_is_read_is_the_one_that_was_constrained() {
    let mut rng = Rng::with_seed(1);
    for tags in Tags::ALL {
        let choices = ["{", "\n{", "\n\n\n", ""];
        let guidance = Guidance {
            thinking_budget: Some(30),
            ..structured(Format::Choice(choices.map(String::from).into()))
        };
        let trial = thinking(tags, &guidance);
        for _ in 0..150 {
            let reply = trial.read(&trial.sample(&mut rng).unwrap());
            assert!(choices.contains(&&*reply.text) && !reply.unanswered, "{reply:?}");
        }
    }
}

#[test]
fn a_budget_forces_the_closing_tag_and_then_lets_go() {
    for (tags, budget) in Tags::ALL.into_iter().zip([3, 0, 5]) {
        let trial = thinking(tags, &Guidance { thinking_budget: Some(budget), ..Guidance::default() });
        let (mut constraint, mut tokens) = (trial.grammar.start(), Vec::new());
        for _ in 0..20 {
            let mask = allowed(&mut *constraint);
            assert!([1, VOCAB_SIZE].contains(&mask.len()));
            tokens.push(if mask.len() == 1 { mask[0] } else { u32::from(b'a') });
            constraint.advance(tokens[tokens.len() - 1]).unwrap();
        }
        let (reply, tag) = (trial.read(&tokens), trial.tokenizer.encode("</think>", false).unwrap());
        assert_eq!((reply.reasoning, reply.text), ("a".repeat(budget), "a".repeat(20 - budget - tag.len())));
    }
}

#[test]
fn rolling_back_is_exact_across_reasoning_its_budget_and_the_end() {
    let mut rng = Rng::with_seed(2);
    let spans = json!({ "structures": [{ "begin": "<<", "schema": { "enum": [0, 1] }, "end": ">" }], "triggers": ["<"] });
    let guidances = [
        Guidance::default(),
        forced(),
        structured(Format::JsonSchema(
            json!({ "type": "array", "items": { "enum": ["a", 1, {}] }, "maxItems": 3 }),
        )),
        structured(Format::Grammar(
            "start: \"0\" a | \"1\" b | <|pad|> a\na: \"e\" \"{\"+\nb: \"e\" \"[\"".into(),
        )),
        structured(Format::StructuralTag(spans)),
    ];
    for (guidance, tags) in guidances.iter().flat_map(|guidance| Tags::ALL.map(|tags| (guidance, tags))) {
        let trial = thinking(tags, &Guidance { thinking_budget: Some(6), ..guidance.clone() });
        for _ in 0..6 {
            let (mut drafting, mut plain, mut written) =
                (trial.grammar.start(), trial.grammar.start(), Vec::new());
            for _ in 0..25 {
                let (count, mut drafted) = (rng.usize(..=16), written.clone());
                let kept = rng.usize(..=count.min(4));
                for index in 0..count {
                    let mask = allowed(&mut *drafting);
                    let id = trial.pick(&mut rng, &mask, &drafted);
                    drafting.advance(id).unwrap();
                    drafted.extend(trial.tokenizer.bytes(id));
                    if index < kept {
                        assert_eq!(mask, allowed(&mut *plain), "{:?}", String::from_utf8_lossy(&written));
                        plain.advance(id).unwrap();
                        written.clone_from(&drafted);
                    }
                }
                allowed(&mut *drafting);
                drafting.roll_back(count - kept).unwrap();
                // The engine goes on with the token that was really sampled before it asks for a mask.
                let id = trial.pick(&mut rng, &allowed(&mut *plain), &written);
                [&mut plain, &mut drafting]
                    .into_iter()
                    .for_each(|constraint| constraint.advance(id).unwrap());
                written.extend(trial.tokenizer.bytes(id));
                assert_eq!(
                    allowed(&mut *drafting),
                    allowed(&mut *plain),
                    "{:?}",
                    String::from_utf8_lossy(&written)
                );
            }
        }
    }
}

#[test]
fn a_mask_from_before_a_roll_back_is_not_used_again() {
    let trial = Trial::of(Format::Grammar("start: \"0\" E \"{\" | \"1\" E \"[\"\nE: /e+/".into())).unwrap();
    let mut constraint = trial.grammar.start();
    for (text, next) in [(b"0e", b"e{"), (b"1e", b"[e")] {
        text.iter().for_each(|&byte| constraint.advance(byte.into()).unwrap());
        assert_eq!(allowed(&mut *constraint), next.map(u32::from));
        constraint.roll_back(2).unwrap();
    }
}

fn family(tags: Tags, (tools, reasoning): (ToolFormat, ReasoningFormat), guidance: &Guidance) -> Trial {
    let parsers = Parsers { tools: Some(tools), reasoning: Some(reasoning), ..Parsers::default() };
    Trial::new(tags, parsers, guidance, &[super::calls::strict(tool("f", json!({})))]).unwrap()
}

const GEMMA4: (ToolFormat, ReasoningFormat) = (ToolFormat::Gemma4, ReasoningFormat::Gemma4);
const MISTRAL: (ToolFormat, ReasoningFormat) = (ToolFormat::Mistral, ReasoningFormat::Mistral);
const HARMONY: (ToolFormat, ReasoningFormat) = (ToolFormat::Harmony, ReasoningFormat::Harmony);

#[test]
fn a_model_that_opens_reasoning_itself_may_do_so_before_a_constrained_answer() {
    let list = structured(Format::JsonSchema(json!({ "const": [] })));
    family(Tags::Special, MISTRAL, &list)
        .assert_takes(&["[]", "[THINK]Hm[/THINK][]"], &["[THINK]Hm", "[THINK][/THINK]no", "Hm"]);
    let call = "<|tool_call>call:f{}<tool_call|>";
    family(Tags::Special, GEMMA4, &forced()).assert_takes(
        &[call, &format!("<|channel>thought\nHm<channel|>{call}"), &format!("<|channel>thought\nHm{call}")],
        &["<|channel>thought\n<channel|>No", &format!("So.{call}")],
    );
}

#[test]
fn harmony_reasons_and_then_writes_the_header_of_its_answer_or_its_call() {
    let after =
        |rest: &str| format!("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>{rest}");
    let call = "commentary to=functions.f <|constrain|>json<|message|>{}";
    let preamble = format!("commentary<|message|>So.<|end|><|start|>assistant<|channel|>{call}");
    let auto =
        Guidance { tools: Some(ToolUse { choice: ToolChoice::Auto, parallel: true }), ..Guidance::default() };
    for tags in Tags::ALL {
        let trial = family(tags, HARMONY, &auto);
        trial.assert_takes(
            &[&after("final<|message|>Yes"), &after(call)],
            &[&after(&call.replace(".f", ".g")), "Yes"],
        );
        let reply = trial.read(&trial.spell(&after(&preamble)).unwrap());
        assert_eq!(
            (&*reply.reasoning, &*reply.text, calls_of(&reply)),
            ("Hm", "So.", vec![("f".into(), json!({}))])
        );
        family(tags, HARMONY, &forced())
            .assert_takes(&[&after(call)], &[&after("final<|message|>Yes"), &after(&preamble)]);
    }
}

#[test]
fn in_those_formats_too_the_answer_that_is_read_is_the_one_that_was_constrained() {
    let (mut rng, choices) = (Rng::with_seed(1), ["[", "[THINK] a", "<|channel>", "a<|end|>b", "\n", ""]);
    for (formats, tags) in [GEMMA4, MISTRAL, HARMONY]
        .into_iter()
        .flat_map(|formats| [(formats, Tags::Added), (formats, Tags::Special)])
    {
        // An answer cannot begin with its own format's opening tag.
        let open = formats.1.tags().open;
        let choices =
            Vec::from_iter(choices.into_iter().filter(|choice| !choice.starts_with(open)).map(String::from));
        let trial = family(
            tags,
            formats,
            &Guidance { thinking_budget: Some(9), ..structured(Format::Choice(choices.clone())) },
        );
        for _ in 0..100 {
            let reply = trial.read(&trial.sample(&mut rng).unwrap());
            assert!(choices.contains(&reply.text) && !reply.unanswered, "{formats:?} {reply:?}");
        }
    }
}

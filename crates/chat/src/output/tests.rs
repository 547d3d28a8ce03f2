use sconce_engine::{Finish, Token};
use serde_json::json;

use super::*;
use crate::plan::Planner;
use crate::reasoning::{Phase, Split, harmony};
use crate::testing::*;
use crate::{Guidance, Parsers, ReasoningFormat, Tokenizer, ToolChoice, ToolFormat, ToolUse};

const CALL: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"k\": \"é\"}}\n</tool_call>";

/// Reads output that begins as reasoning, with every kind of tokenizer, in deltas of one token and of all.
fn read(text: &str, stop: &[&str], choice: ToolChoice, finish: Finish) -> Delta {
    let mut replies = Vec::new();
    for (tags, streamed) in Tags::ALL.into_iter().flat_map(|tags| [(tags, true), (tags, false)]) {
        let (tokenizer, tools) = (tokenizer(tags), [tool("f", json!({}))]);
        let parsers = Parsers {
            tools: Some(ToolFormat::Hermes),
            reasoning: Some(ReasoningFormat::Qwen3),
            ..Parsers::default()
        };
        let planner = Planner::new(parsers, tokenizer.clone(), VOCAB_SIZE, EOS.into());
        let guidance = Guidance {
            tools: Some(ToolUse { choice: choice.clone(), parallel: true }),
            ..Guidance::default()
        };
        let stop = stop.iter().map(|&stop| stop.into()).collect();
        let rules = OutputRules { stop, include_stop: false, skip_special_tokens: true };
        let reading =
            planner.plan(&guidance, Some(&tools), crate::reasoning::Start::Reasoning, rules).unwrap().reading;

        let (mut pipeline, mut whole, mut delta) =
            (Pipeline::new(&reading), Delta::default(), Delta::default());
        let last = if finish == Finish::Eos { EOS[1] } else { PADDING };
        let tokens = tokenizer.encode(text, false).unwrap().into_iter().map(|id| (id, None));
        for (id, finish) in tokens.chain([(last, Some(finish))]) {
            pipeline.advance(
                &tokenizer,
                &reading,
                Some(Token { id, scores: None }),
                finish,
                true,
                &mut delta,
            );
            if streamed || delta.end.is_some() {
                join(&mut whole, std::mem::take(&mut delta));
            }
            if whole.end.is_some() {
                break;
            }
        }
        replies.push(Delta { token_ids: Vec::new(), ..whole });
    }
    replies.dedup();
    assert_eq!(replies.len(), 1, "{replies:?}");
    replies.remove(0)
}

#[test]
fn reasoning_text_and_calls_come_apart() {
    for (text, answer) in
        [(format!("<think>\nHm.\n</think>\n\nSo.\n{CALL}"), "So."), (format!("Hm.\n{CALL}"), "")]
    {
        let reply = read(&text, &[], ToolChoice::Auto, Finish::Eos);
        assert_eq!((&*reply.reasoning, &*reply.text, &reply.end), ("Hm.", answer, &Some(End::Calls)));
        assert_eq!(calls_of(&reply), [("f".into(), json!({ "k": "é" }))]);
    }
}

#[test]
fn a_stop_string_that_never_occurs_changes_nothing() {
    for text in [format!("Hm.</think>So.{CALL}\n{CALL}"), "Hm.</think>So <tool".into(), "Hm </thi".into()] {
        for finish in [Finish::Eos, Finish::Length] {
            let with = |stop| read(&text, stop, ToolChoice::Auto, finish);
            assert_eq!(with(&["</tool_call> and something long", "</think>!"]), with(&[]));
        }
    }
}

#[test]
fn stop_strings_apply_to_the_answer_alone() {
    let reply = read("a END\n\nb\n</think>\n\nc END d", &["END", "\n\n"], ToolChoice::Auto, Finish::Eos);
    assert_eq!((&*reply.reasoning, &*reply.text), ("a END\n\nb", "c "));
    assert_eq!(reply.end, Some(End::Stop(Some(StopReason::Text("END".into())))));

    let forced = read(CALL, &["\n"], ToolChoice::Required, Finish::Eos);
    assert_eq!((forced.calls.len(), forced.end), (1, Some(End::Calls)));
}

#[test]
fn what_may_begin_a_harmony_tag_is_not_shown_after_a_stop_string() {
    let file = json!({
        "decoder": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false },
        "model": { "type": "BPE", "vocab": { (harmony::FINAL): 0, "a.<": 1 }, "merges": [] },
    });
    let tokenizer = Tokenizer::new(&file.to_string()).unwrap();
    let reading = Reading {
        rules: OutputRules { stop: vec![".".into()], ..OutputRules::default() },
        reasoning: Some(Split {
            format: ReasoningFormat::Harmony,
            phase: Phase::Answer,
            is_constrained: false,
        }),
        offer: None,
        shows_tags: true,
    };
    let (mut pipeline, mut delta) = (Pipeline::new(&reading), Delta::default());
    for id in [0, 1] {
        pipeline.advance(&tokenizer, &reading, Some(Token { id, scores: None }), None, true, &mut delta);
    }
    assert_eq!((&*delta.text, delta.end), ("a", Some(End::Stop(Some(StopReason::Text(".".into()))))));
}

#[test]
fn a_reply_that_is_cut_off_shows_no_markup() {
    for end in CALL.char_indices().map(|(index, _)| index).skip(2).chain([CALL.len()]) {
        let reply = read(&format!("</think>So.{}", &CALL[..end]), &[], ToolChoice::Auto, Finish::Length);
        assert_eq!((&*reply.text, reply.end, reply.unanswered), ("So.", Some(End::Length), false));
    }
    let reply = read("Hm", &[], ToolChoice::Auto, Finish::Length);
    assert_eq!((&*reply.reasoning, &*reply.text, reply.unanswered), ("Hm", "", true));
}

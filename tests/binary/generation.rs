//! What requests' fields and the server's flags do to replies.

use serde_json::{Value, json};

use crate::harness::*;

fn ids(text: &str) -> Vec<u8> {
    text.into()
}

/// Joins a stream's pieces: strings and lists are appended, and anything else is replaced unless null.
fn fold(whole: &mut Value, piece: &Value) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => text.push_str(more),
        (Value::Array(items), Value::Array(more)) => items.extend(more.clone()),
        (Value::Object(fields), Value::Object(more)) => {
            more.iter().for_each(|(key, value)| fold(fields.entry(key).or_insert(Value::Null), value));
        }
        (whole, piece) => *whole = piece.clone(),
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let server = Server::tiny("");
    let sampled = json!({ "temperature": 2, "seed": 3, "n": 3, "max_tokens": 60, "return_token_ids": true });
    for fields in [
        json!({}),
        json!({ "stop": ["ab", "éa", "bbb"], "allowed_token_ids": ids("abcé") }),
        json!({ "stop": "b", "include_stop_str_in_output": true, "min_tokens": 9, "allowed_token_ids": ids("abc") }),
        json!({ "stream_interval": 7, "allowed_token_ids": ids("世界🦙"), "echo": true }),
        json!({ "ignore_eos": false, "logit_bias": { "257": 6, "256": 6 }, "skip_special_tokens": false }),
    ] {
        let fields = merged(sampled.clone(), fields);
        for (path, body) in [
            (TEXT, merged(text(json!({ "prompt": ["One", "Twö"], "logprobs": 2 })), fields.clone())),
            (CHAT, merged(chat(json!({ "logprobs": true, "top_logprobs": 2 })), fields)),
        ] {
            let whole = server.ok(path, &body);
            let mut chunks = server
                .stream(path, &merged(body.clone(), json!({ "stream_options": { "include_usage": true } })));
            assert_eq!(chunks.pop().unwrap()["usage"], whole["usage"]);
            for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
                let mut folded = Value::Null;
                let pieces = chunks.iter().map(|chunk| &chunk["choices"][0]);
                pieces.filter(|piece| piece["index"] == index).for_each(|piece| fold(&mut folded, piece));
                for key in
                    ["text", "logprobs", "token_ids", "prompt_token_ids", "finish_reason", "stop_reason"]
                {
                    assert_eq!(folded[key], choice[key], "{key} of choice {index} for {body}");
                }
                assert_eq!(folded["delta"]["content"], choice["message"]["content"], "{body}");
            }
        }
    }
}

#[test]
fn each_way_of_stopping_says_why() {
    let server = Server::tiny("");
    let repetition = json!({ "max_pattern_size": 2, "min_count": 3 });
    for (fields, expected) in [
        (json!({}), json!(["aaaaaaaa", "length", null])),
        (json!({ "stop": "aaa" }), json!(["", "stop", "aaa"])),
        (json!({ "stop": "a", "min_tokens": 2 }), json!(["aa", "stop", "a"])),
        (json!({ "stop_token_ids": [97] }), json!(["", "stop", 97])),
        (json!({ "stop_token_ids": [97], "include_stop_str_in_output": true }), json!(["a", "stop", 97])),
        (
            json!({ "logit_bias": { "257": 100, "97": 50 }, "ignore_eos": false, "min_tokens": 2 }),
            json!(["aa", "stop", null]),
        ),
        (json!({ "repetition_detection": repetition }), json!(["aaa", "repetition", null])),
        (json!({ "prompt": "x".repeat(510), "max_tokens": 500 }), json!(["aa", "length", null])),
        (
            json!({ "logit_bias": { "97": 100, "98": 50 }, "bad_words": ["aaa"] }),
            json!(["aabaabaa", "length", null]),
        ),
        (json!({ "logit_bias": { "299": 100 } }), json!(["", "length", null])),
    ] {
        let choice = server.complete(merged(json!({ "logit_bias": { "97": 1000 } }), fields.clone()));
        assert_eq!(
            json!([choice["text"], choice["finish_reason"], choice["stop_reason"]]),
            expected,
            "{fields}"
        );
    }
    assert_eq!(server.metric("vllm:request_success_total", "\"stop\""), 5.0);
    assert_eq!(server.metric("vllm:request_success_total", "\"abort\""), 0.0);
}

#[test]
fn echo_scores_a_prompt_by_characters_without_generating() {
    let server = Server::tiny("");
    let reply = server
        .ok(TEXT, &text(json!({ "prompt": "aéb", "echo": true, "logprobs": 0, "max_tokens": 0, "n": 2 })));
    let (choice, logprobs) = (&reply["choices"][0], &reply["choices"][0]["logprobs"]);
    assert_eq!(
        json!([choice["text"], logprobs["tokens"], logprobs["text_offset"]]),
        json!(["aéb", ["a", "", "é", "b"], [0, 1, 1, 2]])
    );
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["token_logprobs"][3].as_f64().unwrap() < 0.0);
    assert_eq!((&reply["choices"][1]["logprobs"], &reply["usage"]["total_tokens"]), (logprobs, &json!(4)));
}

#[test]
fn truncation_keeps_the_chosen_end() {
    let server = Server::tiny("--max-model-len 12");
    let kept = |fields: Value| {
        let base = json!({ "prompt": "abcdefghijklmnopqrstuvwxyz".repeat(20), "return_token_ids": true });
        server.complete(merged(base, fields))["prompt_token_ids"].take()
    };
    assert_eq!(kept(json!({ "truncate_prompt_tokens": 2 })), json!(ids("yz")));
    assert_eq!(
        kept(json!({ "truncate_prompt_tokens": -1.0, "truncation_side": "right" })),
        json!(ids("abcd"))
    );
}

#[test]
fn a_seed_fixes_each_choice_wherever_its_prompt_stands() {
    let server = Server::tiny("");
    let outputs = |fields: Value| -> Vec<Value> {
        let reply =
            server.ok(TEXT, &merged(text(json!({ "temperature": 2, "return_token_ids": true })), fields));
        reply["choices"].as_array().unwrap().iter().map(|choice| choice["token_ids"].clone()).collect()
    };
    let pair = outputs(json!({ "seed": -7, "n": 2 }));
    assert_ne!(pair[0], pair[1]);
    assert_eq!(outputs(json!({ "seed": -7 })), pair[..1]);
    assert_eq!(outputs(json!({ "seed": -7, "n": 2, "prompt": ["Other", "Hello"] }))[2..], pair);
    assert_ne!(outputs(json!({ "seed": -1 })), outputs(json!({ "seed": -1 })));
}

#[test]
fn the_generation_config_gives_defaults_and_an_override_caps() {
    let folder = checkpoint();
    let config = json!({ "temperature": 0, "max_new_tokens": 5, "eos_token_id": [33], "do_sample": true });
    std::fs::write(folder.path().join("generation_config.json"), config.to_string()).unwrap();
    for (flags, lengths, greedy) in [
        ("", [5, 9], true),
        ("--generation-config vllm", [19, 9], false),
        ("--override-generation-config.max_new_tokens 7", [7, 7], true),
    ] {
        let server = Server::on(&folder, &format!("--max-model-len 40 {flags}"));
        let reply = |limit: Value| {
            server.ok(
                CHAT,
                &chat(json!({ "temperature": null, "max_tokens": limit, "return_token_ids": true })),
            )
        };
        assert_eq!(
            [json!(null), json!(9)].map(|limit| reply(limit)["usage"]["completion_tokens"].take()),
            lengths,
            "{flags}"
        );
        assert_eq!(reply(json!(9))["choices"] == reply(json!(9))["choices"], greedy, "{flags}");
        assert_eq!(
            server.complete(json!({ "logit_bias": { "33": 100 }, "ignore_eos": false }))["finish_reason"],
            "stop"
        );
    }
}

#[test]
fn processed_logprobs_show_the_filters_and_raw_ones_do_not() {
    let fields = json!({ "temperature": 1, "top_k": 1, "logprobs": 2, "max_tokens": 1, "return_tokens_as_token_ids": true });
    let top = |mode: &str| -> Vec<f64> {
        let choice = Server::tiny(&format!("--logprobs-mode {mode}")).complete(fields.clone());
        choice["logprobs"]["top_logprobs"][0]
            .as_object()
            .unwrap()
            .values()
            .map(|value| value.as_f64().unwrap())
            .collect()
    };
    let (logprobs, logits) = (top("raw_logprobs"), top("raw_logits"));
    assert!(logprobs[0] < 0.0 && ((logprobs[0] - logprobs[1]) - (logits[0] - logits[1])).abs() < 1e-5);
    assert_eq!(
        (top("processed_logprobs"), top("processed_logits")),
        (vec![0.0, -9999.0], vec![logits[0], -9999.0])
    );
}

#[test]
fn messages_and_tools_reach_the_template() {
    let tools = json!([{ "function": { "name": "f", "description": "<é>" } }]);
    let messages = json!([
        { "role": "developer", "content": [{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }] },
        { "role": "assistant", "content": null, "unknown": 1 },
    ]);
    let body = chat(
        json!({ "messages": messages, "tools": tools, "tool_choice": "none", "return_prompt_text": true }),
    );
    let (turns, reply) = (
        "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n",
        "<|im_start|>assistant\n",
    );
    let expected = format!(
        r#"{turns}[{{"type": "function", "function": {{"name": "f", "description": "<é>"}}}}]{reply}"#
    );

    let server = Server::tiny("");
    assert_eq!(server.ok(CHAT, &body)["prompt_text"], expected);
    assert_eq!(server.ok("/detokenize", &server.ok("/tokenize", &body))["prompt"], expected);
    assert_eq!(
        Server::tiny("--exclude-tools-when-tool-choice-none").ok(CHAT, &body)["prompt_text"],
        format!("{turns}{reply}")
    );
}

//! Rendering, generating and derendering, against the routes that do all three.

use serde_json::{Value, json};

use crate::harness::*;
use crate::images::{RED, SMALL, data_url, seeing_checkpoint, showing};
use crate::structured::plan_tool;

const GENERATE: &str = "/inference/v1/generate";

fn without_ids(mut choices: Value) -> Value {
    for choice in choices.as_array_mut().unwrap() {
        let calls = choice.pointer_mut("/message/tool_calls").and_then(Value::as_array_mut);
        calls.into_iter().flatten().for_each(|call| call["id"] = Value::Null);
    }
    choices
}

#[test]
fn a_chat_with_an_image_reasoning_and_a_forced_call_survives_the_three_steps() {
    let server = Server::on(seeing_checkpoint(json!({})), SMALL);
    let ask = merged(
        showing(&[&data_url(RED)]),
        json!({
            "tools": [plan_tool()], "tool_choice": "required",
            "parallel_tool_calls": false, "thinking_token_budget": 4, "max_tokens": 300, "ignore_eos": false, "top_logprobs": 2,
            "n": 2, "seed": 1, "temperature": 0.7,
        }),
    );
    let (expected, rendered) = (server.ok(CHAT, &ask), server.ok(&format!("{CHAT}/render"), &ask));
    let derender =
        |body: Value| server.ok(&format!("{CHAT}/derender"), &merged(body, json!({ "chat_request": ask })));
    let got = derender(json!({ "generate_response": server.ok(GENERATE, &rendered) }));
    assert_eq!(got["choices"][1]["finish_reason"], "tool_calls");
    assert_eq!(
        (without_ids(got["choices"].clone()), &got["usage"]),
        (without_ids(expected["choices"].clone()), &expected["usage"])
    );

    let (mut state, mut texts, mut ends) = (Value::Null, [String::new(), String::new()], 0);
    let mut paced = rendered.clone();
    paced["sampling_params"]["stream_interval"] = 9.into();
    for chunk in server.stream(GENERATE, &paced) {
        let mut reply = derender(json!({ "stream": true, "generate_chunk": chunk, "stream_state": state }));
        for choice in reply["chunk"]["choices"].as_array().unwrap() {
            let calls = choice["delta"]["tool_calls"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|call| &call["function"]["arguments"]);
            let parts = [&choice["delta"]["reasoning"]].into_iter().chain(calls).filter_map(Value::as_str);
            texts[choice["index"].as_u64().unwrap() as usize].extend(parts);
            ends += usize::from(choice["finish_reason"] == "tool_calls");
        }
        state = reply["stream_state"].take();
    }
    let whole = |index: usize| {
        let message = &expected["choices"][index]["message"];
        [&message["reasoning"], &message["tool_calls"][0]["function"]["arguments"]]
            .map(|text| text.as_str().unwrap_or_default())
            .concat()
    };
    assert_eq!((texts, ends), ([0, 1].map(whole), 2));
}

#[test]
fn completions_survive_them_with_their_request_or_without() {
    let server = Server::tiny("");
    let ask = text(
        json!({ "prompt": ["a", "bc"], "n": 2, "allowed_token_ids": [97, 98], "stop": "ab", "seed": 1, "temperature": 2, "logprobs": 0 }),
    );
    let (expected, rendered) = (server.ok(TEXT, &ask), server.ok(&format!("{TEXT}/render"), &ask));
    let generated = Value::from_iter(rendered.as_array().unwrap().iter().map(|one| server.ok(GENERATE, one)));
    for fields in [json!({ "completion_request": ask }), json!({ "prompt_tokens": [1, 2] })] {
        let got = server
            .ok(&format!("{TEXT}/derender"), &merged(fields, json!({ "generate_responses": generated })));
        assert_eq!([&got["choices"], &got["usage"]], [&expected["choices"], &expected["usage"]]);
    }
    let as_text = server.ok(GENERATE, &merged(rendered[1].clone(), json!({ "output_mode": "text" })));
    assert_eq!(as_text["choices"][1]["text"], expected["choices"][3]["text"]);

    let few = json!({ "generate_responses": generated, "completion_request": { "prompt": "a" } });
    assert_refused(&server, &format!("{TEXT}/derender"), &few, "more prompts or choices");
    assert_refused(
        &server,
        GENERATE,
        &merged(rendered[0].clone(), json!({ "features": { "mm_hashes": {} } })),
        "image_urls",
    );
}

//! Tool calls under real templates. Where the model has a choice, a constraint dictates what it writes.

use serde_json::{Value, json};

use crate::harness::*;
use crate::structured::{assert_fits, plan_tool};

const PARSED: &str = "vllm:tool_call_parser_invocations_total";
const QWEN_2_5: &str = include_str!("../templates/Qwen2.5-7B-Instruct.jinja");
const QWEN_3_8: &str = include_str!("../templates/Qwen3.8-27B.jinja");
const FUNCTION_GEMMA: &str = include_str!("../templates/functiongemma-270m-it.jinja");
const LLAMA: &str = include_str!("../templates/Llama-3.2-3B-Instruct.jinja");

fn ask(fields: Value) -> Value {
    let base =
        json!({ "tools": [plan_tool()], "ignore_eos": false, "max_tokens": 400, "reasoning_effort": "none" });
    chat(merged(base, fields))
}

/// The one choice of a whole reply, once its streams have been seen to add up to it.
fn answer(server: &Server, request: &Value) -> Value {
    let choice = server.ok(CHAT, request)["choices"][0].take();
    let functions: Vec<Value> = choice["message"]["tool_calls"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|call| call["function"].clone())
        .collect();
    for interval in [1, 7] {
        let chunks = server.stream(CHAT, &merged(request.clone(), json!({ "stream_interval": interval })));
        let (mut content, mut streamed) = (String::new(), Vec::<Value>::new());
        for delta in chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]) {
            content += delta["content"].as_str().unwrap_or_default();
            let Some(part) = delta.get("tool_calls").map(|calls| &calls[0]) else { continue };
            if let Some(id) = part["id"].as_str() {
                assert!(id.starts_with("chatcmpl-tool-") && part["type"] == "function", "{part}");
                streamed.push(part["function"].clone());
            } else {
                let arguments = &mut streamed.last_mut().unwrap()["arguments"];
                *arguments = [&*arguments, &part["function"]["arguments"]]
                    .map(|text| text.as_str().unwrap())
                    .concat()
                    .into();
            }
            assert_eq!(part["index"], streamed.len() - 1);
        }
        let reasons: Vec<&Value> = chunks.iter().map(|chunk| &chunk["choices"][0]["finish_reason"]).collect();
        assert_eq!(reasons.iter().position(|reason| !reason.is_null()), Some(chunks.len() - 1));
        assert_eq!((&streamed, reasons[chunks.len() - 1]), (&functions, &choice["finish_reason"]));
        assert_eq!(content, choice["message"]["content"].as_str().unwrap_or_default());
    }
    choice
}

#[test]
fn a_server_without_flags_takes_an_agent_through_a_call_and_its_result() {
    for (template, parser) in [
        (QWEN_2_5, "hermes"),
        (QWEN_3_8, "qwen3_xml"),
        (FUNCTION_GEMMA, "functiongemma"),
        (LLAMA, "llama3_json"),
    ] {
        let server = Server::tiny_with(template, "");
        assert!(server.start_log.contains(&format!("Tool call parser: {parser}, from the chat template")));
        let named = json!({ "tool_choice": { "type": "function", "function": { "name": "plan" } } });
        let required = json!({ "tool_choice": "required", "parallel_tool_calls": false });
        for (fields, reason) in [(named, "stop"), (required, "tool_calls")] {
            let choice = answer(&server, &ask(fields.clone()));
            let (message, call) = (&choice["message"], &choice["message"]["tool_calls"][0]);
            assert_eq!(
                json!([choice["finish_reason"], message["content"], call["function"]["name"]]),
                json!([reason, "", "plan"])
            );
            assert_fits(call["function"]["arguments"].as_str().unwrap());

            let messages = json!([
                { "role": "user", "content": "Hi" }, message, { "role": "tool", "tool_call_id": call["id"], "content": "Done" },
                { "role": "system", "content": "Be brief." }, { "role": "developer", "content": "Very." },
            ]);
            let next = answer(&server, &ask(json!({ "messages": messages, "guided_choice": ["Good."] })));
            assert_eq!(json!([next["finish_reason"], next["message"]["content"]]), json!(["stop", "Good."]));

            for max_tokens in [1, 5, 20, 36] {
                let cut = answer(&server, &ask(merged(fields.clone(), json!({ "max_tokens": max_tokens }))));
                assert_eq!(json!([cut["finish_reason"], cut["message"]["content"]]), json!(["length", ""]));
            }
        }
    }
}

#[test]
fn calls_that_the_model_chooses_to_make_are_parsed_and_counted() {
    let server = Server::tiny_with(
        QWEN_3_8,
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser none",
    );
    assert_eq!(server.metric(PARSED, "chat_completions"), 0.0);
    let call = |days: u8| {
        format!("<tool_call>\n{{\"name\": \"plan\", \"arguments\": {{\"days\": {days}}}}}\n</tool_call>")
    };
    let both = format!("{}\n{}", call(1), call(2));
    for (text, fields, expected) in [
        (both.clone(), json!({}), json!(["tool_calls", null, 2])),
        (format!("So.\n{both}"), json!({ "parallel_tool_calls": false }), json!(["tool_calls", "So.", 1])),
        (format!("So.\n{both}"), json!({ "max_tokens": 55 }), json!(["length", "So.", 1])),
        ("No <call>.".into(), json!({ "tool_choice": "auto" }), json!(["stop", "No <call>.", null])),
        (both.clone(), json!({ "tool_choice": "none" }), json!(["stop", both, null])),
    ] {
        let choice = answer(&server, &ask(merged(json!({ "guided_choice": [text] }), fields)));
        let count = choice["message"]["tool_calls"].as_array().map(Vec::len);
        assert_eq!(json!([choice["finish_reason"], choice["message"]["content"], count]), expected);
    }
    let counts = [r#""non_streaming",model"#, r#""tool_call""#, r#""no_tool_call""#]
        .map(|label| server.metric(PARSED, label));
    assert_eq!(counts, [4.0, 9.0, 3.0]);
    assert_refused(
        &server,
        CHAT,
        &ask(json!({ "tool_choice": { "function": { "name": "other" } } })),
        "not among the tools",
    );
}

#[test]
fn flags_narrow_what_tools_may_do() {
    let server =
        Server::tiny_with(QWEN_2_5, "--no-enable-auto-tool-choice --exclude-tools-when-tool-choice-none");
    assert_refused(&server, CHAT, &ask(json!({})), "--no-enable-auto-tool-choice");
    for (choice, shown) in [("none", false), ("required", true)] {
        let reply = server
            .ok(CHAT, &ask(json!({ "tool_choice": choice, "return_prompt_text": true, "max_tokens": 1 })));
        assert_eq!(reply["prompt_text"].as_str().unwrap().contains("Paris"), shown);
    }

    // The bias begins a call, which this level offers beside the constraint.
    let server = Server::tiny_with(QWEN_2_5, "--tool-strict-level parameter");
    let fields =
        json!({ "guided_choice": ["No."], "logit_bias": { "60": 50 }, "parallel_tool_calls": false });
    assert_fits(
        answer(&server, &ask(fields))["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap(),
    );

    let message = refusal(&mut command(checkpoint().path(), "--enable-auto-tool-choice"));
    assert!(message.contains("needs a --tool-call-parser"), "{message}");
}

//! The Responses and Messages APIs, against the chats that they stand for.

use serde_json::{Value, json};

use crate::harness::*;
use crate::images::{RED, SMALL, data_url, seeing_checkpoint};
use crate::structured::{assert_fits, plan_tool, schema};

const PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

/// Serves a model that sees, reasons and calls tools, under the name `m`.
pub fn server(flags: &str) -> Server {
    Server::on(seeing_checkpoint(json!({})), &format!("{SMALL} --served-model-name m {flags}"))
}

/// The events' names in one line, where a run of one name counts once.
pub fn names(events: &[Value], name: impl Fn(&Value) -> &Value) -> String {
    let mut names =
        Vec::from_iter(events.iter().map(|event| name(event).as_str().unwrap().replace("response.", "")));
    names.dedup();
    names.join(" ")
}

pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn an_agent_s_history_makes_the_same_prompt_in_every_dialect() {
    let (server, url) = (server(""), format!("data:image/png;base64,{PNG}"));
    let call = |id| json!({ "id": id, "function": { "name": "plan", "arguments": r#"{"days": 2}"# } });
    let chat = json!({ "tools": [plan_tool()], "messages": [
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": [{ "type": "text", "text": "Where?" }, { "type": "image_url", "image_url": { "url": url } }] },
        { "role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [call("a"), call("b")] },
        { "role": "tool", "tool_call_id": "a", "content": "One" }, { "role": "tool", "tool_call_id": "b", "content": "Two" },
    ] });
    let expected = server.render(CHAT, &chat);
    assert!(
        ["Hm.", "Wait.", "Two", "<|image_pad|><|image_pad|>"].iter().all(|part| expected.contains(part)),
        "{expected}"
    );

    let call =
        |id| json!({ "type": "function_call", "call_id": id, "name": "plan", "arguments": r#"{"days": 2}"# });
    let tools =
        json!([{ "type": "web_search" }, { "type": "function", "name": "plan", "parameters": schema() }]);
    let response = json!({ "instructions": "Be brief.", "tools": tools, "input": [
        { "role": "user", "content": [{ "type": "input_text", "text": "Where?" }, { "type": "input_image", "image_url": url }] },
        { "type": "reasoning", "summary": [], "content": [{ "type": "reasoning_text", "text": "Hm." }] },
        { "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "Wait." }] }, call("a"), call("b"),
        { "type": "function_call_output", "call_id": "a", "output": "One" },
        { "type": "function_call_output", "call_id": "b", "output": [{ "type": "input_text", "text": "Two" }] },
    ] });
    assert_eq!(server.render(RESPONSES, &response), expected);

    let (call, text) = (
        |id| json!({ "type": "tool_use", "id": id, "name": "plan", "input": { "days": 2 } }),
        |text| json!({ "type": "text", "text": text }),
    );
    let message = json!({
        "model": "m", "max_tokens": 1, "tools": [{ "name": "plan", "input_schema": schema() }],
        "system": [text("x-anthropic-billing-header: 1"), text("Be "), text("brief.")], "messages": [
            { "role": "user", "content": [text("Where?"), { "type": "image", "source": { "type": "base64", "data": PNG } }] },
            { "role": "assistant", "content": [{ "type": "thinking", "thinking": "Hm." }, text("Wait."), call("a"), call("b")] },
            { "role": "user", "content": [
                { "type": "tool_result", "tool_use_id": "a", "content": "One" },
                { "type": "tool_result", "tool_use_id": "b", "content": [text("Two")] },
            ] },
        ],
    });
    assert_eq!(server.render(MESSAGES, &message), expected);
    assert_eq!(
        server.ok("/v1/messages/count_tokens", &message)["input_tokens"],
        server.ok("/tokenize", &chat)["count"]
    );
}

#[test]
fn a_response_streams_its_reasoning_and_its_call_and_is_continued() {
    let server = server("");
    let ask = json!({
        "input": "Hi", "tools": [{ "type": "function", "name": "plan", "parameters": schema() }], "temperature": 0,
        "tool_choice": { "type": "function", "name": "plan" }, "thinking_token_budget": 3, "logit_bias": { "97": 50 },
    });
    let (events, whole) = (server.named_events(RESPONSES, &ask), server.ok(RESPONSES, &ask));
    assert_eq!(
        names(&events, |event| &event["type"]),
        "created in_progress output_item.added reasoning_text.delta reasoning_text.done output_item.done output_item.added \
         function_call_arguments.delta function_call_arguments.done output_item.done completed"
    );
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let (last, arguments) =
        (&events[events.len() - 1]["response"], whole["output"][1]["arguments"].as_str().unwrap());
    assert_fits(arguments);
    assert_eq!(
        (joined(&events, "/delta"), &last["usage"]["output_tokens"]),
        (format!("aaa{arguments}"), &whole["usage"]["output_tokens"])
    );
    assert_eq!(server.get(&format!("{RESPONSES}/{}", last["id"].as_str().unwrap())).1, last.to_string());

    let result =
        json!({ "type": "function_call_output", "call_id": last["output"][1]["call_id"], "output": "Done" });
    let spelled = json!({ "input": [{ "role": "user", "content": "Hi" }, last["output"][0], last["output"][1], result] });
    let continued = json!({ "previous_response_id": last["id"], "input": [result] });
    assert_eq!(server.render(RESPONSES, &continued), server.render(RESPONSES, &spelled));
    assert_eq!(
        server.send("DELETE", &format!("{RESPONSES}/{}", last["id"].as_str().unwrap()), &[], b"").status(),
        200
    );
    let unstored = server.ok(RESPONSES, &merged(ask, json!({ "store": false })));
    for gone in [last, &unstored] {
        assert_eq!(
            server.post(RESPONSES, &json!({ "previous_response_id": gone["id"], "input": "Hi" })).0,
            404
        );
    }
    assert_eq!(server.metric("vllm:tool_call_parser_invocations_total", "responses"), 3.0);
}

#[test]
fn a_response_has_logprobs_for_its_text_alone_and_refuses_what_it_cannot_do() {
    let server = server("");
    let ask = json!({
        "input": [{ "role": "user", "content": [{ "type": "input_image", "image_url": data_url(RED) }] }], "thinking_token_budget": 1,
        "structured_outputs": { "regex": "abc" }, "include": ["message.output_text.logprobs"], "top_logprobs": 1, "logit_bias": { "97": 50 },
    });
    let events = server.named_events(RESPONSES, &ask);
    assert!(joined(&events, "/logprobs/0/token").len() >= 3);
    let logprobs =
        events[events.len() - 1]["response"]["output"][1]["content"][0]["logprobs"].as_array().unwrap();
    assert_eq!(joined(logprobs, "/token"), "abc<|im_end|>");
    for (fields, phrase) in [
        (json!({ "input": [{ "type": "item_reference" }] }), "item_reference"),
        (json!({ "input": [{ "content": "Hi" }] }), "without a role"),
        (json!({ "max_output_tokens": 0 }), "max_output_tokens"),
        (json!({ "background": true, "store": false }), "background"),
        (json!({ "prompt": { "id": "a" } }), "prompt"),
    ] {
        assert_refused(&server, RESPONSES, &merged(json!({ "input": "Hi" }), fields), phrase);
    }
}

#[test]
fn a_response_in_the_background_is_followed_or_cancelled() {
    let server = Server::in_dev_mode(checkpoint(), "");
    server.post_bytes("/pause", b"");
    let ask =
        json!({ "input": "Hi", "background": true, "max_output_tokens": 9, "logit_bias": { "97": 50 } });
    let [kept, dropped] = [0; 2].map(|_| server.ok(RESPONSES, &ask)["id"].as_str().unwrap().to_owned());
    assert_refused(
        &server,
        RESPONSES,
        &json!({ "previous_response_id": kept, "input": "Hi" }),
        "in progress",
    );
    let cancel = format!("{RESPONSES}/{dropped}/cancel");
    assert_eq!(server.ok(&cancel, &json!({}))["status"], "cancelled");
    assert_refused(&server, &cancel, &json!({}), "has ended");

    server.post_bytes("/resume", b"");
    let events = named_events(&server.get(&format!("{RESPONSES}/{kept}?stream=True&starting_after=1")).1);
    assert_eq!((&events[0]["sequence_number"], joined(&events, "/delta")), (&json!(2), "a".repeat(9)));
    let stored: Value = server.get(&format!("{RESPONSES}/{kept}")).1.parse().unwrap();
    assert_eq!((&stored, &stored["status"]), (&events[events.len() - 1]["response"], &json!("incomplete")));
}

#[test]
fn a_message_streams_its_blocks_and_errors_have_anthropic_s_envelope() {
    let server = server("--enable-prompt-tokens-details");
    let ask = json!({
        "model": "m", "max_tokens": 1500, "messages": [{ "role": "user", "content": "Hi" }], "temperature": 0,
        "tools": [{ "name": "plan", "input_schema": schema() }], "tool_choice": { "type": "any", "disable_parallel_tool_use": true },
        "thinking": { "type": "enabled", "budget_tokens": 1024 },
    });
    let (events, whole) = (server.named_events(MESSAGES, &ask), server.ok(MESSAGES, &ask));
    assert_eq!(
        names(&events, |event| event["delta"].get("type").unwrap_or(&event["type"])),
        "message_start content_block_start thinking_delta signature_delta content_block_stop content_block_start \
         input_json_delta content_block_stop message_delta message_stop"
    );
    assert_eq!(joined(&events, "/delta/thinking"), whole["content"][0]["thinking"]);
    assert_eq!(
        joined(&events, "/delta/partial_json").parse::<Value>().unwrap(),
        whole["content"][1]["input"]
    );
    assert_eq!([&whole["stop_reason"], &events[events.len() - 2]["delta"]["stop_reason"]], ["tool_use"; 2]);
    let count = |name: &str| whole["usage"][name].as_u64().unwrap();
    assert!(
        count("input_tokens") <= 16
            && events[0]["message"]["usage"]["input_tokens"]
                == count("input_tokens") + count("cache_read_input_tokens")
    );

    let document = json!([{ "role": "user", "content": [{ "type": "document" }] }]);
    for (fields, status, kind) in [
        (json!({ "messages": document }), 400, "invalid_request_error"),
        (json!({ "max_tokens": 1024 }), 400, "invalid_request_error"),
        (json!({ "model": "other" }), 404, "not_found_error"),
    ] {
        let (got, reply) = server.post(MESSAGES, &merged(ask.clone(), fields));
        assert_eq!(json!([got, reply["type"], reply["error"]["type"]]), json!([status, "error", kind]));
    }
    assert!(server.send("POST", MESSAGES, &[], b"{}").body().contains("invalid_request_error"));
}

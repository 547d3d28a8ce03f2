//! Requests in the shapes that coding agents send. `scripts/agents` runs the real ones.

use serde_json::{Value, json};

use crate::dialects::{joined, names, server};
use crate::harness::*;

const PATCH: &str = "begin\n-a = \"1\"\n+a = \"\\2\"\nend";
const PATCH_GRAMMAR: &str =
    "start: \"begin\" LF line+ \"end\"\nline: (\"+\" | \"-\") /.*/ LF\n%import common.LF";

fn page() -> Value {
    json!({ "type": "object", "properties": { "page": { "type": "integer" } } })
}

/// The fields that make the model write this.
fn saying(text: &str) -> Value {
    json!({ "structured_outputs": { "choice": [text] }, "chat_template_kwargs": { "enable_thinking": false } })
}

fn calling(name: &str, key: &str, value: &str) -> Value {
    saying(&format!(
        "<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    ))
}

/// The last item of a response, which must be the same in a stream.
fn last_item(server: &Server, ask: &Value) -> (Value, Vec<Value>) {
    let (events, mut whole) = (server.named_events(RESPONSES, ask), server.ok(RESPONSES, ask));
    let mut item = whole["output"].as_array_mut().unwrap().pop().unwrap();
    let streamed = &events[events.len() - 2]["item"];
    (item["id"], item["call_id"]) = (streamed["id"].clone(), streamed["call_id"].clone());
    assert_eq!(&item, streamed);
    (item, events)
}

#[test]
fn custom_tools_and_namespaces_are_called_and_come_back_in_the_history() {
    let server = server("");
    let format = json!({ "type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR });
    let ask = json!({ "input": [user("Go.")], "tools": [
        { "type": "custom", "name": "patch", "format": format }, { "type": "web_search" },
        { "type": "namespace", "name": "wiki", "description": "Ours.", "tools": [{ "type": "function", "name": "open", "parameters": page() }] },
    ] });
    let (patch, events) = last_item(&server, &merged(ask.clone(), calling("patch", "input", PATCH)));
    assert_eq!(
        json!([patch["type"], patch["input"], joined(&events, "/delta")]),
        json!(["custom_tool_call", PATCH, PATCH])
    );
    assert!(
        names(&events, |event| &event["type"])
            .contains("custom_tool_call_input.delta custom_tool_call_input.done")
    );
    let (open, _) = last_item(&server, &merged(ask.clone(), calling("wiki__open", "page", "7")));
    assert_eq!([&open["namespace"], &open["name"], &open["arguments"]], ["wiki", "open", r#"{"page": 7}"#]);
    assert!(server.logged("left out").contains("web_search"));

    let input = json!([
        user("Go."), patch, open, { "type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Patched" },
        { "type": "web_search_call", "id": "ws_1", "action": { "type": "search", "query": "tides" } },
    ]);
    let text = server.render(RESPONSES, &merged(ask.clone(), json!({ "input": input })));
    for part in
        [PATCH, "%import common.LF", "Ours.", "<function=wiki__open>", "Patched", r#""query":"tides""#]
    {
        assert!(text.contains(part), "no {part} in {text}");
    }
    let clash = json!({ "tools": [ask["tools"][2], { "type": "function", "name": "wiki__open" }] });
    assert_refused(&server, RESPONSES, &merged(ask.clone(), clash), "both know as");
    assert_refused(
        &server,
        RESPONSES,
        &merged(ask, json!({ "tool_choice": { "type": "web_search" } })),
        "web_search",
    );
}

#[test]
fn a_chat_has_custom_tools_allowed_tools_and_the_older_functions() {
    let server = server("");
    let grammar = json!({ "type": "grammar", "grammar": { "syntax": "regex", "definition": r#"a"\d{3}"# } });
    let tools = json!([{ "type": "custom", "custom": { "name": "code", "format": grammar } }, { "function": { "name": "other" } }]);
    let allowed =
        json!({ "mode": "required", "tools": [{ "type": "custom", "custom": { "name": "code" } }] });
    let base = json!({ "messages": [user("Go.")], "reasoning_effort": "none", "temperature": 0 });
    let ask = merged(
        base.clone(),
        json!({
            "tools": tools, "tool_choice": { "type": "allowed_tools", "allowed_tools": allowed }, "parallel_tool_calls": false,
        }),
    );
    let call = server.ok(CHAT, &ask)["choices"][0]["message"]["tool_calls"][0].take();
    let input = call["custom"]["input"].as_str().unwrap();
    assert!(call["type"] == "custom" && input.starts_with("a\"") && input.len() == 5, "{call}");
    assert_eq!(joined(&server.stream(CHAT, &ask), "/choices/0/delta/tool_calls/0/custom/input"), input);

    let ask = merged(
        merged(base.clone(), calling("open", "page", "7")),
        json!({ "functions": [{ "name": "open", "parameters": page() }] }),
    );
    let (choice, chunks) = (server.ok(CHAT, &ask)["choices"][0].take(), server.stream(CHAT, &ask));
    assert_eq!(choice["message"]["function_call"], json!({ "name": "open", "arguments": r#"{"page": 7}"# }));
    assert_eq!(joined(&chunks, "/choices/0/delta/function_call/arguments"), r#"{"page": 7}"#);
    assert_eq!(
        [choice["finish_reason"].clone(), joined(&chunks, "/choices/0/finish_reason").into()],
        ["function_call"; 2]
    );
    let messages =
        json!([user("Go."), choice["message"], { "role": "function", "name": "open", "content": "Seven" }]);
    let text = server.render(CHAT, &json!({ "messages": messages }));
    assert!(text.contains("<parameter=page>\n7\n") && text.contains("<tool_response>\nSeven"), "{text}");
    assert_eq!(
        server.render(CHAT, &merged(base.clone(), json!({ "tools": [], "tool_choice": "auto" }))),
        server.render(CHAT, &base)
    );
}

#[test]
fn tools_that_the_client_runs_have_items_of_their_own() {
    let server = server("");
    let ask = json!({ "input": "Go.", "tools": [{ "type": "local_shell" }] });
    let (call, events) = last_item(&server, &merged(ask, calling("local_shell", "command", r#"["ls"]"#)));
    assert_eq!(call["action"], json!({ "type": "exec", "command": ["ls"], "env": {} }));
    assert_eq!(
        names(&events, |event| &event["type"]),
        "created in_progress output_item.added output_item.done completed"
    );
    let output = json!({ "type": "local_shell_call_output", "id": call["call_id"], "output": "a.txt" });
    let text = server.render(RESPONSES, &json!({ "input": [user("Go."), call, output] }));
    assert!(text.contains("<function=local_shell>") && text.contains("<tool_response>\na.txt"), "{text}");
}

#[test]
fn a_deferred_tool_is_defined_where_it_is_found_so_that_the_prompt_begins_as_before() {
    let server = server("");
    let search = json!({ "type": "tool_search", "execution": "client", "parameters": { "type": "object" } });
    let open = json!({ "type": "function", "name": "open", "parameters": page(), "defer_loading": true });
    let responses = json!({ "input": [user("Go.")], "tools": [search, open] });
    let (call, _) = last_item(&server, &merged(responses.clone(), calling("tool_search", "query", "wiki")));
    assert_eq!(
        json!([call["type"], call["execution"], call["arguments"]]),
        json!(["tool_search_call", "client", { "query": "wiki" }])
    );
    let found = json!([user("Go."), call, { "type": "tool_search_output", "call_id": call["call_id"], "tools": [open] }]);

    let messages = json!({ "model": "m", "max_tokens": 32000, "messages": [user("Go.")], "tools": [
        { "name": "find", "input_schema": {} }, { "name": "open", "input_schema": page(), "defer_loading": true },
    ] });
    let referred = json!([
        user("Go."), { "role": "assistant", "content": [{ "type": "tool_use", "id": "t", "name": "find", "input": {} }] },
        user(json!([{ "type": "tool_result", "tool_use_id": "t", "content": [{ "type": "tool_reference", "tool_name": "open" }] }])),
    ]);
    let addition = json!({ "type": "tool_addition", "tool": { "type": "tool_reference", "name": "open" } });
    let added = json!([user("Go."), { "role": "system", "content": [addition] }]);
    for (path, first, later, arguments, expected) in [
        (RESPONSES, &responses, json!({ "input": found }), "/output/0/arguments", json!(r#"{"page": 7}"#)),
        (MESSAGES, &messages, json!({ "messages": referred }), "/content/0/input", json!({ "page": 7 })),
        (MESSAGES, &messages, json!({ "messages": added }), "/content/0/input", json!({ "page": 7 })),
    ] {
        let later = merged(first.clone(), later);
        let (before, after) = (server.render(path, first), server.render(path, &later));
        let (shared, _) = before.split_once("<|im_start|>assistant").unwrap();
        assert!(
            !before.contains("\"page\"") && after.starts_with(shared) && after.contains("\"page\""),
            "{after}"
        );
        assert_eq!(
            server.ok(path, &merged(later, calling("open", "page", "7"))).pointer(arguments),
            Some(&expected)
        );
    }
}

#[test]
fn earlier_items_come_back_by_reference_or_with_only_their_opaque_reasoning() {
    let server = server("");
    let ask = json!({
        "input": "Hi", "thinking_token_budget": 3, "logit_bias": { "97": 50 }, "max_output_tokens": 20,
        "include": ["reasoning.encrypted_content"],
    });
    let output = server.ok(RESPONSES, &ask)["output"].take();
    let with =
        |reasoning: Value, text: Value| json!({ "input": [user("Hi"), reasoning, text, user("More")] });
    let expected = server.render(RESPONSES, &with(output[0].clone(), output[1].clone()));
    assert!(expected.contains("<think>\naaa\n"), "{expected}");
    let opaque =
        json!({ "type": "reasoning", "summary": [], "encrypted_content": output[0]["encrypted_content"] });
    for reasoning in [opaque, json!({ "type": "item_reference", "id": output[0]["id"] })] {
        assert_eq!(server.render(RESPONSES, &with(reasoning, json!({ "id": output[1]["id"] }))), expected);
    }
    let other = output[1]["id"].as_str().unwrap().replace("msg", "rs");
    assert_eq!(
        server.post(RESPONSES, &json!({ "input": [{ "type": "item_reference", "id": other }] })).0,
        404
    );
}

#[test]
fn limits_are_lowered_and_an_overflow_has_the_words_that_each_agent_knows() {
    let server = server("--max-model-len 512");
    let message = json!({ "model": "m", "max_tokens": 32000, "messages": [user("Hi")], "structured_outputs": { "regex": "a{999}" } });
    let reply = server.ok(MESSAGES, &message);
    let count =
        |usage: &Value| usage["input_tokens"].as_u64().unwrap() + usage["output_tokens"].as_u64().unwrap();
    assert_eq!((count(&reply["usage"]), &reply["stop_reason"]), (512, &json!("max_tokens")));
    let reply =
        server.ok(RESPONSES, &json!({ "input": "Hi", "max_output_tokens": 32000, "ignore_eos": true }));
    assert_eq!((count(&reply["usage"]), &reply["status"]), (512, &json!("incomplete")));

    let long = json!([user("a".repeat(400))]);
    let message = merged(message, json!({ "messages": long }));
    let tokens = server.ok("/v1/messages/count_tokens", &message)["input_tokens"].take();
    assert_eq!(
        server.post(MESSAGES, &message).1["error"]["message"],
        format!("prompt is too long: {tokens} tokens > 511 maximum")
    );
    let events = server.named_events(RESPONSES, &json!({ "input": long }));
    assert_eq!(names(&events, |event| &event["type"]), "created in_progress failed");
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");
    assert_refused(
        &server,
        RESPONSES,
        &json!({ "input": long, "truncation": "auto" }),
        "maximum context length",
    );

    let turns = (0..40)
        .flat_map(|turn| [json!({ "role": "assistant", "content": "Yes." }), user(format!("Turn {turn}."))]);
    let ask = json!({ "instructions": "Be brief.", "input": Value::from_iter(turns), "truncation": "auto", "reasoning": { "effort": "none" } });
    let text = server.render(RESPONSES, &ask);
    assert!(
        text.starts_with("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nTurn 3")
            && text.contains("Turn 39."),
        "{text}"
    );
    assert!(
        server.ok(RESPONSES, &merged(ask, saying("No.")))["usage"]["input_tokens"].as_u64().unwrap()
            <= 512 - 64
    );
}

#[test]
fn a_reply_that_is_cut_short_or_broken_says_so() {
    let server = Server::in_dev_mode(checkpoint(), "--tool-call-parser hermes --served-model-name m");
    let ask = json!({ "model": "m", "max_tokens": 200, "messages": [user("Hi")], "tools": [{ "name": "f", "input_schema": {} }] });
    let reply = server
        .ok(MESSAGES, &merged(ask.clone(), saying(r#"<tool_call>{"name": "f", "arguments": {"a": 1,,}}"#)));
    assert_eq!(reply["content"][0]["input"], json!({ "invalid_json": r#"{"a": 1,,}"# }));
    let unfinished = saying(r#"<tool_call>{"name": "f", "arguments": {"a": "#);
    assert_eq!(server.ok(MESSAGES, &merged(ask.clone(), unfinished.clone()))["stop_reason"], "tool_use");
    let response = json!({ "input": "Hi", "tools": [{ "type": "function", "name": "f" }] });
    assert_eq!(server.ok(RESPONSES, &merged(response, unfinished))["output"][0]["status"], "incomplete");

    server.post_bytes("/pause", b"");
    std::thread::scope(|scope| {
        let (whole, stream) = (
            scope.spawn(|| server.post(MESSAGES, &ask)),
            scope.spawn(|| server.named_events(MESSAGES, &ask)),
        );
        eventually("both end", || {
            server.post("/abort_requests", &json!({})).0 == 200 && whole.is_finished() && stream.is_finished()
        });
        let ((status, reply), events) = (whole.join().unwrap(), stream.join().unwrap());
        assert_eq!(
            (status, &reply["error"]["type"], events.last()),
            (503, &json!("overloaded_error"), Some(&reply))
        );
    });
}

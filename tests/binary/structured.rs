//! Constrained output, from a model that knows nothing and so relies on the masks alone.

use serde_json::{Value, json};

use crate::harness::*;

pub fn schema() -> Value {
    let properties = json!({ "city": { "enum": ["Paris", "Rome"] }, "days": { "type": "integer", "minimum": 1, "maximum": 9 } });
    json!({ "type": "object", "properties": properties, "required": ["city", "days"], "additionalProperties": false })
}

/// The one tool `plan`, whose arguments have that schema.
pub fn plan_tool() -> Value {
    json!({ "type": "function", "function": { "name": "plan", "parameters": schema() } })
}

pub fn assert_fits(text: &str) {
    let value: Value = serde_json::from_str(text).expect(text);
    let fits = ["Paris", "Rome"]
        .iter()
        .any(|&city| (1..=9).any(|days| value == json!({ "city": city, "days": days })));
    assert!(fits, "{text}");
}

/// The fields of a request that is sampled, and free to end.
fn free(fields: Value) -> Value {
    merged(json!({ "ignore_eos": false, "max_tokens": 300, "temperature": 1, "seed": 1, "n": 3 }), fields)
}

/// The texts of choices that all have to stop.
fn texts(reply: &Value) -> Vec<&str> {
    let choices = reply["choices"].as_array().unwrap().iter();
    choices
        .inspect(|choice| assert_eq!(choice["finish_reason"], "stop", "{choice}"))
        .map(|choice| choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap())
        .collect()
}

#[test]
fn every_way_to_ask_constrains_both_routes() {
    let server = Server::tiny("--async-scheduling");
    let text_format =
        json!({ "type": "structural_tag", "format": { "type": "const_string", "value": "ab" } });
    for (path, body) in [(TEXT, text as fn(Value) -> Value), (CHAT, chat)] {
        for fields in [
            json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "trip", "schema": schema() } } }),
            json!({ "structured_outputs": { "json": schema() }, "response_format": { "type": "text" } }),
            json!({ "guided_json": schema().to_string(), "stop": ["never"], "min_tokens": 100 }),
        ] {
            texts(&server.ok(path, &body(free(fields)))).into_iter().for_each(assert_fits);
        }
        for fields in [
            json!({ "structured_outputs": { "regex": "ab" } }),
            json!({ "structured_outputs": { "choice": ["ab"] } }),
            json!({ "structured_outputs": { "grammar": "start: \"ab\"" } }),
            json!({ "structured_outputs": { "structural_tag": text_format.to_string() } }),
            json!({ "response_format": text_format }),
            json!({ "guided_regex": "ab" }),
            json!({ "guided_choice": ["ab"] }),
            json!({ "guided_grammar": "root ::= \"ab\"" }),
        ] {
            assert_eq!(texts(&server.ok(path, &body(free(fields)))), ["ab"; 3]);
        }
        for fields in [
            json!({ "response_format": { "type": "json_object" } }),
            json!({ "structured_outputs": { "json_object": true } }),
        ] {
            let closing = merged(fields, json!({ "logit_bias": { "125": 100 } }));
            assert_eq!(texts(&server.ok(path, &body(free(closing)))), ["{}"; 3]);
        }
    }
    let both = chat(json!({ "guided_regex": "a", "response_format": { "type": "json_object" } }));
    assert_refused(&server, CHAT, &both, "only one is allowed");
    assert_eq!(
        server.complete(json!({ "guided_regex": "a{30}", "max_tokens": 3 }))["finish_reason"],
        "length"
    );
    assert_eq!(server.complete(json!({ "guided_regex": "a" }))["text"], "a");
}

#[test]
fn a_model_that_loves_white_space_still_closes_its_object() {
    let spacious =
        free(json!({ "structured_outputs": { "json": schema() }, "logit_bias": { "32": 20, "10": 20 } }));
    let reply = Server::tiny("").ok(CHAT, &chat(spacious.clone()));
    texts(&reply).into_iter().for_each(assert_fits);
    assert!(texts(&reply).iter().any(|text| text.contains("\n    ")));

    let reply =
        Server::tiny("--structured-outputs-config.disable_any_whitespace true").ok(CHAT, &chat(spacious));
    assert!(texts(&reply).iter().all(|text| text.matches(char::is_whitespace).count() == 3), "{reply}");
}

#[test]
fn reasoning_is_free_and_the_answer_is_not() {
    let server = Server::tiny_with(include_str!("../templates/Qwen3.5-27B.jinja"), "");
    assert!(
        server.start_log.contains("Reasoning parser: qwen3, from the chat template"),
        "{}",
        server.start_log
    );
    let ask = |fields| {
        chat(free(merged(json!({ "guided_json": schema(), "n": 1, "logit_bias": { "97": 50 } }), fields)))
    };
    let message = |reply: &Value| reply["choices"][0]["message"].clone();

    for off in [
        json!({ "chat_template_kwargs": { "enable_thinking": false } }),
        json!({ "reasoning_effort": "none" }),
    ] {
        let reply = server.ok(CHAT, &ask(off));
        assert_fits(texts(&reply)[0]);
        assert_eq!(
            json!([message(&reply)["reasoning"], reply["usage"]["completion_tokens_details"]]),
            json!([null, { "reasoning_tokens": 0 }])
        );
    }

    let reply = server.ok(CHAT, &ask(json!({ "max_tokens": 5 })));
    assert_eq!(json!([message(&reply)["reasoning"], message(&reply)["content"]]), json!(["aaaaa", null]));

    let brief = ask(json!({ "thinking_token_budget": 4, "stop": "aa" }));
    let reply = server.ok(CHAT, &brief);
    assert_fits(texts(&reply)[0]);
    // Here each byte of the closing tag is a token.
    let details = json!({ "reasoning_tokens": 4 + "</think".len() });
    assert_eq!(
        json!([message(&reply)["reasoning"], reply["usage"]["completion_tokens_details"]]),
        json!(["aaaa", details])
    );
    let chunks = server.stream(CHAT, &brief);
    for field in ["reasoning", "content"] {
        let streamed: String =
            chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"][field].as_str()).collect();
        assert_eq!(streamed, message(&reply)[field]);
    }
    let hidden = server.ok(CHAT, &merged(brief, json!({ "include_reasoning": false })));
    assert_eq!(message(&hidden), merged(message(&reply), json!({ "reasoning": null })));

    let opened = json!({ "prompt": "<think>\n", "thinking_token_budget": 0, "guided_regex": "b", "logit_bias": { "98": 50 } });
    assert_eq!(server.complete(merged(opened, json!({ "max_tokens": 20 })))["text"], "</think>b");
    assert_eq!(server.complete(json!({ "guided_regex": "b" }))["text"], "b");
}

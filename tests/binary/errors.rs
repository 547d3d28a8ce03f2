//! Bad requests get a 4xx that names the cause, and touch no other request.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn bad_values_and_unbuilt_features_are_refused_by_name() {
    let server = Server::tiny("");
    let before = server.complete(json!({ "logprobs": 1 }));
    let shared = json!({
        "temperature": [-1, 2.1, "hot", 1e99], "top_p": [0, 1.1], "top_k": [-2, 1.5], "min_p": [2],
        "presence_penalty": [3], "frequency_penalty": [-3], "repetition_penalty": [0, 1e99, 1e-99],
        "max_tokens": [0, -1, 513, 1e30], "min_tokens": [9, -1, null], "n": [0, 16385], "seed": [u64::MAX],
        "stop": [[""], 1, ["a", "b", "c", "d", "e"]], "stop_token_ids": [[300], [-1]], "ignore_eos": [null],
        "logit_bias": [{ "300": 1 }, { "x": 1 }, { "-1": 1 }], "allowed_token_ids": [[], [1u64 << 32]],
        "bad_words": [[""], vec!["a"; 129]], "truncate_prompt_tokens": [0, -2], "truncation_side": ["up"],
        "stream_options": [{}], "stream_interval": [0], "prompt_logprobs": [21, -1, -2], "logprob_token_ids": [[1]],
        "cache_salt": ["", "a/b", "x".repeat(129)], "repetition_detection": [{ "max_pattern_size": 3 }],
        "response_format": [{ "type": "yaml" }, { "type": "json_schema" }, { "type": "structural_tag" }],
        "structured_outputs": [{}, { "regex": "(" }, { "regex": "a", "choice": ["a"] }, { "json": "{" }, { "choice": [] }],
        "guided_json": [{ "type": 1 }, 1], "guided_grammar": ["root ::= a", ""], "structural_tag": ["{}"],
        "use_beam_search": [1], "thinking_token_budget": [5, -2], "media_io_kwargs": [{ "image": {} }],
    });
    let text_only = json!({ "prompt": [null, "", [], [[]], [300], [-1], 5, ["a", 1], vec!["a"; 1025]], "logprobs": [21], "suffix": ["x"] });
    let audio = json!([{ "role": "user", "content": [{ "type": "input_audio" }] }]);
    let chat_only = json!({
        "messages": [null, [], [{ "content": "a" }], [{ "role": "user", "content": 5 }], audio],
        "top_logprobs": [1], "max_completion_tokens": [0], "tool_choice": ["required", "any", { "function": {} }],
        "functions": [[1]], "modalities": [["audio"]], "moderation": [{}],
        "tools": [[1], [{ "type": "custom" }], [{ "function": {} }], [{ "function": { "name": "f" } }]],
        "chat_template": ["x"], "reasoning_effort": ["some"],
    });
    for (path, body, own) in [(TEXT, text as fn(Value) -> Value, text_only), (CHAT, chat, chat_only)] {
        for (field, values) in merged(shared.clone(), own).as_object().unwrap() {
            for value in values.as_array().unwrap() {
                assert_refused(&server, path, &body(json!({ field: value })), field);
            }
        }
    }
    for (fields, phrase) in [
        (json!({ "prompt": "x".repeat(512) }), "maximum context length is 512 tokens"),
        (json!({ "prompt": "x".repeat(1 << 20) }), "maximum context length is 512 tokens"),
        (json!({ "stream": true, "prompt_logprobs": 1 }), "prompt_logprobs"),
        (json!({ "allowed_token_ids": [97], "bad_words": ["aa"] }), "no token is left"),
        (json!({ "prompt": "x".repeat(500), "n": 16384, "echo": true }), "n would make the reply list"),
        (json!({ "prompt": vec!["x".repeat(500); 500], "prompt_logprobs": 20 }), "prompt would make"),
        (json!({ "prompt": ["a", "b"], "n": 16384 }), "n must be from 1 to 8192"),
    ] {
        assert_refused(&server, TEXT, &text(fields), phrase);
    }
    assert_refused(&server, "/detokenize", &json!({ "tokens": [-1] }), "tokens");
    assert_refused(&server, "/tokenize", &json!({}), "prompt");
    assert_eq!(server.complete(json!({ "logprobs": 1 })), before);
}

#[test]
fn harmless_and_extreme_values_are_served() {
    let server = Server::tiny("");
    for fields in [
        json!({ "n": null, "top_k": null, "stop": null, "stream": null, "max_tokens": 2.0, "best_of": 3, "user": "u" }),
        json!({ "response_format": { "type": "text" }, "use_beam_search": false, "thinking_token_budget": -1 }),
        json!({ "temperature": 1e-30, "top_p": 1e-30, "top_k": i64::MAX, "min_p": 1, "priority": i64::MIN }),
        json!({ "temperature": 0.01, "repetition_penalty": 1e-44, "logit_bias": { "1": 1e99, "01": -1e99 } }),
        json!({ "temperature": 2, "repetition_penalty": 3e38, "allowed_token_ids": [72] }),
        json!({ "repetition_detection": { "max_pattern_size": i64::MAX, "min_count": i64::MAX } }),
    ] {
        assert_eq!(server.complete(fields.clone())["finish_reason"], "length", "{fields}");
    }
}

#[test]
fn errors_have_the_documented_status_type_and_param() {
    let server = Server::tiny("--served-model-name one two");
    let kind = |(status, reply): (u16, String)| {
        let error = serde_json::from_str::<Value>(&reply).unwrap()["error"].take();
        json!([status, error["type"], error["param"]])
    };
    let post = |body: Value| kind(server.post_bytes(CHAT, body.to_string().as_bytes()));
    assert_eq!(post(chat(json!({ "temperature": "hot" }))), json!([400, "Bad Request", "body.temperature"]));
    assert_eq!(post(json!({})), json!([400, "Bad Request", "body.messages"]));
    assert_eq!(post(chat(json!({ "top_p": 2 }))), json!([400, "BadRequestError", "top_p"]));
    assert_eq!(post(chat(json!({ "model": "three" }))), json!([404, "NotFoundError", "model"]));
    assert_eq!(kind(server.get("/v1/models/a/b")), json!([404, "NotFoundError", "model"]));
    for body in [
        &b"{"[..],
        b"",
        b"[]",
        b"{\"a\":\"\xff\"}",
        b"{\"a\":\"\\ud800\"}",
        "{\"a\":".repeat(9999).as_bytes(),
    ] {
        assert_eq!(kind(server.post_bytes(CHAT, body)), json!([400, "Bad Request", "body"]));
    }
    assert_eq!(server.send("POST", TEXT, &[], text(json!({})).to_string().as_bytes()).status(), 400);
    assert_eq!(server.get("/nowhere"), (404, r#"{"detail":"Not Found"}"#.into()));
    assert_eq!(server.get(CHAT), (405, r#"{"detail":"Method Not Allowed"}"#.into()));
    assert_eq!(server.ok(CHAT, &chat(json!({ "model": "two" })))["model"], "one");
}

#[test]
fn a_failure_after_a_stream_has_begun_is_its_last_event() {
    let server = Server::tiny("");
    let chunks = server.stream(TEXT, &text(json!({ "allowed_token_ids": [97], "bad_words": ["aa"] })));
    assert_eq!(
        json!([chunks.len(), chunks[0]["choices"][0]["text"], chunks[1]["error"]["code"]]),
        json!([2, "a", 400])
    );
    assert_eq!(server.metric("vllm:request_success_total", "\"error\""), 1.0);
}

#[test]
fn what_would_take_gigabytes_is_refused() {
    let server = Server::tiny("--max-tokenize-tokens 0 --request-memory-bytes 2G");
    let list = |item: &str, count: usize| format!(r#"{{"prompt": [{}]}}"#, vec![item; count].join(","));
    for body in [" ".repeat(50 << 20), list("1", (1 << 21) + 1), list("[]", 1 << 17)] {
        let (status, reply) = server.post_bytes(TEXT, body.as_bytes());
        assert!(status == 413 && reply.contains("over"), "{status} {reply}");
    }
    assert_refused(&server, "/tokenize", &json!({ "prompt": "x".repeat((4 << 20) + 1) }), "4 MiB");
    // Inside a string, brackets are only text. This is also more large bodies than can have a turn at once.
    for _ in 0..3 {
        server.complete(json!({ "user": "\"{[,\\".repeat(1 << 18) }));
    }
}

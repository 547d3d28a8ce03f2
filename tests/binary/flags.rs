//! vLLM's flags that change replies.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn the_fingerprint_tells_settings_apart_or_is_the_operator_s() {
    let folder = checkpoint();
    let fingerprint = |flags: &str| {
        let server = Server::on(&folder, flags);
        let whole = server.ok(TEXT, &text(json!({})))["system_fingerprint"].take();
        assert!(
            server.stream(CHAT, &chat(json!({}))).iter().all(|chunk| chunk["system_fingerprint"] == whole)
        );
        whole
    };
    let plain = fingerprint("");
    assert!(plain.as_str().unwrap().starts_with("vllm-"), "{plain}");
    assert_eq!(fingerprint("--fingerprint-mode hash --hf-token a --log-format json"), plain);
    assert_ne!(fingerprint("--dtype float32"), plain);
    assert_eq!(fingerprint("--fingerprint-mode custom --fingerprint-value blue"), "blue");
    assert_eq!(fingerprint("--fingerprint-mode none"), Value::Null);
}

/// The prompt that a route makes of a chat with these fields.
fn rendered(server: &Server, route: &str, fields: Value) -> String {
    let body = chat(merged(json!({ "model": "", "input": "Hi", "prompt": null }), fields));
    server.render(route, &body)
}

const SHOWS_EFFORT: &str = "{{ reasoning_effort }} {{ 'on' if enable_thinking else 'off' }}";

#[test]
fn efforts_are_mapped_in_every_dialect() {
    let server = Server::tiny_with(SHOWS_EFFORT, r#"--reasoning-effort-map {"xhigh":"deep","low":"none"}"#);
    for (effort, prompt) in [("xhigh", "deep on"), ("low", "none off"), ("minimal", "minimal on")] {
        for (route, fields) in [
            (CHAT, json!({ "reasoning_effort": effort })),
            (RESPONSES, json!({ "reasoning": { "effort": effort } })),
            (MESSAGES, json!({ "output_config": { "effort": effort } })),
        ] {
            assert_eq!(rendered(&server, route, fields), prompt, "{route}");
        }
    }
}

#[test]
fn disabled_thinking_has_the_operator_s_effort_or_the_least_that_the_template_knows() {
    for (template, flags, prompt) in [
        (SHOWS_EFFORT, "", "none off"),
        (SHOWS_EFFORT, "--anthropic-disabled-thinking-effort medium", "medium on"),
        ("{{ 'little' if reasoning_effort == 'low' else 'much' }}", "", "little"),
        ("{{ raise_exception('no') if reasoning_effort == 'none' else reasoning_effort }}.", "", "low."),
    ] {
        let fields = json!({ "thinking": { "type": "disabled" }, "output_config": { "effort": "high" } });
        assert_eq!(rendered(&Server::tiny_with(template, flags), MESSAGES, fields), prompt);
    }
}

#[test]
fn the_routes_that_only_tokenize_have_a_limit() {
    let server = Server::tiny_with("{{ messages[0].content }}", "--max-tokenize-tokens 5");
    for (count, status) in [(5, 200), (6, 400), (60_000, 400)] {
        let messages = json!([{ "role": "user", "content": "a".repeat(count) }]);
        for (path, body) in [
            ("/tokenize", json!({ "prompt": "a".repeat(count), "add_special_tokens": false })),
            ("/tokenize", json!({ "messages": messages })),
            ("/v1/messages/count_tokens", json!({ "model": "", "messages": messages })),
            ("/detokenize", json!({ "tokens": vec![97; count] })),
        ] {
            let reply = server.post(path, &body);
            assert_eq!(
                (reply.0, reply.1.to_string().contains("--max-tokenize-tokens")),
                (status, status == 400),
                "{path}"
            );
        }
    }
    let tokens = json!({ "tokens": vec![97; (128 << 10) + 1] });
    let statuses =
        ["", "--max-tokenize-tokens -1"].map(|flags| Server::tiny(flags).post("/detokenize", &tokens).0);
    assert_eq!(statuses, [400, 200]);
}

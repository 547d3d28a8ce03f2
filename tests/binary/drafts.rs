//! Speculative decoding, as a client and an operator see it.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

pub const MTP: &str = r#"--speculative-config {"method":"mtp","num_speculative_tokens":3,"back_off":false}"#;
pub const NGRAM: &str = "--spec-method ngram --spec-tokens 5 -sc.prompt_lookup_min 1 -sc.prompt_lookup_max 3";

pub fn with_head() -> TempDir {
    checkpoint_with("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }))
}

/// The chunks' choices as text, without the ids of tool calls, which differ from one reply to the next.
fn choices(chunks: Vec<Value>) -> String {
    let text = Value::from_iter(chunks.into_iter().map(|mut chunk| chunk["choices"].take())).to_string();
    let mut parts = text.split("chatcmpl-tool-");
    parts.next().into_iter().chain(parts.map(|part| &part[part.find('"').unwrap()..])).collect()
}

#[test]
fn replies_are_the_same_with_stop_strings_schemas_tools_and_reasoning() {
    let folder = with_head();
    let parsers =
        "--tool-call-parser hermes --reasoning-parser qwen3 --hf-overrides.max_position_embeddings 1024";
    let [plain, mtp, ngram] =
        ["", MTP, NGRAM].map(|flags| Server::on(&folder, &format!("{parsers} {flags}")));
    let schema = json!({ "type": "object", "properties": { "a": { "enum": ["aaaaaaaa", "abababab"] } }, "required": ["a"], "additionalProperties": false });
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": schema } }]);
    for seed in 0..4 {
        let sampled = json!({ "seed": seed, "temperature": 0.3 * seed as f32, "min_p": 0.01, "logit_bias": { "1": 1 }, "max_tokens": 150 });
        let thinks = json!({ "thinking_token_budget": 9 + seed, "ignore_eos": false, "logprobs": true });
        for (path, body) in [
            (
                TEXT,
                text(
                    json!({ "stop": ["\u{1}\u{2}\u{2}", "\u{3}\u{0}\u{3}"], "min_tokens": 20, "logprobs": 2 }),
                ),
            ),
            (CHAT, chat(merged(thinks.clone(), json!({ "structured_outputs": { "json": schema } })))),
            (CHAT, chat(merged(thinks.clone(), json!({ "tools": tools, "tool_choice": "required" })))),
        ] {
            let body = merged(body, sampled.clone());
            let replies = |server: &Server| {
                [choices(vec![server.ok(path, &body)]), choices(server.stream(path, &body))]
            };
            assert_eq!(replies(&mtp), replies(&plain));
            assert_eq!(replies(&ngram), replies(&plain));
        }
    }
    for server in [mtp, ngram] {
        assert!(server.metric("vllm:spec_decode_num_accepted_tokens_total", "") > 20.0);
    }
    assert!(!plain.get("/metrics").1.contains("spec_decode"));
}

#[test]
fn the_metrics_and_the_log_line_add_up() {
    let server = Server::start(command(with_head().path(), MTP).env("VLLM_LOG_STATS_INTERVAL", "0.05"));
    server.complete(json!({ "max_tokens": 100 }));
    let line = server.logged("SpecDecoding metrics: Mean acceptance length: ");
    assert!(line.contains("Per-position acceptance rate: ") && line.ends_with('%'), "{line}");
    eventually("the request has ended", || server.metric("vllm:num_requests_running", "") == 0.0);
    let [rounds, drafted, accepted, by_position] =
        ["drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"]
            .map(|name| server.metric(&format!("vllm:spec_decode_num_{name}_total"), ""));
    // The first token has no drafts, and the last has none if it is the only one left.
    assert!([98.0, 99.0].contains(&(rounds + accepted)) && accepted > 0.0, "{rounds} and {accepted}");
    assert!((3.0 * rounds - 3.0..=3.0 * rounds).contains(&drafted) && by_position == accepted);
}

#[test]
fn a_model_without_a_head_is_refused_with_the_remedy() {
    let message = refusal(&mut command(checkpoint().path(), MTP));
    assert!(message.contains("has no MTP head") && message.contains("ngram"), "{message}");
}

//! The files in `configs/`, each on a tiny checkpoint of its model's kind and under its kind of traffic.

use sconce_models::testing::{Exporter, quantize};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::images::{GREY, RED, data_url, seeing_checkpoint, showing};
use crate::structured::{assert_fits, plan_tool};

/// Starts a deployment on whatever device there is, with only its model, address, length and cache size overridden.
fn deploy(config: &str, folder: &TempDir, length: usize) -> Server {
    // The tests may have been copied to a machine without the repository.
    let file = folder.path().join("deployment.yaml");
    std::fs::write(&file, config).unwrap();
    let flags =
        format!("--host 127.0.0.1 --port 0 --max-model-len {length} --kv-cache-memory-bytes 64M --config");
    Server::start(sconce().arg("serve").arg(folder.path()).args(flags.split(' ')).arg(file))
}

fn plain(family: &str, template: &str) -> TempDir {
    let folder = checkpoint_with(family, json!({ "max_position_embeddings": 2048 }));
    write_template(&folder, template);
    folder
}

fn hybrid(exporter: Exporter) -> TempDir {
    let folder = seeing_checkpoint(
        json!({ "hidden_size": 128, "intermediate_size": 128, "mtp_num_hidden_layers": 1 }),
    );
    quantize(folder.path(), tempfile::tempdir().unwrap().path(), exporter).unwrap();
    folder
}

fn at_once(count: usize, client: impl Fn(usize) + Sync) {
    let client = &client;
    std::thread::scope(|scope| (0..count).for_each(|index| drop(scope.spawn(move || client(index)))));
}

/// Makes the model call a tool, and returns its message.
fn call(server: &Server, messages: &Value) -> Value {
    let ask = json!({ "messages": messages, "tools": [plan_tool()], "tool_choice": "required", "parallel_tool_calls": false, "reasoning_effort": "none" });
    let message = server.ok(CHAT, &ask)["choices"][0]["message"].take();
    assert_fits(message["tool_calls"][0]["function"]["arguments"].as_str().unwrap());
    message
}

#[test]
fn load() {
    let server = deploy(
        include_str!("../../configs/load.yaml"),
        &plain("Qwen2", include_str!("../templates/Qwen2.5-7B-Instruct.jinja")),
        1024,
    );
    at_once(12, |seed| {
        let sampled = json!({ "model": "load", "seed": seed, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05 });
        assert_eq!(
            server.stream(CHAT, &chat(sampled)).pop().unwrap()["choices"][0]["finish_reason"],
            "length"
        );
        assert!(server.metric("vllm:num_requests_running", "") <= 12.0);
    });
    assert_eq!(
        ["generation_tokens", "prefix_cache_hits"]
            .map(|name| server.metric(&format!("vllm:{name}_total"), "")),
        [96.0, 0.0]
    );
}

#[test]
fn tools() {
    let server = deploy(
        include_str!("../../configs/tools.yaml"),
        &plain("Gemma3", include_str!("../templates/functiongemma-270m-it.jinja")),
        2048,
    );
    at_once(5, |_| drop(call(&server, &json!([{ "role": "user", "content": "Plan a trip." }]))));
}

#[test]
fn judge() {
    let server = deploy(include_str!("../../configs/judge.yaml"), &hybrid(Exporter::Fp8Blocks), 1024);
    for case in 0..3 {
        let text = format!("{}Case {case}: is it right?", "Be fair. ".repeat(32));
        let tokens = server.ok("/tokenize", &json!({ "prompt": text }))["tokens"].take();
        let verdict = server.complete(
            json!({ "prompt": tokens, "max_tokens": 1, "logprobs": 64, "return_tokens_as_token_ids": true }),
        );
        assert_eq!(verdict["logprobs"]["top_logprobs"][0].as_object().unwrap().len(), 64);
    }
    // The second request shows where they part, and the third resumes there.
    assert_eq!(server.metric("vllm:prefix_cache_hits_total", ""), 288.0);
    assert!(server.render(CHAT, &showing(&[&data_url(RED)])).contains("you cannot see images"));
}

#[test]
fn vision() {
    let (server, pictures) = (
        deploy(include_str!("../../configs/vision.yaml"), &hybrid(Exporter::CompressedNvfp4), 4096),
        [RED, GREY].map(data_url),
    );
    let both = showing(&[&pictures[0], &pictures[1]]);
    at_once(4, |_| assert!(server.ok(CHAT, &both)["choices"][0]["message"]["content"].is_null()));
    call(&server, &both["messages"]);
    assert_eq!(server.metric("vllm:mm_cache_queries_total", ""), 10.0);
    assert_eq!(server.post(CHAT, &showing(&[pictures[0].as_str(); 3])).0, 400);
}

#[test]
fn agent() {
    let server = deploy(include_str!("../../configs/agent.yaml"), &hybrid(Exporter::CompressedNvfp4), 4096);
    let mut messages = showing(&[&data_url(RED)])["messages"].take();
    let message = call(&server, &messages);
    let screenshot = &showing(&[&data_url(GREY)])["messages"][0]["content"];
    let result =
        json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": screenshot });
    messages.as_array_mut().unwrap().extend([message, result]);
    let chunks = server.stream(CHAT, &chat(json!({ "messages": messages, "max_tokens": 20 })));
    assert!(chunks.iter().any(|chunk| chunk["choices"][0]["delta"]["reasoning"].is_string()));
    assert_eq!(server.metric("vllm:mm_cache_hits_total", ""), 1.0);
    assert!(server.metric("vllm:spec_decode_num_draft_tokens_total", "") > 0.0);
}

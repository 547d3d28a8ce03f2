//! LoRA adapters over HTTP.

use sconce_models::testing::write_adapter;
use serde_json::{Value, json};

use crate::harness::*;

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";

/// A checkpoint with the adapters `1` and `2` in its folder, and a server that has loaded the first as `one`.
fn serving(flags: &str, may_change: &str) -> (tempfile::TempDir, Server) {
    let folder = checkpoint_with("Llama", json!({ "max_position_embeddings": 100_000 }));
    [1, 2].into_iter().for_each(|seed| {
        write_adapter(&folder.path().join(seed.to_string()), folder.path(), seed, 4, &["_proj"]).unwrap()
    });
    let flags = format!(
        "--served-model-name base --enable-lora --lora-modules one={}/1 {flags}",
        folder.path().display()
    );
    let server =
        Server::start(command(folder.path(), &flags).env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", may_change));
    (folder, server)
}

fn scores(server: &Server, model: &str) -> Value {
    let mut reply =
        server.ok(TEXT, &text(json!({ "model": model, "prompt": "a".repeat(50), "logprobs": 0 })));
    assert_eq!(reply["model"], model);
    reply["choices"][0]["logprobs"]["token_logprobs"].take()
}

fn post(server: &Server, path: &str, body: Value) -> (u16, String) {
    server.post_bytes(path, body.to_string().as_bytes())
}

#[test]
fn every_route_picks_an_adapter_by_its_name() {
    let (folder, server) = serving("", "0");
    assert_ne!(scores(&server, "one"), scores(&server, "base"));
    let beams =
        |model| server.complete(json!({ "model": model, "use_beam_search": true, "n": 2, "logprobs": 0 }));
    assert_ne!(beams("one"), beams("base"));
    let said = json!([{ "role": "user", "content": "Hi" }]);
    for (path, body) in [
        (CHAT, json!({ "messages": said, "max_tokens": 1 })),
        (MESSAGES, json!({ "messages": said, "max_tokens": 1 })),
        (RESPONSES, json!({ "input": "Hi", "max_output_tokens": 1 })),
        ("/v1/chat/completions/render", json!({ "messages": said })),
        ("/generative_scoring", json!({ "query": "a", "items": ["b"], "label_token_ids": [1] })),
    ] {
        assert_eq!(server.ok(path, &merged(body, json!({ "model": "one" })))["model"], "one", "{path}");
    }
    let cards: Value = server.get("/v1/models").1.parse().unwrap();
    assert_eq!(
        ["id", "parent", "root"].map(|key| &cards["data"][1][key]),
        [&json!("one"), &json!("base"), &json!(folder.path().join("1"))]
    );
    let (status, message) = post(&server, UNLOAD, json!({ "lora_name": "one" }));
    assert!(status == 404 && message.contains("VLLM_ALLOW_RUNTIME_LORA_UPDATING"), "{message}");
}

#[test]
fn an_adapter_that_replaces_another_finds_none_of_its_pages() {
    let (folder, server) = serving("", "1");
    let second = |name: &str| json!({ "lora_name": name, "lora_path": folder.path().join("2") });
    assert_eq!(
        post(&server, LOAD, second("two")),
        (200, "Success: LoRA adapter 'two' added successfully.".into())
    );
    let [one, two] = ["one", "two"].map(|model| scores(&server, model));
    for (body, status, phrase) in [
        (second("one"), 400, "already been loaded"),
        (second("base"), 400, "base model"),
        (second("a,b"), 400, "commas"),
        (json!({ "lora_name": "x", "lora_path": folder.path() }), 404, "adapter_config.json"),
    ] {
        let reply = post(&server, LOAD, body);
        assert!(reply.0 == status && reply.1.contains(phrase), "{reply:?}");
    }
    assert_eq!(post(&server, LOAD, merged(second("one"), json!({ "load_inplace": true }))).0, 200);
    assert!(scores(&server, "one") == two && one != two);
    assert_eq!([(); 2].map(|()| post(&server, UNLOAD, json!({ "lora_name": "two" })).0), [200, 404]);
    assert_eq!(server.post(CHAT, &chat(json!({ "model": "two" }))).0, 404);
}

#[test]
fn a_request_that_finds_no_slot_waits_and_holds_up_none_for_the_base_model() {
    let (folder, server) = serving("", "1");
    let of = |model: &str| {
        server.begin(&merged(endless(true), json!({ "model": model, "n": 1, "max_tokens": 90_000 })))
    };
    let mut running = of("one");
    read_until(&mut running, "choices");
    assert_eq!(
        post(&server, LOAD, json!({ "lora_name": "two", "lora_path": folder.path().join("2") })).0,
        200
    );
    let mut waiting = of("two");
    let series =
        r#"vllm:lora_requests_info{max_lora="1",running_lora_adapters="one",waiting_lora_adapters="two"}"#;
    eventually("the metric has both", || server.get("/metrics").1.contains(series));
    scores(&server, "base");
    drop(running);
    read_until(&mut waiting, "choices");
}

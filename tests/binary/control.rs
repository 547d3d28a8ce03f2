//! Sleeping and weight updates, on whatever device there is.

use sconce_models::testing::Exporter;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::quantized::twins;

const ANYWHERE: &str = "--device auto --kv-cache-memory-bytes 4M --max-num-seqs 2";

/// Posts to a route that needs no body.
fn order(server: &Server, path: &str) -> Value {
    server.ok(path, &json!({}))
}

/// The logprobs after a prompt that is long enough for the prefix cache.
pub fn answer(server: &Server) -> Value {
    server.complete(json!({ "prompt": vec![7; 40], "logprobs": 0, "max_tokens": 2 }))["logprobs"].take()
}

/// The same shapes as `checkpoint`, with other numbers in its head.
pub fn other_weights() -> TempDir {
    let folder = checkpoint_with("Llama", json!({ "mtp_num_hidden_layers": 1 }));
    std::fs::copy(checkpoint().path().join("config.json"), folder.path().join("config.json")).unwrap();
    folder
}

#[test]
fn these_routes_need_dev_mode() {
    let variables = [("VLLM_SERVER_DEV_MODE", "1"), ("VLLM_SOME_KEY", "hidden")];
    let (plain, dev) = (Server::tiny(""), Server::start(command(checkpoint().path(), "").envs(variables)));
    assert_eq!([&plain, &dev].map(|server| server.get("/is_sleeping").0), [404, 200]);
    assert_eq!(
        [&plain, &dev].map(|server| server.get("/openapi.json").1.contains("/wake_up")),
        [false, true]
    );
    assert!(
        dev.get("/server_info").1.contains("VLLM_SERVER_DEV_MODE")
            && !dev.get("/server_info").1.contains("hidden")
    );
    for (path, body, phrase) in [
        ("/scale_elastic_ep", json!({ "new_data_parallel_size": 2 }), "--enable-elastic-ep"),
        ("/init_weight_transfer_engine", json!({ "init_info": { "master_port": 1 } }), "NCCL"),
        ("/update_weights", json!({ "update_info": { "names": [] } }), "NCCL"),
        ("/start_draft_weight_update", json!({}), "A draft model keeps"),
        ("/collective_rpc", json!({ "method": "save_sharded_state" }), "save_sharded_state"),
        ("/sleep?level=3", json!({}), "level"),
    ] {
        assert_refused(&dev, path, &body, phrase);
    }
}

#[test]
fn a_request_waits_out_a_sleep_even_if_the_files_are_deleted() {
    let server = Server::in_dev_mode(checkpoint(), ANYWHERE);
    let expected = answer(&server);
    for (level, state) in [(1, "weights_offloaded"), (2, "discard_all")] {
        order(&server, &format!("/sleep?level={level}"));
        assert_eq!(server.metric("vllm:engine_sleep_state", state), 1.0);
        std::thread::scope(|scope| {
            let held = scope.spawn(|| answer(&server));
            server.wait_until_queued(1);
            assert_eq!(
                (&order(&server, "/wake_up?tags=weights")["status"], server.get("/health").0),
                (&json!("sleeping"), 200)
            );
            assert_eq!(order(&server, "/wake_up?tags=kv_cache")["status"], "awake");
            assert_eq!(held.join().unwrap(), expected);
        });
    }
    assert_eq!(server.metric("vllm:prefix_cache_hits_total", ""), 0.0);
}

#[test]
fn sleep_gives_the_memory_of_the_weights_back() {
    let sizes = json!({ "vocab_size": 50_000, "hidden_size": 1024, "head_dim": 16 });
    // The weights are 195 MiB as they are stored, and 149 where BF16 dot products take them compressed.
    let dot = sconce_ops::Bf16Dot::available().into_iter().find(|dot| dot.is_faster());
    let by_default = if dot.is_some_and(|dot| dot.gains_by_compression()) { 138 } else { 180 };
    for (dtype, least) in [("float32", 180), ("auto", by_default)] {
        let flags = format!("--load-format dummy --dtype {dtype} --hf-overrides {sizes}");
        let server = Server::in_dev_mode(checkpoint(), &flags);
        let (expected, awake) = (answer(&server), server.resident_mib());
        order(&server, "/sleep");
        assert!(awake - server.resident_mib() > least, "{awake} MiB, and then {}", server.resident_mib());
        order(&server, "/wake_up");
        assert_eq!(answer(&server), expected);
    }
}

#[test]
fn an_update_swaps_all_of_the_weights_or_none() {
    let (first, second) = (checkpoint(), other_weights());
    let (server, new) =
        (Server::in_dev_mode(&first, ANYWHERE), answer(&Server::in_dev_mode(&second, ANYWHERE)));
    let old = answer(&server);
    let naming = |folder: &TempDir| json!({ "update_info": { "weights_path": folder.path() } });
    assert_ne!(old, new);
    assert_refused(&server, "/update_weights", &naming(&second), "/start_weight_update first");

    let [cut, doomed] = [(); 2].map(|()| other_weights());
    let cut_off = |folder: &TempDir| std::fs::write(folder.path().join("shard-1.safetensors"), "").unwrap();
    cut_off(&cut);
    for (folder, phrase) in [
        (&cut, "damaged"),
        (&twins(Exporter::Fp8Blocks)[0], "has shape"),
        (&tempfile::tempdir().unwrap(), "neither"),
    ] {
        order(&server, "/start_weight_update");
        assert_refused(&server, "/update_weights", &naming(folder), phrase);
        assert_refused(&server, "/finish_weight_update", &json!({}), "Nothing has changed");
    }
    // It is damaged between the check and the swap.
    order(&server, "/start_weight_update");
    server.ok("/update_weights", &naming(&doomed));
    cut_off(&doomed);
    assert_refused(
        &server,
        "/finish_weight_update",
        &json!({ "weight_version": "2" }),
        "the old weights still serve",
    );
    assert_eq!(
        (answer(&server), server.get("/weight_info").1),
        (old.clone(), r#"{"weight_version":"default"}"#.into())
    );

    server.ok("/init_weight_transfer_engine", &json!({ "init_info": {} }));
    order(&server, "/start_weight_update");
    server.ok("/update_weights", &naming(&second));
    server.ok("/finish_weight_update", &json!({ "weight_version": "3" }));
    assert_eq!((answer(&server), server.get("/weight_info").1), (new, r#"{"weight_version":"3"}"#.into()));

    // A trainer writes over the files that serve.
    for file in std::fs::read_dir(first.path()).unwrap().flatten() {
        std::fs::copy(file.path(), second.path().join(file.file_name())).unwrap();
    }
    assert_refused(&server, "/sleep", &json!({}), "Use level 2");
    server.ok("/collective_rpc", &json!({ "method": "reload_weights" }));
    assert_eq!(answer(&server), old);
}

#[test]
fn a_server_that_is_left_without_whole_weights_exits() {
    let folders = [checkpoint(), other_weights()];
    let mut server = Server::in_dev_mode(&folders[0], "");
    order(&server, "/start_weight_update");
    server.ok("/update_weights", &json!({ "update_info": { "path": folders[1].path() } }));
    folders.iter().for_each(|folder| std::fs::write(folder.path().join("shard-1.safetensors"), "").unwrap());
    assert_eq!(server.post("/finish_weight_update", &json!({})).0, 500);
    server.logged("the old weights fail too");
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
}

#[test]
fn a_request_is_aborted_by_the_id_of_its_reply() {
    let server = Server::in_dev_mode(checkpoint(), "");
    order(&server, "/pause");
    let mut connection = server.begin(&text(json!({ "request_id": "x", "prompt": ["a", "b"] })));
    server.wait_until_queued(2);
    assert_eq!(server.ok("/abort_requests", &json!({ "request_ids": ["cmpl-x-0"] }))["aborted"], 1);
    order(&server, "/resume");
    let reply = read_until(&mut connection, "usage");
    assert!(reply.find(r#""abort""#).unwrap() < reply.find(r#""length""#).unwrap(), "{reply}");
    assert_eq!(server.metric("vllm:prompt_tokens_total", ""), 1.0);
}

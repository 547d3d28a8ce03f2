//! Serving on a GPU, real or simulated.

use sconce_models::testing::Exporter;
use serde_json::{Value, json};

use crate::harness::*;
use crate::quantized::{logprobs, mean_error, on_cpu, twins, wide_checkpoint};

/// Small, so that tests can share a card.
pub const ON_GPU: &str = "--device cuda --kv-cache-memory-bytes 4M --max-num-seqs 20";

/// Requests that between them reach every kernel, and the largest batch, prompt and report.
pub fn mixed_traffic(server: &Server) {
    let requests = [
        json!({}),
        json!({ "prompt": vec![7; 500], "prompt_logprobs": 3, "max_tokens": 3 }),
        json!({ "n": 25, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "max_tokens": 3 }),
        json!({ "repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": { "5": 3 }, "logprobs": 20 }),
        json!({ "allowed_token_ids": [3, 4], "min_tokens": 4, "temperature": 1 }),
    ];
    std::thread::scope(|scope| {
        for fields in requests {
            scope.spawn(|| assert_eq!(server.complete(fields)["finish_reason"], "length"));
        }
    });
}

#[test]
fn it_serves_what_the_cpu_does_with_graphs_and_without() {
    let request = json!({ "prompt": "The same on both", "logprobs": 1, "max_tokens": 6 });
    let logprobs =
        |choice: &Value| serde_json::from_value::<Vec<f64>>(choice["logprobs"]["token_logprobs"].clone());
    let (folder, expected) = (checkpoint(), Server::tiny("--dtype float32").complete(request.clone()));
    for (flags, mode) in [("", "FULL"), ("--enforce-eager", "NONE"), ("-O0 --no-async-scheduling", "NONE")] {
        let mut command =
            command(folder.path(), &format!("{ON_GPU} --dtype half --cudagraph-metrics {flags}"));
        let server = Server::start(command.env("VLLM_LOG_STATS_INTERVAL", "0.05"));
        let got = server.complete(request.clone());
        assert_eq!(got["text"], expected["text"], "{flags}");
        for (got, expected) in logprobs(&got).unwrap().into_iter().zip(logprobs(&expected).unwrap()) {
            assert!((got - expected).abs() < 0.02, "{flags}: {got} for {expected}");
        }
        assert!(server.logged("|               1 |").contains(mode), "{flags}");
        mixed_traffic(&server);
    }
}

#[test]
fn the_log_and_the_metrics_show_the_memory_plan() {
    let server = Server::tiny(&format!("{ON_GPU} --max-num-batched-tokens 64"));
    for phrase in [
        "in bfloat16",
        "steps of 64 tokens",
        "4.0 MiB of bfloat16 KV cache",
        "GPU KV cache size: 16384 tokens",
    ] {
        assert!(server.start_log.contains(phrase), "{}", server.start_log);
    }
    assert_eq!(server.metric("vllm:cache_config_info", "num_gpu_blocks=\"1024\""), 1.0);
}

#[test]
fn what_a_gpu_cannot_serve_is_refused_with_the_remedy() {
    let folder = checkpoint();
    for (flags, phrases) in [
        ("--dtype float32", ["float32", "--device cpu"]),
        ("--kv-cache-dtype float16", ["bfloat16", "change --dtype"]),
        ("--kv-cache-memory-bytes 9000G", ["is free", "Lower it to"]),
        ("--max-num-seqs 100000000 --max-num-batched-tokens 100000000", ["too many", "--max-num-seqs"]),
        ("--load-format dummy --hf-overrides.head_dim 20", ["multiple of 8", "--device cpu"]),
        ("--load-format dummy --hf-overrides.intermediate_size 100", ["multiple of 8", "--device cpu"]),
    ] {
        let message = refusal(&mut command(folder.path(), &format!("{ON_GPU} {flags}")));
        assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
    }
}

#[test]
fn quantized_checkpoints_give_the_numbers_of_their_twins() {
    for exporter in Exporter::all() {
        let [folder, twin] = twins(exporter);
        let flags = format!("{ON_GPU} --dtype half --kv-cache-dtype float16 --linear-backend marlin");
        let got = logprobs(&Server::start(&mut command(folder.path(), &flags)));
        let error = mean_error(&got, &on_cpu(&twin, "--dtype float32"));
        assert!(error < 0.01, "{exporter:?}: {error}");
    }
}

#[test]
fn quantizing_on_load_and_an_fp8_cache_agree_with_the_cpu() {
    let (folder, narrow) = (wide_checkpoint(), "-q fp8 --kv-cache-dtype fp8");
    let server = Server::start(&mut command(
        folder.path(),
        &format!("{ON_GPU} --dtype half --linear-backend marlin {narrow}"),
    ));
    let (got, expected, exact) =
        (logprobs(&server), on_cpu(&folder, narrow), on_cpu(&folder, "--dtype float32"));
    // A key that F16 tips over to the next FP8 number is off by all of that step.
    assert!(mean_error(&got, &expected) < mean_error(&exact, &expected) / 2.0);
    mixed_traffic(&server);
}

#[test]
fn offloading_changes_no_result() {
    let [folder, _] = twins(Exporter::ModelOptMixed);
    let start = |gib: f64| {
        Server::start(&mut command(
            folder.path(),
            &format!("{ON_GPU} --linear-backend marlin --cpu-offload-gb {gib}"),
        ))
    };
    let expected = logprobs(&start(0.0));
    // Part of the embedding, some of the layers, and everything.
    for gib in [4e-5, 2e-4, 1.0] {
        assert!(mean_error(&logprobs(&start(gib)), &expected) < 0.02, "{gib}");
    }
}

#[test]
fn gemma_is_not_served_in_a_type_that_it_overflows() {
    let message = refusal(&mut command(checkpoint_of("Gemma3").path(), &format!("{ON_GPU} --dtype float16")));
    assert!(message.contains("Pass bfloat16"), "{message}");
}

#[test]
fn with_no_gpu_in_sight_it_says_so_and_serves_on_the_cpu() {
    let server = Server::start(command(checkpoint().path(), "--device auto").env("CUDA_VISIBLE_DEVICES", ""));
    assert!(server.start_log.contains("shows no GPU"), "{}", server.start_log);
    assert_eq!(server.complete(json!({}))["finish_reason"], "length");
}

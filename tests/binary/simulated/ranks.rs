//! Several simulated cards, with the stand-in for NCCL.

use std::path::Path;
use std::process::Command;

use sconce_models::testing::{EagleLayout, Exporter, IntExporter, quantize, write_adapter, write_eagle3};
use serde_json::{Value, json};

use super::Traced;
use crate::control::answer;
use crate::drafts::MTP;
use crate::gpu::{ON_GPU, mixed_traffic};
use crate::harness::*;
use crate::parallel::{divisible, texts};
use crate::quantized::{logprobs, mean_error, on_cpu};

const SMALL: &str = "--max-num-seqs 2 --max-num-batched-tokens 64";

fn on_cards(folder: &Path, cards: usize, flags: &str) -> Command {
    let mut command = command(folder, &format!("{ON_GPU} {flags}"));
    command.env("GPU_SIM_DEVICES", cards.to_string());
    command
}

#[test]
fn several_cards_give_the_numbers_of_the_cpu() {
    for (family, exporter, flags) in [
        ("Llama", None, "-tp 4"),
        ("Qwen3_5Moe", None, "-tp 2 -ep --enforce-eager"),
        ("Qwen2", Some(Exporter::Int(IntExporter::GptqReordered)), "-tp 2"),
    ] {
        let folder = divisible(family, json!({}));
        exporter.inspect(|&exporter| {
            quantize(folder.path(), tempfile::tempdir().unwrap().path(), exporter).unwrap()
        });
        let server = Server::start(&mut on_cards(folder.path(), 4, &format!("{SMALL} --dtype half {flags}")));
        let reference = Server::start(&mut command(folder.path(), "--dtype float32"));
        let error = mean_error(&logprobs(&server), &on_cpu(&folder, "--dtype float32"));
        assert!(error < 0.01, "{family}: {error}");
        // Without logprobs, only each rank's best logit is gathered.
        let [partial, whole] = [None, Some(0)].map(|logprobs| {
            server.complete(json!({ "prompt": [1], "logprobs": logprobs, "return_token_ids": true }))
        });
        assert_eq!(partial["token_ids"], whole["token_ids"], "{family}");
        let prompt = [&[json!(1)], &whole["token_ids"].as_array().unwrap()[..]].concat();
        let scored =
            reference.complete(json!({ "prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0 }));
        let score = |choice: &Value, at: usize| choice["logprobs"]["token_logprobs"][at].as_f64().unwrap();
        assert!(
            (0..8).all(|at| (score(&whole, at) - score(&scored, at + 1)).abs() < 0.03),
            "{family}: {whole} {scored}"
        );
    }
}

#[test]
fn drafters_and_adapters_change_nothing_on_two_cards() {
    let folder = divisible("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }));
    write_adapter(&folder.path().join("lora"), divisible("Qwen3_5", json!({})).path(), 1, 4, &["_proj"])
        .unwrap();
    write_eagle3(&folder.path().join("head"), folder.path(), EagleLayout::Speculators).unwrap();
    let (small, path) = (
        divisible("Llama", json!({ "mtp_num_hidden_layers": 1, "num_hidden_layers": 1 })),
        folder.path().display(),
    );
    let replies = |flags: &str| {
        let flags =
            format!("{SMALL} -tp 2 --dtype half --enable-lora --lora-modules tuned={path}/lora {flags}");
        let mut traced = Traced::start(on_cards(folder.path(), 2, &flags).env("VLLM_BATCH_INVARIANT", "1"));
        traced.calls();
        let replies = texts(&traced.server, Some("tuned"));
        assert!(traced.calls().with("cuGraphLaunch").len() > 10, "{flags}");
        replies
    };
    let expected = replies("");
    let model = format!("--spec-model {} --spec-tokens 2 -sc.back_off false", small.path().display());
    for flags in [MTP, "-sc.subfolder head -sc.back_off false", &model] {
        assert_eq!(replies(flags), expected, "{flags}");
    }
}

#[test]
fn a_decode_step_is_one_graph_with_two_all_reduces_a_layer_and_each_rank_reads_its_share() {
    let sizes = json!({ "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 2048, "vocab_size": 2048 });
    let (folder, logs) = (divisible("Llama", sizes), tempfile::tempdir().unwrap());
    let step = |ranks: usize| {
        let census =
            |rank| logs.path().join(if rank == 0 { "census".into() } else { format!("census.{rank}") });
        let mut command = on_cards(
            folder.path(),
            ranks,
            &format!("-tp {ranks} --max-num-seqs 1 --max-num-batched-tokens 1"),
        );
        let mut traced = Traced::start(command.env("GPU_SIM_CENSUS", census(0)));
        traced.calls();
        (0..ranks).for_each(|rank| std::fs::write(census(rank), "").unwrap());
        traced.server.complete(json!({ "prompt": [7], "max_tokens": 1 }));
        let calls = traced.calls();
        assert_eq!(
            [calls.with("cuGraphLaunch").len(), calls.with("cuLaunchKernel").len(), calls.with("nccl").len()],
            [1, 0, 0]
        );
        Vec::from_iter((0..ranks).map(|rank| std::fs::read_to_string(census(rank)).unwrap()))
    };
    let read = |census: &String| {
        census
            .split_whitespace()
            .filter_map(|count| count.strip_prefix("read=")?.parse::<f64>().ok())
            .sum::<f64>()
    };
    let whole = read(&step(1)[0]);
    for ranks in [2, 4] {
        for census in step(ranks) {
            let share = read(&census) * ranks as f64 / whole;
            println!("{ranks} ranks: {share:.4} of an even share");
            assert!((1.0..1.03).contains(&share), "{share}: {census}");
            // One more sums the embedding's parts. Of the logits, only each rank's best is gathered.
            let collectives = Vec::from_iter(census.lines().filter(|line| line.starts_with("nccl")));
            let gathered = format!("ncclAllGather read=16 written={}", 16 * ranks);
            assert_eq!(
                collectives,
                [&["ncclAllReduce read=1024 written=1024"; 1 + 2 * 2][..], &[&gathered]].concat()
            );
        }
    }
}

#[test]
fn replicas_of_two_cards_serve_sleep_and_scale() {
    let folder = divisible("Llama", json!({}));
    let flags = "-tp 2 --max-num-batched-tokens 64 --device-ids 3,1,0,2 --enable-elastic-ep --kv-offloading-size 0.01";
    let server = Server::start(on_cards(folder.path(), 4, flags).env("VLLM_SERVER_DEV_MODE", "1"));
    let expected = answer(&server);
    server.ok("/scale_elastic_ep", &json!({ "new_data_parallel_size": 2 }));
    mixed_traffic(&server);
    assert!(server.metric("vllm:request_success_total", "engine=\"1\"") > 0.0);
    assert_refused(&server, "/scale_elastic_ep", &json!({ "new_data_parallel_size": 3 }), "1 to 2");
    server.ok("/scale_elastic_ep", &json!({ "new_data_parallel_size": 1 }));
    ["/sleep", "/wake_up"].iter().for_each(|path| drop(server.ok(path, &json!({}))));
    assert_eq!(answer(&server), expected);
}

#[test]
fn a_rank_that_fails_or_hangs_ends_its_requests_and_the_server() {
    for (fault, logged) in [("GPU_SIM_FAULTING", "rank 1: "), ("GPU_SIM_HANGING", "has made no progress")] {
        let folder = divisible("Llama", json!({}));
        let switch = folder.path().join("switch");
        let mut command = on_cards(folder.path(), 2, &format!("{SMALL} -tp 2"));
        let mut server = Server::start(
            command
                .env(fault, "")
                .env("GPU_SIM_SWITCH", &switch)
                .env("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "2"),
        );
        std::fs::write(switch, "").unwrap();
        let (status, reply) = server.post(TEXT, &text(json!({})));
        assert!(status >= 500 && server.get("/health").0 == 503, "{fault}: {reply}");
        assert!(server.logged("The engine has stopped").contains(logged), "{fault}");
        assert_eq!(server.process.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn cards_that_cannot_work_together_are_refused_with_the_remedy() {
    let folder = divisible("Llama", json!({}));
    for ((name, value), phrases) in [
        (("GPU_SIM_DEVICES", "1"), ["need 2 GPUs, and there are 1", "CUDA_VISIBLE_DEVICES"]),
        (("GPU_SIM_NCCL_VERSION", "21803"), ["only 2.18.3", "pip install nvidia-nccl-cu"]),
        (("GPU_SIM_BROKEN", "ncclAllReduce"), ["wrong numbers on cuda:1", "NCCL_P2P_DISABLE"]),
        (("GPU_SIM_HANGING", ""), ["has not answered within 1s", "NCCL_DEBUG"]),
    ] {
        let timeout = if name == "GPU_SIM_HANGING" { "--distributed-timeout-seconds 1" } else { "" };
        let message = refusal(on_cards(folder.path(), 2, &format!("-tp 2 {timeout}")).env(name, value));
        assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
    }
    assert!(
        refusal(on_cards(folder.path(), 4, "-tp 4").env("VLLM_BATCH_INVARIANT", "1")).contains("NCCL_ALGO")
    );
}

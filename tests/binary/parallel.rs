//! Tensor and expert parallelism on the CPU, against one rank.

use sconce_models::testing::{EagleLayout, Exporter, quantize, write_adapter, write_eagle3};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::drafts::MTP;
use crate::harness::*;
use crate::quantized::{mean_error, on_cpu};

/// A checkpoint with sizes that 4 ranks divide, in whole blocks of scales for 2. Its 2 KV heads are then copied.
pub fn divisible(family: &str, changes: Value) -> TempDir {
    let sizes = json!({
        "hidden_size": 128, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 256, "vocab_size": 500,
        "linear_num_key_heads": 4,
    });
    checkpoint_with(family, merged(sizes, changes))
}

/// A greedy completion without logprobs, which takes only each rank's best logit, and a sampled one, which takes all.
pub fn texts(server: &Server, model: Option<&str>) -> [Value; 2] {
    [json!({}), json!({ "temperature": 1, "seed": 3, "repetition_penalty": 1.3 })].map(|fields| {
        server.complete(merged(json!({ "model": model, "max_tokens": 20, "return_token_ids": true }), fields))
    })
}

fn assert_like_one_rank(folder: &TempDir, flags: &str, splits: &[&str]) {
    let start = |split: &str| Server::on(folder, &format!("--dtype float32 {flags} {split}"));
    let model = flags.contains("--enable-lora").then_some("tuned");
    let results = |server: Server| (crate::quantized::logprobs(&server), texts(&server, model));
    let expected = results(start(""));
    for split in splits {
        let got = results(start(split));
        assert!(
            mean_error(&got.0, &expected.0) < 2e-5,
            "{flags} {split}: {}",
            mean_error(&got.0, &expected.0)
        );
        assert_eq!(got.1, expected.1, "{flags} {split}");
    }
}

#[test]
fn every_family_gives_the_same_on_2_and_4_ranks() {
    for family in ["Llama", "Qwen2", "Qwen3", "Phi3", "Gemma3", "Gemma4", "Qwen3_5"] {
        assert_like_one_rank(&divisible(family, json!({})), "", &["-tp 2", "-tp 4"]);
    }
}

#[test]
fn experts_give_the_same_cut_and_whole() {
    for family in ["Qwen3Moe", "Mixtral", "GptOss", "Qwen3_5Moe"] {
        let splits = ["-tp 2", "-tp 4 -ep", "-tp 2 -ep --expert-placement-strategy round_robin"];
        assert_like_one_rank(&divisible(family, json!({ "moe_intermediate_size": 64 })), "", &splits);
    }
}

#[test]
fn every_quantized_layout_gives_the_numbers_of_its_twin() {
    for exporter in Exporter::all() {
        let (folder, twin) = (divisible("Qwen2", json!({ "head_dim": 128 })), tempfile::tempdir().unwrap());
        quantize(folder.path(), twin.path(), exporter).unwrap();
        let error = mean_error(&on_cpu(&folder, "--dtype float32 -tp 2"), &on_cpu(&twin, "--dtype float32"));
        assert!(error < 2e-5, "{exporter:?}: {error}");
    }
}

#[test]
fn adapters_and_every_drafter_are_split_too() {
    let folder = divisible("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }));
    write_adapter(&folder.path().join("lora"), divisible("Qwen3_5", json!({})).path(), 1, 4, &["_proj"])
        .unwrap();
    write_eagle3(&folder.path().join("head"), folder.path(), EagleLayout::Speculators).unwrap();
    let path = folder.path().display();
    for flags in [
        MTP,
        &format!("--enable-lora --lora-modules tuned={path}/lora"),
        "-sc.subfolder head -sc.back_off false",
        &format!("--spec-model {path} --spec-method draft_model --spec-tokens 2 -sc.back_off false"),
    ] {
        let split =
            if flags.contains("draft_model") { "-tp 4 -sc.draft_tensor_parallel_size 4" } else { "-tp 4" };
        assert_like_one_rank(&folder, flags, &[split]);
    }
}

#[test]
fn a_size_that_would_split_a_head_or_a_block_is_refused_with_those_that_work() {
    let folder = divisible("Qwen2", json!({ "head_dim": 128 }));
    assert!(
        refusal(&mut command(folder.path(), "-tp 3"))
            .contains("4 attention heads. The sizes that work are 1, 2, 4\n")
    );
    quantize(folder.path(), tempfile::tempdir().unwrap().path(), Exporter::Fp8Blocks).unwrap();
    let message = refusal(&mut command(folder.path(), "-tp 4"));
    assert!(
        message.contains("blocks of 128") && message.contains("The sizes that work are 1, 2\n"),
        "{message}"
    );
}

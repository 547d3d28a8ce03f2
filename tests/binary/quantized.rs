//! Each exporter's checkpoints against their twins, which have the same weights in F32.

use sconce_models::testing::{Exporter, IntExporter, edit_tensors, quantize};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::*;

/// A checkpoint whose sizes are whole blocks of scales, so that every kernel takes it.
pub fn wide_checkpoint() -> TempDir {
    checkpoint_with("Qwen2", json!({ "hidden_size": 128, "intermediate_size": 384, "head_dim": 64 }))
}

/// A quantized checkpoint, and its twin.
pub fn twins(exporter: Exporter) -> [TempDir; 2] {
    let folders = [wide_checkpoint(), tempfile::tempdir().unwrap()];
    quantize(folders[0].path(), folders[1].path(), exporter).unwrap();
    folders
}

/// The logprobs of a prompt that is long enough for the products of many rows.
pub fn logprobs(server: &Server) -> Vec<f64> {
    let prompt: Vec<u32> = (0..100).map(|at| at * at % 251).collect();
    let choice = server.complete(json!({ "prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0 }));
    choice["logprobs"]["token_logprobs"].as_array().unwrap()[1..]
        .iter()
        .map(|score| score.as_f64().unwrap())
        .collect()
}

pub fn on_cpu(folder: &TempDir, flags: &str) -> Vec<f64> {
    logprobs(&Server::on(folder, flags))
}

pub fn mean_error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!((got.len(), expected.len()), (99, 99));
    got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()).sum::<f64>() / 99.0
}

#[test]
fn every_layout_gives_the_numbers_of_its_twin() {
    for exporter in Exporter::all() {
        let [got, expected] = twins(exporter).map(|folder| on_cpu(&folder, "--dtype float32"));
        assert!(mean_error(&got, &expected) < 2e-5, "{exporter:?}: {}", mean_error(&got, &expected));
    }
}

#[test]
fn an_early_export_s_settings_are_found_in_their_own_file() {
    for (exporter, flag, file, settings) in [
        (
            IntExporter::Gptq,
            "gptq",
            "quantize_config.json",
            json!({ "bits": 4, "group_size": 64, "sym": false }),
        ),
        (
            IntExporter::Awq,
            "awq",
            "quant_config.json",
            json!({ "w_bit": 4, "q_group_size": 32, "zero_point": true }),
        ),
    ] {
        let [folder, twin] = twins(Exporter::Int(exporter));
        let expected = on_cpu(&folder, "");
        std::fs::copy(twin.path().join("config.json"), folder.path().join("config.json")).unwrap();
        std::fs::write(folder.path().join(file), settings.to_string()).unwrap();
        assert_eq!(on_cpu(&folder, &format!("--quantization {flag}")), expected);
    }
}

#[test]
fn quantizing_on_load_and_an_fp8_cache_each_cost_a_little_accuracy() {
    let folder = wide_checkpoint();
    let exact = on_cpu(&folder, "--dtype float32");
    for flags in ["--dtype float32 -q fp8", "--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3"] {
        let error = mean_error(&on_cpu(&folder, flags), &exact);
        assert!((0.02..0.4).contains(&error), "{flags}: {error}");
    }
    let weights = |flags| {
        let log = Server::on(&folder, flags).start_log.clone();
        log.split("ForCausalLM: ").nth(1).unwrap().split(' ').next().unwrap().to_owned()
    };
    assert_eq!(["", "--quantization fp8"].map(weights), ["1.2", "0.7"]);
}

#[test]
fn a_checkpoint_that_was_made_for_an_fp8_cache_gets_one_unless_told_otherwise() {
    let [folder, _] = twins(Exporter::ModelOptMixed);
    for (flags, dtype) in [("", "fp8"), ("--kv-cache-dtype bfloat16 -q modelopt", "bfloat16")] {
        let server = Server::on(&folder, flags);
        server.assert_cache_dtype(dtype);
    }
}

#[test]
fn an_fp8_cache_whose_scales_are_missing_is_only_for_those_who_ask() {
    let [folder, _] = twins(Exporter::ModelOptMixed);
    edit_tensors(folder.path(), |tensors| {
        tensors.retain(|name, _| !name.ends_with("1.self_attn.v_proj.v_scale"))
    })
    .unwrap();
    for (flags, dtype, phrase) in
        [("", "bfloat16", "not the cache's default"), ("--kv-cache-dtype fp8", "fp8", "takes 1")]
    {
        let server = Server::on(&folder, flags);
        server.assert_cache_dtype(dtype);
        assert!(server.start_log.contains(phrase) && server.start_log.contains("layers.1.self_attn.v_scale"));
    }
}

#[test]
fn any_other_scheme_is_refused_by_name() {
    let folder = checkpoint();
    let group = |weights| json!({ "quant_method": "compressed-tensors", "config_groups": { "0": { "format": "pack-quantized", "weights": weights } } });
    for (settings, phrase) in [
        (json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
        (json!({ "quant_method": "gptq", "bits": 3, "group_size": 128 }), "3 bits"),
        (json!({ "quant_method": "gptq", "bits": 4, "group_size": 48 }), "group_size of 48"),
        (json!({ "quant_method": "gptq", "checkpoint_format": "marlin" }), "marlin"),
        (json!({ "quant_method": "awq", "version": "gemv" }), "gemv"),
        (json!({ "quant_method": "auto-round", "bits": 4, "data_type": "mx_fp" }), "mx_fp"),
        (json!({ "quant_method": "fp8", "fmt": "e5m2" }), "e5m2"),
        (json!({ "quant_method": "fp8", "weight_block_size": [1, 32] }), "[1,32]"),
        (json!({ "quant_method": "modelopt", "quant_algo": "NVFP4_AWQ" }), "NVFP4_AWQ"),
        (
            group(json!({ "type": "int", "num_bits": 2, "strategy": "group" })),
            "pack-quantized, with 2-bit int",
        ),
        (group(json!({ "type": "float", "num_bits": 4, "group_size": 32 })), "4-bit float"),
        (
            json!({ "quant_method": "compressed-tensors", "transform_config": { "groups": 1 } }),
            "transform_config",
        ),
    ] {
        let message = refusal(
            command(folder.path(), "--hf-overrides")
                .arg(json!({ "quantization_config": settings }).to_string()),
        );
        assert!(message.contains(phrase) && message.contains("NVFP4 one"), "{message}");
    }
    for (flags, phrase) in [
        ("-q gguf", "gguf"),
        ("-q awq_marlin", "not quantized"),
        ("-q modelopt", "not quantized"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e5m2"),
    ] {
        assert!(refusal(&mut command(folder.path(), flags)).contains(phrase), "{flags}");
    }
}

#[test]
fn settings_that_the_tensors_or_a_wide_cache_make_moot_do_not_stop_a_start() {
    let [folder, _] = twins(Exporter::CompressedChannel);
    let start = |settings: serde_json::Value, flags: &str| {
        let mut command = command(folder.path(), &format!("{flags} --hf-overrides"));
        command.arg(json!({ "quantization_config": settings }).to_string());
        command
    };
    let by_head = json!({ "kv_cache_scheme": { "type": "float", "num_bits": 8, "strategy": "attn_head" } });
    let message = refusal(&mut start(by_head.clone(), ""));
    assert!(message.contains("attn_head") && message.contains("--kv-cache-dtype bfloat16"), "{message}");
    for (settings, flags, dtype) in [
        (by_head, "--kv-cache-dtype bfloat16", "bfloat16"),
        (json!({ "kv_cache_scheme": "static" }), "--kv-cache-dtype fp8", "fp8"),
        (json!({ "ignore": ["re:^(?!.*proj).*"] }), "", "bfloat16"),
    ] {
        let server = Server::start(&mut start(settings, flags));
        server.assert_cache_dtype(dtype);
    }
}

#[test]
fn what_is_cheap_to_check_is_refused_before_the_shards_are_fetched() {
    let [folder, _] = twins(Exporter::Fp8Blocks);
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    for (flags, phrase) in
        [("--max-model-len 1K", "512 tokens"), ("--chat-template {%if", "syntax"), ("", "neither")]
    {
        assert!(refusal(&mut command(folder.path(), flags)).contains(phrase), "{flags}");
    }
}

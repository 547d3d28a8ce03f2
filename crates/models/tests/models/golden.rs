//! Every family against the logprobs that transformers gives for the same seeded checkpoint.
//! `scripts/golden.py` makes `golden.json`.

use sconce_models::testing::{Exporter, quantize, with_tower};

use super::*;
use crate::images::pictured;

struct Case {
    name: &'static str,
    folder: TempDir,
    /// For transformers, if the checkpoint is quantized: the same weights, dequantized.
    twin: Option<TempDir>,
    request: RequestSpec,
}

fn cases() -> Vec<Case> {
    let text = || spec(random_tokens(3, 40), 1, Sampling::default());
    let plain = |name, family, changes| Case {
        name,
        folder: checkpoint(family, changes),
        twin: None,
        request: text(),
    };
    let quantized = |name, exporter| {
        let (case, twin) = (
            plain(name, "Qwen3_5", json!({ "hidden_size": 128, "intermediate_size": 256 })),
            tempfile::tempdir().unwrap(),
        );
        quantize(case.folder.path(), twin.path(), exporter).unwrap();
        Case { twin: Some(twin), ..case }
    };
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128 });
    vec![
        plain("llama", "Llama", json!({ "attention_bias": true })),
        plain("mistral", "Mistral", json!({ "sliding_window": 20 })),
        plain("qwen2", "Qwen2", json!({ "rope_scaling": yarn })),
        plain("qwen3", "Qwen3", json!({ "tie_word_embeddings": true })),
        plain("gemma3", "Gemma3", json!({})),
        plain("qwen3.5", "Qwen3_5", json!({})),
        Case {
            request: pictured(1, &[(2, 3), (2, 1)], 1),
            ..plain("qwen3.5-images", "Qwen3_5", with_tower())
        },
        quantized("qwen3.5-fp8", Exporter::Fp8Blocks),
        quantized("qwen3.5-nvfp4", Exporter::CompressedNvfp4),
    ]
}

#[test]
fn every_family_gives_the_logprobs_of_transformers() {
    let golden: Value = include_str!("golden.json").parse().unwrap();
    for Case { name, folder, request, .. } in cases() {
        let (mut model, shards) = open(folder.path(), options(CONFIG)).unwrap();
        model.inspect(&shards).unwrap();
        let engine = start(model.load(&shards, cpu(2), Precision::F32, 200).unwrap(), CONFIG);
        let scores =
            generate(&engine, &[RequestSpec { prompt_logprobs: Some(0), ..request }]).remove(0).prompt_scores;
        let expected = golden[name].as_array().expect(name);
        assert_eq!(scores.len(), expected.len(), "{name}");
        for (index, (got, expected)) in scores.iter().zip(expected).enumerate() {
            let error = (f64::from(got.logprob) - expected.as_f64().unwrap()).abs();
            assert!(error < 5e-4, "{name} is off by {error} at token {index}");
        }
    }
}

#[test]
#[ignore = "only scripts/golden.py needs it"]
fn write_cases() {
    let Some(target) = std::env::var_os("SCONCE_GOLDEN_CASES") else { return };
    for Case { name, folder, twin, request } in cases() {
        let images =
            request.images.iter().map(|image| json!({ "grid": image.grid(), "pixels": image.pixels() }));
        let (source, input) = (
            twin.unwrap_or(folder),
            json!({ "tokens": request.prompts[0], "images": Value::from_iter(images) }),
        );
        std::fs::write(source.path().join("input.json"), input.to_string()).unwrap();
        std::fs::rename(source.keep(), Path::new(&target).join(name)).unwrap();
    }
}

//! Every family against the logprobs or pooled states that transformers gives for the same seeded checkpoint.
//! `scripts/golden.py` makes `golden.json`.

use sconce_models::testing::{Exporter, quantize, seeing, with_tower};

use super::*;
use crate::images::{pictured, pictured_for};
use crate::pooling::pooled;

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
    // With these original lengths, transformers takes the same list for the prompt as the server does for all.
    let long_rope = |original: usize| {
        json!({
            "partial_rotary_factor": 0.75, "original_max_position_embeddings": original, "max_position_embeddings": 1600,
            "rope_scaling": { "type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.5, 1.7, 2.0], "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 9.0] },
        })
    };
    let few_heads = json!({
        "linear_num_key_heads": 1, "linear_num_value_heads": 3, "head_dim": 32,
    });
    let sees = |name, family, frames, grids: &[_]| Case {
        request: pictured_for(family, frames, 1, grids, 1),
        ..plain(name, family, seeing(family))
    };
    let pools = |name, family, class: &str, kind| {
        let changes = json!({ "architectures": [format!("{family}{class}")], "num_labels": 3 });
        // No id is RoBERTa's pad token.
        let prompt = random_tokens(3, 40).into_iter().map(|id| id.max(2)).collect();
        Case {
            request: pooled(vec![prompt], kind, (family == "Bert").then_some(15)),
            ..plain(name, family, changes)
        }
    };
    vec![
        pools("bert", "Bert", "Model", PoolingType::Mean),
        pools("bert-classifier", "Bert", "ForSequenceClassification", PoolingType::Cls),
        pools("bert-tokens", "Bert", "ForTokenClassification", PoolingType::All),
        pools("xlm-roberta", "XLMRoberta", "Model", PoolingType::Mean),
        pools("xlm-roberta-classifier", "XLMRoberta", "ForSequenceClassification", PoolingType::Cls),
        pools("qwen3-classifier", "Qwen3", "ForSequenceClassification", PoolingType::Last),
        plain("gemma4", "Gemma4", json!({})),
        plain("gemma4-e", "Gemma4", gemma4_e()),
        plain("gemma4-moe", "Gemma4", json!({ "enable_moe_block": true })),
        plain("gpt-oss", "GptOss", json!({})),
        plain("gpt-oss-mxfp4", "GptOss", mxfp4()),
        sees("gemma3-images", "Gemma3", 1, &[(3, 3), (3, 3)]),
        sees("gemma4-images", "Gemma4", 1, &[(5, 6), (2, 1)]),
        sees("qwen3-vl", "Qwen3VL", 1, &[(2, 3), (2, 1)]),
        sees("qwen3-vl-moe", "Qwen3VLMoe", 1, &[(2, 3)]),
        sees("qwen3-vl-video", "Qwen3VL", 2, &[(2, 3), (2, 3)]),
        sees("qwen3.5-video", "Qwen3_5", 2, &[(3, 2), (3, 2)]),
        plain("phi3", "Phi3", json!({ "sliding_window": 20 })),
        plain("phi3-long-factors", "Phi3", long_rope(32)),
        plain("phi3-short-factors", "Phi3", long_rope(LIMITS.max_model_len)),
        plain("qwen3-moe", "Qwen3Moe", json!({})),
        plain("qwen3-moe-mixed", "Qwen3Moe", json!({ "norm_topk_prob": false, "mlp_only_layers": [0] })),
        plain("qwen3.5-moe", "Qwen3_5Moe", json!({})),
        plain("mixtral", "Mixtral", json!({ "sliding_window": 20, "rope_theta": null })),
        plain("qwen3.5-three-heads", "Qwen3_5", few_heads),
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

/// In the last layer, this token's second and third experts have logits 0.0003 apart, which 16 bits cannot tell apart.
#[cfg(feature = "cuda")]
pub const NEAR_TIE: (&str, usize) = ("qwen3-moe-mixed", 19);

/// `serve` starts an engine for a checkpoint. The `undecided` token of a case may go to either of two experts.
pub fn check(limit: f64, undecided: Option<(&str, usize)>, serve: impl Fn(&Path) -> Engine) {
    let golden: Value = include_str!("golden.json").parse().unwrap();
    for Case { name, folder, request, .. } in cases() {
        let request = RequestSpec { prompt_logprobs: Some(0), ..request };
        let reply = generate(&serve(folder.path()), &[request]).remove(0);
        let scores = Vec::from_iter(
            reply.prompt_scores.iter().map(|score| score.logprob).chain(reply.pooled.concat()),
        );
        let expected = golden[name].as_array().expect(name);
        assert_eq!(scores.len(), expected.len(), "{name}");
        for (index, (got, expected)) in scores.iter().zip(expected).enumerate() {
            let error = (f64::from(*got) - expected.as_f64().unwrap()).abs();
            assert!(
                error < limit || undecided == Some((name, index)),
                "{name} is off by {error} at token {index}"
            );
        }
    }
}

#[test]
fn every_family_gives_the_logprobs_of_transformers() {
    check(5e-4, None, |folder| {
        start(load_with(folder, options(CONFIG), cpu(2), (Precision::F32, 200)).unwrap(), CONFIG)
    });
}

#[test]
#[ignore = "only scripts/golden.py needs it"]
fn write_cases() {
    let Some(target) = std::env::var_os("SCONCE_GOLDEN_CASES") else { return };
    for Case { name, folder, twin, request } in cases() {
        let images =
            request.images.iter().map(|image| json!({ "grid": image.grid(), "pixels": image.payload() }));
        let (source, input) = (
            twin.unwrap_or(folder),
            json!({ "tokens": request.prompts[0], "images": Value::from_iter(images), "second_segment": request.pooling.as_ref().map(|pooling| pooling.second_segments[0].unwrap_or(usize::MAX)) }),
        );
        std::fs::write(source.path().join("input.json"), input.to_string()).unwrap();
        std::fs::rename(source.keep(), Path::new(&target).join(name)).unwrap();
    }
}

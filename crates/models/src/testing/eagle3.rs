//! A random EAGLE-3 head for a tiny checkpoint.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use serde_json::json;

use crate::read_json;

const DRAFT_VOCABULARY: usize = 128;
const HEAD_DIM: usize = 32;
const INTERMEDIATE: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EagleLayout {
    /// As its authors export it: a `midlayer`, and no embedding.
    Original,
    /// As the speculators library does.
    Speculators,
}

pub fn write_eagle3(folder: &Path, model: &Path, layout: EagleLayout) -> Result<()> {
    let sizes = read_json(&model.join("config.json"))?;
    let size = |key: &str| sizes[key].as_u64().map(|size| size as usize).context("the config lacks a size");
    let (hidden, vocabulary) = (size("hidden_size")?, size("vocab_size")?);
    let mut config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden,
        "intermediate_size": INTERMEDIATE, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": HEAD_DIM, "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 800.0, "max_position_embeddings": 512,
    });
    let mut shapes = vec![
        ("fc".to_owned(), vec![hidden, 3 * hidden]),
        ("norm".into(), vec![hidden]),
        ("lm_head".into(), vec![DRAFT_VOCABULARY, hidden]),
    ];
    if layout == EagleLayout::Speculators {
        config = json!({
            "architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", "transformer_layer_config": config,
            "speculators_config": { "proposal_methods": [{ "speculative_tokens": 3 }] }, "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        });
        shapes.push(("embed_tokens".into(), vec![vocabulary, hidden]));
    }
    config["draft_vocab_size"] = DRAFT_VOCABULARY.into();
    let layer = if layout == EagleLayout::Original { "midlayer" } else { "layers.0" };
    shapes.extend(
        [
            ("input_layernorm", vec![hidden]),
            ("hidden_norm", vec![hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![4 * HEAD_DIM, 2 * hidden]),
            ("self_attn.k_proj", vec![2 * HEAD_DIM, 2 * hidden]),
            ("self_attn.v_proj", vec![2 * HEAD_DIM, 2 * hidden]),
            ("self_attn.o_proj", vec![hidden, 4 * HEAD_DIM]),
            ("mlp.gate_proj", vec![INTERMEDIATE, hidden]),
            ("mlp.up_proj", vec![INTERMEDIATE, hidden]),
            ("mlp.down_proj", vec![hidden, INTERMEDIATE]),
        ]
        .map(|(name, shape)| (format!("{layer}.{name}"), shape)),
    );
    let (mut rng, mut tensors) = (fastrand::Rng::with_seed(11), HashMap::new());
    for (name, shape) in shapes {
        let (mean, spread) =
            if let [_, inputs] = shape[..] { (0.0, 5.0 / (inputs as f32).sqrt()) } else { (1.0, 1.0) };
        let numbers = Vec::from_iter((0..shape.iter().product()).map(|_| mean + (rng.f32() - 0.5) * spread));
        tensors
            .insert(name + ".weight", Tensor::from_vec(numbers, shape, &Device::Cpu)?.to_dtype(DType::BF16)?);
    }
    // Row i is token 2i + 1.
    tensors.insert("d2t".into(), Tensor::arange(1, DRAFT_VOCABULARY as i64 + 1, &Device::Cpu)?);
    tensors.insert(
        "t2d".into(),
        Tensor::from_iter(
            (0..vocabulary).map(|id| u8::from(id % 2 == 1 && id < 2 * DRAFT_VOCABULARY)),
            &Device::Cpu,
        )?,
    );
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join("config.json"), config.to_string())?;
    super::save_tensors(folder, &tensors)
}

//! Tiny random checkpoints in the real layouts, for tests.

mod adapter;
mod eagle3;
mod integers;
mod quantized;
mod release;
mod tensors;
mod tower;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use serde_json::{Map, Value, json};

pub use self::adapter::{merge_adapter, write_adapter};
pub use self::eagle3::{EagleLayout, write_eagle3};
pub use self::integers::IntExporter;
pub use self::quantized::{Exporter, quantize};
pub use self::release::write_release;
pub use self::tower::{IMAGE_TOKEN, VIDEO_TOKEN, seeing, with_tower};
use crate::merge_json;

/// Ids below 256 are bytes. Then come `<|im_start|>`, `<|im_end|>` and with a tower the four tokens of images, and
/// rows that no token uses.
pub const VOCAB_SIZE: usize = 300;
pub const EOS: u32 = 257;
const LIKELY_TOKENS: usize = 4;

const TEMPLATE: &str = "{% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

fn tiny_config(family: &str, changes: Value) -> Result<Map<String, Value>> {
    let mut config: Map<String, Value> = serde_json::from_value(json!({
        "architectures": [format!("{family}ForCausalLM")], "torch_dtype": "bfloat16", "vocab_size": VOCAB_SIZE,
        "hidden_size": 96, "intermediate_size": 136, "num_hidden_layers": 2, "hidden_act": "silu",
        "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512, "rope_theta": 5000.0,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
    }))?;
    let own = match family {
        "Gemma3" => json!({
            "head_dim": 32, "sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20,
            "rope_local_base_freq": 300.0, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        }),
        "Gemma4" => json!({
            "head_dim": 32, "global_head_dim": 64, "sliding_window": 24, "tie_word_embeddings": true, "rope_theta": null,
            "num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "attention_k_eq_v": true, "num_global_key_value_heads": 1, "final_logit_softcapping": 9.0,
            "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCAB_SIZE, "num_kv_shared_layers": 0,
            "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
        }),
        "GptOss" => json!({
            "head_dim": 64, "sliding_window": 24, "attention_bias": true, "num_local_experts": 4, "num_experts_per_tok": 2,
            "intermediate_size": 64, "swiglu_limit": 7.0,
            "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "truncate": false, "original_max_position_embeddings": 128 },
        }),
        "Qwen3VL" | "Qwen3VLMoe" => json!({
            "head_dim": 32, "num_hidden_layers": 3, "rope_scaling": { "rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": true },
            "num_experts": if family == "Qwen3VL" { 0 } else { 4 }, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        }),
        "Bert" | "XLMRoberta" => json!({
            "architectures": [format!("{family}Model")], "hidden_act": "gelu", "num_attention_heads": 3, "rope_theta": null,
            "type_vocab_size": if family == "Bert" { 2 } else { 1 },
        }),
        "Qwen3" => json!({ "head_dim": 16 }),
        "Qwen3Moe" => json!({
            "head_dim": 16, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": true,
        }),
        "Mixtral" => json!({ "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64 }),
        "Phi3" => json!({ "pad_token_id": null }),
        "Qwen3_5" | "Qwen3_5Moe" => json!({
            "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64,
            "head_dim": 128, "num_attention_heads": 4, "num_hidden_layers": 3, "full_attention_interval": 2,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        }),
        _ => json!({}),
    };
    merge_json(&mut config, serde_json::from_value(own)?);
    merge_json(&mut config, serde_json::from_value(changes)?);
    Ok(config)
}

/// The mean and the width of the uniform distribution that a tensor's elements are drawn from.
fn distribution(family: &str, name: &str, shape: &[usize]) -> (f32, f32) {
    let zero_centred = matches!(family, "Gemma3" | "Qwen3_5" | "Qwen3_5Moe");
    match shape[..] {
        [_, _, _] if name.contains("experts") => (0.0, 0.6),
        // Gemma 4 does not scale its attention scores, so these weights keep them small.
        [_] if family == "Gemma4" && name.ends_with("q_norm.weight") => (0.25, 0.2),
        [_] if family == "Gemma4" && !name.ends_with("std_bias") => (1.0, 1.0),
        [_] if name.ends_with("LayerNorm.weight") => (1.0, 1.0),
        [_, inputs] => (0.0, 6.0 / (inputs as f32).sqrt()),
        [_, _, _, _] | [_, _, _, _, _] => (0.0, 0.15),
        _ if name.ends_with("A_log") => (-3.0, 6.0),
        [_] if name.ends_with("norm.weight") && (!zero_centred || name.contains("linear_attn")) => (1.0, 1.0),
        _ => (0.0, 1.0),
    }
}

/// Writes a checkpoint of two shards. `family` is the class without ForCausalLM; `changes` go into its config.
/// With `mtp_num_hidden_layers` it prefers the first few tokens, so that even random drafts are often right.
pub fn write_checkpoint(folder: &Path, family: &str, changes: Value) -> Result<()> {
    let config = tiny_config(family, changes)?;
    let head =
        if config["tie_word_embeddings"] == true { "model.embed_tokens.weight" } else { "lm_head.weight" };
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut shards, mut weight_map) = ([HashMap::new(), HashMap::new()], Map::new());
    for (index, (name, shape)) in
        tensors::all(family, &config).context("the config lacks a size")?.into_iter().enumerate()
    {
        weight_map.insert(name.clone(), format!("shard-{}.safetensors", index % 2).into());
        if name.ends_with("_blocks") || name.ends_with("_scales") {
            let range = if name.ends_with("_blocks") { 0..=255 } else { 121..=124 };
            let bytes = Vec::from_iter((0..shape.iter().product()).map(|_| rng.u8(range.clone())));
            shards[index % 2].insert(name, Tensor::from_vec(bytes, shape, &Device::Cpu)?);
            continue;
        }
        let (mean, spread) = distribution(family, &name, &shape);
        let mut elements =
            (0..shape.iter().product()).map(|_| mean + (rng.f32() - 0.5) * spread).collect::<Vec<f32>>();
        if name == head && config.contains_key("mtp_num_hidden_layers") {
            elements[..LIKELY_TOKENS * shape[1]].iter_mut().for_each(|number| *number *= 3.0);
            elements[LIKELY_TOKENS * shape[1]..].iter_mut().for_each(|number| *number *= 0.05);
        }
        shards[index % 2]
            .insert(name, Tensor::from_vec(elements, shape, &Device::Cpu)?.to_dtype(DType::BF16)?);
    }
    for (index, shard) in shards.iter().enumerate() {
        candle_core::safetensors::save(shard, folder.join(format!("shard-{index}.safetensors")))?;
    }
    let tokenizer = tokenizer(config.contains_key("vision_config"));
    for (name, contents) in [
        ("config.json", Value::Object(config)),
        ("model.safetensors.index.json", json!({ "metadata": {}, "weight_map": weight_map })),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", json!({ "eos_token": "<|im_end|>", "chat_template": TEMPLATE })),
    ] {
        std::fs::write(folder.join(name), contents.to_string())?;
    }
    Ok(())
}

/// Reads a checkpoint's tensors, and deletes their shards and the index.
fn take_tensors(folder: &Path) -> Result<HashMap<String, Tensor>> {
    let mut tensors = HashMap::new();
    for file in std::fs::read_dir(folder)? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            tensors.extend(candle_core::safetensors::load(&path, &Device::Cpu)?);
        }
        if path.to_string_lossy().contains(".safetensors") {
            std::fs::remove_file(path)?;
        }
    }
    Ok(tensors)
}

fn save_tensors(folder: &Path, tensors: &HashMap<String, Tensor>) -> Result<()> {
    Ok(candle_core::safetensors::save(tensors, folder.join("model.safetensors"))?)
}

/// Changes the tensors of a checkpoint, which then has one file.
pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) -> Result<()> {
    let mut tensors = take_tensors(folder)?;
    edit(&mut tensors);
    save_tensors(folder, &tensors)
}

/// Stacks each layer's experts into one tensor for each weight, as transformers does. Gate rows come before up rows.
pub fn stack_experts(folder: &Path) -> Result<()> {
    let pattern = regex::Regex::new(r"^(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight(.*)$")?;
    let (mut tensors, mut stacks) =
        (HashMap::new(), HashMap::<String, BTreeMap<(usize, bool), Tensor>>::new());
    for (name, tensor) in take_tensors(folder)? {
        let Some((_, [layer, expert, module, leaf])) = pattern.captures(&name).map(|found| found.extract())
        else {
            tensors.insert(name.replace("block_sparse_moe", "mlp"), tensor);
            continue;
        };
        let stack = if matches!(module, "down_proj" | "w2") { "down_proj" } else { "gate_up_proj" };
        let place = (expert.parse()?, matches!(module, "up_proj" | "w3"));
        stacks.entry(format!("{layer}.mlp.experts.{stack}{leaf}")).or_default().insert(place, tensor);
    }
    for (name, parts) in stacks {
        let experts = parts.keys().filter(|(_, is_up)| !is_up).count();
        let all = Tensor::cat(&Vec::from_iter(parts.into_values()), 0)?;
        tensors.insert(name, all.reshape((experts, (), all.dim(1)?))?);
    }
    save_tensors(folder, &tensors)
}

/// Byte-level BPE without merges.
fn tokenizer(has_tower: bool) -> Value {
    let mut stand_ins = '\u{100}'..;
    let vocab: Map<String, Value> = (0..=255u8)
        .filter_map(|byte| {
            let printable = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
            Some((if printable { char::from(byte) } else { stand_ins.next()? }.to_string(), byte.into()))
        })
        .collect();
    let special = |id: u32, content: &str| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    let names = ["im_start", "im_end", "image_pad", "video_pad", "vision_start", "vision_end"];
    let added = Vec::from_iter((256..).zip(names).map(|(id, name)| special(id, &format!("<|{name}|>"))));
    json!({
        "added_tokens": added[..if has_tower { added.len() } else { 2 }],
        "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}

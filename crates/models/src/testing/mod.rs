//! Tiny random checkpoints in the real layouts, for tests. The tensors are listed here on their own, not taken
//! from the families, so that a wrong name there is caught.

mod integers;
mod quantized;
mod release;
mod tower;
pub(crate) mod two_head_sizes;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use serde_json::{Map, Value, json};

pub use self::integers::IntExporter;
pub use self::quantized::{Exporter, quantize};
pub use self::release::write_release;
pub use self::tower::{IMAGE_TOKEN, with_tower};
use crate::merge_json;

/// Ids below 256 are bytes. Then come `<|im_start|>`, `<|im_end|>` and with a tower `<|image_pad|>`, and
/// rows that no token uses.
pub const VOCAB_SIZE: usize = 300;
pub const EOS: u32 = 257;
const LIKELY_TOKENS: usize = 4;

const TEMPLATE: &str = "{% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Writes a checkpoint of two shards. `family` is the class without ForCausalLM; `changes` go into its config.
/// With `mtp_num_hidden_layers` it prefers the first few tokens, so that even random drafts are often right.
pub fn write_checkpoint(folder: &Path, family: &str, changes: Value) -> Result<()> {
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
    let zero_centred = matches!(family, "Gemma3" | "Qwen3_5" | "Qwen3_5Moe");
    let head =
        if config["tie_word_embeddings"] == true { "model.embed_tokens.weight" } else { "lm_head.weight" };
    let mut rng = fastrand::Rng::with_seed(7);
    let (mut shards, mut weight_map) = ([HashMap::new(), HashMap::new()], Map::new());
    for (index, (name, shape)) in
        tensors(family, &config).context("the config lacks a size")?.into_iter().enumerate()
    {
        let (mean, spread) = match shape[..] {
            [_, inputs] => (0.0, 6.0 / (inputs as f32).sqrt()),
            [_, _, _, _, _] => (0.0, 0.15),
            _ if name.ends_with("A_log") => (-3.0, 6.0),
            [_] if name.ends_with("norm.weight") && (!zero_centred || name.contains("linear_attn")) => {
                (1.0, 1.0)
            }
            _ => (0.0, 1.0),
        };
        let mut elements =
            (0..shape.iter().product()).map(|_| mean + (rng.f32() - 0.5) * spread).collect::<Vec<f32>>();
        if name == head && config.contains_key("mtp_num_hidden_layers") {
            elements[..LIKELY_TOKENS * shape[1]].iter_mut().for_each(|number| *number *= 3.0);
            elements[LIKELY_TOKENS * shape[1]..].iter_mut().for_each(|number| *number *= 0.05);
        }
        weight_map.insert(name.clone(), format!("shard-{}.safetensors", index % 2).into());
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

/// Changes the tensors of a checkpoint, which then has one file.
pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) -> Result<()> {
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
    edit(&mut tensors);
    Ok(candle_core::safetensors::save(&tensors, folder.join("model.safetensors"))?)
}

/// Makes one tensor of each kind that a layer's experts have, as transformers does. Gates come before what they gate.
pub fn stack_experts(folder: &Path) -> Result<()> {
    let pattern = regex::Regex::new(r"^(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight(.*)$")?;
    let (mut tensors, mut stacks) =
        (HashMap::new(), HashMap::<String, BTreeMap<(usize, bool), Tensor>>::new());
    edit_tensors(folder, |all| tensors = std::mem::take(all))?;
    for (name, tensor) in std::mem::take(&mut tensors) {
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
    edit_tensors(folder, |all| *all = tensors)
}

fn tensors(family: &str, config: &Map<String, Value>) -> Option<Vec<(String, Vec<usize>)>> {
    let size = |key: &str| Some(config.get(key)?.as_u64()? as usize);
    let flag = |key: &str| config.get(key) == Some(&Value::Bool(true));
    let (hidden, inner, heads) =
        (size("hidden_size")?, size("intermediate_size")?, size("num_attention_heads")?);
    let head_dim = size("head_dim").unwrap_or(hidden / heads);
    let (width, kv_width) = (heads * head_dim, size("num_key_value_heads")? * head_dim);
    let vocab_size = size("vocab_size")?;
    let is_hybrid = family.starts_with("Qwen3_5");
    let qkv_bias = family == "Qwen2" || flag("attention_bias");

    let mut tensors = vec![
        ("model.embed_tokens.weight".to_owned(), vec![vocab_size, hidden]),
        ("model.norm.weight".to_owned(), vec![hidden]),
    ];
    tensors.extend(
        (!flag("tie_word_embeddings")).then(|| ("lm_head.weight".to_owned(), vec![vocab_size, hidden])),
    );
    let (layers, has_mtp) =
        (size("num_hidden_layers")?, is_hybrid && size("mtp_num_hidden_layers") == Some(1));
    for layer in 0..layers + usize::from(has_mtp) {
        let prefix = if layer < layers { format!("model.layers.{layer}") } else { "mtp.layers.0".into() };
        let mut modules =
            vec![("input_layernorm", vec![hidden], false), ("post_attention_layernorm", vec![hidden], false)];
        if is_hybrid && layer < layers && !(layer + 1).is_multiple_of(size("full_attention_interval")?) {
            let (heads, value_dim) = (size("linear_num_value_heads")?, size("linear_value_head_dim")?);
            let channels =
                2 * size("linear_num_key_heads")? * size("linear_key_head_dim")? + heads * value_dim;
            modules.extend([
                ("linear_attn.in_proj_qkv", vec![channels, hidden], false),
                ("linear_attn.in_proj_z", vec![heads * value_dim, hidden], false),
                ("linear_attn.in_proj_b", vec![heads, hidden], false),
                ("linear_attn.in_proj_a", vec![heads, hidden], false),
                ("linear_attn.conv1d", vec![channels, 1, 4], false),
                ("linear_attn.norm", vec![value_dim], false),
                ("linear_attn.out_proj", vec![hidden, heads * value_dim], false),
            ]);
            tensors.extend(
                ["A_log", "dt_bias"].map(|name| (format!("{prefix}.linear_attn.{name}"), vec![heads])),
            );
        } else if family == "Phi3" {
            modules.extend([
                ("self_attn.qkv_proj", vec![width + 2 * kv_width, hidden], false),
                ("self_attn.o_proj", vec![hidden, width], false),
            ]);
        } else {
            modules.extend([
                ("self_attn.q_proj", vec![if is_hybrid { 2 * width } else { width }, hidden], qkv_bias),
                ("self_attn.k_proj", vec![kv_width, hidden], qkv_bias),
                ("self_attn.v_proj", vec![kv_width, hidden], qkv_bias),
                ("self_attn.o_proj", vec![hidden, width], flag("attention_bias")),
            ]);
            let norms = ["self_attn.q_norm", "self_attn.k_norm"].map(|name| (name, vec![head_dim], false));
            modules.extend(norms.into_iter().filter(|_| family.starts_with("Qwen3") || family == "Gemma3"));
        }
        let mlp = |module: &str, inner: usize| {
            [("gate", [inner, hidden]), ("up", [inner, hidden]), ("down", [hidden, inner])]
                .map(|(name, shape)| (format!("{prefix}.{module}.{name}_proj.weight"), shape.to_vec()))
        };
        let dense = config.get("mlp_only_layers").and_then(Value::as_array);
        match family {
            "Mixtral" => {
                modules.push(("block_sparse_moe.gate", vec![size("num_local_experts")?, hidden], false));
                for expert in 0..size("num_local_experts")? {
                    tensors.extend(
                        [("w1", [inner, hidden]), ("w2", [hidden, inner]), ("w3", [inner, hidden])].map(
                            |(name, shape)| {
                                (
                                    format!("{prefix}.block_sparse_moe.experts.{expert}.{name}.weight"),
                                    shape.to_vec(),
                                )
                            },
                        ),
                    );
                }
            }
            "Qwen3Moe" | "Qwen3_5Moe" if dense.is_none_or(|dense| !dense.contains(&layer.into())) => {
                if is_hybrid {
                    modules.push(("mlp.shared_expert_gate", vec![1, hidden], false));
                    tensors.extend(mlp("mlp.shared_expert", size("shared_expert_intermediate_size")?));
                }
                modules.push(("mlp.gate", vec![size("num_experts")?, hidden], false));
                for expert in 0..size("num_experts")? {
                    tensors.extend(mlp(&format!("mlp.experts.{expert}"), size("moe_intermediate_size")?));
                }
            }
            "Phi3" => modules.extend([
                ("mlp.gate_up_proj", vec![2 * inner, hidden], false),
                ("mlp.down_proj", vec![hidden, inner], false),
            ]),
            _ => modules.extend([
                ("mlp.gate_proj", vec![inner, hidden], false),
                ("mlp.up_proj", vec![inner, hidden], false),
                ("mlp.down_proj", vec![hidden, inner], false),
            ]),
        }
        if family == "Gemma3" {
            modules.extend(
                ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
                    .map(|name| (name, vec![hidden], false)),
            );
        }
        for (module, shape, biased) in modules {
            tensors.extend(biased.then(|| (format!("{prefix}.{module}.bias"), vec![shape[0]])));
            tensors.push((format!("{prefix}.{module}.weight"), shape));
        }
    }
    if has_mtp {
        tensors.push(("mtp.fc.weight".into(), vec![hidden, 2 * hidden]));
        tensors.extend(
            ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
                .map(|name| (format!("mtp.{name}.weight"), vec![hidden])),
        );
    }
    tensors.extend(tower::tensors(config, hidden).into_iter().flatten());
    Some(tensors)
}

/// Byte-level BPE without merges.
fn tokenizer(sees: bool) -> Value {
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
    let added =
        [special(256, "<|im_start|>"), special(EOS, "<|im_end|>"), special(IMAGE_TOKEN, "<|image_pad|>")];
    json!({
        "added_tokens": added[..2 + usize::from(sees)],
        "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}

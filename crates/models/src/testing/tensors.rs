//! The names and shapes of each family's tensors. They are listed here on their own, not taken from the families, so
//! that a wrong name there is caught.

use serde_json::{Map, Value};

use super::tower;

pub type Tensors = Vec<(String, Vec<usize>)>;

pub fn all(family: &str, config: &Map<String, Value>) -> Option<Tensors> {
    let mut tensors = match family {
        "Bert" | "XLMRoberta" => return encoder(config),
        "Gemma4" => gemma4(config)?,
        _ => like_llama(family, config)?,
    };
    if config["architectures"][0].as_str()?.ends_with("ForSequenceClassification") {
        tensors.retain(|(name, _)| name != "lm_head.weight");
        tensors.push((
            "score.weight".into(),
            vec![crate::labels(config).len(), config["hidden_size"].as_u64()? as usize],
        ));
    }
    let prefix = match family {
        "Gemma3" if config.contains_key("vision_config") => "language_model.model.",
        "Gemma4" if config.contains_key("vision_config") => "model.language_model.",
        "Qwen3VL" | "Qwen3VLMoe" => "model.language_model.",
        _ => "model.",
    };
    tensors.iter_mut().for_each(|(name, _)| *name = name.replacen("model.", prefix, 1));
    tensors.extend(tower::tensors(family, config).into_iter().flatten());
    Some(tensors)
}

fn like_llama(family: &str, config: &Map<String, Value>) -> Option<Tensors> {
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
            "Qwen3VLMoe" => {
                let (experts, inner) = (size("num_experts")?, size("moe_intermediate_size")?);
                modules.push(("mlp.gate", vec![experts, hidden], false));
                tensors
                    .push((format!("{prefix}.mlp.experts.gate_up_proj"), vec![experts, hidden, 2 * inner]));
                tensors.push((format!("{prefix}.mlp.experts.down_proj"), vec![experts, inner, hidden]));
            }
            "GptOss" => {
                let experts = size("num_local_experts")?;
                modules.push(("mlp.router", vec![experts, hidden], true));
                tensors.push((format!("{prefix}.self_attn.sinks"), vec![heads]));
                for (stack, outputs, inputs) in
                    [("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)]
                {
                    let mut parts = vec![("_bias", vec![experts, outputs])];
                    if config.contains_key("quantization_config") {
                        parts.push(("_blocks", vec![experts, outputs, inputs / 32, 16]));
                        parts.push(("_scales", vec![experts, outputs, inputs / 32]));
                    } else {
                        parts.push(("", vec![experts, inputs, outputs]));
                    }
                    tensors.extend(
                        parts
                            .into_iter()
                            .map(|(leaf, shape)| (format!("{prefix}.mlp.experts.{stack}{leaf}"), shape)),
                    );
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
    Some(tensors)
}

fn gemma4(config: &Map<String, Value>) -> Option<Tensors> {
    let size = |key: &str| Some(config.get(key)?.as_u64()? as usize);
    let flag = |key: &str| config.get(key) == Some(&Value::Bool(true));
    let (hidden, vocab_size, per_layer) =
        (size("hidden_size")?, size("vocab_size")?, size("hidden_size_per_layer_input")?);
    let kinds = config.get("layer_types")?.as_array()?;
    let mut tensors = vec![
        ("embed_tokens.weight".to_owned(), vec![vocab_size, hidden]),
        ("norm.weight".into(), vec![hidden]),
    ];
    if per_layer > 0 {
        tensors.extend([
            ("embed_tokens_per_layer.weight".into(), vec![vocab_size, kinds.len() * per_layer]),
            ("per_layer_model_projection.weight".into(), vec![kinds.len() * per_layer, hidden]),
            ("per_layer_projection_norm.weight".into(), vec![per_layer]),
        ]);
    }
    for (layer, kind) in kinds.iter().enumerate() {
        let (is_full, is_shared) =
            (kind == "full_attention", layer + size("num_kv_shared_layers")? >= kinds.len());
        let keys_are_values = is_full && flag("attention_k_eq_v");
        let head_dim = size(if is_full { "global_head_dim" } else { "head_dim" })?;
        let kv_width = head_dim
            * size(if keys_are_values { "num_global_key_value_heads" } else { "num_key_value_heads" })?;
        let width = head_dim * size("num_attention_heads")?;
        let inner = size("intermediate_size")? << usize::from(is_shared && flag("use_double_wide_mlp"));
        let mut norms = vec![
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ];
        let mut own = vec![
            ("layer_scalar", vec![1]),
            ("self_attn.q_proj.weight", vec![width, hidden]),
            ("self_attn.q_norm.weight", vec![head_dim]),
            ("self_attn.o_proj.weight", vec![hidden, width]),
            ("mlp.gate_proj.weight", vec![inner, hidden]),
            ("mlp.up_proj.weight", vec![inner, hidden]),
            ("mlp.down_proj.weight", vec![hidden, inner]),
        ];
        if !is_shared {
            own.extend([
                ("self_attn.k_proj.weight", vec![kv_width, hidden]),
                ("self_attn.k_norm.weight", vec![head_dim]),
            ]);
            own.extend((!keys_are_values).then(|| ("self_attn.v_proj.weight", vec![kv_width, hidden])));
        }
        if per_layer > 0 {
            norms.push("post_per_layer_input_norm");
            own.extend([
                ("per_layer_input_gate.weight", vec![per_layer, hidden]),
                ("per_layer_projection.weight", vec![hidden, per_layer]),
            ]);
        }
        if flag("enable_moe_block") {
            let (experts, inner) = (size("num_experts")?, size("moe_intermediate_size")?);
            norms.extend([
                "post_feedforward_layernorm_1",
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_2",
            ]);
            own.extend([
                ("experts.gate_up_proj", vec![experts, 2 * inner, hidden]),
                ("experts.down_proj", vec![experts, hidden, inner]),
                ("router.proj.weight", vec![experts, hidden]),
                ("router.scale", vec![hidden]),
                ("router.per_expert_scale", vec![experts]),
            ]);
        }
        tensors.extend(norms.into_iter().map(|norm| (format!("layers.{layer}.{norm}.weight"), vec![hidden])));
        tensors.extend(own.into_iter().map(|(name, shape)| (format!("layers.{layer}.{name}"), shape)));
    }
    Some(tensors.into_iter().map(|(name, shape)| (format!("model.{name}"), shape)).collect())
}

fn encoder(config: &Map<String, Value>) -> Option<Tensors> {
    let size = |key: &str| Some(config.get(key)?.as_u64()? as usize);
    let (hidden, inner, labels) =
        (size("hidden_size")?, size("intermediate_size")?, crate::labels(config).len());
    let mut modules = vec![("embeddings.LayerNorm".to_owned(), vec![hidden])];
    for layer in 0..size("num_hidden_layers")? {
        let square = ["self.query", "self.key", "self.value", "output.dense"]
            .map(|name| (format!("attention.{name}"), vec![hidden, hidden]));
        let others = [
            ("attention.output.LayerNorm", vec![hidden]),
            ("intermediate.dense", vec![inner, hidden]),
            ("output.dense", vec![hidden, inner]),
            ("output.LayerNorm", vec![hidden]),
        ];
        let own = square.into_iter().chain(others.map(|(name, shape)| (name.to_owned(), shape)));
        modules.extend(own.map(|(name, shape)| (format!("encoder.layer.{layer}.{name}"), shape)));
    }
    let (prefix, head): (_, &[_]) = match config["architectures"][0].as_str()? {
        "BertForSequenceClassification" => {
            ("bert.", &[("bert.pooler.dense", hidden), ("classifier", labels)])
        }
        "BertForTokenClassification" => ("bert.", &[("classifier", labels)]),
        "XLMRobertaForSequenceClassification" => {
            ("roberta.", &[("classifier.dense", hidden), ("classifier.out_proj", labels)])
        }
        _ => ("", &[("pooler.dense", hidden)]),
    };
    let mut tensors = tower::with_biases(prefix, modules);
    tensors.extend(tower::with_biases(
        "",
        head.iter().map(|&(name, outputs)| (name.into(), vec![outputs, hidden])).collect(),
    ));
    for (table, rows) in
        [("word", "vocab_size"), ("position", "max_position_embeddings"), ("token_type", "type_vocab_size")]
    {
        tensors.push((format!("{prefix}embeddings.{table}_embeddings.weight"), vec![size(rows)?, hidden]));
    }
    Some(tensors)
}

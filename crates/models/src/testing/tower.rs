//! The configs and tensors of tiny vision towers.

use serde_json::{Map, Value, json};

use super::tensors::Tensors;

pub const IMAGE_TOKEN: u32 = 258;
pub const VIDEO_TOKEN: u32 = 259;
const START_TOKEN: u32 = 260;
const END_TOKEN: u32 = 261;

/// The changes of [`seeing`] for Qwen3.5.
pub fn with_tower() -> Value {
    seeing("Qwen3_5")
}

/// Changes for [`super::write_checkpoint`] that add a vision tower. Its heads have the real size.
pub fn seeing(family: &str) -> Value {
    let mut changes = match family {
        "Gemma3" => json!({
            "image_token_index": IMAGE_TOKEN, "boi_token_index": START_TOKEN, "eoi_token_index": END_TOKEN, "mm_tokens_per_image": 9,
            "vision_config": {
                "num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 96, "patch_size": 16, "vision_use_head": false,
            },
        }),
        "Gemma4" => json!({
            "image_token_id": IMAGE_TOKEN, "boi_token_id": START_TOKEN, "eoi_token_id": END_TOKEN, "use_bidirectional_attention": "vision",
            "vision_config": {
                "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 72, "patch_size": 16,
                "pooling_kernel_size": 3, "position_embedding_size": 192, "standardize": true, "use_clipped_linears": false,
            },
        }),
        _ => json!({
            "image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO_TOKEN, "vision_start_token_id": START_TOKEN, "vision_end_token_id": END_TOKEN,
            "vision_config": {
                "depth": if family.contains("VL") { 3 } else { 2 }, "num_heads": 1, "num_position_embeddings": 36,
                "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": "gelu_pytorch_tanh",
            },
        }),
    };
    changes["architectures"] = json!([format!("{family}ForConditionalGeneration")]);
    let vision = &mut changes["vision_config"];
    (vision["hidden_size"], vision["intermediate_size"]) = (72.into(), 88.into());
    if family.contains("VL") {
        vision["deepstack_visual_indexes"] = json!([0, 1]);
    }
    changes
}

pub fn tensors(family: &str, config: &Map<String, Value>) -> Option<Tensors> {
    let (vision, hidden) = (config.get("vision_config")?, config["hidden_size"].as_u64()? as usize);
    match family {
        "Gemma3" => siglip(vision, hidden),
        "Gemma4" => gemma4(vision, hidden),
        _ => qwen(vision, hidden),
    }
}

fn sizes<const N: usize>(vision: &Value, keys: [&str; N]) -> Option<[usize; N]> {
    keys.iter().map(|&key| Some(vision[key].as_u64()? as usize)).collect::<Option<Vec<_>>>()?.try_into().ok()
}

pub fn with_biases(prefix: &str, modules: Tensors) -> Tensors {
    let both = |(module, shape): (String, Vec<usize>)| {
        [(format!("{prefix}{module}.bias"), vec![shape[0]]), (format!("{prefix}{module}.weight"), shape)]
    };
    modules.into_iter().flat_map(both).collect()
}

fn qwen(vision: &Value, hidden: usize) -> Option<Tensors> {
    let [width, inner, depth, positions] =
        sizes(vision, ["hidden_size", "intermediate_size", "depth", "num_position_embeddings"])?;
    let merger = |name: &str, normed: usize| {
        [
            ("norm", vec![normed]),
            ("linear_fc1", vec![4 * width, 4 * width]),
            ("linear_fc2", vec![hidden, 4 * width]),
        ]
        .map(|(module, shape)| (format!("{name}.{module}"), shape))
    };
    let mut modules = vec![("patch_embed.proj".to_owned(), vec![width, 3, 2, 16, 16])];
    modules.extend(merger("merger", width));
    for index in 0..vision["deepstack_visual_indexes"].as_array().map_or(0, Vec::len) {
        modules.extend(merger(&format!("deepstack_merger_list.{index}"), 4 * width));
    }
    for block in 0..depth {
        let own = [
            ("norm1", vec![width]),
            ("norm2", vec![width]),
            ("attn.qkv", vec![3 * width, width]),
            ("attn.proj", vec![width, width]),
            ("mlp.linear_fc1", vec![inner, width]),
            ("mlp.linear_fc2", vec![width, inner]),
        ];
        modules.extend(own.map(|(name, shape)| (format!("blocks.{block}.{name}"), shape)));
    }
    let mut tensors = with_biases("model.visual.", modules);
    tensors.push(("model.visual.pos_embed.weight".into(), vec![positions, width]));
    Some(tensors)
}

fn siglip(vision: &Value, hidden: usize) -> Option<Tensors> {
    let [width, inner, depth, side, patch] =
        sizes(vision, ["hidden_size", "intermediate_size", "num_hidden_layers", "image_size", "patch_size"])?;
    let mut modules = vec![
        ("embeddings.patch_embedding".to_owned(), vec![width, 3, patch, patch]),
        ("post_layernorm".into(), vec![width]),
    ];
    for layer in 0..depth {
        let attention = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"]
            .map(|name| (name, vec![width, width]));
        let others = [
            ("layer_norm1", vec![width]),
            ("layer_norm2", vec![width]),
            ("mlp.fc1", vec![inner, width]),
            ("mlp.fc2", vec![width, inner]),
        ];
        modules.extend(
            attention
                .into_iter()
                .chain(others)
                .map(|(name, shape)| (format!("encoder.layers.{layer}.{name}"), shape)),
        );
    }
    let mut tensors = with_biases("vision_tower.vision_model.", modules);
    tensors.extend([
        (
            "vision_tower.vision_model.embeddings.position_embedding.weight".into(),
            vec![(side / patch).pow(2), width],
        ),
        ("multi_modal_projector.mm_input_projection_weight".into(), vec![width, hidden]),
        ("multi_modal_projector.mm_soft_emb_norm.weight".into(), vec![width]),
    ]);
    Some(tensors)
}

fn gemma4(vision: &Value, hidden: usize) -> Option<Tensors> {
    let [width, inner, depth, positions] =
        sizes(vision, ["hidden_size", "intermediate_size", "num_hidden_layers", "position_embedding_size"])?;
    let mut tensors = vec![
        ("embed_vision.embedding_projection.weight".to_owned(), vec![hidden, width]),
        ("vision_tower.patch_embedder.input_proj.weight".into(), vec![width, 3 * 16 * 16]),
        ("vision_tower.patch_embedder.position_embedding_table".into(), vec![2, positions, width]),
        ("vision_tower.std_bias".into(), vec![width]),
        ("vision_tower.std_scale".into(), vec![width]),
    ];
    for layer in 0..depth {
        let norms = "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm self_attn.q_norm self_attn.k_norm";
        let mut own = Vec::from_iter(norms.split(' ').map(|norm| (norm.to_owned(), vec![width])));
        own.extend(
            ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}_proj.linear"), vec![width, width])),
        );
        own.extend(
            [("gate", [inner, width]), ("up", [inner, width]), ("down", [width, inner])]
                .map(|(name, shape)| (format!("mlp.{name}_proj.linear"), shape.into())),
        );
        tensors.extend(
            own.into_iter()
                .map(|(name, shape)| (format!("vision_tower.encoder.layers.{layer}.{name}.weight"), shape)),
        );
    }
    Some(tensors.into_iter().map(|(name, shape)| (format!("model.{name}"), shape)).collect())
}

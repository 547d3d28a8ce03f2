//! Where a checkpoint has more than its config says, or its config says less than a model needs.

use candle_core::{Device, Tensor};
use sconce_models::testing::edit_tensors;

use super::*;

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "model.embed_tokens.weight";

fn scores_and_bytes(folder: &TempDir) -> (Vec<TokenLogprobs>, usize) {
    let (mut model, shards) = open(folder.path(), Options::default()).unwrap();
    model.inspect(&shards).unwrap();
    (prompt_scores(folder.path(), Precision::F32, 9), model.weight_bytes(Precision::Bf16))
}

#[test]
fn a_tied_head_is_shared_only_if_none_is_stored_that_differs() {
    for family in ["Llama", "Gemma3", "Qwen3_5"] {
        let folder = checkpoint(family, json!({ "tie_word_embeddings": false }));
        let untied = scores_and_bytes(&folder);
        edit_config(folder.path(), json!({ "tie_word_embeddings": true }));
        assert_eq!(scores_and_bytes(&folder), untied);

        edit_tensors(folder.path(), |tensors| _ = tensors.insert(HEAD.into(), tensors[EMBEDDING].clone()))
            .unwrap();
        let tied = scores_and_bytes(&folder);
        assert!(tied.0 != untied.0 && tied.1 == untied.1 - 2 * 96 * VOCAB_SIZE);
        edit_tensors(folder.path(), |tensors| _ = tensors.remove(EMBEDDING)).unwrap();
        assert_eq!(scores_and_bytes(&folder), tied);
    }
}

#[test]
fn other_weights_cannot_untie_a_model_that_is_planned() {
    let (tied, untied) =
        (checkpoint("Llama", json!({ "tie_word_embeddings": true })), checkpoint("Llama", json!({})));
    let [(model, _), (_, shards)] =
        [&tied, &untied].map(|folder| open(folder.path(), Options::default()).unwrap());
    assert!(model.twin(&shards).err().unwrap().to_string().contains("lm_head of their own"));
}

#[test]
fn weights_that_would_go_unread_are_refused_by_name() {
    for (family, written, changes, name) in [
        ("Llama", json!({}), json!({ "num_hidden_layers": 1 }), "model.layers.1.input_layernorm.weight"),
        (
            "Llama",
            json!({ "attention_bias": true }),
            json!({ "attention_bias": false }),
            "0.self_attn.k_proj.bias",
        ),
        ("Qwen3", json!({}), json!({ "architectures": ["LlamaForCausalLM"] }), "0.self_attn.q_norm.weight"),
    ] {
        let folder = checkpoint(family, written);
        edit_config(folder.path(), changes);
        let message = refusal(folder.path());
        assert!(message.contains("unread") && message.contains(name), "{message}");
    }
}

#[test]
fn buffers_and_parts_that_are_not_served_may_go_unread() {
    let folder = checkpoint("Llama", json!({}));
    let before = scores_and_bytes(&folder);
    let names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.q_scale",
        "model.visual.pos_embed.weight",
        "mtp.fc.weight",
    ];
    let number = Tensor::new(&[1f32], &Device::Cpu).unwrap();
    edit_tensors(folder.path(), |tensors| tensors.extend(names.map(|name| (name.into(), number.clone()))))
        .unwrap();
    assert_eq!(scores_and_bytes(&folder), before);
}

/// The expected sizes are those of transformers 5.19.
#[test]
fn absent_keys_have_each_family_s_own_defaults() {
    let sizes = |config: Value| {
        let model = Model::declare(config.as_object().unwrap(), Options::default()).unwrap();
        let shape = model.cache_shape(Precision::Bf16).groups[0];
        [model.vocab_size(), model.max_len(), shape.heads, shape.kv_heads, shape.head_dim]
    };
    for (model_type, expected) in [
        ("llama", [32_000, 2048, 64, 64, 64]),
        ("mistral", [32_000, 131_072, 64, 8, 64]),
        ("qwen2", [151_936, 32_768, 64, 32, 64]),
        ("qwen3", [151_936, 32_768, 64, 32, 128]),
        ("gemma3_text", [262_208, 131_072, 64, 4, 256]),
        ("qwen3_5", [248_320, 32_768, 64, 4, 256]),
    ] {
        assert_eq!(
            sizes(json!({ "model_type": model_type, "num_attention_heads": 64 })),
            expected,
            "{model_type}"
        );
    }
    assert_eq!(
        sizes(json!({ "model_type": "qwen2", "num_attention_heads": 16, "num_key_value_heads": null }))[3],
        16
    );
    let seeing = json!({ "model_type": "qwen3_5", "vision_config": {} });
    let model =
        Model::declare(seeing.as_object().unwrap(), Options { images: Some(IMAGES), ..Options::default() });
    assert_eq!(model.unwrap().vision().map(|(tokens, _)| tokens.image), Some(248_056));
}

#[test]
fn a_config_that_claims_a_huge_model_is_refused_before_it_is_traced() {
    for config in [
        json!({ "model_type": "llama", "hidden_size": 1u32 << 31, "head_dim": 64 }),
        json!({ "model_type": "llama", "intermediate_size": u32::MAX }),
        json!({ "model_type": "llama", "num_hidden_layers": 60_000 }),
        json!({ "model_type": "qwen3_moe", "num_hidden_layers": 200, "num_experts": 1000 }),
    ] {
        let error = Model::declare(config.as_object().unwrap(), Options::default()).err().unwrap();
        assert!(error.to_string().contains("too large"), "{config}: {error}");
    }
}

//! Checkpoints that are damaged, mismatched or spelled another way.

use super::*;

fn assert_refused(damage: impl FnOnce(&Path), phrases: &[&str]) {
    let folder = checkpoint("Llama", json!({}));
    damage(folder.path());
    let message = refusal(folder.path());
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}

#[test]
fn a_bad_config_is_refused_by_name() {
    for (changes, phrases) in [
        (json!({ "architectures": ["GPT2LMHeadModel"] }), ["GPT2LMHeadModel", "Qwen3ForCausalLM"]),
        (json!({ "quantization_config": { "quant_method": "hqq" } }), ["hqq", "BF16"]),
        (
            json!({ "intermediate_size": 128 }),
            ["gate_proj.weight", "[136, 96], but config.json implies [128, 96]"],
        ),
        (json!({ "num_hidden_layers": 3 }), ["no tensor model.layers.2.", "config.json"]),
        (json!({ "num_attention_heads": 0 }), ["num_attention_heads", "nonzero"]),
        (json!({ "num_key_value_heads": 4 }), ["6 heads", "4 KV heads"]),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), ["dynamic", "yarn"]),
        (json!({ "rope_scaling": { "type": "linear" } }), ["linear", "factor"]),
    ] {
        assert_refused(|folder| edit_config(folder, changes), &phrases);
    }
}

#[test]
fn a_setting_that_would_be_ignored_is_refused() {
    for (family, changes, phrase) in [
        ("Gemma3", json!({ "final_logit_softcapping": 30.0 }), "final_logit_softcapping"),
        ("Gemma3", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        ("Gemma3", json!({ "layer_types": ["full_attention", "linear_attention"] }), "layer 1"),
        ("Qwen3_5", json!({ "linear_conv_kernel_dim": 3 }), "linear_conv_kernel_dim"),
        ("Qwen3_5", json!({ "linear_num_key_heads": 3 }), "3 key heads"),
        ("Qwen3_5", json!({ "linear_value_head_dim": 24 }), "multiple of 16"),
        ("Qwen3_5", json!({ "full_attention_interval": 9 }), "full attention"),
    ] {
        let message = refusal(checkpoint(family, changes).path());
        assert!(message.contains(phrase), "{message}");
    }
}

#[test]
fn both_spellings_of_gemma_s_ropes_and_layers_give_the_same_model() {
    let scores = |changes: Value| prompt_scores(checkpoint("Gemma3", changes).path(), Precision::F32, 40);
    let old = scores(json!({ "rope_scaling": { "rope_type": "linear", "factor": 8 } }));
    let new = scores(json!({
        "rope_theta": null, "rope_local_base_freq": null, "sliding_window_pattern": null,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": { "rope_type": "linear", "factor": 8, "rope_theta": 5000 },
            "sliding_attention": { "rope_type": "default", "rope_theta": 300 },
        },
    }));
    assert!(old == new && old != scores(json!({})));
}

#[test]
fn a_text_export_of_qwen3_5_loads_with_either_prefix() {
    let folder = checkpoint("Qwen3_5", json!({}));
    let scores = || prompt_scores(folder.path(), Precision::F32, 9);
    let short = scores();
    for path in [0, 1].map(|index| folder.path().join(format!("shard-{index}.safetensors"))) {
        let tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap().into_iter();
        let renamed = tensors.map(|(name, tensor)| (name.replace("model.", "model.language_model."), tensor));
        candle_core::safetensors::save(&renamed.collect(), &path).unwrap();
    }
    assert_eq!(scores(), short);
}

#[test]
fn a_missing_or_damaged_shard_is_named() {
    let shard = |folder: &Path| folder.join("shard-1.safetensors");
    assert_refused(
        |folder| std::fs::remove_file(shard(folder)).unwrap(),
        &["no shard-1.safetensors", "download"],
    );
    for length in [0, 100, 50_000] {
        let cut = |folder: &Path| {
            std::fs::File::options().write(true).open(shard(folder)).unwrap().set_len(length).unwrap()
        };
        assert_refused(cut, &["shard-1.safetensors", &format!("cut off at {length}"), "download it again"]);
    }
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    assert_refused(
        |folder| std::fs::write(shard(folder), pointer).unwrap(),
        &["shard-1.safetensors", "git lfs pull"],
    );
    let index = json!({ "weight_map": { "x": "../other.safetensors" } }).to_string();
    assert_refused(
        |folder| std::fs::write(folder.join(Shards::INDEX), index).unwrap(),
        &["outside the checkpoint"],
    );
    assert_refused(
        |folder| std::fs::remove_file(folder.join(Shards::INDEX)).unwrap(),
        &["neither model.safetensors"],
    );
}

#[test]
fn both_spellings_of_a_config_and_a_byte_order_mark_give_the_same_model() {
    let output = |changes: Value, prefix: &str| {
        let folder = checkpoint("Qwen2", changes);
        let path = folder.path().join("config.json");
        std::fs::write(&path, prefix.to_owned() + &read_text(&path).unwrap()).unwrap();
        let model = Model::declare(&read_json(&path).unwrap(), Options::default()).unwrap();
        (
            model.precision(),
            model.max_len(),
            Vec::from_iter(model.cache_shape(Precision::F32).groups.iter().map(|group| group.window)),
            prompt_scores(folder.path(), model.precision(), 40),
        )
    };
    let old = json!({
        "rope_scaling": { "type": "linear", "factor": 2.0 },
        "use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1,
    });
    let new = json!({
        "torch_dtype": null, "dtype": "bfloat16", "rope_theta": null,
        "rope_parameters": { "rope_type": "linear", "factor": 2, "rope_theta": 5000 },
        "use_sliding_window": true, "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"],
    });
    let old = output(old, "");
    assert_eq!((old.0, old.1, &old.2[..]), (Precision::Bf16, 1024, &[None, Some(9)][..]));
    assert_eq!(old, output(new, "\u{feff}"));
}

#[test]
fn dummy_weights_need_only_the_config() {
    let config = read_json(&checkpoint("Qwen3", json!({})).path().join("config.json")).unwrap();
    for precision in [Precision::Bf16, Precision::F16, Precision::F32] {
        let model = Model::declare(&config, Options::default()).unwrap();
        let runner = Runner::load(model, &DummyWeights::new(precision), cpu(2), precision, 30).unwrap();
        assert_eq!(
            generate(&start(runner, CONFIG), &[spec(vec![1, 2], 4, Sampling::default())])[0].choices[0].len(),
            4
        );
    }
}

//! The expected tokens are those of transformers 5.19.

use serde_json::{Value, json};

use super::*;

fn build(file: &Value, model_type: &str, settings: Value) -> Tokenizer {
    let [settings, model] =
        [settings, json!({ "model_type": model_type })].map(|file| serde_json::from_value(file).unwrap());
    let config = TokenizerConfig::new(settings, Default::default(), Default::default(), &model);
    Tokenizer::with_config(&file.to_string(), &config).unwrap()
}

fn entries(tokenizer: &Tokenizer, text: &str) -> String {
    Vec::from_iter(tokenizer.encode(text, false).unwrap().into_iter().map(|id| tokenizer.entry(id).unwrap()))
        .join(" ")
}

fn numbered(entries: &str) -> Value {
    entries.split(' ').zip(0..).collect::<Vec<(&str, u32)>>().into_iter().collect()
}

/// It does not split text into words. `ķà` spans a consonant's last byte and a vowel sign's first.
fn byte_level() -> Value {
    let bytes =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let model = json!({ "type": "BPE", "vocab": numbered("à ¤ ķ ¿ ķà 1 11 Ġ a"), "merges": [["ķ", "à"], ["1", "1"]] });
    json!({ "pre_tokenizer": bytes, "decoder": bytes, "model": model })
}

#[test]
fn the_model_type_and_the_class_decide_how_words_are_split() {
    let (as_it_stands, qwen2, qwen3_5) = ("à ¤ ķà ¤ ¿ 11", "à ¤ ķ à ¤ ¿ 1 1", "à ¤ ķà ¤ ¿ 1 1");
    for (model_type, class, expected) in [
        ("qwen3_5", Some("Qwen2Tokenizer"), qwen3_5),
        ("qwen3_5_text", None, qwen3_5),
        ("qwen2", Some("LlamaTokenizerFast"), qwen2),
        ("qwen3", None, qwen2),
        ("qwen3", Some("PreTrainedTokenizerFast"), as_it_stands),
        ("llama", Some("GPT2Tokenizer"), "à ¤ ķ à ¤ ¿ 11"),
        // transformers exempts these by their names on the hub.
        ("llama", Some("LlamaTokenizerFast"), as_it_stands),
    ] {
        let tokenizer = build(&byte_level(), model_type, json!({ "tokenizer_class": class }));
        assert_eq!(entries(&tokenizer, "कि11"), expected, "{model_type} {class:?}");
    }
}

#[test]
fn llama_s_class_puts_a_space_where_its_settings_say() {
    let spaces = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    let file = json!({
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": "▁" }, spaces] },
        "decoder": { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        "model": { "type": "BPE", "vocab": numbered("<unk> <s> </s> ▁ a ▁a"), "merges": [["▁", "a"]] },
    });
    for (model_type, key, value, expected) in [
        ("llama", "legacy", false, ["▁a <s> a", "▁a"]),
        ("llama", "legacy", true, ["▁a <s> ▁a", "▁a"]),
        ("llama", "add_prefix_space", false, ["a <s> a", "▁a"]),
        ("mistral", "legacy", false, ["▁a <s> ▁a", "▁ ▁a"]),
    ] {
        let settings = json!({ "tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", key: value });
        let tokenizer = build(&file, model_type, settings);
        assert_eq!(["a<s>a", " a"].map(|text| entries(&tokenizer, text)), expected, "{model_type} {key}");
    }
}

#[test]
fn tokens_that_only_the_config_has_are_added_in_order_with_their_flags() {
    let listed =
        json!({ "10": { "content": "<b>", "special": true }, "9": { "content": "<a>", "lstrip": true } });
    let settings =
        json!({ "added_tokens_decoder": listed, "eos_token": "<end>", "additional_special_tokens": ["<c>"] });
    let tokenizer = build(&byte_level(), "llama", settings);
    assert_eq!(tokenizer.encode("a <a> <b><c><end>", false).unwrap(), [8, 9, 7, 10, 12, 11]);
    assert_eq!([9, 10, 11].map(|id| tokenizer.is_special(id)), [false, true, true]);
    assert_eq!((tokenizer.bytes(9), &*tokenizer.decode(&[9, 10]).unwrap()), (&b"<a>"[..], "<a><b>"));
}

#[test]
fn the_older_files_count_only_without_added_tokens_decoder() {
    for (settings, eos, id) in [
        (json!({ "eos_token": "a" }), "1", Some(9)),
        (json!({ "eos_token": "a", "added_tokens_decoder": {} }), "a", None),
    ] {
        let [settings, special, added] = [settings, json!({ "eos_token": "1" }), json!({ "<old>": 9 })]
            .map(|file| serde_json::from_value(file).unwrap());
        let config = TokenizerConfig::new(settings, special, added, &Default::default());
        assert_eq!(config.settings()["eos_token"], eos);
        assert_eq!(Tokenizer::with_config(&byte_level().to_string(), &config).unwrap().id("<old>"), id);
    }
}

//! The tokenizer classes of transformers 5. Each keeps only the vocabulary, the merges and the post-processor of
//! `tokenizer.json`, and brings its own other parts.

use anyhow::{Result, anyhow};
use serde_json::{Map, Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::Spelling;

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Combining marks belong to their words.
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    Qwen3_5,
}

impl Class {
    /// The class that `AutoTokenizer` picks. `None` takes `tokenizer.json` as it stands.
    pub fn choose(settings: &Map<String, Value>, model_config: &Map<String, Value>) -> Option<Self> {
        let named =
            [settings, model_config].into_iter().find_map(|file| file.get("tokenizer_class")?.as_str());
        let is_custom =
            settings.get("auto_map").is_some_and(|map| map.is_array() || !map["AutoTokenizer"].is_null());
        let model_type = model_config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        // For some model types, transformers knows better than the name in the checkpoint.
        let (own, overrules) = match model_type {
            "mistral" | "mixtral" => (None, true),
            "qwen2" => (Some(Self::Qwen2), true),
            "qwen3" | "qwen3_moe" | "qwen3_vl" | "qwen3_vl_moe" => (Some(Self::Qwen2), false),
            "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => (Some(Self::Qwen3_5), true),
            "qwen3_5_text" => (Some(Self::Qwen3_5), false),
            "gemma3" | "gemma3_text" => (Some(Self::Gemma), false),
            _ => (None, false),
        };
        let Some(named) = named.filter(|_| !overrules || is_custom) else { return own };
        match named.trim_end_matches("Fast") {
            "GemmaTokenizer" => Some(Self::Gemma),
            "GPT2Tokenizer" => Some(Self::Gpt2),
            "LlamaTokenizer" => Some(Self::Llama),
            "Qwen2Tokenizer" => Some(Self::Qwen2),
            "Qwen3_5Tokenizer" => Some(Self::Qwen3_5),
            _ => None,
        }
    }

    pub(super) fn spelling(self) -> Spelling {
        if matches!(self, Self::Gemma | Self::Llama) { Spelling::SentencePiece } else { Spelling::ByteLevel }
    }

    /// The class's special tokens, which apply where the config names none.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
        }
    }

    /// Replaces the normalizer, the pre-tokenizer, the decoder and the BPE options with the class's own.
    pub fn rebuild(
        self,
        tokenizer: &mut tokenizers::Tokenizer,
        model: &mut BPE,
        settings: &Map<String, Value>,
    ) -> Result<()> {
        let flag = |key: &str| settings.get(key).and_then(Value::as_bool);
        let prefix_space = flag("add_prefix_space").unwrap_or(self == Self::Llama);
        let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": use_regex });
        let replace =
            |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let (normalizer, pre_tokenizer) = match self {
            Self::Gemma => (replace(" ", "▁"), Value::Null),
            Self::Gpt2 => (Value::Null, bytes(true)),
            Self::Llama => {
                let scheme = match (prefix_space, flag("legacy")) {
                    (false, _) => "never",
                    (true, Some(true)) => "always",
                    (true, _) => "first",
                };
                (
                    Value::Null,
                    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false }),
                )
            }
            Self::Qwen2 | Self::Qwen3_5 => {
                let words = if self == Self::Qwen2 { QWEN2_WORDS } else { QWEN3_5_WORDS };
                let split = json!({ "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false });
                (
                    json!({ "type": "NFC" }),
                    json!({ "type": "Sequence", "pretokenizers": [split, bytes(false)] }),
                )
            }
        };
        let is_pieces = self.spelling() == Spelling::SentencePiece;
        let mut steps = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self == Self::Llama && prefix_space {
            steps.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let decoder = if is_pieces { json!({ "type": "Sequence", "decoders": steps }) } else { bytes(true) };

        tokenizer
            .with_normalizer(serde_json::from_value::<Option<NormalizerWrapper>>(normalizer)?)
            .map_err(|error| anyhow!("{error}"))?
            .with_pre_tokenizer(serde_json::from_value::<Option<PreTokenizerWrapper>>(pre_tokenizer)?)
            .with_decoder(Some(serde_json::from_value::<DecoderWrapper>(decoder)?));
        (model.dropout, model.ignore_merges) = (None, false);
        (model.byte_fallback, model.fuse_unk) = (is_pieces, is_pieces);
        model.unk_token = model.unk_token.take().filter(|_| self == Self::Gemma);
        Ok(())
    }
}

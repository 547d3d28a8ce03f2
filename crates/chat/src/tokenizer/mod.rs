//! The model's tokenizer, and a table of the bytes that each token stands for.

mod class;
mod config;
mod pairs;
#[cfg(test)]
mod transformers_tests;

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail};
use sconce_engine::Invalid;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

pub use self::config::TokenizerConfig;
pub(crate) use self::config::named_tokens;
pub(crate) use self::pairs::{Segments, longest_first};
use crate::parsers::TAGS;

/// About a million tokens of prose. Tokenizing takes up to 400 bytes of memory for each byte.
const MAX_TEXT_BYTES: usize = 4 << 20;
/// More bytes per token than prose has, so that a prompt that fits is seldom tokenized twice.
const BYTES_PER_TOKEN: usize = 8;
/// The size of the BPE cache. Each thread keeps its first words for good, at up to 8 KB each, and the library's
/// default is ten times this.
const REMEMBERED_WORDS: usize = 1000;

type BpeTokenizer =
    TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// All tokens' bytes, end to end. Token `id` is `bytes[starts[id]..starts[id + 1]]`.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    special: HashSet<u32>,
    longest_token: usize,
    /// Whether a long text may have few tokens, since white space or an unknown word takes none or one.
    drops_text: bool,
}

/// How a vocabulary writes bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spelling {
    /// Every byte is a printable character: `Ġ` is a space.
    ByteLevel,
    /// `▁` is a space, and `<0x0A>` a single byte.
    SentencePiece,
    /// `##` joins a token to the one before.
    WordPiece,
}

impl Spelling {
    fn of(tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        match serde_json::to_string(&tokenizer.get_decoder())? {
            decoder if decoder.contains("\"ByteLevel\"") => Ok(Self::ByteLevel),
            decoder if decoder.contains('▁') => Ok(Self::SentencePiece),
            decoder if decoder.contains("\"WordPiece\"") => Ok(Self::WordPiece),
            decoder => {
                bail!(
                    "its decoder is {decoder}; only byte-level, SentencePiece and WordPiece ones are supported"
                )
            }
        }
    }

    fn bytes(self, entry: &str, added: bool) -> Vec<u8> {
        match self {
            Self::ByteLevel if added => entry.into(),
            Self::ByteLevel => {
                entry.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| entry.into())
            }
            Self::WordPiece => entry.strip_prefix("##").map_or(format!(" {entry}"), String::from).into(),
            Self::SentencePiece => {
                let hex = entry.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok());
                byte.map_or_else(|| entry.replace('▁', " ").into(), |byte| vec![byte])
            }
        }
    }
}

/// Printable bytes stand for themselves, and the 68 others take the code points from 256 on, in order.
fn byte_of(symbol: char) -> Option<u8> {
    match u32::from(symbol) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

fn check_size(text: &str) -> Result<(), Invalid> {
    match text.len() > MAX_TEXT_BYTES {
        true => Err(Invalid::new("prompt", format!("is over {} MiB of text", MAX_TEXT_BYTES >> 20))),
        false => Ok(()),
    }
}

fn untokenizable(error: tokenizers::Error) -> Invalid {
    Invalid::new("prompt", format!("cannot be tokenized: {error}"))
}

impl Tokenizer {
    /// `json` is the text of `tokenizer.json`, which is taken as it stands.
    pub fn new(json: &str) -> Result<Self> {
        Self::with_config(json, &TokenizerConfig::default())
    }

    /// The tokenizer as transformers builds it from `tokenizer.json` and the files beside it.
    pub fn with_config(json: &str, config: &TokenizerConfig) -> Result<Self> {
        // To learn a model's kind, the library copies all of its JSON twice. Naming the usual kind spares that.
        let mut inner = match serde_json::from_str::<BpeTokenizer>(json) {
            Ok(tokenizer) => tokenizer.into(),
            Err(_) => json.parse::<tokenizers::Tokenizer>().map_err(|error| anyhow!("{error}"))?,
        };
        // Files saved after training often have these on, and they would silently change prompts.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!("{error}"))?;
        let mut model = inner.get_model().clone();
        model.resize_cache(REMEMBERED_WORDS);
        let spelling = Spelling::of(&inner)?;
        // DeepSeek's byte-level vocabularies name Llama's class, which would garble them.
        let class = config.class.filter(|class| class.spelling() == spelling);
        if let (Some(class), ModelWrapper::BPE(bpe)) = (class, &mut model) {
            class.rebuild(&mut inner, bpe, config.settings())?;
        }
        inner.with_model(model);
        config.add_tokens(&mut inner, class)?;

        let added = inner.get_added_tokens_decoder();
        let count = added.keys().map(|&id| id + 1).fold(inner.get_vocab_size(false) as u32, u32::max);
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        for id in 0..count {
            bytes.extend(spelling.bytes(&inner.id_to_token(id).unwrap_or_default(), added.contains_key(&id)));
            starts.push(bytes.len());
        }
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        let longest_token = starts.windows(2).map(|pair| pair[1] - pair[0]).fold(1, usize::max);
        let drops_text = !matches!(inner.get_model(), ModelWrapper::BPE(_));
        Ok(Self { inner, bytes, starts, special, longest_token, drops_text })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Invalid> {
        check_size(text)?;
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(untokenizable)?.get_ids().to_vec())
    }

    /// Keeps special tokens, and drops unknown ids.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Invalid> {
        self.inner
            .decode(tokens, false)
            .map_err(|error| Invalid::new("tokens", format!("cannot be decoded: {error}")))
    }

    /// Refuses a text that is sure to have over `most` tokens, after reading little more of it than those.
    pub fn check_length(&self, text: &str, most: usize) -> Result<(), Invalid> {
        // Where a text is cut, a token may fall apart into its bytes.
        let slack = 2 * self.longest_token;
        let mut fewest = if self.drops_text { 0 } else { text.len() / self.longest_token };
        let mut end = (most + slack).saturating_mul(BYTES_PER_TOKEN);
        while fewest <= most && end < text.len().min(MAX_TEXT_BYTES) {
            fewest = self.encode(&text[..text.floor_char_boundary(end)], false)?.len().saturating_sub(slack);
            end *= 2;
        }
        if fewest > most { Err(Invalid::too_long(most, fewest, false)) } else { Ok(()) }
    }

    /// The token as the vocabulary spells it.
    pub fn entry(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub fn id(&self, entry: &str) -> Option<u32> {
        self.inner.token_to_id(entry)
    }

    /// The bytes that a token stands for. They are empty for the spare ids that some models can sample.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.starts.get(id as usize..id as usize + 2).map_or(&[], |ends| &self.bytes[ends[0]..ends[1]])
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    /// Whether `skip_special_tokens` hides the token even where a parser or a grammar reads the output.
    pub(crate) fn is_skippable(&self, id: u32) -> bool {
        self.is_special(id) && !self.is_tag(id)
    }

    /// Whether the token is markup of reasoning or of calls.
    pub(crate) fn is_tag(&self, id: u32) -> bool {
        TAGS.iter().any(|tag| tag.as_bytes() == self.bytes(id))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_byte_has_one_symbol() {
        let alphabet = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet();
        assert_eq!(alphabet.into_iter().filter_map(byte_of).collect::<HashSet<_>>().len(), 256);
        assert_eq!(['Ġ', 'Ċ', 'ġ', 'Ń'].map(byte_of), [b' ', b'\n', 0x7f, 0xad].map(Some));
    }

    #[test]
    fn a_long_text_is_refused_from_its_beginning_and_one_that_fits_never() {
        let tokenizer = crate::testing::tokenizer(crate::testing::Tags::Special);
        let most = 20_000;
        let refusal = tokenizer
            .check_length(&"é".repeat(most * tokenizer.longest_token / 2), most)
            .unwrap_err()
            .message;
        let counted: usize =
            refusal.split("at least ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!((most..9 * most).contains(&counted), "{refusal}");
        let fits = "<start_function_call>".repeat(most);
        assert_eq!(
            (tokenizer.encode(&fits, false).unwrap().len(), tokenizer.check_length(&fits, most)),
            (most, Ok(()))
        );
    }

    #[test]
    fn a_unigram_model_is_read_too() {
        let file = json!({
            "decoder": { "type": "Metaspace", "replacement": "▁" },
            "model": { "type": "Unigram", "unk_id": 0, "vocab": [["?", 0.0], ["a", -2.0], ["aa", -1.0]] },
        });
        assert_eq!(Tokenizer::new(&file.to_string()).unwrap().encode("aaaa", false).unwrap(), [2, 2]);
    }

    #[test]
    fn sentencepiece_entries_become_bytes_and_saved_truncation_is_dropped() {
        let file = json!({
            "truncation": { "direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0 },
            "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
            "decoder": { "type": "Sequence", "decoders": [
                { "type": "Replace", "pattern": { "String": "▁" }, "content": " " }, { "type": "ByteFallback" },
            ] },
            "model": {
                "type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
                "vocab": { "<0xC3>": 0, "<0xA9>": 1, "▁": 2, "a": 3, "▁a": 4 },
            },
        });
        let tokenizer = Tokenizer::new(&file.to_string()).unwrap();
        let tokens = tokenizer.encode("é a", false).unwrap();
        assert_eq!(tokens, [0, 1, 4]);
        assert_eq!(
            tokens.iter().flat_map(|&id| tokenizer.bytes(id).to_vec()).collect::<Vec<_>>(),
            "é a".as_bytes()
        );
        assert_eq!((tokenizer.decode(&[0, 1, 99]).unwrap().as_str(), tokenizer.bytes(99)), ("é", &[][..]));
    }
}

//! What the files beside `tokenizer.json` say of it: its class, and its special and added tokens.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::class::Class;

type Object = Map<String, Value>;

const DECODER: &str = "added_tokens_decoder";
const EXTRA: &str = "extra_special_tokens";
/// The usual special tokens, in the order in which transformers gives ids to those that the vocabulary lacks.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Clone, Debug, Default)]
pub struct TokenizerConfig {
    pub(super) class: Option<Class>,
    settings: Object,
    /// Each token's id, from `added_tokens.json`.
    legacy_tokens: Object,
}

/// The special tokens that have a name, by which templates know them: each name, text and entry.
pub fn named_tokens(settings: &Object) -> impl Iterator<Item = (&str, &str, &Value)> {
    let usual = USUAL_NAMES.into_iter().filter_map(|name| settings.get_key_value(name));
    let own =
        settings.iter().filter(|(name, _)| name.ends_with("_token") && !USUAL_NAMES.contains(&name.as_str()));
    let extra = settings.get(EXTRA).and_then(Value::as_object).into_iter().flatten();
    usual.chain(own).chain(extra).filter_map(|(name, entry)| Some((name.as_str(), text_of(entry)?, entry)))
}

fn text_of(entry: &Value) -> Option<&str> {
    entry.as_str().or_else(|| entry["content"].as_str())
}

/// The token is `special` or not, unless its entry says otherwise.
fn added_token(entry: &Value, special: bool) -> Option<AddedToken> {
    let flag = |key: &str| entry[key].as_bool();
    let special = flag("special").unwrap_or(special);
    Some(AddedToken {
        content: text_of(entry)?.into(),
        single_word: flag("single_word") == Some(true),
        lstrip: flag("lstrip") == Some(true),
        rstrip: flag("rstrip") == Some(true),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}

impl TokenizerConfig {
    /// From `tokenizer_config.json`, `special_tokens_map.json`, `added_tokens.json` and `config.json`. The second and
    /// third are older than `added_tokens_decoder`, and count only without it.
    pub fn new(
        mut settings: Object,
        special_tokens: Object,
        mut legacy_tokens: Object,
        model_config: &Object,
    ) -> Self {
        if settings.contains_key(DECODER) {
            legacy_tokens.clear();
        } else {
            settings.extend(special_tokens);
        }
        let class = Class::choose(&settings, model_config);
        for &(name, token) in class.map_or(&[][..], Class::default_tokens) {
            settings.entry(name).or_insert(token.into());
        }
        Self { class, settings, legacy_tokens }
    }

    /// The settings of `tokenizer_config.json`, with all special tokens filled in.
    pub fn settings(&self) -> &Object {
        &self.settings
    }

    /// Adds the tokens that only the config has, and gives the others its flags. `class` is the one in effect.
    pub(super) fn add_tokens(
        &self,
        tokenizer: &mut tokenizers::Tokenizer,
        class: Option<Class>,
    ) -> Result<()> {
        let named: Vec<_> = named_tokens(&self.settings).map(|(.., entry)| entry).collect();
        let lists = [EXTRA, "additional_special_tokens"]
            .into_iter()
            .filter_map(|key| self.settings.get(key)?.as_array());
        let unnamed = lists.into_iter().find(|list| !list.is_empty()).into_iter().flatten();
        let special: Vec<_> =
            named.iter().copied().chain(unnamed).filter_map(|entry| added_token(entry, true)).collect();
        let is_named = |text: &str| named.iter().any(|entry| text_of(entry) == Some(text));

        let (stored, mut listed) = (tokenizer.get_added_tokens_decoder(), BTreeMap::new());
        for (text, id) in &self.legacy_tokens {
            let id = id.as_u64().with_context(|| format!("added_tokens.json has no id for {text:?}"))?;
            let is_special = special.iter().any(|token| token.content == *text);
            listed.extend(added_token(&json!(text), is_special).map(|token| (id, token)));
        }
        listed.extend(stored.iter().map(|(&id, token)| (u64::from(id), token.clone())));
        for (id, entry) in self.settings.get(DECODER).and_then(Value::as_object).into_iter().flatten() {
            let token = id.parse().ok().zip(added_token(entry, false));
            let (id, token) =
                token.with_context(|| format!("{DECODER} has the unusable entry {id}: {entry}"))?;
            listed.insert(id, token);
        }

        let mut known: HashSet<String> = listed.values().map(|token| token.content.clone()).collect();
        let mut tokens = Vec::new();
        for (id, token) in listed {
            // Without a class, transformers does not look again at a token that the file has in the same form.
            let is_new =
                class.is_some() || u32::try_from(id).ok().and_then(|id| stored.get(&id)) != Some(&token);
            tokens.push(AddedToken { special: token.special || is_new && is_named(&token.content), ..token });
        }
        for token in special {
            // Qwen2's class ends by adding them all again, without their flags.
            if class == Some(Class::Qwen2) {
                tokens.push(AddedToken::from(token.content, true));
            } else if known.insert(token.content.clone()) {
                tokens.push(AddedToken { special: true, ..token });
            }
        }
        // Adding any makes the library build its search for all of them again.
        let stored: HashSet<_> = stored.values().collect();
        if !tokens.iter().all(|token| stored.contains(token)) {
            tokenizer.add_tokens(tokens).map_err(|error| anyhow!("{error}"))?;
        }
        tokenizer
            .set_encode_special_tokens(self.settings.get("split_special_tokens") == Some(&Value::Bool(true)));
        Ok(())
    }
}

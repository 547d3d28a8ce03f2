//! Fields that would change the answer in ways that are not built, and so must not be ignored.

use sconce_engine::Invalid;
use serde_json::{Value, json};

use crate::error::unsupported;
use crate::json::Fields;

/// A field's name, what it asks for, and which of its values ask for nothing.
type Field = (&'static str, &'static str, fn(&Value) -> bool);

const NEVER: fn(&Value) -> bool = |_| false;

pub const OF_COMPLETIONS: &[Field] = &[
    ("suffix", "filling in the middle", |suffix| suffix == ""),
    ("prompt_embeds", "embeddings as input", NEVER),
    ("media_io_kwargs", "media settings", |settings| *settings == json!({})),
    ("audio", "spoken output", NEVER),
    ("modalities", "output other than text", |kinds| {
        kinds.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text"))
    }),
    ("moderation", "a moderation model", NEVER),
];

pub const OF_RESPONSES: &[Field] = &[
    ("prompt", "something that is stored with OpenAI", NEVER),
    ("conversation", "something that is stored with OpenAI", NEVER),
    ("moderation", "a moderation model", NEVER),
];

pub const OF_MESSAGES: &[Field] = &[
    ("container", "a container to run code in", NEVER),
    ("compaction", "a summary in place of an answer", NEVER),
    ("thread", "a history that is stored with Anthropic", NEVER),
    ("resumption", "a reply that can be resumed", |resumption| resumption["type"] == "disabled"),
];

pub fn refuse(fields: &Fields, listed: &[Field]) -> Result<(), Invalid> {
    let asks = |(name, _, is_harmless): &&Field| fields.get(name).is_some_and(|value| !is_harmless(value));
    listed.iter().find(asks).map_or(Ok(()), |(name, what, _)| Err(unsupported(name, what)))
}

//! Refuses a checkpoint that has weights which its config would leave unread: that would serve another model.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::RegexSet;

use crate::loader::is_of_tower;

const MAX_NAMED: usize = 6;

/// Tensors whose absence changes no result.
static DISPENSABLE: LazyLock<RegexSet> = LazyLock::new(|| {
    let patterns = [
        // The head for drafts.
        r"^(model\.)?mtp\.",
        // Gemma 4's encoder of audio, which no request can have.
        r"^(model\.)?(audio_tower|embed_audio)\.",
        // Buffers that older versions of transformers saved, and that follow from the config.
        r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)$",
        // Calibration of activations, which get scales of their own or stay wide.
        r"(\.|_proj_)(input|input_global|output|activation|q|k|v|kv|prob)_scale$|[._]amax$",
        // What exporters of the symmetric formats write beside a weight.
        r"_zero_point$|(\.weight|_proj)_shape$",
    ];
    RegexSet::new(patterns).expect("the patterns are valid")
});

/// The `unused` tensors that would change a result. A vision tower's count only if it is loaded.
pub fn significant(unused: impl IntoIterator<Item = String>, has_tower: bool) -> Vec<String> {
    unused
        .into_iter()
        .filter(|name| !DISPENSABLE.is_match(name) && (has_tower || !is_of_tower(name)))
        .collect()
}

pub fn listed(names: &[String]) -> String {
    let named = names[..names.len().min(MAX_NAMED)].join(", ");
    match names.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

pub fn refuse(names: &[String]) -> Result<()> {
    ensure!(
        names.is_empty(),
        "the checkpoint has weights that its config.json leaves unread: {}. Check that config.json belongs to \
         these weights, and correct it or pass --hf-overrides",
        listed(names)
    );
    Ok(())
}

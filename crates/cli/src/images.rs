//! Resolves the flags for images against the checkpoint.

use anyhow::{Context, Result};
use sconce_chat::PixelBounds;
use sconce_models::{Checkpoint, ImageRoom};
use sconce_worker::Length;

use crate::args::{Object, ServeArgs};

/// The second is where transformers 5 saves them.
const PROCESSOR_CONFIGS: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// `None` if there are to be no images.
pub fn resolve(
    checkpoint: &Checkpoint,
    config: &Object,
    args: &ServeArgs,
) -> Result<Option<(PixelBounds, ImageRoom)>> {
    let media = &args.media;
    if media.language_model_only || media.limit_mm_per_prompt == 0 || !config.contains_key("vision_config") {
        return Ok(None);
    }
    let mut bounds = PixelBounds::default();
    checkpoint.prefetch(&PROCESSOR_CONFIGS);
    for name in PROCESSOR_CONFIGS {
        bounds.adopt(&checkpoint.optional_json(name)?).context(name)?;
    }
    let unused = bounds
        .adopt(&media.mm_processor_kwargs.clone().unwrap_or_default())
        .context("--mm-processor-kwargs")?;
    if !unused.is_empty() {
        tracing::info!("These keys of --mm-processor-kwargs have no effect: {unused:?}");
    }
    let length =
        if let Some(Length::Tokens(length)) = args.engine.max_model_len { length } else { usize::MAX };
    Ok(Some((
        bounds,
        ImageRoom { tokens: bounds.max_tokens().min(length), cache_bytes: media.mm_processor_cache_gb },
    )))
}

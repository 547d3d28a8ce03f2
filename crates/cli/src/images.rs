//! Resolves the flags for images and videos against the checkpoint.

use anyhow::{Context, Result};
use sconce_chat::{ImageRules, PixelBounds, Processor, Sizing, VideoSettings};
use sconce_models::{Checkpoint, ImageRoom, Model, Resizing};

use crate::args::ServeArgs;

const IMAGE_CONFIG: &str = "preprocessor_config.json";
const VIDEO_CONFIG: &str = "video_preprocessor_config.json";
/// Where transformers 5 saves the settings for both images and videos.
const PROCESSOR_CONFIG: &str = "processor_config.json";

/// The memory to plan for any image that fits the context. `None` if the vision tower is not to be loaded.
pub fn room(args: &ServeArgs) -> Option<ImageRoom> {
    let media = &args.media;
    let limits = media.limit_mm_per_prompt;
    let tokens = args.engine.stated_max_model_len().unwrap_or(usize::MAX);
    let is_wanted =
        !media.language_model_only && (limits.images > 0 || limits.videos.is_some_and(|videos| videos > 0));
    is_wanted.then_some(ImageRoom { tokens, cache_bytes: media.mm_processor_cache_gb })
}

/// `None` if the model has no vision tower. Otherwise it also shrinks the model's room for an image to the largest
/// that the rules allow.
pub fn rules(checkpoint: &Checkpoint, model: &mut Model, args: &ServeArgs) -> Result<Option<ImageRules>> {
    let (Some((tokens, resizing)), media) = (model.vision(), &args.media) else { return Ok(None) };
    let limits = media.limit_mm_per_prompt;
    let videos_per_prompt = tokens.video.map_or(0, |_| limits.videos_or_default());
    let images = match resizing {
        Resizing::WithinArea => Sizing::Area(PixelBounds::default()),
        Resizing::Square { tokens, token_side } => Sizing::Square { tokens, token_side },
        Resizing::SoftTokens { token_side } => {
            Sizing::SoftTokens { most: Sizing::DEFAULT_SOFT_TOKENS, token_side }
        }
    };
    let mut processor = Processor { images, videos: (videos_per_prompt > 0).then(VideoSettings::default) };
    checkpoint.prefetch(&[IMAGE_CONFIG, VIDEO_CONFIG, PROCESSOR_CONFIG]);
    processor.adopt_for_images(&checkpoint.optional_json(IMAGE_CONFIG)?).context(IMAGE_CONFIG)?;
    processor.adopt_for_videos(&checkpoint.optional_json(VIDEO_CONFIG)?).context(VIDEO_CONFIG)?;
    processor.adopt(&checkpoint.optional_json(PROCESSOR_CONFIG)?).context(PROCESSOR_CONFIG)?;
    let sampling = media.media_io_kwargs.clone().unwrap_or_default();
    let used = processor.adopt_for_videos(&sampling).context("--media-io-kwargs")?;
    if let Some(key) = sampling.keys().find(|key| !used.contains(&key.as_str())) {
        tracing::info!("video.{key} of --media-io-kwargs has no effect");
    }
    let unused = processor
        .adopt(&media.mm_processor_kwargs.clone().unwrap_or_default())
        .context("--mm-processor-kwargs")?;
    if !unused.is_empty() {
        tracing::info!("These keys of --mm-processor-kwargs have no effect: {unused:?}");
    }
    model.limit_image_tokens(processor.max_tokens());
    Ok(Some(ImageRules {
        image_token: tokens.image,
        video_token: tokens.video,
        start_token: tokens.start,
        end_token: tokens.end,
        processor,
        images_per_prompt: limits.images,
        videos_per_prompt,
    }))
}

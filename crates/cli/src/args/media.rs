//! The flags for images.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::values::{Object, gibibytes, json_object, not_empty};

/// As in vLLM.
const DEFAULT_IMAGES: usize = 999;

#[derive(Args, Debug)]
#[command(next_help_heading = "Images")]
pub struct Media {
    /// Such as {"image": 2}. With 0 the vision tower is not loaded [default: 999]
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = image_limit)]
    pub limit_mm_per_prompt: usize,
    /// Take no images, and do not load the vision tower
    #[arg(long)]
    pub language_model_only: bool,
    /// Bounds on an image's area, such as {"size": {"longest_edge": 1048576, "shortest_edge": 65536}}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub mm_processor_kwargs: Option<Object>,
    /// Only settings for video and audio, which are moot, and those for images that hold anyway
    #[arg(long, value_name = "JSON", value_parser = media_settings)]
    media_io_kwargs: Option<Object>,
    /// Let a request bring its own bounds
    #[arg(long)]
    pub trust_request_mm_kwargs: bool,
    /// Host memory for images that have been encoded
    #[arg(long, value_name = "GIB", default_value = "1", value_parser = gibibytes)]
    pub mm_processor_cache_gb: usize,
    /// Fetch images only from these hosts, which may be private [default: any public host]
    #[arg(long, value_name = "HOST", num_args = 1.., value_parser = not_empty)]
    pub allowed_media_domains: Vec<String>,
    /// Let file: URLs name what is in this folder
    #[arg(long, value_name = "FOLDER", value_parser = folder)]
    pub allowed_local_media_path: Option<Folder>,
}

/// Canonical, or none for an empty value.
#[derive(Clone, Debug)]
pub struct Folder(pub Option<PathBuf>);

fn folder(text: &str) -> Result<Folder> {
    let path = (!text.is_empty()).then(|| std::fs::canonicalize(text)).transpose()?;
    ensure!(path.as_ref().is_none_or(|path| path.is_dir()), "it is not a folder");
    Ok(Folder(path))
}

fn media_settings(text: &str) -> Result<Object> {
    let settings = json_object(text)?;
    let Some(image) = settings.get("image") else { return Ok(settings) };
    for (key, value) in image.as_object().context("write an object for image")? {
        let holds = match key.as_str() {
            "rgba_background_color" => *value == serde_json::json!([255, 255, 255]),
            "image_mode" => value == "RGB",
            "image_backend" => true,
            _ => false,
        };
        ensure!(
            holds,
            "sconce does not support {value} for image.{key}. Images become RGB, on a white background"
        );
    }
    Ok(settings)
}

/// The limits on video and audio are moot.
fn image_limit(text: &str) -> Result<usize> {
    let limits = json_object(text)?;
    if let Some(key) = limits.keys().find(|key| !["image", "video", "audio"].contains(&key.as_str())) {
        bail!("{key:?} is none of image, video and audio");
    }
    let count = limits
        .get("image")
        .and_then(|limit| if limit.is_object() { limit.get("count") } else { Some(limit) });
    count.map_or(Ok(DEFAULT_IMAGES), |count| {
        Ok(count.as_u64().context("write a whole number for image")? as usize)
    })
}

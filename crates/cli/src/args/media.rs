//! The flags for images and videos.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use sconce_chat::VideoSettings;
use serde_json::Value;

use super::values::{Object, gibibytes, json_object, not_empty};

/// The most images, and the most videos, in one prompt. It is vLLM's default.
const DEFAULT_COUNT: usize = 999;

#[derive(Args, Debug)]
#[command(next_help_heading = "Images and videos")]
pub struct Media {
    /// The most images and videos in one prompt, such as {"image": 2, "video": 1}. With 0 images, the vision
    /// tower is loaded only if a count of videos above 0 is given [default: 999 each]
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = counts)]
    pub limit_mm_per_prompt: Counts,
    /// Take no images or videos, and do not load the vision tower
    #[arg(long)]
    pub language_model_only: bool,
    /// How images are resized, such as {"size": {"longest_edge": 1048576, "shortest_edge": 65536}}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub mm_processor_kwargs: Option<Object>,
    /// How a video is sampled, such as {"video": {"num_frames": 32, "fps": 1}}
    #[arg(long, value_name = "JSON", value_parser = media_settings)]
    pub media_io_kwargs: Option<Object>,
    /// Let a request bring its own mm_processor_kwargs
    #[arg(long)]
    pub trust_request_mm_kwargs: bool,
    /// Host memory for the cache of encoded images
    #[arg(long, value_name = "GIB", default_value = "1", value_parser = gibibytes)]
    pub mm_processor_cache_gb: usize,
    /// Fetch files only from these hosts, which may be private [default: any public host]
    #[arg(long, value_name = "HOST", num_args = 1.., value_parser = not_empty)]
    pub allowed_media_domains: Vec<String>,
    /// Let file: URLs name what is in this folder
    #[arg(long, value_name = "FOLDER", value_parser = folder)]
    pub allowed_local_media_path: Option<Folder>,
}

/// A canonical path, or `None` if the flag's value is empty.
#[derive(Clone, Debug)]
pub struct Folder(pub Option<PathBuf>);

fn folder(text: &str) -> Result<Folder> {
    let path = (!text.is_empty()).then(|| std::fs::canonicalize(text)).transpose()?;
    ensure!(path.as_ref().is_none_or(|path| path.is_dir()), "it is not a folder");
    Ok(Folder(path))
}

/// Returns the settings for videos. Those for images may only ask for what happens anyway, and those for audio are ignored.
fn media_settings(text: &str) -> Result<Object> {
    let settings = json_object(text)?;
    let section = |name: &str| match settings.get(name) {
        Some(section) => section.as_object().cloned().with_context(|| format!("write an object for {name}")),
        None => Ok(Object::new()),
    };
    for (key, value) in &section("image")? {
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
    let video = section("video")?;
    for (key, value) in &video {
        VideoSettings::default().adopt(key, value)?;
    }
    Ok(video)
}

/// The most images and videos in one prompt.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    pub images: usize,
    pub videos: Option<usize>,
}

impl Counts {
    pub fn videos_or_default(self) -> usize {
        self.videos.unwrap_or(DEFAULT_COUNT)
    }
}

/// A limit on audio is accepted and ignored.
fn counts(text: &str) -> Result<Counts> {
    let limits = json_object(text)?;
    if let Some(key) = limits.keys().find(|key| !["image", "video", "audio"].contains(&key.as_str())) {
        bail!("{key:?} is none of image, video and audio");
    }
    let count = |name: &str| {
        let count = limits
            .get(name)
            .and_then(|limit| if limit.is_object() { limit.get("count") } else { Some(limit) });
        let whole =
            |count: &Value| count.as_u64().with_context(|| format!("write a whole number for {name}"));
        count.map(|count| whole(count).map(|count| count as usize)).transpose()
    };
    Ok(Counts { images: count("image")?.unwrap_or(DEFAULT_COUNT), videos: count("video")? })
}

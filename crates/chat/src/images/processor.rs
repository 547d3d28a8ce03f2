//! The settings of a checkpoint's image and video processors.

use anyhow::{Context, Result, ensure};
use fast_image_resize::FilterType;
use serde_json::{Map, Value};

use super::size::{PixelBounds, TOKEN_SIDE, count, soft_token_grid};
use super::video::VideoSettings;

type Settings = Map<String, Value>;

/// How an image's size is picked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    /// The image keeps its shape, and its area is brought within these bounds.
    Area(PixelBounds),
    /// So many tokens along each side, whatever the image's shape.
    Square { tokens: usize, token_side: usize },
    /// The image keeps its shape, and gets up to `most` tokens.
    SoftTokens { most: usize, token_side: usize },
}

impl Sizing {
    pub const DEFAULT_SOFT_TOKENS: usize = 280;

    /// The rows and columns of tokens.
    pub(super) fn grid(self, height: u32, width: u32) -> Result<(usize, usize)> {
        match self {
            Self::Area(bounds) => bounds.grid(height, width),
            Self::Square { tokens, .. } => Ok((tokens, tokens)),
            Self::SoftTokens { most, token_side } => soft_token_grid(height, width, most, token_side),
        }
    }

    /// The side of the square that a token stands for, in pixels.
    pub(super) fn token_side(self) -> usize {
        match self {
            Self::Area(_) => TOKEN_SIDE,
            Self::Square { token_side, .. } | Self::SoftTokens { token_side, .. } => token_side,
        }
    }

    pub(super) fn filter(self) -> FilterType {
        if matches!(self, Self::Square { .. }) { FilterType::Bilinear } else { FilterType::CatmullRom }
    }

    fn adopt(&mut self, key: &str, value: &Value) -> Result<bool> {
        match (self, key) {
            (Self::Area(bounds), _) => return bounds.adopt(key, value),
            (Self::SoftTokens { most, .. }, "max_soft_tokens") => *most = count(key, value)? as usize,
            (Self::Square { .. }, "do_pan_and_scan") => {
                ensure!(value == false, "sconce does not support {key}")
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Processor {
    pub images: Sizing,
    /// `None` if the model takes no videos.
    pub videos: Option<VideoSettings>,
}

impl Processor {
    /// Takes settings for images and videos. Returns the keys that mean nothing to either.
    pub fn adopt(&mut self, settings: &Settings) -> Result<Vec<String>> {
        let used = [self.adopt_for_images(settings)?, self.adopt_for_videos(settings)?].concat();
        let all = flattened(settings, &[IMAGE_SECTIONS, VIDEO_SECTIONS].concat())?;
        Ok(all.into_iter().filter(|(key, _)| !used.contains(key)).map(|(key, _)| key.to_owned()).collect())
    }

    /// Returns the keys that it has used.
    pub fn adopt_for_images<'a>(&mut self, settings: &'a Settings) -> Result<Vec<&'a str>> {
        used_keys(settings, &IMAGE_SECTIONS, |key, value| self.images.adopt(key, value))
    }

    pub fn adopt_for_videos<'a>(&mut self, settings: &'a Settings) -> Result<Vec<&'a str>> {
        let Some(videos) = &mut self.videos else { return Ok(Vec::new()) };
        used_keys(settings, &VIDEO_SECTIONS, |key, value| videos.adopt(key, value))
    }

    /// The most tokens that an image, or a pair of a video's frames, can get.
    pub fn max_tokens(&self) -> usize {
        let of_images = match self.images {
            Sizing::Area(bounds) => bounds.max_tokens(),
            Sizing::Square { tokens, .. } => tokens * tokens,
            Sizing::SoftTokens { most, .. } => most,
        };
        of_images.max(self.videos.map_or(0, VideoSettings::max_pair_tokens))
    }
}

const IMAGE_SECTIONS: [&str; 3] = ["size", "images_kwargs", "image_processor"];
const VIDEO_SECTIONS: [&str; 3] = ["size", "videos_kwargs", "video_processor"];

fn used_keys<'a>(
    settings: &'a Settings,
    sections: &[&str],
    mut adopt: impl FnMut(&str, &Value) -> Result<bool>,
) -> Result<Vec<&'a str>> {
    let entries = flattened(settings, sections)?.into_iter();
    entries.filter_map(|(key, value)| adopt(key, value).map(|used| used.then_some(key)).transpose()).collect()
}

/// All keys and values, with those inside `sections` first, so that the top-level keys win.
fn flattened<'a>(settings: &'a Settings, sections: &[&str]) -> Result<Vec<(&'a str, &'a Value)>> {
    let given =
        settings.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.as_str(), value));
    let (nested, plain): (Vec<_>, Vec<_>) = given.partition(|(key, _)| sections.contains(key));
    let mut entries = Vec::new();
    for (key, section) in nested {
        entries.extend(flattened(
            section.as_object().with_context(|| format!("{key} must be an object"))?,
            sections,
        )?);
    }
    entries.extend(plain);
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn adopted(images: Sizing, settings: Value) -> Result<(Processor, Vec<String>)> {
        let mut processor = Processor { images, videos: Some(VideoSettings::default()) };
        processor.adopt(settings.as_object().unwrap()).map(|unused| (processor, unused))
    }

    #[test]
    fn bounds_go_by_several_names_and_the_plain_ones_win() {
        let area = Sizing::Area(PixelBounds::default());
        let settings = json!({
            "max_pixels": 5e3, "min_pixels": null, "crop": 2, "size": { "longest_edge": 9, "shortest_edge": 7 },
            "videos_kwargs": { "min_pixels": 8 },
        });
        let (processor, unused) = adopted(area, settings).unwrap();
        assert_eq!(processor.images, Sizing::Area(PixelBounds { least: 7, most: 5000 }));
        assert_eq!(processor.videos.unwrap().bounds, PixelBounds { least: 8, most: 5000 });
        assert_eq!(unused, ["crop"]);
        assert!(
            adopted(area, json!({ "size": 5 })).is_err()
                && adopted(area, json!({ "max_pixels": 0 })).is_err()
        );
    }

    #[test]
    fn each_way_of_sizing_has_its_own_settings() {
        let soft = |most| Sizing::SoftTokens { most, token_side: 48 };
        let settings = json!({ "image_processor": { "max_soft_tokens": 70 }, "video_processor": { "max_soft_tokens": 9 } });
        assert_eq!(adopted(soft(280), settings).unwrap().0.images, soft(70));
        let square = Sizing::Square { tokens: 16, token_side: 56 };
        assert!(
            adopted(square, json!({ "do_pan_and_scan": true }))
                .unwrap_err()
                .to_string()
                .contains("do_pan_and_scan")
        );
    }
}

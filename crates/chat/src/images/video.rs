//! Which of a video's frames the model sees, and at what size, as in transformers' `Qwen3VLVideoProcessor`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fast_image_resize::FilterType;
use serde_json::Value;

use super::picture::resized;
use super::size::{PixelBounds, TOKEN_SIDE, count};

/// The decoder gets the numbers of all sampled frames in one argument of its command line.
const MAX_FRAMES: u32 = 2048;
const DEFAULT_FPS: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VideoSettings {
    /// Bounds on the pixels of all sampled frames together.
    pub bounds: PixelBounds,
    fps: Option<f64>,
    num_frames: Option<u32>,
    min_frames: u32,
    max_frames: u32,
}

impl Default for VideoSettings {
    fn default() -> Self {
        let bounds = PixelBounds { least: 128 << 10, most: 768 << 10 };
        Self { bounds, fps: None, num_frames: None, min_frames: 4, max_frames: 768 }
    }
}

impl VideoSettings {
    /// Takes a processor's setting, if it is one for videos.
    pub fn adopt(&mut self, key: &str, value: &Value) -> Result<bool> {
        let frames = || {
            let frames = count(key, value)?;
            ensure!(frames <= MAX_FRAMES, "{key} may be {MAX_FRAMES} at most");
            Ok(frames)
        };
        // As in vLLM, -1 stands for none.
        match key {
            "fps" if value == -1 => self.fps = None,
            "fps" => {
                self.fps =
                    Some(value.as_f64().filter(|&fps| fps > 0.0).context("fps must be a number above 0")?)
            }
            "num_frames" if value == -1 => self.num_frames = None,
            "num_frames" => self.num_frames = Some(frames()?),
            "min_frames" => self.min_frames = frames()?,
            "max_frames" => self.max_frames = frames()?,
            _ => return self.bounds.adopt(key, value),
        }
        Ok(true)
    }

    /// The numbers of the frames to take, in rising order, from a video of `total` frames at `fps`.
    pub fn sample(self, total: usize, fps: f64) -> Vec<usize> {
        let by_rate =
            |wanted: f64| ((total as f64 / fps * wanted) as u32).max(self.min_frames).min(self.max_frames);
        let frames = match self.num_frames {
            Some(frames) => self.fps.map_or(frames, |wanted| frames.min(by_rate(wanted))),
            None => by_rate(self.fps.unwrap_or(DEFAULT_FPS)),
        };
        let frames = total.min(frames as usize);
        let step = total.saturating_sub(1) as f64 / (frames.max(2) - 1) as f64;
        (0..frames).map(|index| (index as f64 * step).round_ties_even() as usize).collect()
    }

    /// The rows and columns of tokens for each pair, of so many sampled frames.
    pub fn grid(self, frames: usize, height: u32, width: u32) -> Result<(usize, usize)> {
        let scale = (TOKEN_SIDE as f64 / f64::from(height.min(width))).max(1.0);
        let [height, width] = [height, width].map(|side| (f64::from(side) * scale) as u32);
        let frames = frames.max(2) as f64;
        self.bounds.grid_of_frames(height, width, (frames, (frames / 2.0).round_ties_even() * 2.0))
    }

    pub(super) fn max_pair_tokens(self) -> usize {
        PixelBounds { least: self.bounds.least.div_ceil(2), most: self.bounds.most.div_ceil(2) }.max_tokens()
    }
}

/// A video's sampled frames, at the size at which the model sees them.
pub struct Clip {
    pub(super) grid: (usize, usize),
    /// Pairs of frames, each with its time in seconds. The last may have one frame, which the tower takes twice.
    pub(super) pairs: Vec<(f64, Arc<[u8]>)>,
    frames: usize,
}

impl Clip {
    pub fn new(grid: (usize, usize)) -> Self {
        Self { grid, pairs: Vec::new(), frames: 0 }
    }

    pub fn frame_bytes(&self) -> usize {
        3 * self.grid.0 * self.grid.1 * TOKEN_SIDE * TOKEN_SIDE
    }

    pub fn frames(&self) -> usize {
        self.frames
    }

    /// Adds a frame in 8-bit RGB, of this height and width.
    pub fn push(&mut self, seconds: f64, rgb: &[u8], size: (u32, u32)) -> Result<()> {
        let wanted = ((self.grid.0 * TOKEN_SIDE) as u32, (self.grid.1 * TOKEN_SIDE) as u32);
        let frame = resized(rgb, size, wanted, FilterType::CatmullRom)?;
        match self.pairs.last_mut().filter(|_| self.frames % 2 == 1) {
            Some((time, pixels)) => {
                (*time, *pixels) = ((*time + seconds) / 2.0, [pixels, &frame[..]].concat().into())
            }
            None => self.pairs.push((seconds, frame.into())),
        }
        self.frames += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(settings: Value) -> VideoSettings {
        let mut videos = VideoSettings::default();
        settings
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| assert!(videos.adopt(key, value).unwrap()));
        videos
    }

    /// The expected values are transformers'.
    #[test]
    fn frames_are_spread_from_the_first_to_the_last() {
        assert_eq!(with(json!({})).sample(76, 25.0), [0, 15, 30, 45, 60, 75]);
        assert_eq!(with(json!({})).sample(10, 30.0), [0, 3, 6, 9]);
        assert_eq!(with(json!({})).sample(3, 30.0), [0, 1, 2]);
        assert_eq!(with(json!({ "num_frames": 5 })).sample(11, 30.0), [0, 2, 5, 8, 10]);
        assert_eq!(with(json!({ "fps": 0.5, "num_frames": -1 })).sample(101, 10.0), [0, 25, 50, 75, 100]);
        assert_eq!(with(json!({})).sample(1 << 20, 30.0).len(), 768);
    }

    #[test]
    fn the_bounds_are_on_all_frames_together() {
        let release = with(json!({ "shortest_edge": 4096, "longest_edge": 25_165_824 }));
        for (frames, sides, grid) in
            [(4, (1080, 1920), (34, 60)), (120, (1080, 1920), (10, 19)), (4, (16, 20), (1, 1))]
        {
            assert_eq!(release.grid(frames, sides.0, sides.1).unwrap(), grid, "{frames} of {sides:?}");
        }
    }

    #[test]
    fn no_pair_has_more_tokens_than_are_planned_for() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut spread = |bits: f64| (rng.f64() * bits).exp2() as u32;
        for _ in 0..100_000 {
            let videos = with(json!({ "min_pixels": spread(22.0), "max_pixels": spread(25.0) }));
            if let Ok((rows, columns)) = videos.grid(spread(6.0) as usize, spread(13.0), spread(13.0)) {
                assert!((1..=videos.max_pair_tokens()).contains(&(rows * columns)), "{videos:?}");
            }
        }
    }

    #[test]
    fn a_pair_has_the_mean_of_its_times() {
        let mut clip = Clip::new((1, 1));
        [0.0, 0.5, 2.0].iter().for_each(|&seconds| clip.push(seconds, &[7; 12], (2, 2)).unwrap());
        let pairs = Vec::from_iter(clip.pairs.iter().map(|(seconds, pixels)| (*seconds, pixels.len())));
        assert_eq!(pairs, [(0.25, 2 * clip.frame_bytes()), (2.0, clip.frame_bytes())]);
    }
}

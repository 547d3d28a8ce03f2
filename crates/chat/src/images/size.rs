//! The size at which the model sees an image.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const MOST_ASPECT: f64 = 200.0;
/// A token stands for a square with sides of so many pixels.
pub(super) const TOKEN_SIDE: usize = 32;
const TOKEN_PIXELS: f64 = (TOKEN_SIDE * TOKEN_SIDE) as f64;

/// Bounds on an image's area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PixelBounds {
    pub least: u32,
    pub most: u32,
}

impl Default for PixelBounds {
    fn default() -> Self {
        Self { least: 1 << 16, most: 1 << 24 }
    }
}

impl PixelBounds {
    /// Takes a processor's setting if it is a bound, and returns whether it was.
    pub(super) fn adopt(&mut self, key: &str, value: &Value) -> Result<bool> {
        match key {
            "shortest_edge" | "min_pixels" => self.least = count(key, value)?,
            "longest_edge" | "max_pixels" => self.most = count(key, value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The rows and columns of tokens.
    pub fn grid(self, height: u32, width: u32) -> Result<(usize, usize)> {
        self.grid_of_frames(height, width, (1.0, 1.0))
    }

    /// The grid of a video, whose bounds are on all frames together. `paired` is `frames` rounded to whole pairs.
    pub(super) fn grid_of_frames(
        self,
        height: u32,
        width: u32,
        (frames, paired): (f64, f64),
    ) -> Result<(usize, usize)> {
        check_aspect(height, width)?;
        let (sides, token) = ([height, width].map(f64::from), TOKEN_SIDE as f64);
        let (rounded, area) =
            (sides.map(|side| (side / token).round_ties_even()), frames * sides[0] * sides[1]);
        // The operations are in the order of transformers', whose rounding decides some sizes.
        let grid = match paired * rounded[0] * rounded[1] * TOKEN_PIXELS {
            pixels if pixels > f64::from(self.most) => {
                sides.map(|side| (side / (area / f64::from(self.most)).sqrt() / token).floor().max(1.0))
            }
            pixels if pixels < f64::from(self.least) => {
                sides.map(|side| (side * (f64::from(self.least) / area).sqrt() / token).ceil())
            }
            _ => rounded,
        };
        Ok((grid[0] as usize, grid[1] as usize))
    }

    /// The most tokens that any image can get. Rounding can take a thin one past the bounds.
    pub fn max_tokens(self) -> usize {
        let [least, most] = [self.least, self.most].map(|pixels| f64::from(pixels) / TOKEN_PIXELS);
        let enlarged = ((least * MOST_ASPECT).sqrt() + 1.0) * ((least / MOST_ASPECT).sqrt() + 1.0);
        most.max((most * MOST_ASPECT).sqrt()).max(enlarged) as usize
    }
}

/// The largest grid of the image's shape that has no more than `most` tokens.
pub(super) fn soft_token_grid(
    height: u32,
    width: u32,
    most: usize,
    token_side: usize,
) -> Result<(usize, usize)> {
    check_aspect(height, width)?;
    let factor = ((most * token_side * token_side) as f64 / (f64::from(height) * f64::from(width))).sqrt();
    Ok(match [height, width].map(|side| (factor * f64::from(side) / token_side as f64) as usize) {
        [0, _] => (1, most.min((width / height) as usize).max(1)),
        [_, 0] => (most.min((height / width) as usize).max(1), 1),
        [rows, columns] => (rows, columns),
    })
}

fn check_aspect(height: u32, width: u32) -> Result<()> {
    ensure!(
        (1.0 / MOST_ASPECT..=MOST_ASPECT).contains(&(f64::from(height) / f64::from(width))),
        "is {width} by {height} pixels, and no side may be over {MOST_ASPECT} times the other"
    );
    Ok(())
}

/// The value of a setting that counts something.
pub(super) fn count(key: &str, value: &Value) -> Result<u32> {
    let count = value.as_f64().filter(|count| (1.0..=f64::from(u32::MAX)).contains(count));
    Ok(count.with_context(|| format!("{key} must be a number from 1 on, not {value}"))? as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sides_round_halves_to_even_and_the_area_keeps_its_bounds() {
        let bounds = PixelBounds { most: 1 << 20, ..PixelBounds::default() };
        for (sides, grid) in [
            ((336, 368), (10, 12)),
            ((1, 1), (8, 8)),
            ((10, 30), (5, 14)),
            ((3024, 4032), (27, 36)),
            ((2, 400), (1, 114)),
        ] {
            assert_eq!(bounds.grid(sides.0, sides.1).unwrap(), grid, "{sides:?}");
        }
        assert!([(2, 401), (401, 2), (0, 0)].iter().all(|sides| bounds.grid(sides.0, sides.1).is_err()));
        assert_eq!([bounds, PixelBounds::default()].map(PixelBounds::max_tokens), [1024, 16384]);
    }

    #[test]
    fn no_image_has_more_tokens_than_are_planned_for() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut spread = |bits: f64| (rng.f64() * bits).exp2() as u32;
        for _ in 0..100_000 {
            let (bounds, height, width) =
                (PixelBounds { least: spread(22.0), most: spread(25.0) }, spread(14.0), spread(14.0));
            if let Ok((rows, columns)) = bounds.grid(height, width) {
                assert!(
                    (1..=bounds.max_tokens()).contains(&(rows * columns)),
                    "{height} by {width} in {bounds:?}"
                );
            }
        }
    }

    #[test]
    fn soft_tokens_fill_their_budget_in_the_image_s_shape() {
        for (sides, most, grid) in [
            ((480, 640), 280, (14, 19)),
            ((1, 1), 280, (16, 16)),
            ((3, 500), 70, (1, 70)),
            ((100, 1), 70, (70, 1)),
        ] {
            assert_eq!(soft_token_grid(sides.0, sides.1, most, 48).unwrap(), grid, "{sides:?}");
        }
    }
}

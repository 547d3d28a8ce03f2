//! The size at which the model sees an image.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

const MOST_ASPECT: f64 = 200.0;
/// A token stands for a square with sides of so many pixels.
pub(super) const TOKEN_SIDE: usize = 32;
const TOKEN_PIXELS: f64 = (TOKEN_SIDE * TOKEN_SIDE) as f64;

/// On an image's area.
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
    /// Takes them from a processor's settings, under any of their names. Returns the keys that mean nothing here.
    pub fn adopt(&mut self, settings: &Map<String, Value>) -> Result<Vec<String>> {
        let (sections, others): (Vec<_>, Vec<_>) = settings
            .iter()
            .filter(|(_, value)| !value.is_null())
            .partition(|(key, _)| ["size", "images_kwargs", "image_processor"].contains(&key.as_str()));
        let mut unused = Vec::new();
        for (key, section) in sections {
            unused.extend(
                self.adopt(section.as_object().with_context(|| format!("{key} must be an object"))?)?,
            );
        }
        for (key, value) in others {
            let bound = match key.as_str() {
                "shortest_edge" | "min_pixels" => &mut self.least,
                "longest_edge" | "max_pixels" => &mut self.most,
                _ => {
                    unused.push(key.clone());
                    continue;
                }
            };
            let pixels = value.as_f64().filter(|pixels| (1.0..=f64::from(u32::MAX)).contains(pixels));
            *bound = pixels.with_context(|| format!("{key} must be a number of pixels, not {value}"))? as u32;
        }
        Ok(unused)
    }

    /// The rows and columns of tokens.
    pub fn grid(self, height: u32, width: u32) -> Result<(usize, usize)> {
        let (sides, token) = ([height, width].map(f64::from), TOKEN_SIDE as f64);
        ensure!(
            (1.0 / MOST_ASPECT..=MOST_ASPECT).contains(&(sides[0] / sides[1])),
            "is {width} by {height} pixels, and no side may be over {MOST_ASPECT} times the other"
        );
        let (rounded, area) = (sides.map(|side| (side / token).round_ties_even()), sides[0] * sides[1]);
        // The operations are in the order of transformers', whose rounding decides some sizes.
        let grid = match rounded[0] * rounded[1] * TOKEN_PIXELS {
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

    /// Of any image. Rounding can take a thin one past the bounds.
    pub fn max_tokens(self) -> usize {
        let [least, most] = [self.least, self.most].map(|pixels| f64::from(pixels) / TOKEN_PIXELS);
        let enlarged = ((least * MOST_ASPECT).sqrt() + 1.0) * ((least / MOST_ASPECT).sqrt() + 1.0);
        most.max((most * MOST_ASPECT).sqrt()).max(enlarged) as usize
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
    fn bounds_go_by_several_names_and_the_plain_ones_win() {
        let adopted = |settings: Value| {
            let mut bounds = PixelBounds::default();
            bounds.adopt(settings.as_object().unwrap()).map(|unused| (bounds.least, bounds.most, unused))
        };
        let settings = json!({ "max_pixels": 5e3, "min_pixels": null, "fps": 2, "size": { "longest_edge": 9, "shortest_edge": 7 } });
        assert_eq!(adopted(settings).unwrap(), (7, 5000, vec!["fps".into()]));
        assert!(adopted(json!({ "size": 5 })).is_err() && adopted(json!({ "max_pixels": 0 })).is_err());
    }
}

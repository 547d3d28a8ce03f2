//! RoPE's frequencies, with the ways of stretching them over a longer context.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use sconce_ops::Rope;
use serde::Deserialize;
use serde_json::Value;

use crate::config::{self, Config};

#[derive(Clone, Deserialize)]
pub struct RopeConfig {
    rope_type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    mrope_section: Option<[usize; 3]>,
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,
}

impl RopeConfig {
    /// Gathers the settings from wherever they stand. `rope_scaling` wins: beside `rope_parameters`, it is one
    /// that the user has added.
    pub fn new(config: &Config) -> Result<Self> {
        let entry = |key: &str| Some((key.to_owned(), config.get(key)?.clone()));
        let section = |key: &str| config.get(key).and_then(Value::as_object);
        let mut gathered: Config =
            ["rope_theta", "partial_rotary_factor"].into_iter().filter_map(entry).collect();
        for section in ["rope_parameters", "rope_scaling"].into_iter().filter_map(section) {
            // `type` is the older name of `rope_type`.
            gathered.extend(section.get("type").map(|kind| ("rope_type".to_owned(), kind.clone())));
            gathered.extend(section.clone());
        }
        // Unlike the others, this key wins at the top level.
        gathered.extend(entry("original_max_position_embeddings").filter(|(_, value)| !value.is_null()));
        config::parse(&gathered)
    }

    /// Fills in a family's defaults.
    pub fn or_defaults(self, theta: f64, rotated_share: f64) -> Self {
        Self {
            rope_theta: self.rope_theta.or(Some(theta)),
            partial_rotary_factor: self.partial_rotary_factor.or(Some(rotated_share)),
            ..self
        }
    }

    pub fn unscaled(self) -> Self {
        Self { rope_type: None, ..self }
    }

    /// The longest context, given the config's `max_position_embeddings`.
    pub fn max_len(&self, positions: usize) -> usize {
        let trained = match self.rope_type.as_deref() {
            Some("linear") => positions as f64,
            Some("yarn") => self.original_max_position_embeddings.unwrap_or(positions as f64),
            _ => return positions,
        };
        positions.max((trained * self.factor.unwrap_or(1.0)) as usize)
    }

    pub fn build(&self, head_dim: usize, positions: usize) -> Result<Rope> {
        let (kind, theta) =
            (self.rope_type.as_deref().unwrap_or("default"), self.rope_theta.unwrap_or(10_000.0));
        let rotated = (head_dim as f64 * self.partial_rotary_factor.unwrap_or(1.0)).floor();
        ensure!(theta > 0.0, "config.json: rope_theta must be above 0");
        ensure!(
            (2.0..=head_dim as f64).contains(&rotated),
            "config.json: cannot rotate {rotated} of {head_dim} dimensions"
        );
        let needed = |value: Option<f64>, key: &str| {
            value
                .filter(|&value| value > 0.0)
                .with_context(|| format!("config.json: {kind} RoPE scaling needs a positive {key}"))
        };
        let original = self.original_max_position_embeddings.unwrap_or(positions as f64);

        // Each kind divides some share of each frequency by the factor.
        let slowed: Box<dyn Fn(f64, f64) -> f64> = match kind {
            "default" | "linear" | "proportional" => Box::new(|_, _| 1.0),
            "llama3" => {
                let (low, high) = (
                    needed(self.low_freq_factor, "low_freq_factor")?,
                    needed(self.high_freq_factor, "high_freq_factor")?,
                );
                Box::new(move |_, frequency| 1.0 - ramp(original * frequency / TAU, low, high))
            }
            "yarn" => {
                let index_with = |turns: f64| rotated * (original / (TAU * turns)).ln() / (2.0 * theta.ln());
                let (mut low, mut high) =
                    (index_with(self.beta_fast.unwrap_or(32.0)), index_with(self.beta_slow.unwrap_or(1.0)));
                if self.truncate != Some(false) {
                    (low, high) = (low.floor(), high.ceil());
                }
                Box::new(move |index, _| ramp(index, low.max(0.0), high.min(rotated - 1.0)))
            }
            other => bail!(
                "config.json: RoPE scaling of type {other:?} is not supported; llama3, linear, proportional and yarn are"
            ),
        };
        let factor = match kind {
            "default" => 1.0,
            "proportional" if self.factor.is_none() => 1.0,
            "yarn" if self.factor.is_none() => {
                positions as f64 / needed(self.original_max_position_embeddings, "factor")?
            }
            _ => needed(self.factor, "factor")?,
        };
        // The proportional kind has the pairs and the frequencies of the whole head, of which the slowest stand still.
        let span = if kind == "proportional" { head_dim as f64 } else { rotated };
        let frequencies = (0..span as usize / 2).map(|index| {
            let frequency =
                if index < rotated as usize / 2 { theta.powf(-2.0 * index as f64 / span) } else { 0.0 };
            (frequency * (1.0 - slowed(index as f64, frequency) * (1.0 - 1.0 / factor))) as f32
        });
        let magnitude = if kind == "yarn" { self.yarn_magnitude(factor) } else { 1.0 };
        Ok(Rope::in_time(frequencies.collect(), magnitude as f32))
    }

    /// LongRoPE, if the config has its factors, and otherwise [`Self::build`]. Keys stay in the cache as they were
    /// rotated, so one list has to serve all sequences: the long one if `max_model_len` is over the original length.
    pub fn build_long(&self, head_dim: usize, positions: usize, max_model_len: usize) -> Result<Rope> {
        // Early releases of Phi-3 call it `su` or `yarn`.
        if !matches!(self.rope_type.as_deref(), Some("longrope" | "su" | "yarn")) {
            return self.build(head_dim, positions);
        }
        let plain = self.clone().unscaled().build(head_dim, positions)?.frequencies;
        let original = self.original_max_position_embeddings.unwrap_or(positions as f64);
        ensure!(original > 1.0, "config.json: original_max_position_embeddings must be above 1");
        let (key, factors) = match max_model_len as f64 > original {
            true => ("long_factor", &self.long_factor),
            false => ("short_factor", &self.short_factor),
        };
        let factors = factors
            .as_ref()
            .filter(|factors| factors.len() == plain.len() && factors.iter().all(|&factor| factor > 0.0))
            .with_context(|| {
                format!("config.json: LongRoPE needs a {key} of {} positive numbers", plain.len())
            })?;
        let stretch = self.factor.unwrap_or(positions as f64 / original).max(1.0);
        let magnitude = self.attention_factor.unwrap_or((1.0 + stretch.ln() / original.ln()).sqrt());
        let frequencies =
            plain.iter().zip(factors).map(|(&frequency, factor)| (f64::from(frequency) / factor) as f32);
        Ok(Rope::in_time(frequencies.collect(), magnitude as f32))
    }

    /// M-RoPE: the axes take turns, until height and width have had their sections.
    pub fn interleaved(&self, rope: Rope, default_sections: [usize; 3]) -> Rope {
        let sections = self.mrope_section.unwrap_or(default_sections);
        let axis = |index: usize| if index / 3 < sections[index % 3] { index as u32 % 3 } else { 0 };
        Rope { axes: (0..rope.frequencies.len()).map(axis).collect(), ..rope }
    }

    fn yarn_magnitude(&self, factor: f64) -> f64 {
        let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        })
    }
}

/// A RoPE that rotates nothing, for a model with absolute positions: the cache's `write` always takes one.
pub fn identity() -> Rope {
    Rope::in_time(vec![0.0; 2], 1.0)
}

/// 0 up to `low`, and 1 from `high` on.
fn ramp(value: f64, low: f64, high: f64) -> f64 {
    ((value - low) / (high - low).max(1e-3)).clamp(0.0, 1.0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn yarn_takes_its_original_length_from_the_top_and_its_factor_from_the_lengths() {
        let build =
            |config: Value| RopeConfig::new(config.as_object().unwrap()).unwrap().build(12, 512).unwrap();
        let spelled = build(
            json!({ "rope_scaling": { "type": "yarn", "factor": 4, "original_max_position_embeddings": 128 } }),
        );
        let implied = build(json!({
            "original_max_position_embeddings": 128, "rope_scaling": { "type": "yarn", "original_max_position_embeddings": 64 },
        }));
        assert_eq!((implied.frequencies, implied.magnitude), (spelled.frequencies, spelled.magnitude));
    }

    /// The expected numbers are those of transformers 5.19.
    #[test]
    fn linear_and_yarn_scaling() {
        let yarn = json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256 });
        let tuned = json!({
            "type": "yarn", "factor": 4, "original_max_position_embeddings": 256,
            "beta_fast": 8, "beta_slow": 2, "truncate": false, "attention_factor": 1.5,
        });
        for (scaling, frequencies, magnitude, max_len) in [
            (
                json!({ "type": "linear", "factor": 4 }),
                [0.25, 0.07905694, 0.025, 0.007905695, 0.0025],
                1.0,
                2048,
            ),
            (yarn, [1.0, 0.2569351, 0.0625, 0.01383497, 0.0025], 1.1386294, 1024),
            (tuned, [1.0, 0.3162278, 0.06349659, 0.007905695, 0.0025], 1.5, 1024),
        ] {
            let config = json!({ "rope_parameters": { "rope_type": "default", "rope_theta": 1000 }, "rope_scaling": scaling });
            let config = RopeConfig::new(config.as_object().unwrap()).unwrap();
            let rope = config.build(12, 512).unwrap();
            let close = |(got, expected): (&f32, f32)| (got / expected - 1.0).abs() < 1e-6;
            assert!(rope.frequencies.iter().zip(frequencies).all(close), "{scaling}: {rope:?}");
            assert_eq!(
                (rope.frequencies.len(), rope.magnitude, config.max_len(512)),
                (6, magnitude, max_len)
            );
        }
    }
}

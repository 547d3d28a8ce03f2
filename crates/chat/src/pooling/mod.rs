//! Embeddings and classifiers: what a model that pools can do, and what becomes of its hidden states.

mod inputs;

use std::collections::HashMap;

use sconce_engine::{Invalid, PoolingType};
use serde::Deserialize;

pub use self::inputs::{Cut, PoolingInput, PoolingRequest};
use crate::Delta;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Embed,
    Classify,
    TokenEmbed,
    TokenClassify,
}

impl Task {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Embed => "embed",
            Self::Classify => "classify",
            Self::TokenEmbed => "token_embed",
            Self::TokenClassify => "token_classify",
        }
    }

    pub fn is_by_token(self) -> bool {
        matches!(self, Self::TokenEmbed | Self::TokenClassify)
    }

    pub fn embeds(self) -> bool {
        matches!(self, Self::Embed | Self::TokenEmbed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Identity,
    Normalize,
    Sigmoid,
    Softmax,
}

impl Activation {
    fn apply(self, values: &mut [f32]) {
        let mut divisor = 1.0;
        match self {
            Self::Identity => {}
            Self::Normalize => divisor = length(values),
            Self::Sigmoid => values.iter_mut().for_each(|value| *value = 1.0 / (1.0 + (-*value).exp())),
            Self::Softmax => {
                let largest = values.iter().copied().fold(f32::MIN, f32::max);
                values.iter_mut().for_each(|value| *value = (*value - largest).exp());
                divisor = values.iter().sum();
            }
        }
        values.iter_mut().for_each(|value| *value /= divisor);
    }
}

/// The Euclidean norm, but never 0, as in PyTorch's `normalize`.
fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12) as f32
}

pub fn cosine(left: &[f32], right: &[f32]) -> f32 {
    let product: f64 = left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum();
    (product / f64::from(length(left)) / f64::from(length(right))) as f32
}

/// Applies sentence-transformers' `Dense` modules to vectors that lie end to end.
pub type Projection = Box<dyn Fn(Vec<f32>) -> anyhow::Result<Vec<f32>> + Send + Sync>;

/// A language model that classifies by the logits of some tokens after the prompt.
#[derive(Clone, Debug)]
pub enum LabelTokens {
    /// One label, whose logit is that of the second less that of the first.
    Contrast([u32; 2]),
    Each(Vec<u32>),
}

pub struct Pooler {
    /// The tasks that the model can do. The first is the default.
    pub tasks: Vec<Task>,
    /// How hidden states are pooled, for the tasks that are not by token.
    pub kind: PoolingType,
    pub label_tokens: Option<LabelTokens>,
    pub projection: Projection,
    /// The length of a vector after the projection.
    pub width: usize,
    /// The sizes that an embedding may be cut to. Empty allows any, and `None` none.
    pub matryoshka: Option<Vec<usize>>,
    pub labels: Vec<String>,
    /// A classifier's logits become `(logit - mean) / sigma`.
    pub logit_mean_and_sigma: (f32, f32),
    pub activation: Activation,
    /// What applies unless a request has its own settings.
    pub finishing: Finishing,
    pub lowercase: bool,
    /// What goes before a text, by the names that sentence-transformers has for them.
    pub prompts: HashMap<String, String>,
    /// Whether a pair of texts goes through the chat template, with the roles `query` and `document`.
    pub renders_pairs: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Finishing {
    pub dimensions: Option<usize>,
    pub use_activation: bool,
}

impl Pooler {
    pub fn check_dimensions(&self, task: Task, dimensions: usize) -> Result<(), Invalid> {
        let problem = match &self.matryoshka {
            _ if !task.embeds() => "is only for embeddings".into(),
            _ if dimensions == self.width => return Ok(()),
            None => format!(
                "must be {}, since this model is not made for shorter embeddings. If it is, pass --hf-overrides.is_matryoshka true",
                self.width
            ),
            Some(sizes) if !sizes.is_empty() && !sizes.contains(&dimensions) => {
                format!("must be one of {sizes:?}")
            }
            Some(_) if !(1..self.width).contains(&dimensions) => format!("must be from 1 to {}", self.width),
            Some(_) => return Ok(()),
        };
        Err(Invalid::new("dimensions", problem))
    }

    /// The vectors of a whole choice: one, or one for each token.
    pub fn finish(&self, delta: Delta, finishing: Finishing) -> anyhow::Result<Vec<Vec<f32>>> {
        let logit = |id: &u32| {
            let mut listed = delta.logprobs.iter().flat_map(|logprob| &logprob.alternatives);
            listed.find(|candidate| candidate.id == *id).map_or(f32::NAN, |candidate| candidate.logprob)
        };
        let values = match &self.label_tokens {
            Some(LabelTokens::Contrast([no, yes])) => vec![logit(yes) - logit(no)],
            Some(LabelTokens::Each(ids)) => ids.iter().map(logit).collect(),
            None => (self.projection)(delta.pooled)?,
        };
        let (mean, sigma) = self.logit_mean_and_sigma;
        let finish = |vector: &[f32]| {
            let kept = vector.iter().take(finishing.dimensions.unwrap_or(self.width));
            let mut vector = Vec::from_iter(kept.map(|value| (value - mean) / sigma));
            if finishing.use_activation {
                self.activation.apply(&mut vector);
            }
            vector
        };
        Ok(values.chunks(self.width).map(finish).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_keep_large_and_empty_vectors_finite() {
        for (activation, mut values, expected) in [
            (Activation::Normalize, [3e30, -4e30], [0.6, -0.8]),
            (Activation::Normalize, [0.0; 2], [0.0; 2]),
            (Activation::Sigmoid, [0.0, -1e3], [0.5, 0.0]),
            (Activation::Softmax, [1e3, 1e3], [0.5, 0.5]),
        ] {
            activation.apply(&mut values);
            assert!(
                values.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-6),
                "{activation:?}"
            );
        }
        assert_eq!(cosine(&[2.0, 0.0], &[3.0, 4.0]), 0.6);
    }
}

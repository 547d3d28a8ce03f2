//! Grouped-query self-attention over the paged cache.

use candle_core::{Result, Tensor};
use sconce_ops::{QkNorm, Rows, Seat};

use super::{Linear, Pass, RmsNorm};

use crate::weights::Weights;

#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// The epsilon of the per-head norms, if there are any.
    pub qk_norm: Option<f32>,
}

impl AttentionConfig {
    /// What a row takes between the layer's input and its output: the projections, the queries and their results.
    pub fn numbers_per_row(&self) -> usize {
        (3 * self.heads + 2 * self.kv_heads) * self.head_dim
    }
}

pub struct Attention {
    qkv: Linear,
    norms: Option<[RmsNorm; 2]>,
    output: Linear,
    scale: f32,
    seat: Seat,
}

impl Attention {
    pub fn new(weights: &Weights, config: AttentionConfig, seat: Seat) -> Self {
        let (width, kv_width) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let projections = [("q_proj", width), ("k_proj", kv_width), ("v_proj", kv_width)];
        Self {
            qkv: Linear::new(weights, &projections, config.hidden, config.qkv_bias),
            norms: config.qk_norm.map(|eps| {
                ["q_norm", "k_norm"].map(|name| RmsNorm::new(weights, name, config.head_dim, eps))
            }),
            output: Linear::new(weights, &[("o_proj", config.hidden)], width, config.output_bias),
            scale: (config.head_dim as f32).powf(-0.5),
            seat,
        }
    }

    pub fn forward(&self, pass: &mut Pass, x: &Tensor, rotations: &Tensor) -> Result<Rows> {
        let norm = match &self.norms {
            Some([query, key]) => Some(QkNorm { query: query.parameters()?, key: key.parameters()? }),
            None => None,
        };
        let queries = pass.inputs.cache.write(self.seat, &*self.qkv.forward(x)?, norm, rotations)?;
        self.output.forward(&*pass.inputs.cache.attend(self.seat, &queries, self.scale)?)
    }
}

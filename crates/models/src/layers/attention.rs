//! Grouped-query self-attention over the paged cache.

use anyhow::ensure;
use candle_core::{Result, Tensor};
use sconce_ops::{KvLayer, QkNorm, Rows};

use super::{Linear, NormConfig, Pass, RmsNorm};
use crate::weights::{Slot, Weights};

#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: Option<NormConfig>,
    /// Whether `q_proj` also makes a gate for each head's result.
    pub gated: bool,
    /// Scores are divided by the square root of this.
    pub scale_dim: f32,
}

impl AttentionConfig {
    /// With nothing but the sizes.
    pub fn plain(hidden: usize, heads: usize, kv_heads: usize, head_dim: usize) -> anyhow::Result<Self> {
        ensure!(
            heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads cannot share {kv_heads} KV heads evenly"
        );
        let scale_dim = head_dim as f32;
        Ok(Self {
            hidden,
            heads,
            kv_heads,
            head_dim,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            gated: false,
            scale_dim,
        })
    }

    /// What a row takes between the layer's input and its output: the projection, the queries and their results,
    /// and with gates those and the gated results.
    pub fn elements_per_row(&self) -> usize {
        ((if self.gated { 5 } else { 3 }) * self.heads + 2 * self.kv_heads) * self.head_dim
    }
}

pub struct Attention {
    pub qkv: Linear,
    norms: Option<[RmsNorm; 2]>,
    output: Linear,
    scale: f32,
    /// The head size, if there are gates.
    gate_dim: Option<usize>,
    /// Of keys and of values, for an FP8 cache.
    cache_scales: [Slot<f32>; 2],
    kv_layer: KvLayer,
}

impl Attention {
    pub fn new(weights: &Weights, config: AttentionConfig, kv_layer: KvLayer) -> Self {
        let (width, kv_width) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let projections =
            [("q_proj", width << usize::from(config.gated)), ("k_proj", kv_width), ("v_proj", kv_width)];
        Self {
            qkv: Linear::new(weights, &projections, config.hidden, config.qkv_bias),
            norms: config.qk_norm.map(|norm| {
                ["q_norm", "k_norm"].map(|name| RmsNorm::new(weights, name, config.head_dim, norm))
            }),
            output: Linear::new(weights, &[("o_proj", config.hidden)], width, config.output_bias),
            scale: config.scale_dim.powf(-0.5),
            cache_scales: [
                ["k_scale", "k_proj.k_scale", "kv_scale"],
                ["v_scale", "v_proj.v_scale", "kv_scale"],
            ]
            .map(|names| weights.scale(&names)),
            gate_dim: config.gated.then_some(config.head_dim),
            kv_layer,
        }
    }

    fn kv_layer(&self) -> Result<KvLayer> {
        Ok(KvLayer { scales: [*self.cache_scales[0].get()?, *self.cache_scales[1].get()?], ..self.kv_layer })
    }

    /// Fills the cache. Returns the projection, and the queries.
    pub fn store(&self, pass: &mut Pass, x: &Tensor, cos_sin: &Tensor) -> Result<(Rows, Rows)> {
        let norm = match &self.norms {
            Some([query, key]) => Some(QkNorm { query: query.parameters()?, key: key.parameters()? }),
            None => None,
        };
        let projected = self.qkv.forward(x)?;
        let queries = pass.inputs.cache.write(self.kv_layer()?, &projected, norm, cos_sin)?;
        Ok((projected, queries))
    }

    pub fn forward(&self, pass: &mut Pass, x: &Tensor, cos_sin: &Tensor) -> Result<Rows> {
        let (projected, queries) = self.store(pass, x, cos_sin)?;
        let mut results = pass.inputs.cache.attend(self.kv_layer()?, &queries, self.scale)?;
        if let Some(head_dim) = self.gate_dim {
            results = pass.backend.gate_heads(&results, &projected, head_dim)?;
        }
        self.output.forward(&results)
    }
}

//! Grouped-query self-attention over the paged cache.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use sconce_ops::{GemmInput, KvGroup, KvLayer, QkNorm, Rope};

use super::{Deferred, Linear, NormConfig, RmsNorm, Step};
use crate::loader::Loader;

/// Of one layer. A model's layers may differ in all of it.
pub struct AttentionConfig {
    pub hidden: usize,
    pub heads: KvGroup,
    pub rope: Arc<Rope>,
    /// Whether the checkpoint has one `qkv_proj`.
    pub stored_merged: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: Option<NormConfig>,
    /// Scores are divided by the square root of this.
    pub scale_dim: f32,
}

impl AttentionConfig {
    /// Without biases or norms.
    pub fn new(hidden: usize, heads: KvGroup, rope: Arc<Rope>) -> Self {
        let scale_dim = heads.head_dim as f32;
        Self {
            hidden,
            heads,
            rope,
            stored_merged: false,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            scale_dim,
        }
    }
}

pub struct Attention {
    qkv_proj: Linear,
    qk_norms: Option<[RmsNorm; 2]>,
    o_proj: Linear,
    heads: KvGroup,
    rope: Arc<Rope>,
    scale: f32,
    kv_layer: KvLayer,
}

impl Attention {
    pub fn new(config: &AttentionConfig, vb: &VarBuilder, cx: &mut Loader) -> anyhow::Result<Self> {
        let AttentionConfig { hidden, heads, .. } = *config;
        let (width, kv_width) = (heads.heads * heads.head_dim, heads.kv_heads * heads.head_dim);
        let query_width = width << usize::from(heads.gated);
        let modules: &[_] = match config.stored_merged {
            true => &[("qkv_proj", query_width + 2 * kv_width)],
            false => &[("q_proj", query_width), ("k_proj", kv_width), ("v_proj", kv_width)],
        };
        let norms = |norm| {
            anyhow::Ok([RmsNorm::new(norm, &vb.pp("q_norm"), cx)?, RmsNorm::new(norm, &vb.pp("k_norm"), cx)?])
        };
        let scale = |names: [&str; 3]| cx.scale(names.map(|name| vb.pp(name).prefix()).into());
        let scales = [
            scale(["k_scale", "k_proj.k_scale", "kv_scale"])?,
            scale(["v_scale", "v_proj.v_scale", "kv_scale"])?,
        ];
        Ok(Self {
            qkv_proj: Linear::new(modules, hidden, config.qkv_bias, vb, cx)?,
            qk_norms: config.qk_norm.map(norms).transpose()?,
            o_proj: Linear::new(&[("o_proj", hidden)], width, config.output_bias, vb, cx)?,
            heads,
            rope: config.rope.clone(),
            scale: config.scale_dim.powf(-0.5),
            kv_layer: KvLayer { scales, ..cx.kv_layer(heads)? },
        })
    }

    /// Masks the key at position 0.
    pub fn without_first_key(mut self) -> Self {
        self.kv_layer.skips_first = true;
        self
    }

    fn qk_norm(&self) -> Option<QkNorm<'_>> {
        self.qk_norms.as_ref().map(|[query, key]| QkNorm { query: query.parameters(), key: key.parameters() })
    }

    /// Only fills the cache.
    pub fn write(&self, step: &mut Step, x: GemmInput) -> Result<()> {
        let (cos_sin, projected) = (step.cos_sin(&self.rope)?, self.qkv_proj.forward(step, x)?);
        step.inputs.cache.write(self.kv_layer, &projected, self.qk_norm(), &cos_sin).map(drop)
    }

    pub fn forward(&self, step: &mut Step, x: GemmInput) -> Result<Deferred> {
        let (cos_sin, projected) = (step.cos_sin(&self.rope)?, self.qkv_proj.forward(step, x)?);
        let cache = &mut step.inputs.cache;
        if let Some(x) =
            cache.fused_attention(self.kv_layer, &projected, self.qk_norm(), &cos_sin, self.scale)?
        {
            return Ok(self.o_proj.defer(x));
        }
        let mut x = cache.write(self.kv_layer, &projected, self.qk_norm(), &cos_sin)?;
        x = cache.attend(self.kv_layer, &x, self.scale)?;
        if self.heads.gated {
            x = step.backend.gate_heads(&x, &projected, self.heads.head_dim)?;
        }
        Ok(self.o_proj.defer(x))
    }
}

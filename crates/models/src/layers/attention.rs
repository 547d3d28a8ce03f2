//! Grouped-query self-attention over the paged cache.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{GemmInput, KvGroup, KvLayer, Projected, QkNorm, Rope, Softmax};

use super::linear::column_parallel;
use super::{Deferred, Linear, NormConfig, RmsNorm, Step};
use crate::loader::Loader;

/// One layer's attention. A model's layers may differ in all of it.
#[derive(Clone)]
pub struct AttentionConfig {
    pub hidden: usize,
    /// The width of its input, which is nearly always the hidden size.
    pub inputs: usize,
    pub heads: KvGroup,
    pub rope: Arc<Rope>,
    /// Whether the checkpoint has one `qkv_proj`.
    pub stored_merged: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: Option<NormConfig>,
    pub norms_values: bool,
    /// Whether it has no `v_proj`.
    pub keys_as_values: bool,
    /// Where an earlier layer keeps the keys and values that this one reads, if it makes none.
    pub shared_kv: Option<KvLayer>,
    pub sinks: bool,
    /// Scores are divided by the square root of this.
    pub scale_dim: f32,
}

impl AttentionConfig {
    /// Without biases or norms.
    pub fn new(hidden: usize, heads: KvGroup, rope: Arc<Rope>) -> Self {
        let scale_dim = heads.head_dim as f32;
        Self {
            hidden,
            inputs: hidden,
            heads,
            rope,
            stored_merged: false,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            norms_values: false,
            keys_as_values: false,
            shared_kv: None,
            sinks: false,
            scale_dim,
        }
    }
}

pub struct Attention {
    qkv_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    norms_values: bool,
    sinks: Option<Tensor>,
    o_proj: Linear,
    heads: KvGroup,
    rope: Arc<Rope>,
    scale: f32,
    kv_layer: KvLayer,
}

impl Attention {
    pub fn new(config: &AttentionConfig, vb: &VarBuilder, cx: &mut Loader) -> anyhow::Result<Self> {
        let (AttentionConfig { hidden, heads: all, .. }, ranks) = (config, cx.wanted.parallelism);
        let (queries, kv) =
            (ranks.divide(all.heads, "attention heads")?, ranks.divide_or_copy(all.kv_heads, "KV heads")?);
        let heads = KvGroup { heads: queries.each, kv_heads: kv.each, ..*all };
        let (q, kv) = (queries.times(heads.head_dim << usize::from(heads.gated)), kv.times(heads.head_dim));
        let (projected, projections) = match config.shared_kv {
            Some(_) => (Projected::OnlyQueries, 1),
            None if config.keys_as_values => (Projected::KeysAsValues, 2),
            None => (Projected::KeysAndValues, 3),
        };
        let apart = [("q_proj", &[q][..]), ("k_proj", &[kv]), ("v_proj", &[kv])];
        let modules: &[_] = match config.stored_merged {
            true => &[("qkv_proj", &[q, kv, kv][..])],
            false => &apart[..projections],
        };
        let kv_layer = match config.shared_kv {
            Some(kv_layer) => {
                ["k_proj", "v_proj", "k_norm"]
                    .into_iter()
                    .for_each(|module| cx.pass_over(vb.pp(module).prefix()));
                kv_layer
            }
            None => {
                let scale = |names: [&str; 3]| cx.scale(names.map(|name| vb.pp(name).prefix()).into());
                let scales = [
                    scale(["k_scale", "k_proj.k_scale", "kv_scale"])?,
                    scale(["v_scale", "v_proj.v_scale", "kv_scale"])?,
                ];
                KvLayer { scales, ..cx.kv_layer(heads)? }
            }
        };
        let norm = |norm: Option<NormConfig>, name| {
            norm.map(|norm| RmsNorm::new(norm, &vb.pp(name), cx)).transpose()
        };
        Ok(Self {
            qkv_proj: Linear::of(column_parallel(modules, config.inputs, vb), config.qkv_bias, vb, cx)?,
            q_norm: norm(config.qk_norm, "q_norm")?,
            k_norm: norm(config.qk_norm.filter(|_| config.shared_kv.is_none()), "k_norm")?,
            norms_values: config.norms_values,
            sinks: config
                .sinks
                .then(|| cx.vector(cx.own(&[queries], vb.get(all.heads, "sinks")?)?))
                .transpose()?,
            o_proj: Linear::row_parallel(
                ("o_proj", *hidden),
                queries.times(heads.head_dim),
                config.output_bias,
                vb,
                cx,
            )?,
            heads,
            rope: config.rope.clone(),
            scale: config.scale_dim.powf(-0.5),
            kv_layer: KvLayer { projected, ..kv_layer },
        })
    }

    pub fn kv_layer(&self) -> KvLayer {
        self.kv_layer
    }

    /// Masks the key at position 0.
    pub fn without_first_key(mut self) -> Self {
        self.kv_layer.skips_first = true;
        self
    }

    fn qk_norm(&self) -> Option<QkNorm<'_>> {
        let query = self.q_norm.as_ref()?.parameters();
        let key = self.k_norm.as_ref().map_or(query, RmsNorm::parameters);
        Some(QkNorm { query, key, norms_values: self.norms_values })
    }

    /// Only fills the cache.
    pub fn write(&self, step: &mut Step, x: GemmInput) -> Result<()> {
        let (cos_sin, projected) = (step.cos_sin(&self.rope)?, self.qkv_proj.forward(step, x)?);
        step.inputs.cache.write(self.kv_layer, &projected, self.qk_norm(), &cos_sin).map(drop)
    }

    pub fn forward(&self, step: &mut Step, x: GemmInput) -> Result<Deferred> {
        let (cos_sin, projected) = (step.cos_sin(&self.rope)?, self.qkv_proj.forward(step, x)?);
        let (cache, softmax) =
            (&mut step.inputs.cache, Softmax { scale: self.scale, sinks: self.sinks.as_ref() });
        if let Some(x) =
            cache.fused_attention(self.kv_layer, &projected, self.qk_norm(), &cos_sin, softmax)?
        {
            return Ok(self.o_proj.defer(x));
        }
        let mut x = cache.write(self.kv_layer, &projected, self.qk_norm(), &cos_sin)?;
        x = cache.attend(self.kv_layer, &x, softmax)?;
        if self.heads.gated {
            x = step.backend.gate_heads(&x, &projected, self.heads.head_dim)?;
        }
        Ok(self.o_proj.defer(x))
    }
}

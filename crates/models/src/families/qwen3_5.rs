//! Qwen3.5, also released as 3.6 and 3.8: gated delta nets, with gated attention between them.

use std::num::{NonZeroU16, NonZeroUsize};
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, Activation, DELTA_TAPS, DeltaShape, KvGroup};
use serde::Deserialize;
use serde_json::json;

use super::sizes::{Defaults, LayerType, Sizes};
use crate::causal_lm::{CausalLm, DecoderLayer, Drafter};
use crate::config::{self, Config, with_defaults};
use crate::layers::{
    Attention, AttentionConfig, Deferred, DeltaNet, Embedding, FeedForward, Linear, Mlp, NormConfig,
    Residual, RmsNorm, Step,
};
use crate::loader::{DRAFTER, Loader};
use crate::rope::RopeConfig;
use crate::vision::{self, QwenTower};

/// All that a dense model and a mixture of experts differ in.
#[derive(Clone, Copy)]
pub struct Variant {
    pub defaults: Defaults,
    pub feed_forward: fn(&Config, &Sizes, &VarBuilder, &Loader) -> Result<FeedForward>,
}

pub const DENSE: Variant = Variant {
    defaults: [248_320, 4096, 12_288, 32, 16, 4, 256, 32_768],
    feed_forward: |_, sizes, vb, cx| {
        Mlp::new(sizes.mlp(), false, ActFn::Silu, vb, cx).map(FeedForward::Dense)
    },
};

#[derive(Deserialize)]
struct QwenConfig {
    hidden_act: Option<String>,
    full_attention_interval: Option<NonZeroUsize>,
    linear_conv_kernel_dim: Option<usize>,
    linear_num_key_heads: NonZeroU16,
    linear_num_value_heads: NonZeroU16,
    linear_key_head_dim: NonZeroU16,
    linear_value_head_dim: NonZeroU16,
    output_gate_type: Option<String>,
    mtp_num_hidden_layers: usize,
}

impl QwenConfig {
    fn read(json: &Config) -> Result<Self> {
        let defaults = json!({
            "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "mtp_num_hidden_layers": 1,
        });
        config::parse(&with_defaults(json, defaults))
    }

    /// The shape of one delta net.
    fn delta(&self) -> Result<DeltaShape> {
        let [key_heads, value_heads, key_dim, value_dim] = [
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        ]
        .map(|size| usize::from(size.get()));
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "config.json: {value_heads} linear value heads cannot share {key_heads} key heads evenly"
        );
        ensure!(
            self.linear_conv_kernel_dim.is_none_or(|taps| taps == DELTA_TAPS),
            "config.json: linear_conv_kernel_dim must be {DELTA_TAPS}"
        );
        for (key, name) in [("hidden_act", &self.hidden_act), ("output_gate_type", &self.output_gate_type)] {
            ensure!(
                matches!(name.as_deref(), None | Some("silu" | "swish")),
                "config.json: {key} must be silu"
            );
        }
        Ok(DeltaShape { layers: 1, key_heads, value_heads, key_dim, value_dim, carried: 0 })
    }
}

enum Mixer {
    Attention(Attention),
    Delta(DeltaNet),
}

struct Layer {
    input_layernorm: RmsNorm,
    mixer: Mixer,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

/// Loads the rest of a layer that has this mixer.
type NewLayer<'a> = &'a dyn Fn(Mixer, &VarBuilder, &Loader) -> Result<Layer>;

impl DecoderLayer for Layer {
    fn forward(
        &self,
        step: &mut Step,
        x: Deferred,
        residual: &mut Residual,
    ) -> candle_core::Result<Deferred> {
        let x = self.input_layernorm.add_norm(step, x, residual)?;
        let x = match &self.mixer {
            Mixer::Attention(self_attn) => self_attn.forward(step, x)?,
            Mixer::Delta(linear_attn) => linear_attn.forward(step, x)?,
        };
        let x = step.drop_unused_rows(x, residual)?;
        self.mlp.forward(step, self.post_attention_layernorm.add_norm(step, x, residual)?)
    }
}

/// One more layer, which takes a token and the hidden state before it, and guesses the token that follows.
///
/// Its keys lie at the position of that token, one later than where it was trained, which RoPE does not notice. So a
/// page depends on no later token, and is shared like any other. Position 0 has no hidden state, and is masked. Only the
/// keys within an image are a step off in time and in height, which can cost a draft but not change a result.
struct Mtp {
    embed_tokens: Embedding,
    pre_fc_norm_embedding: RmsNorm,
    pre_fc_norm_hidden: RmsNorm,
    fc: Linear,
    layer: Layer,
    norm: RmsNorm,
}

impl Mtp {
    fn new(
        sizes: &Sizes,
        attention: &AttentionConfig,
        new_layer: NewLayer,
        embed_tokens: Embedding,
        vb: &VarBuilder,
        cx: &mut Loader,
    ) -> Result<Self> {
        let (hidden, norm, layer) = (sizes.hidden(), sizes.norm(true), vb.pp("layers.0"));
        cx.carry_row(hidden);
        let self_attn = Attention::new(attention, &layer.pp("self_attn"), cx)?.without_first_key();
        Ok(Self {
            embed_tokens,
            pre_fc_norm_embedding: RmsNorm::new(norm, &vb.pp("pre_fc_norm_embedding"), cx)?,
            pre_fc_norm_hidden: RmsNorm::new(norm, &vb.pp("pre_fc_norm_hidden"), cx)?,
            fc: Linear::new(&[("fc", hidden)], 2 * hidden, false, vb, cx)?,
            layer: new_layer(Mixer::Attention(self_attn), &layer, cx)?,
            norm: RmsNorm::new(norm, &vb.pp("norm"), cx)?,
        })
    }

    fn input(&self, step: &Step, embedded: Activation, earlier: Activation) -> candle_core::Result<Deferred> {
        let embedded = self.pre_fc_norm_embedding.forward(step, embedded)?;
        let earlier = self.pre_fc_norm_hidden.forward(step, earlier)?;
        Ok(self.fc.defer(step.backend.concat(&embedded, &earlier)?))
    }
}

impl Drafter for Mtp {
    fn follow(&self, step: &mut Step, states: Vec<Activation>) -> candle_core::Result<()> {
        let Mixer::Attention(self_attn) = &self.layer.mixer else {
            candle_core::bail!("MTP has no attention")
        };
        let (embedded, earlier) = (self.embed_tokens.forward(step)?, step.inputs.cache.shift(&states[0])?);
        let x = self.input(step, embedded, earlier)?;
        self_attn.write(step, self.layer.input_layernorm.add_norm(step, x, &mut None)?)
    }

    fn draft(&self, step: &mut Step) -> candle_core::Result<Activation> {
        // The first shift only fetches the hidden state, and the second only keeps the next.
        let (embedded, residual) = (self.embed_tokens.forward(step)?, &mut None);
        let earlier = step.inputs.cache.shift(&embedded)?;
        let x = self.input(step, embedded, earlier)?;
        let x = self.layer.forward(step, x, residual)?;
        let hidden = self.norm.add_norm_alone(step, x, residual)?;
        step.inputs.cache.shift(&hidden)?;
        Ok(hidden)
    }
}

pub fn load(variant: Variant, json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let (sizes, config) = (Sizes::read(json, variant.defaults)?, QwenConfig::read(json)?);
    let (biased, norm, delta) = (sizes.attention_bias == Some(true), sizes.norm(true), config.delta()?);
    let (heads, rope) =
        (KvGroup { gated: true, ..sizes.heads()? }, RopeConfig::new(json)?.or_defaults(1e4, 0.25));
    let max_len = rope.max_len(sizes.positions());
    let rope = Arc::new(rope.interleaved(rope.build(heads.head_dim, sizes.positions())?, [11, 11, 10]));
    let attention = AttentionConfig {
        qkv_bias: biased,
        output_bias: biased,
        qk_norm: Some(NormConfig { width: heads.head_dim, ..norm }),
        ..AttentionConfig::new(sizes.hidden(), heads, rope)
    };
    let period = config.full_attention_interval.map_or(4, NonZeroUsize::get);
    let recurrent = sizes.layers_are(LayerType::Linear, |layer| !(layer + 1).is_multiple_of(period))?;
    ensure!(recurrent.contains(&false), "config.json: at least one layer must have full attention");

    let new_layer: NewLayer = &|mixer, vb, cx| {
        Ok(Layer {
            input_layernorm: RmsNorm::new(norm, &vb.pp("input_layernorm"), cx)?,
            mixer,
            post_attention_layernorm: RmsNorm::new(norm, &vb.pp("post_attention_layernorm"), cx)?,
            mlp: (variant.feed_forward)(json, &sizes, &vb.pp("mlp"), cx)?,
        })
    };

    let (model, tied) = (vb.pp("model.language_model"), sizes.tie_word_embeddings == Some(true));
    let embed_tokens = Embedding::new(sizes.table(), tied, &model.pp("embed_tokens"), cx)?;
    let mut layers = Vec::new();
    for is_recurrent in recurrent {
        let vb = model.pp("layers").pp(layers.len());
        let mixer = match is_recurrent {
            true => Mixer::Delta(DeltaNet::new(delta, sizes.hidden(), norm.eps, &vb.pp("linear_attn"), cx)?),
            false => Mixer::Attention(Attention::new(&attention, &vb.pp("self_attn"), cx)?),
        };
        layers.push(new_layer(mixer, &vb, cx)?);
    }
    let norm = RmsNorm::new(norm, &model.pp("norm"), cx)?;
    let lm = CausalLm::new(embed_tokens.clone(), layers, norm, max_len, vb, cx)?;
    if !cx.wanted.drafter || config.mtp_num_hidden_layers == 0 {
        return Ok(lm);
    }
    ensure!(config.mtp_num_hidden_layers == 1, "config.json: an MTP head of several layers is not supported");
    let vb = vb.pp(DRAFTER.trim_end_matches('.'));
    let mtp = Mtp::new(&sizes, &attention, new_layer, embed_tokens, &vb, cx)?;
    lm.with_drafter(mtp, None, cx)
}

pub fn load_with_vision(
    variant: Variant,
    json: &Config,
    vb: &VarBuilder,
    cx: &mut Loader,
) -> Result<CausalLm> {
    let lm = load(variant, json, vb, cx)?;
    let Some(vision) = vision::wanted_config(json, cx) else { return Ok(lm) };
    let ids = json!({
        "image_token_id": 248_056, "video_token_id": 248_057, "vision_start_token_id": 248_053, "vision_end_token_id": 248_054,
    });
    // Qwen3.5 has no DeepStack, whatever its config says.
    let mut vision = vision.clone();
    vision.remove("deepstack_visual_indexes");
    let tower = QwenTower::new(&with_defaults(json, ids), &vision, lm.embed_tokens.shape.1, vb, cx)?;
    Ok(CausalLm { vision: Some(Arc::new(tower)), ..lm })
}

//! EAGLE-3: one Llama layer, which takes a token and a mix of three of the model's states for the token before it.
//!
//! As with MTP, its keys lie one position later than where it was trained, and position 0 is masked.

use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Pointwise};
use serde::Deserialize;
use serde_json::Value;

use super::SeparateDrafter;
use crate::causal_lm::{CausalLm, Drafter};
use crate::config::{self, Config};
use crate::families::sizes::{DERIVED, Defaults, Sizes, act_fn};
use crate::layers::{Attention, AttentionConfig, Embedding, Linear, LmHead, Mlp, RmsNorm, Step};
use crate::loader::Loader;
use crate::rope::RopeConfig;

const DEFAULTS: Defaults = [32_000, 4096, 11_008, 1, 32, DERIVED, DERIVED, 2048];

#[derive(Deserialize)]
struct EagleConfig {
    draft_vocab_size: Option<NonZeroU32>,
    target_hidden_size: Option<usize>,
    eagle_aux_hidden_state_layer_ids: Option<Vec<usize>>,
    norm_before_residual: Option<bool>,
    norm_output: Option<bool>,
    hidden_act: Option<String>,
    speculators_model_type: Option<String>,
}

struct Eagle3 {
    tapped_layers: Vec<usize>,
    embed_tokens: Embedding,
    fc: Linear,
    input_layernorm: RmsNorm,
    hidden_norm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
    norm: RmsNorm,
    norm_before_residual: bool,
    norm_output: bool,
}

impl Eagle3 {
    /// The input of attention, and the residual stream.
    fn input(
        &self,
        step: &Step,
        embedded: Activation,
        earlier: Activation,
    ) -> candle_core::Result<[Activation; 2]> {
        let embedded = self.input_layernorm.forward(step, embedded)?;
        let normed = self.hidden_norm.forward(step, earlier.view())?;
        Ok([
            step.backend.concat(&embedded, &normed)?,
            if self.norm_before_residual { normed } else { earlier },
        ])
    }
}

impl Drafter for Eagle3 {
    fn tapped_layers(&self) -> Option<&[usize]> {
        Some(&self.tapped_layers)
    }

    fn follow(&self, step: &mut Step, states: Vec<Activation>) -> candle_core::Result<()> {
        let joined = states[1..]
            .iter()
            .try_fold(states[0].view(), |joined, next| step.backend.concat(&joined, next))?;
        drop(states);
        let mixed = self.fc.forward(step, joined)?;
        let (embedded, earlier) = (self.embed_tokens.look_up(step)?, step.inputs.cache.shift(&mixed)?);
        let [x, _] = self.input(step, embedded, earlier)?;
        self.self_attn.write(step, x.into())
    }

    fn draft(&self, step: &mut Step) -> candle_core::Result<Activation> {
        // The first shift only fetches the state, and the second only keeps the next.
        let embedded = self.embed_tokens.look_up(step)?;
        let earlier = step.inputs.cache.shift(&embedded)?;
        let [x, stream] = self.input(step, embedded, earlier)?;
        let (x, residual) = (self.self_attn.forward(step, x.into())?, &mut Some(stream));
        let x = self
            .mlp
            .forward(step, self.post_attention_layernorm.add_norm(step, x, residual)?)?
            .compute(step)?;
        let stream =
            step.backend.pointwise(&x, Pointwise { added: residual.as_ref(), ..Pointwise::IDENTITY })?;
        let hidden = self.norm.forward(step, stream.view())?;
        step.inputs.cache.shift(if self.norm_output { &hidden } else { &stream })?;
        Ok(hidden)
    }
}

/// The speculators library keeps the layer's sizes in a section, and EAGLE's own exports keep other settings in one.
fn flattened(config: &Config) -> Config {
    let sections =
        ["transformer_layer_config", "eagle_config"].map(|key| config.get(key).and_then(Value::as_object));
    let entries = sections.into_iter().flatten().chain([config]).flatten();
    entries.filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub fn add(drafter: &SeparateDrafter, lm: CausalLm, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let json = &flattened(&drafter.config);
    let (sizes, config): (Sizes, EagleConfig) = (Sizes::read(json, DEFAULTS)?, config::parse(json)?);
    let table @ (vocabulary, hidden) = sizes.table();
    let (model_vocabulary, model_hidden) = lm.embed_tokens.shape;
    let (depth, expected_hidden) = (lm.layers.len(), config.target_hidden_size.unwrap_or(hidden));
    ensure!(
        (vocabulary, expected_hidden) == (model_vocabulary, model_hidden),
        "it is made for a vocab_size of {vocabulary} and a hidden_size of {expected_hidden}, and the model has \
         {model_vocabulary} and {model_hidden}"
    );
    ensure!(sizes.layers() == 1, "config.json: an EAGLE-3 head of several layers is not supported");
    let mut tapped_layers =
        config.eagle_aux_hidden_state_layer_ids.unwrap_or(vec![2, depth / 2, depth.saturating_sub(3)]);
    tapped_layers.sort_unstable();
    ensure!(
        tapped_layers.last().is_some_and(|&last| last < depth),
        "it reads the states before the layers {tapped_layers:?}, and the model has {depth}"
    );

    // Until the checkpoint is open, these two assume what most releases have.
    let has_embedding = drafter.has("embed_tokens.weight").unwrap_or(hidden != model_hidden);
    let has_head = drafter.has("lm_head.weight").unwrap_or(true);
    ensure!(
        hidden == model_hidden || (has_embedding && has_head),
        "with a hidden_size other than the model's, it needs an embed_tokens and an lm_head of its own"
    );
    let embed_tokens = match has_embedding {
        true => Embedding::new(table, false, &vb.pp("embed_tokens"), cx)?,
        false => lm.embed_tokens.clone(),
    };
    let head_rows = config.draft_vocab_size.map_or(vocabulary, |size| size.get() as usize);
    let ids = match drafter.has("d2t").unwrap_or(false) || head_rows != vocabulary {
        true => cx.token_ids(vb.pp("d2t").prefix(), head_rows, vocabulary)?,
        false => cx.vector(candle_core::Tensor::arange(0, vocabulary as u32, &candle_core::Device::Cpu)?)?,
    };
    let head = has_head.then(|| LmHead::of_some_tokens(ids, table, vb, cx)).transpose()?;
    for module in ["t2d", "verifier_norm", "verifier_lm_head"] {
        cx.pass_over(vb.pp(module).prefix());
    }

    let (layer, norm, heads) = (vb.pp("layers.0"), sizes.norm(false), sizes.heads()?);
    let rope = Arc::new(RopeConfig::new(json)?.build(heads.head_dim, sizes.positions())?);
    let biased = sizes.attention_bias == Some(true);
    let attention = AttentionConfig {
        inputs: 2 * hidden,
        qkv_bias: biased,
        output_bias: biased,
        ..AttentionConfig::new(hidden, heads, rope)
    };
    let act_fn = act_fn("hidden_act", config.hidden_act.as_deref().unwrap_or("silu"))?;
    cx.carry_row(hidden);
    let eagle = Eagle3 {
        fc: Linear::new(&[("fc", hidden)], tapped_layers.len() * model_hidden, false, vb, cx)?,
        tapped_layers,
        embed_tokens,
        input_layernorm: RmsNorm::new(norm, &layer.pp("input_layernorm"), cx)?,
        hidden_norm: RmsNorm::new(norm, &layer.pp("hidden_norm"), cx)?,
        self_attn: Attention::new(&attention, &layer.pp("self_attn"), cx)?.without_first_key(),
        post_attention_layernorm: RmsNorm::new(norm, &layer.pp("post_attention_layernorm"), cx)?,
        mlp: Mlp::new(sizes.mlp(), false, act_fn, &layer.pp("mlp"), cx)?,
        norm: RmsNorm::new(norm, &vb.pp("norm"), cx)?,
        norm_before_residual: config.norm_before_residual.unwrap_or(config.speculators_model_type.is_some()),
        norm_output: config.norm_output == Some(true),
    };
    lm.with_drafter(eagle, head, cx)
}

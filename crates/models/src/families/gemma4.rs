//! Gemma 4: Gemma 3's layer with two sizes of heads. Some sizes add experts beside the MLP, and the E sizes have inputs
//! for each layer and layers without a cache of their own.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, Activation, ExpertVectors, KvGroup, Mask, Moe, PerLayerInputs, Pointwise};
use serde::Deserialize;
use serde_json::json;

use super::gemma3::rope;
use super::sizes::{Defaults, LayerType, Sizes, act_fn};
use crate::causal_lm::{CausalLm, DecoderLayer};
use crate::config::{self, Config, with_defaults};
use crate::layers::{
    Attention, AttentionConfig, Deferred, Embedding, GATE_UP_DOWN, Linear, Mlp, MoeConfig, MoeExtras,
    NormConfig, Residual, RmsNorm, Step,
};
use crate::loader::Loader;
use crate::vision::{self, Gemma4Tower};

const DEFAULTS: Defaults = [262_144, 2304, 9216, 30, 8, 4, 256, 131_072];

#[derive(Deserialize)]
struct GemmaConfig {
    hidden_activation: String,
    sliding_window: NonZeroU32,
    global_head_dim: NonZeroU16,
    num_global_key_value_heads: Option<NonZeroU16>,
    /// Where transformers 5 saves those two, for each full layer.
    per_layer_config: Option<BTreeMap<String, FullHeads>>,
    attention_k_eq_v: bool,
    use_bidirectional_attention: Option<String>,
    final_logit_softcapping: Option<f32>,
    num_kv_shared_layers: usize,
    use_double_wide_mlp: bool,
    hidden_size_per_layer_input: u16,
    vocab_size_per_layer_input: u32,
    enable_moe_block: bool,
    num_experts: Option<NonZeroU16>,
    top_k_experts: Option<NonZeroU16>,
    moe_intermediate_size: Option<NonZeroU16>,
}

#[derive(Clone, Copy, Deserialize)]
struct FullHeads {
    head_dim: Option<NonZeroU16>,
    num_key_value_heads: Option<NonZeroU16>,
}

impl GemmaConfig {
    fn full_heads(&self, sliding: KvGroup) -> Result<KvGroup> {
        let own = FullHeads {
            head_dim: Some(self.global_head_dim),
            num_key_value_heads: self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v),
        };
        let full = self.per_layer_config.iter().flat_map(BTreeMap::values).copied().next().unwrap_or(own);
        let or = |size: Option<NonZeroU16>, default| size.map_or(default, |size| size.get().into());
        let (heads, kv_heads) = (sliding.heads, or(full.num_key_value_heads, sliding.kv_heads));
        ensure!(
            heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads cannot share {kv_heads} global KV heads evenly"
        );
        Ok(KvGroup::plain(heads, kv_heads, or(full.head_dim, sliding.head_dim)))
    }
}

/// The experts that a layer has beside its MLP.
struct Experts {
    after_mlp: RmsNorm,
    before_router: RmsNorm,
    before: RmsNorm,
    moe: Arc<dyn Moe>,
    after: RmsNorm,
}

impl Experts {
    fn new(
        config: &GemmaConfig,
        norm: NormConfig,
        act_fn: ActFn,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> Result<Self> {
        let sizes = [config.num_experts, config.top_k_experts, config.moe_intermediate_size];
        let [Some(experts), Some(top_k), Some(intermediate)] =
            sizes.map(|size| size.map(|size| size.get().into()))
        else {
            bail!("config.json: enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        };
        let hidden = norm.width;
        let moe = MoeConfig {
            hidden,
            intermediate,
            experts,
            top_k,
            renormalize: true,
            shared_intermediate: None,
            act_fn,
            projections: GATE_UP_DOWN,
        };
        let vectors = ExpertVectors {
            scales: Some(vb.get(experts, "router.per_expert_scale")?),
            ..ExpertVectors::default()
        };
        Ok(Self {
            after_mlp: RmsNorm::new(norm, &vb.pp("post_feedforward_layernorm_1"), cx)?,
            before_router: RmsNorm::with_weight(
                (vb.get(hidden, "router.scale")? / (hidden as f64).sqrt())?,
                norm.eps,
                cx,
            )?,
            before: RmsNorm::new(norm, &vb.pp("pre_feedforward_layernorm_2"), cx)?,
            moe: moe.load_with(MoeExtras { router: "router.proj", clamped: None, vectors }, vb, cx)?,
            after: RmsNorm::new(norm, &vb.pp("post_feedforward_layernorm_2"), cx)?,
        })
    }

    /// Adds their result for the residual stream to that of the MLP.
    fn forward(&self, step: &Step, mlp: Deferred, stream: &Activation) -> candle_core::Result<Activation> {
        let dense = self.after_mlp.forward(step, mlp)?;
        let (x, routed) =
            (self.before.forward(step, stream.view())?, self.before_router.forward(step, stream.view())?);
        let sparse = self
            .after
            .forward(step, Deferred::Moe(self.moe.clone().forward(step.backend, x.into(), Some(&routed))?))?;
        step.backend.pointwise(&dense, Pointwise::adding(&sparse))
    }
}

/// What makes the inputs of all layers.
struct InputTables {
    embed_tokens: Embedding,
    projection: Linear,
    norm: RmsNorm,
}

impl InputTables {
    fn new(config: &GemmaConfig, sizes: &Sizes, vb: &VarBuilder, cx: &Loader) -> Result<Self> {
        let (width, tokens) =
            (usize::from(config.hidden_size_per_layer_input), config.vocab_size_per_layer_input as usize);
        ensure!(
            tokens >= sizes.table().0,
            "config.json: vocab_size_per_layer_input must be at least vocab_size"
        );
        let (all, norm) = (width * sizes.layers(), sizes.norm(false));
        // Dividing the projection by the root of the hidden size changes its norm only as a larger epsilon does.
        let norm = NormConfig { width, eps: norm.eps * sizes.hidden() as f32, ..norm };
        Ok(Self {
            embed_tokens: Embedding::new((tokens, all), false, &vb.pp("embed_tokens_per_layer"), cx)?
                .scaled((width as f32).sqrt()),
            projection: Linear::new(&[("per_layer_model_projection", all)], sizes.hidden(), false, vb, cx)?,
            norm: RmsNorm::new(norm, &vb.pp("per_layer_projection_norm"), cx)?,
        })
    }
}

/// How one layer takes its inputs.
struct InputGate {
    tables: Arc<InputTables>,
    layer: usize,
    gate: Linear,
    projection: Linear,
    norm: RmsNorm,
}

impl InputGate {
    /// Gates the layer's inputs and projects them. The caller applies `norm`.
    fn forward(&self, step: &Step, stream: &Activation) -> candle_core::Result<Deferred> {
        let [embedded, projected] = &step.per_layer_inputs[..] else {
            candle_core::bail!("no layer has made the inputs")
        };
        let inputs =
            PerLayerInputs { embedded, projected, norm: self.tables.norm.parameters(), layer: self.layer };
        let gated = step.backend.gate_per_layer_inputs(&self.gate.forward(step, stream.view())?, inputs)?;
        Ok(self.projection.defer(gated))
    }
}

struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    experts: Option<Experts>,
    post_feedforward_layernorm: RmsNorm,
    input_gate: Option<InputGate>,
    layer_scalar: f32,
}

impl DecoderLayer for Layer {
    /// `layer_scalar` scales the whole residual stream, so the result is that stream and `residual` is left empty.
    fn forward(
        &self,
        step: &mut Step,
        mut x: Deferred,
        residual: &mut Residual,
    ) -> candle_core::Result<Deferred> {
        if let Some(InputGate { tables, layer: 0, .. }) = &self.input_gate {
            let embedded = x.compute(step)?;
            step.per_layer_inputs =
                vec![tables.embed_tokens.look_up(step)?, tables.projection.forward(step, embedded.view())?];
            x = embedded.into();
        }
        x = self.self_attn.forward(step, self.input_layernorm.add_norm(step, x, residual)?)?;
        if self.input_gate.is_none() {
            x = step.drop_unused_rows(x, residual)?;
        }
        x = self.post_attention_layernorm.after(x);
        x = self.mlp.forward(step, self.pre_feedforward_layernorm.add_norm(step, x, residual)?)?;
        let Some(stream) = residual.take() else { candle_core::bail!("the residual stream is lost") };
        if let Some(experts) = &self.experts {
            x = experts.forward(step, x, &stream)?.into();
        }
        let Some(input_gate) = &self.input_gate else {
            return Ok(self.post_feedforward_layernorm.after_in_stream(x, stream, self.layer_scalar));
        };
        let stream = self.post_feedforward_layernorm.after_in_stream(x, stream, 1.0).compute(step)?;
        Ok(input_gate.norm.after_in_stream(input_gate.forward(step, &stream)?, stream, self.layer_scalar))
    }
}

/// The attention of the full layers, and that of the sliding ones.
fn attentions(
    json: &Config,
    config: &GemmaConfig,
    sizes: &Sizes,
    takes_images: bool,
) -> Result<[AttentionConfig; 2]> {
    let mask = match config.use_bidirectional_attention.as_deref() {
        Some("vision") if takes_images => Mask::BidirectionalImages,
        None | Some("vision") => Mask::Causal,
        Some(other) => bail!("config.json: use_bidirectional_attention {other:?} is not for text generation"),
    };
    let sliding = KvGroup { window: Some(config.sliding_window.get() as usize), mask, ..sizes.heads()? };
    let attention = |heads: KvGroup, kind, scaling, theta| {
        let rope = rope(json, kind, "", scaling)?
            .or_defaults(theta, 1.0)
            .build(heads.head_dim, sizes.positions())?;
        anyhow::Ok(AttentionConfig {
            qkv_bias: sizes.attention_bias == Some(true),
            output_bias: sizes.attention_bias == Some(true),
            qk_norm: Some(NormConfig { width: heads.head_dim, ..sizes.norm(false) }),
            norms_values: true,
            keys_as_values: config.attention_k_eq_v && heads.window.is_none(),
            scale_dim: 1.0,
            ..AttentionConfig::new(sizes.hidden(), heads, Arc::new(rope))
        })
    };
    Ok([
        attention(config.full_heads(sliding)?, "full_attention", json.get("rope_scaling"), 1e6)?,
        attention(sliding, "sliding_attention", None, 1e4)?,
    ])
}

pub fn load(json: &Config, root: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let defaults = json!({
        "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512, "global_head_dim": 512, "attention_k_eq_v": false,
        "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144, "enable_moe_block": false,
        "rope_parameters": { "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 } },
    });
    let json = &with_defaults(json, defaults);
    let (sizes, config): (Sizes, GemmaConfig) = (Sizes::read(json, DEFAULTS)?, config::parse(json)?);
    let (hidden, norm, vision) = (sizes.hidden(), sizes.norm(false), vision::wanted_config(json, cx));
    let (act_fn, input_width) =
        (act_fn("hidden_activation", &config.hidden_activation)?, config.hidden_size_per_layer_input.into());
    ensure!(
        input_width == 0 || act_fn == ActFn::GeluTanh,
        "config.json: per-layer inputs need gelu_pytorch_tanh"
    );
    ensure!(
        config.final_logit_softcapping.is_none_or(|cap| cap > 0.0),
        "config.json: final_logit_softcapping must be above 0"
    );
    let attentions = attentions(json, &config, &sizes, vision.is_some())?;

    let (model, tied) = (root.pp("model.language_model"), sizes.tie_word_embeddings != Some(false));
    let embed_tokens =
        Embedding::new(sizes.table(), tied, &model.pp("embed_tokens"), cx)?.scaled((hidden as f32).sqrt());
    let tables =
        (input_width > 0).then(|| InputTables::new(&config, &sizes, &model, cx).map(Arc::new)).transpose()?;
    // `latest` has the last cache of the full layers, and that of the sliding ones.
    let (mut layers, mut latest) = (Vec::new(), [None; 2]);
    for (layer, slides) in
        sizes.layers_are(LayerType::Sliding, |layer| !(layer + 1).is_multiple_of(6))?.into_iter().enumerate()
    {
        let (vb, left) = (model.pp("layers").pp(layer), sizes.layers() - layer);
        // As in transformers, the last layer is a full one whatever the config says.
        let (kind, shares) = (usize::from(slides && left > 1), left <= config.num_kv_shared_layers);
        let shared_kv = shares.then(|| {
            latest[kind].context("config.json: num_kv_shared_layers leaves a layer no cache to read")
        });
        let attention = AttentionConfig { shared_kv: shared_kv.transpose()?, ..attentions[kind].clone() };
        let self_attn = Attention::new(&attention, &vb.pp("self_attn"), cx)?;
        latest[kind] = Some(self_attn.kv_layer());
        let input_gate = |tables: &Arc<InputTables>| {
            anyhow::Ok(InputGate {
                tables: tables.clone(),
                layer,
                gate: Linear::new(&[("per_layer_input_gate", input_width)], hidden, false, &vb, cx)?,
                projection: Linear::new(&[("per_layer_projection", hidden)], input_width, false, &vb, cx)?,
                norm: RmsNorm::new(norm, &vb.pp("post_per_layer_input_norm"), cx)?,
            })
        };
        let inner = sizes.intermediate() << usize::from(shares && config.use_double_wide_mlp);
        layers.push(Layer {
            input_layernorm: RmsNorm::new(norm, &vb.pp("input_layernorm"), cx)?,
            self_attn,
            post_attention_layernorm: RmsNorm::new(norm, &vb.pp("post_attention_layernorm"), cx)?,
            pre_feedforward_layernorm: RmsNorm::new(norm, &vb.pp("pre_feedforward_layernorm"), cx)?,
            mlp: Mlp::new((hidden, inner), false, act_fn, &vb.pp("mlp"), cx)?,
            experts: config
                .enable_moe_block
                .then(|| Experts::new(&config, norm, act_fn, &vb, cx))
                .transpose()?,
            post_feedforward_layernorm: RmsNorm::new(norm, &vb.pp("post_feedforward_layernorm"), cx)?,
            input_gate: tables.as_ref().map(input_gate).transpose()?,
            layer_scalar: vb.get(1, "layer_scalar")?.get(0)?.to_scalar()?,
        });
    }
    let lm = CausalLm::new(
        embed_tokens,
        layers,
        RmsNorm::new(norm, &model.pp("norm"), cx)?,
        sizes.positions(),
        root,
        cx,
    )?;
    let tower = vision.map(|vision| Gemma4Tower::new(json, vision, hidden, root, cx)).transpose()?;
    Ok(CausalLm {
        vision: tower.map(|tower| Arc::new(tower) as _),
        overflows_f16: true,
        ..lm.with_softcap(config.final_logit_softcapping)
    })
}

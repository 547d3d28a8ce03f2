//! Gemma 4's vision tower: layers like its text model's, with RoPE in two dimensions, and a token for each nine patches.

use std::num::NonZeroU16;
use std::ops::Range;

use anyhow::ensure;
use candle_core::{Device, Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, Activation, Backend, Norm, Pointwise, QkNorm, Rope, op};
use serde::Deserialize;
use serde_json::json;

use super::{Image, KV_LAYER, Patching, Resizing, Stream, VisionTokens, VisionTower};
use crate::config::{self, Config, with_defaults};
use crate::layers::{Linear, NormConfig, RmsNorm, Step, single};
use crate::loader::{Loader, Role};
use crate::rope::RopeConfig;

const PATCHING: Patching = Patching { patch: 16, merge: 3, frames: 1, channels_last: true };

#[derive(Deserialize)]
struct TowerConfig {
    num_hidden_layers: NonZeroU16,
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_attention_heads: NonZeroU16,
    num_key_value_heads: NonZeroU16,
    head_dim: NonZeroU16,
    position_embedding_size: NonZeroU16,
    patch_size: usize,
    pooling_kernel_size: usize,
    rms_norm_eps: f32,
    hidden_activation: String,
    use_clipped_linears: bool,
    standardize: bool,
}

#[derive(Deserialize)]
struct TokenConfig {
    image_token_id: u32,
    boi_token_id: u32,
    eoi_token_id: u32,
}

struct ClippedLinear {
    linear: Linear,
    /// The least and the most of its inputs, and of its outputs.
    bounds: Option<[[f32; 2]; 2]>,
}

impl ClippedLinear {
    fn forward(&self, step: &Step, x: &Activation) -> Result<Activation> {
        let Some([inputs, outputs]) = self.bounds else { return self.linear.forward(step, x.view()) };
        let clamp = |x: &Activation, [min, max]: [f32; 2]| {
            step.backend.pointwise(x, Pointwise { min, max, ..Pointwise::IDENTITY })
        };
        clamp(&self.linear.forward(step, clamp(x, inputs)?)?, outputs)
    }
}

/// Concatenates the results of several layers. Each has bounds of its own, so they cannot be one GEMM.
fn side_by_side(step: &Step, linears: &[ClippedLinear], x: &Activation) -> Result<Activation> {
    let first = linears[0].forward(step, x)?;
    linears[1..].iter().try_fold(first, |left, linear| step.backend.concat(&left, &linear.forward(step, x)?))
}

struct Layer {
    /// Before and after attention, and before and after the MLP.
    norms: [RmsNorm; 4],
    qkv: [ClippedLinear; 3],
    qk_norms: [RmsNorm; 2],
    output: ClippedLinear,
    gate_up: [ClippedLinear; 2],
    down: ClippedLinear,
}

impl Layer {
    fn new(config: &TowerConfig, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let [width, inner, heads, head_dim] =
            [config.hidden_size, config.intermediate_size, config.num_attention_heads, config.head_dim]
                .map(|size| usize::from(size.get()));
        // The checkpoint pairs RoPE's dimensions within each half of a head. Swapping the middle quarters pairs the
        // first half with the second, as our kernels do.
        let quarter = head_dim / 4;
        let swapped = |index: usize| {
            index / head_dim * head_dim + [0, 2, 1, 3][index % head_dim / quarter] * quarter + index % quarter
        };
        let linear = |module: &str, shape: [usize; 2]| {
            let vb = vb.pp(module);
            let mut spec = single(&shape, Role::Tower, &vb.pp("linear"));
            spec.arrangement.row_order = ["self_attn.q_proj", "self_attn.k_proj"]
                .contains(&module)
                .then(|| (0..shape[0]).map(swapped).collect());
            let bound = |name| vb.get((), name)?.to_scalar();
            let bounds = || {
                Result::Ok([
                    [bound("input_min")?, bound("input_max")?],
                    [bound("output_min")?, bound("output_max")?],
                ])
            };
            anyhow::Ok(ClippedLinear {
                linear: Linear::unbiased(spec, cx)?,
                bounds: config.use_clipped_linears.then(bounds).transpose()?,
            })
        };
        let head_norm = |module| {
            let order = Tensor::from_iter((0..head_dim).map(|index| swapped(index) as u32), &Device::Cpu)?;
            RmsNorm::with_weight(
                vb.pp(module).get(head_dim, "weight")?.contiguous()?.index_select(&order, 0)?,
                config.rms_norm_eps,
                cx,
            )
        };
        let norm = |module| {
            RmsNorm::new(
                NormConfig { width, eps: config.rms_norm_eps, zero_centred: false },
                &vb.pp(module),
                cx,
            )
        };
        let attention = |module| linear(module, [heads * head_dim, width]);
        Ok(Self {
            norms: [
                norm("input_layernorm")?,
                norm("post_attention_layernorm")?,
                norm("pre_feedforward_layernorm")?,
                norm("post_feedforward_layernorm")?,
            ],
            qkv: [
                attention("self_attn.q_proj")?,
                attention("self_attn.k_proj")?,
                attention("self_attn.v_proj")?,
            ],
            qk_norms: [head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?],
            output: linear("self_attn.o_proj", [width, heads * head_dim])?,
            gate_up: [linear("mlp.gate_proj", [inner, width])?, linear("mlp.up_proj", [inner, width])?],
            down: linear("mlp.down_proj", [width, inner])?,
        })
    }

    fn forward(&self, step: &mut Step, (x, residual): Stream, cos_sin: &Activation) -> Result<Stream> {
        let (backend, [query, key]) = (step.backend, self.qk_norms.each_ref().map(RmsNorm::parameters));
        let (mut x, sum) = backend.add_norm(&x, Some(&residual), self.norms[0].parameters())?;
        x = side_by_side(step, &self.qkv, &x)?;
        x = step.inputs.cache.write(
            KV_LAYER,
            &x,
            Some(QkNorm { query, key, norms_values: true }),
            cos_sin,
        )?;
        x = step.inputs.cache.attend(KV_LAYER, &x, 1.0.into())?;
        x = self.norms[1].forward(step, self.output.forward(step, &x)?)?;
        let (mut x, sum) = backend.add_norm(&x, Some(&sum), self.norms[2].parameters())?;
        x = backend.gated_activation(&side_by_side(step, &self.gate_up, &x)?, ActFn::GeluTanh)?;
        Ok((self.norms[3].forward(step, self.down.forward(step, &x)?)?, sum))
    }
}

pub struct Gemma4Tower {
    tokens: VisionTokens,
    patches: Linear,
    /// On the host: `[column, row][position][width]`.
    positions: Tensor,
    rope: Rope,
    layers: Vec<Layer>,
    /// On the host: what is taken off each token, and what it is then multiplied by.
    standardization: Option<[Tensor; 2]>,
    projection: Linear,
    eps: f32,
    heads: (usize, usize),
}

impl Gemma4Tower {
    /// `json` is the model's config, and `hidden` the language model's width.
    pub fn new(
        json: &Config,
        vision: &Config,
        hidden: usize,
        root: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let defaults = json!({
            "num_hidden_layers": 16, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12,
            "num_key_value_heads": 12, "head_dim": 64, "position_embedding_size": 10_240, "patch_size": 16,
            "pooling_kernel_size": 3, "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh",
            "use_clipped_linears": false, "standardize": false,
        });
        let config: TowerConfig = config::parse_vision(vision, defaults)?;
        let defaults = json!({ "image_token_id": 258_880, "boi_token_id": 255_999, "eoi_token_id": 258_882 });
        let ids: TokenConfig = config::parse(&with_defaults(json, defaults))?;
        let [width, heads, head_dim, table] =
            [config.hidden_size, config.num_attention_heads, config.head_dim, config.position_embedding_size]
                .map(|size| usize::from(size.get()));
        ensure!(
            [config.patch_size, config.pooling_kernel_size] == [PATCHING.patch, PATCHING.merge]
                && config.hidden_activation == "gelu_pytorch_tanh"
                && config.num_key_value_heads == config.num_attention_heads
                && head_dim.is_multiple_of(4)
                && table >= PATCHING.merge,
            "config.json: vision_config is not that of a Gemma 4 release. Pass --language-model-only to do without images"
        );
        let vb = root.pp("model.vision_tower");
        let frequencies = RopeConfig::new(vision)?
            .unscaled()
            .or_defaults(100.0, 1.0)
            .build(head_dim / 2, table)?
            .frequencies;
        // The first half of the frequencies turns with the patch's column, and the other with its row.
        let axes = [vec![2; frequencies.len()], vec![1; frequencies.len()]].concat();
        let patches =
            single(&[width, 3 * PATCHING.patch.pow(2)], Role::Tower, &vb.pp("patch_embedder.input_proj"));
        let layer = |index| Layer::new(&config, &vb.pp("encoder.layers").pp(index), cx);
        let standardization = || Result::Ok([vb.get(width, "std_bias")?, vb.get(width, "std_scale")?]);
        Ok(Self {
            tokens: VisionTokens {
                image: ids.image_token_id,
                video: None,
                start: ids.boi_token_id,
                end: ids.eoi_token_id,
            },
            patches: Linear::unbiased(patches, cx)?,
            positions: vb.get((2, table, width), "patch_embedder.position_embedding_table")?,
            rope: Rope { frequencies: frequencies.repeat(2), axes, magnitude: 1.0 },
            layers: (0..config.num_hidden_layers.get()).map(layer).collect::<anyhow::Result<_>>()?,
            standardization: config.standardize.then(standardization).transpose()?,
            projection: Linear::unbiased(
                single(&[hidden, width], Role::Merger, &root.pp("model.embed_vision.embedding_projection")),
                cx,
            )?,
            eps: config.rms_norm_eps,
            heads: (heads, head_dim),
        })
    }
}

impl VisionTower for Gemma4Tower {
    fn tokens(&self) -> VisionTokens {
        self.tokens
    }

    fn resizing(&self) -> Resizing {
        Resizing::SoftTokens { token_side: PATCHING.token_side() }
    }

    fn patching(&self) -> Patching {
        PATCHING
    }

    /// The table of positions has to cover an image whose tokens are all in one row.
    fn max_tokens(&self) -> usize {
        self.positions.dims()[1] / PATCHING.merge
    }

    fn depth(&self) -> usize {
        self.layers.len()
    }

    fn heads(&self) -> (usize, usize) {
        self.heads
    }

    fn embed(&self, step: &Step, image: &Image) -> Result<Stream> {
        let positions = PATCHING.positions(image);
        let [by_column, by_row] = [(0, image.grid.1), (1, image.grid.0)].map(|(table, tokens)| {
            let used = self.positions.get(table)?.narrow(0, 0, tokens * PATCHING.merge)?.contiguous()?;
            used.index_select(
                &Tensor::from_iter(positions.iter().map(|position| position[2 - table]), &Device::Cpu)?,
                0,
            )
        });
        let embedded = self.patches.forward(step, PATCHING.cut(step.backend, image)?)?;
        Ok((embedded, op::store(step.backend, (by_column? + by_row?)?)?))
    }

    fn forward(&self, step: &mut Step, stream: Stream, layers: Range<usize>) -> Result<Stream> {
        let cos_sin = step.backend.cos_sin(&self.rope, &step.inputs.positions)?;
        self.layers[layers].iter().try_fold(stream, |stream, layer| layer.forward(step, stream, &cos_sin))
    }

    fn finish(&self, step: &Step, (x, residual): Stream) -> Result<Activation> {
        step.backend.pointwise(&x, Pointwise::adding(&residual))
    }

    fn merge(&self, backend: &dyn Backend, patches: &Activation) -> Result<Activation> {
        let mut x = (PATCHING.pool(backend, patches)? * (patches.width() as f64).sqrt())?;
        if let Some([bias, scale]) = &self.standardization {
            x = x.broadcast_sub(bias)?.broadcast_mul(scale)?;
        }
        let normed = op::rms_norm(&x, Norm { weight: &Tensor::new(1f32, &Device::Cpu)?, eps: self.eps })?;
        self.projection.gemm(backend, op::store(backend, normed)?.into(), None)
    }
}

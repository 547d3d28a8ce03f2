//! Qwen3.5's vision tower: a transformer over an image's patches, and a merger that makes a token of each four.

use std::num::NonZeroU16;
use std::ops::Range;

use anyhow::ensure;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, CacheShape, Gelu, KvGroup, KvLayer, Norm, Position, Precision, Rope};
use serde::Deserialize;

use super::patches::{self, FRAMES, MERGE, PATCH, TOKEN_SIDE};
use super::{Image, Stream, VisionTower, mrope};
use crate::layers::{Linear, Step};
use crate::loader::{Loader, Role};

const EPS: f32 = 1e-6;
/// The layers take turns in a cache of one.
const KV_LAYER: KvLayer = KvLayer::new(0, 0);

#[derive(Deserialize)]
pub struct QwenTowerConfig {
    depth: NonZeroU16,
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_heads: NonZeroU16,
    num_position_embeddings: NonZeroU16,
    patch_size: usize,
    spatial_merge_size: usize,
    temporal_patch_size: usize,
    hidden_act: String,
    #[serde(default)]
    deepstack_visual_indexes: Vec<usize>,
}

struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
}

impl LayerNorm {
    fn new(width: usize, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        Ok(Self { weight: cx.vector(vb.get(width, "weight")?)?, bias: cx.vector(vb.get(width, "bias")?)? })
    }

    fn forward(&self, step: &Step, (x, residual): Stream) -> Result<Stream> {
        step.backend.add_layer_norm(&x, &residual, Norm { weight: &self.weight, eps: EPS }, &self.bias)
    }
}

struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    output: Linear,
    mlp: [Linear; 2],
}

pub struct QwenTower {
    image_token: u32,
    patches: Linear,
    /// `[side, side, width]`.
    positions: Tensor,
    rope: Rope,
    blocks: Vec<Block>,
    norm: LayerNorm,
    merger: [Linear; 2],
    width: usize,
    heads: usize,
}

impl QwenTower {
    /// `hidden` is the language model's width.
    pub fn new(
        config: &QwenTowerConfig,
        image_token: u32,
        hidden: usize,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let [depth, width, inner, heads, table] = [
            config.depth,
            config.hidden_size,
            config.intermediate_size,
            config.num_heads,
            config.num_position_embeddings,
        ]
        .map(|size| usize::from(size.get()));
        let cut = [config.patch_size, config.spatial_merge_size, config.temporal_patch_size];
        ensure!(
            cut == [PATCH, MERGE, FRAMES]
                && config.hidden_act == "gelu_pytorch_tanh"
                && config.deepstack_visual_indexes.is_empty()
                && width.is_multiple_of(4 * heads)
                && table.isqrt().pow(2) == table,
            "config.json: vision_config is not that of a Qwen3.5 release. Pass --language-model-only to do without images"
        );
        let merged = MERGE * MERGE * width;
        let block = |index| {
            let vb = vb.pp("blocks").pp(index);
            let linear = |module, shape: [usize; 2]| Linear::vision(&shape, Role::Tower, &vb.pp(module), cx);
            Ok(Block {
                norms: [
                    LayerNorm::new(width, &vb.pp("norm1"), cx)?,
                    LayerNorm::new(width, &vb.pp("norm2"), cx)?,
                ],
                qkv: linear("attn.qkv", [3 * width, width])?,
                output: linear("attn.proj", [width, width])?,
                mlp: [linear("mlp.linear_fc1", [inner, width])?, linear("mlp.linear_fc2", [width, inner])?],
            })
        };
        let merger = |module, outputs| Linear::vision(&[outputs, merged], Role::Merger, &vb.pp(module), cx);
        // Half of the frequencies turn with the patch's row, and the other half with its column.
        let count = width / heads / 4;
        let frequencies =
            Vec::from_iter((0..count).map(|index| 1e4f64.powf(-(index as f64) / count as f64) as f32));
        let axes = [vec![1; count], vec![2; count]].concat();
        Ok(Self {
            image_token,
            patches: Linear::vision(
                &[width, 3, FRAMES, PATCH, PATCH],
                Role::Tower,
                &vb.pp("patch_embed.proj"),
                cx,
            )?,
            positions: cx.vector(vb.get((table, width), "pos_embed.weight")?)?.reshape((
                table.isqrt(),
                (),
                width,
            ))?,
            rope: Rope { frequencies: frequencies.repeat(2), axes, magnitude: 1.0 },
            blocks: (0..depth).map(block).collect::<anyhow::Result<_>>()?,
            norm: LayerNorm::new(width, &vb.pp("merger.norm"), cx)?,
            merger: [merger("merger.linear_fc1", merged)?, merger("merger.linear_fc2", hidden)?],
            width,
            heads,
        })
    }
}

impl VisionTower for QwenTower {
    fn image_token(&self) -> u32 {
        self.image_token
    }

    fn token_side(&self) -> usize {
        TOKEN_SIDE
    }

    fn patches_per_token(&self) -> usize {
        MERGE * MERGE
    }

    fn depth(&self) -> usize {
        self.blocks.len()
    }

    fn cache_shape(&self, precision: Precision) -> CacheShape {
        let group =
            KvGroup { causal: false, ..KvGroup::plain(self.heads, self.heads, self.width / self.heads) };
        CacheShape::of(1, group, precision)
    }

    fn patch_positions(&self, image: &Image) -> Vec<Position> {
        patches::order(image)
    }

    fn token_positions(&self, images: &[Image], indices: Range<usize>) -> Vec<Position> {
        mrope::positions(images, indices).collect()
    }

    fn embed(&self, step: &Step, image: &Image) -> Result<Stream> {
        let (backend, grid) = (step.backend, (MERGE * image.grid.0, MERGE * image.grid.1));
        let embedded =
            self.patches.forward(step, backend.upload(&patches::cut(image, backend.precision())?)?)?;
        Ok((embedded, backend.interpolate(&self.positions, grid, &step.inputs.positions)?))
    }

    fn forward(&self, step: &mut Step, mut stream: Stream, layers: Range<usize>) -> Result<Stream> {
        let cos_sin = step.backend.cos_sin(&self.rope, &step.inputs.positions)?;
        for Block { norms, qkv, output, mlp: [up, down] } in &self.blocks[layers] {
            let (mut x, sum) = norms[0].forward(step, stream)?;
            x = qkv.forward(step, x)?;
            x = step.inputs.cache.write(KV_LAYER, &x, None, &cos_sin)?;
            x = step.inputs.cache.attend(KV_LAYER, &x, ((self.width / self.heads) as f32).powf(-0.5))?;
            let (x, sum) = norms[1].forward(step, (output.forward(step, x)?, sum))?;
            stream = (down.forward(step, up.gemm(step.backend, x.into(), Some(Gelu::Tanh))?)?, sum);
        }
        Ok(stream)
    }

    fn finish(&self, step: &Step, stream: Stream) -> Result<Activation> {
        Ok(self.norm.forward(step, stream)?.0)
    }

    fn merge(&self, backend: &dyn Backend, patches: &Activation) -> Result<Activation> {
        let x = patches.reshape(MERGE * MERGE * self.width)?;
        let x = self.merger[0].gemm(backend, x.into(), Some(Gelu::Erf))?;
        self.merger[1].gemm(backend, x.into(), None)
    }
}

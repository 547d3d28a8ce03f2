//! The vision tower of Qwen3.5 and Qwen3-VL: a transformer over an image's patches, and a merger that makes a token of each four.

use std::num::NonZeroU16;
use std::ops::Range;

use anyhow::ensure;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, Gelu, Position, Rope};
use serde::Deserialize;
use serde_json::json;

use super::vit::{Block, BlockConfig};
use super::{Image, Patching, Resizing, Stream, VisionTokens, VisionTower, mrope};
use crate::config::{self, Config};
use crate::layers::{LayerNorm, Linear, Step, single};
use crate::loader::{Loader, Role};

const EPS: f32 = 1e-6;
const PATCHING: Patching = Patching { patch: 16, merge: 2, frames: 2, channels_last: false };

#[derive(Deserialize)]
struct TowerConfig {
    depth: NonZeroU16,
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_heads: NonZeroU16,
    num_position_embeddings: NonZeroU16,
    patch_size: usize,
    spatial_merge_size: usize,
    temporal_patch_size: usize,
    hidden_act: String,
    deepstack_visual_indexes: Vec<u16>,
}

#[derive(Deserialize)]
struct TokenConfig {
    image_token_id: u32,
    video_token_id: u32,
    vision_start_token_id: u32,
    vision_end_token_id: u32,
}

struct Merger {
    norm: LayerNorm,
    mlp: [Linear; 2],
}

impl Merger {
    /// `joined` has a row for each token, with its normed patches side by side.
    fn forward(&self, backend: &dyn Backend, joined: Activation) -> Result<Activation> {
        let x = self.mlp[0].gemm(backend, joined.into(), Some(Gelu::Erf))?;
        self.mlp[1].gemm(backend, x.into(), None)
    }
}

pub struct QwenTower {
    tokens: VisionTokens,
    patches: Linear,
    /// `[side, side, width]`.
    positions: Tensor,
    rope: Rope,
    blocks: Vec<Block>,
    merger: Merger,
    deepstack_depths: Vec<usize>,
    deepstack_mergers: Vec<Merger>,
    width: usize,
    heads: usize,
}

impl QwenTower {
    /// `json` is the model's config, with the ids of its tokens. `hidden` is the language model's width.
    pub fn new(
        json: &Config,
        vision: &Config,
        hidden: usize,
        root: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let defaults = json!({
            "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304,
            "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": "gelu_pytorch_tanh",
            "deepstack_visual_indexes": [],
        });
        let (config, ids): (TowerConfig, TokenConfig) =
            (config::parse_vision(vision, defaults)?, config::parse(json)?);
        let [depth, width, inner, heads, table] = [
            config.depth,
            config.hidden_size,
            config.intermediate_size,
            config.num_heads,
            config.num_position_embeddings,
        ]
        .map(|size| usize::from(size.get()));
        let deepstack_depths =
            Vec::from_iter(config.deepstack_visual_indexes.iter().map(|&index| usize::from(index) + 1));
        let Patching { patch, merge, frames, .. } = PATCHING;
        ensure!(
            [config.patch_size, config.spatial_merge_size, config.temporal_patch_size]
                == [patch, merge, frames]
                && config.hidden_act == "gelu_pytorch_tanh"
                && deepstack_depths.iter().chain([&depth]).is_sorted_by(|a, b| a < b)
                && width.is_multiple_of(4 * heads)
                && table.isqrt().pow(2) == table,
            "config.json: vision_config is not that of a Qwen release. Pass --language-model-only to do without images"
        );
        let (vb, joined) = (root.pp("model.visual"), PATCHING.per_token() * width);
        let block = BlockConfig {
            width,
            inner,
            heads,
            eps: EPS,
            norms: ["norm1", "norm2"],
            qkv: &["attn.qkv"],
            output: "attn.proj",
            mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
        };
        let merger = |vb: VarBuilder, normed: usize| {
            let linear = |module, outputs| {
                Linear::biased(single(&[outputs, joined], Role::Merger, &vb.pp(module)), &vb, cx)
            };
            let norm = LayerNorm::new(normed, EPS, &vb.pp("norm"), cx)?;
            anyhow::Ok(Merger { norm, mlp: [linear("linear_fc1", joined)?, linear("linear_fc2", hidden)?] })
        };
        let deepstack_merger = |index| merger(vb.pp("deepstack_merger_list").pp(index), joined);
        // Half of the frequencies turn with the patch's row, and the other half with its column.
        let count = width / heads / 4;
        let frequencies =
            Vec::from_iter((0..count).map(|index| 1e4f64.powf(-(index as f64) / count as f64) as f32));
        let axes = [vec![1; count], vec![2; count]].concat();
        Ok(Self {
            tokens: VisionTokens {
                image: ids.image_token_id,
                video: Some(ids.video_token_id),
                start: ids.vision_start_token_id,
                end: ids.vision_end_token_id,
            },
            patches: Linear::biased(
                single(&[width, 3, frames, patch, patch], Role::Tower, &vb.pp("patch_embed.proj")),
                &vb,
                cx,
            )?,
            positions: cx.vector(vb.get((table, width), "pos_embed.weight")?)?.reshape((
                table.isqrt(),
                (),
                width,
            ))?,
            rope: Rope { frequencies: frequencies.repeat(2), axes, magnitude: 1.0 },
            blocks: (0..depth)
                .map(|index| Block::new(block, &vb.pp("blocks").pp(index), cx))
                .collect::<anyhow::Result<_>>()?,
            merger: merger(vb.pp("merger"), width)?,
            deepstack_mergers: (0..deepstack_depths.len())
                .map(deepstack_merger)
                .collect::<anyhow::Result<_>>()?,
            deepstack_depths,
            width,
            heads,
        })
    }

    fn joined(&self, patches: &Activation) -> Result<Activation> {
        patches.reshape(PATCHING.per_token() * self.width)
    }
}

impl VisionTower for QwenTower {
    fn tokens(&self) -> VisionTokens {
        self.tokens
    }

    fn resizing(&self) -> Resizing {
        Resizing::WithinArea
    }

    fn patching(&self) -> Patching {
        PATCHING
    }

    fn depth(&self) -> usize {
        self.blocks.len()
    }

    fn heads(&self) -> (usize, usize) {
        (self.heads, self.width / self.heads)
    }

    fn token_positions(&self, images: &[Image], indices: Range<usize>) -> Vec<Position> {
        mrope::positions(images, indices).collect()
    }

    fn embed(&self, step: &Step, image: &Image) -> Result<Stream> {
        let (backend, grid) = (step.backend, (PATCHING.merge * image.grid.0, PATCHING.merge * image.grid.1));
        let embedded = self.patches.forward(step, PATCHING.cut(backend, image)?)?;
        Ok((embedded, backend.interpolate(&self.positions, grid, &step.inputs.positions)?))
    }

    fn forward(&self, step: &mut Step, stream: Stream, layers: Range<usize>) -> Result<Stream> {
        let cos_sin = step.backend.cos_sin(&self.rope, &step.inputs.positions)?;
        self.blocks[layers].iter().try_fold(stream, |stream, block| block.forward(step, stream, &cos_sin))
    }

    fn finish(&self, step: &Step, stream: Stream) -> Result<Activation> {
        Ok(self.merger.norm.forward(step.backend, stream)?.0)
    }

    fn merge(&self, backend: &dyn Backend, patches: &Activation) -> Result<Activation> {
        self.merger.forward(backend, self.joined(patches)?)
    }

    fn deepstack_depths(&self) -> &[usize] {
        &self.deepstack_depths
    }

    /// Unlike the last merger, these norm a token's patches together.
    fn merge_deepstack(
        &self,
        backend: &dyn Backend,
        index: usize,
        (x, residual): &Stream,
    ) -> Result<Activation> {
        let merger = &self.deepstack_mergers[index];
        let (normed, _) = merger.norm.forward(backend, (self.joined(x)?, self.joined(residual)?))?;
        merger.forward(backend, normed)
    }
}

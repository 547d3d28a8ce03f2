//! Gemma 3's vision tower: SigLIP on an image of one size, whose patches are then averaged into tokens.

use std::num::NonZeroU16;
use std::ops::Range;

use anyhow::ensure;
use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, Norm, op};
use serde::Deserialize;
use serde_json::json;

use super::vit::{Block, BlockConfig};
use super::{Image, Patching, Resizing, Stream, VisionTokens, VisionTower};
use crate::config::{self, Config, with_defaults};
use crate::layers::{LayerNorm, Linear, Step, single};
use crate::loader::{LinearSpec, Loader, Role};
use crate::rope;

#[derive(Deserialize)]
struct TowerConfig {
    num_hidden_layers: NonZeroU16,
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_attention_heads: NonZeroU16,
    image_size: NonZeroU16,
    patch_size: NonZeroU16,
    layer_norm_eps: f32,
    hidden_act: String,
}

#[derive(Deserialize)]
struct TokenConfig {
    mm_tokens_per_image: NonZeroU16,
    image_token_index: u32,
    boi_token_index: u32,
    eoi_token_index: u32,
}

pub struct SiglipTower {
    tokens: VisionTokens,
    patching: Patching,
    patches: Linear,
    /// `[side, side, width]`.
    positions: Tensor,
    blocks: Vec<Block>,
    post_layernorm: LayerNorm,
    /// On the host.
    soft_emb_norm: Tensor,
    projection: Linear,
    eps: f32,
    heads: (usize, usize),
}

impl SiglipTower {
    /// `json` is the model's config, and `hidden` the language model's width.
    pub fn new(
        json: &Config,
        vision: &Config,
        hidden: usize,
        root: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let defaults = json!({
            "num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12,
            "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
        });
        let config: TowerConfig = config::parse_vision(vision, defaults)?;
        let defaults = json!({
            "mm_tokens_per_image": 256, "image_token_index": 262_144, "boi_token_index": 255_999, "eoi_token_index": 256_000,
        });
        let ids: TokenConfig = config::parse(&with_defaults(json, defaults))?;
        let [depth, width, inner, heads, image_size, patch, tokens] = [
            config.num_hidden_layers,
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.image_size,
            config.patch_size,
            ids.mm_tokens_per_image,
        ]
        .map(|size| usize::from(size.get()));
        ensure!(
            config.hidden_act == "gelu_pytorch_tanh"
                && width.is_multiple_of(heads)
                && tokens.isqrt().pow(2) == tokens
                && image_size.is_multiple_of(patch * tokens.isqrt()),
            "config.json: vision_config is not that of a Gemma 3 release. Pass --language-model-only to do without images"
        );
        let (side, eps) = (image_size / patch, config.layer_norm_eps);
        let patching = Patching { patch, merge: side / tokens.isqrt(), frames: 1, channels_last: false };
        let (vb, projector) = (root.pp("vision_tower.vision_model"), root.pp("multi_modal_projector"));
        let block = BlockConfig {
            width,
            inner,
            heads,
            eps,
            norms: ["layer_norm1", "layer_norm2"],
            qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            output: "self_attn.out_proj",
            mlp: ["mlp.fc1", "mlp.fc2"],
        };
        let block = |index| Block::new(block, &vb.pp("encoder.layers").pp(index), cx);
        let mut patches =
            single(&[width, 3, patch, patch], Role::Tower, &vb.pp("embeddings.patch_embedding"));
        patches.arrangement.zero_columns = patching.padding();
        let mut projection = single(&[hidden, width], Role::Merger, &projector.pp("mm_input_projection"));
        projection.arrangement.is_transposed = true;
        let positions = cx.vector(vb.get((side * side, width), "embeddings.position_embedding.weight")?)?;
        Ok(Self {
            tokens: VisionTokens {
                image: ids.image_token_index,
                video: None,
                start: ids.boi_token_index,
                end: ids.eoi_token_index,
            },
            patching,
            patches: Linear::biased(patches, &vb, cx)?,
            positions: positions.reshape((side, side, width))?,
            blocks: (0..depth).map(block).collect::<anyhow::Result<_>>()?,
            post_layernorm: LayerNorm::new(width, eps, &vb.pp("post_layernorm"), cx)?,
            soft_emb_norm: (projector.get(width, "mm_soft_emb_norm.weight")? + 1.0)?,
            projection: Linear::unbiased(LinearSpec { suffix: "_weight", ..projection }, cx)?,
            eps,
            heads: (heads, width / heads),
        })
    }
}

impl VisionTower for SiglipTower {
    fn tokens(&self) -> VisionTokens {
        self.tokens
    }

    fn resizing(&self) -> Resizing {
        Resizing::Square {
            tokens: self.positions.dims()[0] / self.patching.merge,
            token_side: self.patching.token_side(),
        }
    }

    fn patching(&self) -> Patching {
        self.patching
    }

    fn depth(&self) -> usize {
        self.blocks.len()
    }

    fn heads(&self) -> (usize, usize) {
        self.heads
    }

    fn embed(&self, step: &Step, image: &Image) -> Result<Stream> {
        let embedded = self.patches.forward(step, self.patching.cut(step.backend, image)?)?;
        // Over a grid of the table's own size, interpolating only looks up.
        let side = self.positions.dim(0)?;
        Ok((embedded, step.backend.interpolate(&self.positions, (side, side), &step.inputs.positions)?))
    }

    fn forward(&self, step: &mut Step, stream: Stream, layers: Range<usize>) -> Result<Stream> {
        let cos_sin = step.backend.cos_sin(&rope::identity(), &step.inputs.positions)?;
        self.blocks[layers].iter().try_fold(stream, |stream, block| block.forward(step, stream, &cos_sin))
    }

    fn finish(&self, step: &Step, stream: Stream) -> Result<Activation> {
        Ok(self.post_layernorm.forward(step.backend, stream)?.0)
    }

    fn merge(&self, backend: &dyn Backend, patches: &Activation) -> Result<Activation> {
        let normed = op::rms_norm(
            &self.patching.pool(backend, patches)?,
            Norm { weight: &self.soft_emb_norm, eps: self.eps },
        )?;
        self.projection.gemm(backend, op::store(backend, normed)?.into(), None)
    }
}

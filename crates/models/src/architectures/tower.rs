//! Qwen3.5's vision tower: a transformer over an image's patches, and a merger that makes a token of each four.

use std::num::NonZeroU16;
use std::ops::Range;

use anyhow::ensure;
use candle_core::{Result, Tensor};
use sconce_engine::TOKEN_SIDE;
use sconce_ops::{Backend, CacheShape, Gelu, KvLayer, Norm, Precision, Rope, Rows};
use serde::Deserialize;

use crate::layers::{Linear, Pass};
use crate::weights::{Role, Slot, TOWER, Weights};

/// Pixels along a patch's side, and patches along a token's.
pub const PATCH: usize = 16;
pub const MERGE: usize = TOKEN_SIDE / PATCH;
/// In a patch. A still image fills all of them.
pub const FRAMES: usize = 2;
pub const PATCH_ELEMENTS: usize = 3 * FRAMES * PATCH * PATCH;
const EPS: f32 = 1e-6;
/// The layers take turns in a cache of one.
const KV_LAYER: KvLayer = KvLayer::new(0, 0);

#[derive(Deserialize)]
pub struct TowerConfig {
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

struct LayerNorm([Slot<Tensor>; 2]);

impl LayerNorm {
    fn new(weights: &Weights, module: &str, width: usize) -> Self {
        Self(["weight", "bias"].map(|name| weights.vector(&format!("{module}.{name}"), &[width], Ok)))
    }

    fn forward(&self, pass: &Pass, (x, residual): (Rows, Rows)) -> Result<(Rows, Rows)> {
        pass.backend.add_layer_norm(
            &x,
            &residual,
            Norm { weight: self.0[0].get()?, eps: EPS },
            self.0[1].get()?,
        )
    }
}

struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    output: Linear,
    mlp: [Linear; 2],
}

pub struct Tower {
    pub image_token: u32,
    patches: Linear,
    /// A square of this side.
    positions: (Slot<Tensor>, usize),
    rope: Rope,
    blocks: Vec<Block>,
    norm: LayerNorm,
    merger: [Linear; 2],
    width: usize,
    inner: usize,
    heads: usize,
}

impl Tower {
    /// `hidden` is the language model's width.
    pub fn new(
        config: &TowerConfig,
        image_token: u32,
        hidden: usize,
        weights: &Weights,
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
        let (weights, merged) = (weights.at(TOWER.trim_end_matches('.')), MERGE * MERGE * width);
        let block = |index| {
            let block = weights.at("blocks").at(index);
            let linear =
                |module, outputs, inputs| Linear::seeing(&block, module, &[outputs, inputs], Role::Tower);
            Block {
                norms: ["norm1", "norm2"].map(|name| LayerNorm::new(&block, name, width)),
                qkv: linear("attn.qkv", 3 * width, width),
                output: linear("attn.proj", width, width),
                mlp: [linear("mlp.linear_fc1", inner, width), linear("mlp.linear_fc2", width, inner)],
            }
        };
        // Half of the frequencies turn with the patch's row, and the same again with its column.
        let count = width / heads / 4;
        let frequencies =
            Vec::from_iter((0..count).map(|index| 1e4f64.powf(-(index as f64) / count as f64) as f32));
        let axes = [vec![1; count], vec![2; count]].concat();
        Ok(Self {
            image_token,
            patches: Linear::seeing(
                &weights,
                "patch_embed.proj",
                &[width, 3, FRAMES, PATCH, PATCH],
                Role::Tower,
            ),
            positions: (weights.vector("pos_embed.weight", &[table, width], Ok), table.isqrt()),
            rope: Rope { frequencies: frequencies.repeat(2), axes, magnitude: 1.0 },
            blocks: (0..depth).map(block).collect(),
            norm: LayerNorm::new(&weights, "merger.norm", width),
            merger: [("merger.linear_fc1", merged), ("merger.linear_fc2", hidden)]
                .map(|(module, outputs)| Linear::seeing(&weights, module, &[outputs, merged], Role::Merger)),
            width,
            inner,
            heads,
        })
    }

    pub fn cache_shape(&self, precision: Precision) -> CacheShape {
        CacheShape {
            causal: false,
            ..CacheShape::plain(1, self.heads, self.heads, self.width / self.heads, precision)
        }
    }

    /// For each patch: itself, a norm's inputs and results, the projection, the MLP, and rotations in F32.
    pub fn elements_per_row(&self) -> usize {
        PATCH_ELEMENTS + (4 + 3) * self.width + self.inner + 4 * self.rope.frequencies.len()
    }

    /// What the merger adds to the language model's.
    pub fn merger_elements_per_row(&self) -> usize {
        MERGE * MERGE * self.width
    }

    pub fn depth(&self) -> usize {
        self.blocks.len()
    }

    /// The stream before the first layer. `patches` is on the host, and `grid` counts them down and across.
    pub fn embed(&self, pass: &Pass, patches: &Tensor, grid: (usize, usize)) -> Result<(Rows, Rows)> {
        let (backend, (table, side)) = (pass.backend, &self.positions);
        let embedded = self.patches.forward(&*backend.upload(patches)?)?;
        let table = table.get()?.reshape((*side, *side, self.width))?;
        Ok((embedded, backend.interpolate(&table, grid, &pass.inputs.positions)?))
    }

    pub fn forward(
        &self,
        pass: &mut Pass,
        mut stream: (Rows, Rows),
        layers: Range<usize>,
    ) -> Result<(Rows, Rows)> {
        let backend = pass.backend;
        let cos_sin = backend.cos_sin(&self.rope, &pass.inputs.positions)?;
        for Block { norms, qkv, output, mlp: [up, down] } in &self.blocks[layers] {
            let (mut x, sum) = norms[0].forward(pass, stream)?;
            x = pass.inputs.cache.write(KV_LAYER, &*qkv.forward(&x)?, None, &cos_sin)?;
            x = pass.inputs.cache.attend(KV_LAYER, &x, ((self.width / self.heads) as f32).powf(-0.5))?;
            x = output.forward(&x)?;
            let (x, sum) = norms[1].forward(pass, (x, sum))?;
            stream = (down.forward(&*backend.gelu(up.forward(&x)?, Gelu::Tanh)?)?, sum);
        }
        Ok(stream)
    }

    pub fn finish(&self, pass: &Pass, stream: (Rows, Rows)) -> Result<Rows> {
        Ok(self.norm.forward(pass, stream)?.0)
    }

    /// Makes tokens of the tower's rows, on the language model's back end.
    pub fn merge(&self, backend: &dyn Backend, patches: &Tensor) -> Result<Rows> {
        let joined = patches.reshape(((), MERGE * MERGE * self.width))?;
        self.merger[1].forward(&*backend.gelu(self.merger[0].forward(&joined)?, Gelu::Erf)?)
    }
}

//! The KV cache, laid out as `cache.cuh` says, and the operations on it.
//!
//! A block's pages of different layers lie apart, each among its own layer's: one launch then touches a small share
//! of the memory, which spares the TLB.

use candle_core::{DType, Result, Tensor, bail};

use super::memory::{Buffer, address};
use super::staging::{GroupLayout, Layout, Section};
use super::{Cuda, delta, rowwise};
use crate::abi::{AttentionArgs, CacheWriteArgs};
use crate::plan::Path;
use crate::plan::tiles::Tiler;
use crate::{CacheShape, DeltaWeights, KvCache, KvLayer, Precision, QkNorm, Rows};

const HEADS_PER_WRITING_BLOCK: usize = 8;
const ATTENTION_THREADS: usize = 128;

pub struct Pages {
    pub shape: CacheShape,
    pub arena: Buffer,
    partials: Buffer,
    /// An index into the kernels' head sizes.
    size: usize,
}

impl Pages {
    pub fn new(cuda: &Cuda, shape: &CacheShape, blocks: usize, tiler: &Tiler) -> Result<Self> {
        if ![cuda.precision, Precision::Fp8].contains(&shape.precision) {
            bail!(
                "the cache is {}, and the activations are {}",
                shape.precision.name(),
                cuda.precision.name()
            );
        }
        let device = &cuda.gpu.device;
        Ok(Self {
            shape: shape.clone(),
            arena: Buffer::new(device, DType::U8, blocks.saturating_mul(shape.block_bytes()))?,
            partials: Buffer::new(device, DType::F32, tiler.partial_elements())?,
            size: tiler.size,
        })
    }
}

/// The cache with a batch that has been sent to `staged`.
pub struct BatchCache<'a> {
    pub cuda: &'a Cuda,
    pub pages: &'a Pages,
    pub staged: &'a Buffer,
    pub layout: &'a Layout,
}

impl BatchCache<'_> {
    /// The layer's part of the batch and the address of its layer, if `x` has rows of this width.
    fn locate(&self, kv_layer: KvLayer, x: &Tensor, width: usize) -> Result<(&GroupLayout, u64)> {
        let Pages { shape, arena, .. } = self.pages;
        match self.layout.groups.get(kv_layer.group) {
            Some(group) if kv_layer.layer < shape.layers && x.dims() == [group.slot_mapping.count, width] => {
                Ok((group, arena.at(arena.tensor.elem_count() / shape.layers * kv_layer.layer)))
            }
            _ => bail!("{x:?} at {kv_layer:?} does not fit the batch or {shape:?}"),
        }
    }
}

impl KvCache for BatchCache<'_> {
    fn write(
        &mut self,
        kv_layer: KvLayer,
        qkv: &Tensor,
        norm: Option<QkNorm>,
        cos_sin: &Tensor,
    ) -> Result<Rows> {
        let CacheShape { heads, kv_heads, head_dim, .. } = self.pages.shape;
        let (group, cache) = self.locate(kv_layer, qkv, self.pages.shape.projected_width())?;
        let (rows, rotated) = cos_sin.dims2()?;
        if rows != group.slot_mapping.count || rotated > head_dim || !rotated.is_multiple_of(4) {
            bail!("write: {cos_sin:?} must have a multiple of 4, up to {head_dim}, for each row of {qkv:?}");
        }
        let (result, queries) = self.cuda.output(rows, heads * head_dim)?;
        let [key_scale, value_scale] =
            if self.pages.shape.precision == Precision::Fp8 { kv_layer.scales } else { [0.0; 2] };
        let args = CacheWriteArgs {
            qkv: self.cuda.input(qkv)?,
            cos_sin: address(cos_sin, DType::F32)?,
            query_weight: norm.map_or(Ok(0), |norm| rowwise::vector(norm.query.weight, head_dim))?,
            key_weight: norm.map_or(Ok(0), |norm| rowwise::vector(norm.key.weight, head_dim))?,
            slot_mapping: self.staged.at(group.slot_mapping.at),
            queries,
            cache,
            heads: heads as i32,
            kv_heads: kv_heads as i32,
            head_pairs: head_dim as i32 / 2,
            query_stride: (self.pages.shape.query_stride() / head_dim) as i32,
            cosine_pairs: rotated as i32 / 4,
            query_eps: norm.map_or(0.0, |norm| norm.query.eps),
            key_eps: norm.map_or(0.0, |norm| norm.key.eps),
            key_scale,
            value_scale,
            page_rows: (2 * kv_heads * crate::PAGE_TOKENS) as i32,
        };
        let grid = [rows, (heads + 2 * kv_heads).div_ceil(HEADS_PER_WRITING_BLOCK), 1];
        // SAFETY: the tensors have been checked against the shape, and the batch's blocks as it was staged.
        unsafe { self.cuda.kernels.cache_write.launch(grid, 32 * HEADS_PER_WRITING_BLOCK, args) }?;
        Ok(result)
    }

    fn gated_delta_rule(&mut self, layer: usize, projected: &Tensor, weights: DeltaWeights) -> Result<Rows> {
        delta::gated_delta_rule(self, layer, projected, weights)
    }

    fn shift(&mut self, x: &Tensor) -> Result<Rows> {
        delta::shift(self, x)
    }

    fn attend(&self, kv_layer: KvLayer, queries: &Tensor, scale: f32) -> Result<Rows> {
        let CacheShape { heads, kv_heads, head_dim, precision, ref windows, .. } = self.pages.shape;
        let (group, cache) = self.locate(kv_layer, queries, heads * head_dim)?;
        let (result, out) = self.cuda.output(group.slot_mapping.count, heads * head_dim)?;
        let [few, many] =
            &self.cuda.kernels.attend[usize::from(precision == Precision::Fp8)][self.pages.size];
        let [key_scale, value_scale] = kv_layer.scales_in(precision);
        let (merge, paths) = (&self.cuda.kernels.merge_partials, self.cuda.capacity.paths);
        let few = if paths.uses(Path::DecodeAttention) { few } else { many };
        let merges =
            Section { count: if paths.uses(Path::SplitKv) { group.merges.count } else { 0 }, ..group.merges };
        for (kernel, work, depth) in
            [(many, group.tiles[1], 1), (few, group.tiles[0], 1), (merge, merges, group.merged_queries)]
        {
            let args = AttentionArgs {
                queries: self.cuda.input(queries)?,
                cache,
                work: self.staged.at(work.at),
                tables: self.staged.at(self.layout.tables),
                out,
                partials: self.pages.partials.address,
                kv_heads: kv_heads as i32,
                group: (heads / kv_heads) as i32,
                head_dim: head_dim as i32,
                window: windows[kv_layer.group].and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
                scale: scale * key_scale * std::f32::consts::LOG2_E,
                value_scale,
                first_key: kv_layer.skips_first.into(),
                page_rows: (2 * kv_heads * crate::PAGE_TOKENS) as i32,
            };
            if work.count > 0 {
                // SAFETY: the tiles were cut for this shape and batch, and for the room in `partials`.
                unsafe { kernel.launch([work.count, kv_heads, depth], ATTENTION_THREADS, args) }?;
            }
        }
        Ok(result)
    }
}

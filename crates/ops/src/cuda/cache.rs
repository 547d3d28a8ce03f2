//! The KV cache, laid out as `cache.cuh` says, and the operations on it.
//!
//! A block's pages of different layers lie apart, each among its own layer's: one launch then touches a small share
//! of the memory, which spares the TLB.

use candle_core::{DType, Error, Result, Tensor, bail};

use super::memory::{Buffer, address};
use super::staging::{GroupLayout, Layout, Section};
use super::{Cuda, delta, rowwise};
use crate::abi::{AttentionArgs, CacheWriteArgs};
use crate::plan::tiles::{Tiler, partial_elements};
use crate::plan::{Path, page_bytes};
use crate::{Activation, CacheShape, DeltaWeights, KvCache, KvGroup, KvLayer, Precision, QkNorm};

const HEADS_PER_WRITING_BLOCK: usize = 8;
const ATTENTION_THREADS: usize = 128;

pub struct Pages {
    pub shape: CacheShape,
    pub arena: Buffer,
    partials: Buffer,
    /// For each group, an index into the kernels' head sizes.
    sizes: Vec<usize>,
    page_bytes: usize,
}

impl Pages {
    pub fn new(cuda: &Cuda, shape: &CacheShape, blocks: usize, tilers: &[Tiler]) -> Result<Self> {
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
            arena: Buffer::new(device, DType::U8, blocks.saturating_mul(shape.layers * page_bytes(shape)))?,
            partials: Buffer::new(device, DType::F32, partial_elements(tilers))?,
            sizes: tilers.iter().map(|tiler| tiler.size).collect(),
            page_bytes: page_bytes(shape),
        })
    }

    fn group(&self, kv_layer: KvLayer) -> Result<KvGroup> {
        self.shape
            .groups
            .get(kv_layer.group)
            .copied()
            .ok_or_else(|| Error::msg(format!("the cache has no {kv_layer:?}")))
    }

    fn page_rows(&self, head_dim: usize) -> i32 {
        (self.page_bytes / (head_dim * self.shape.precision.bytes())) as i32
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
        qkv: &Activation,
        norm: Option<QkNorm>,
        cos_sin: &Activation,
    ) -> Result<Activation> {
        let (qkv, cos_sin, shape) = (qkv.tensor(), cos_sin.tensor(), self.pages.group(kv_layer)?);
        let KvGroup { heads, kv_heads, head_dim, .. } = shape;
        let (group, cache) = self.locate(kv_layer, qkv, shape.projected_width())?;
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
            query_stride: (shape.query_stride() / head_dim) as i32,
            cosine_pairs: rotated as i32 / 4,
            query_eps: norm.map_or(0.0, |norm| norm.query.eps),
            key_eps: norm.map_or(0.0, |norm| norm.key.eps),
            key_scale,
            value_scale,
            page_rows: self.pages.page_rows(head_dim),
        };
        let grid = [rows, (heads + 2 * kv_heads).div_ceil(HEADS_PER_WRITING_BLOCK), 1];
        // SAFETY: the tensors have been checked against the shape, and the batch's blocks as it was staged.
        unsafe { self.cuda.kernels.cache_write.launch(grid, 32 * HEADS_PER_WRITING_BLOCK, args) }?;
        Ok(result)
    }

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        projected: &Activation,
        weights: DeltaWeights,
    ) -> Result<Activation> {
        delta::gated_delta_rule(self, layer, projected.tensor(), weights)
    }

    fn shift(&mut self, x: &Activation) -> Result<Activation> {
        delta::shift(self, x.tensor())
    }

    fn attend(&self, kv_layer: KvLayer, queries: &Activation, scale: f32) -> Result<Activation> {
        let KvGroup { heads, kv_heads, head_dim, window, .. } = self.pages.group(kv_layer)?;
        let (queries, precision) = (queries.tensor(), self.pages.shape.precision);
        let (group, cache) = self.locate(kv_layer, queries, heads * head_dim)?;
        let (result, out) = self.cuda.output(group.slot_mapping.count, heads * head_dim)?;
        let [few, many] = &self.cuda.kernels.attend[usize::from(precision == Precision::Fp8)]
            [self.pages.sizes[kv_layer.group]];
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
                window: window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
                scale: scale * key_scale * std::f32::consts::LOG2_E,
                value_scale,
                first_key: kv_layer.skips_first.into(),
                page_rows: self.pages.page_rows(head_dim),
            };
            if work.count > 0 {
                // SAFETY: the tiles were cut for this shape and batch, and for the room in `partials`.
                unsafe { kernel.launch([work.count, kv_heads, depth], ATTENTION_THREADS, args) }?;
            }
        }
        Ok(result)
    }
}

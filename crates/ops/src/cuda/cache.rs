//! The operations on the KV cache.

use bytemuck::Zeroable;
use candle_core::{DType, Result, Tensor, bail};

use super::memory::address;
use super::pages::{BatchCache, Pages};
use super::staging::GroupLayout;
use super::{delta, rowwise};
use crate::abi::{AttentionArgs, CacheWriteArgs};
use crate::plan::Path;
use crate::plan::tiles::{DECODE, PREFILL};
use crate::{
    Activation, DeltaWeights, KvCache, KvGroup, KvLayer, Mask, PAGE_TOKENS, Precision, QkNorm, Softmax,
};

const WRITING_THREADS: usize = 256;
const ATTENTION_THREADS: usize = 128;
const WGMMA_THREADS: usize = 384;
/// Far more than a wait in a kernel that works ever takes.
const SELF_TEST_POLLS: u32 = 1 << 16;

impl BatchCache<'_> {
    /// The layer's part of the batch and the address of its layer, if `x` has rows of this width.
    fn locate(&self, kv_layer: KvLayer, x: &Tensor, width: usize) -> Result<(&GroupLayout, u64)> {
        let Pages { shape, arena, .. } = self.pages;
        let KvGroup { kv_heads, head_dim, .. } = self.pages.group(kv_layer)?;
        let head_bytes = 2 * PAGE_TOKENS * head_dim * shape.precision.bytes();
        let has_place = kv_layer.layer < shape.layers
            && (kv_layer.first_head + kv_heads) * head_bytes <= shape.page_bytes();
        match self.layout.groups.get(kv_layer.group) {
            Some(group) if has_place && x.dims() == [group.slot_mapping.count, width] => {
                let layer = arena.tensor.elem_count() / shape.layers * kv_layer.layer;
                Ok((group, arena.at(layer + kv_layer.first_head * head_bytes)))
            }
            _ => bail!("{x:?} at {kv_layer:?} does not fit the batch or {shape:?}"),
        }
    }

    /// The arguments of the cache write, except the address of the queries.
    fn write_args(
        &self,
        kv_layer: KvLayer,
        qkv: &Activation,
        norm: Option<QkNorm>,
        cos_sin: &Activation,
    ) -> Result<CacheWriteArgs> {
        let (qkv, cos_sin, shape) = (qkv.tensor(), cos_sin.tensor(), self.pages.group(kv_layer)?);
        let KvGroup { heads, kv_heads, head_dim, .. } = shape;
        let (group, cache) = self.locate(kv_layer, qkv, shape.projected_width(kv_layer.projected))?;
        let (rows, rotated) = cos_sin.dims2()?;
        if rows != group.slot_mapping.count || rotated > head_dim || !rotated.is_multiple_of(4) {
            bail!("write: {cos_sin:?} must have a multiple of 4, up to {head_dim}, for each row of {qkv:?}");
        }
        let [key_scale, value_scale] =
            if self.pages.shape.precision == Precision::Fp8 { kv_layer.scales } else { [0.0; 2] };
        Ok(CacheWriteArgs {
            qkv: self.cuda.input(qkv)?,
            cos_sin: address(cos_sin, DType::F32)?,
            query_weight: norm.map_or(Ok(0), |norm| rowwise::vector(norm.query.weight, head_dim))?,
            key_weight: norm.map_or(Ok(0), |norm| rowwise::vector(norm.key.weight, head_dim))?,
            slot_mapping: self.staged.at(group.slot_mapping.at),
            queries: 0,
            cache,
            heads: heads as i32,
            kv_heads: kv_heads as i32,
            head_chunks: head_dim as i32 / 8,
            head_lanes: (head_dim / 8).next_power_of_two() as i32,
            query_stride: (shape.query_stride() / head_dim) as i32,
            kv_sets: kv_layer.projected as i32,
            norms_values: norm.is_some_and(|norm| norm.norms_values).into(),
            cosine_pairs: rotated as i32 / 4,
            query_eps: norm.map_or(0.0, |norm| norm.query.eps),
            key_eps: norm.map_or(0.0, |norm| norm.key.eps),
            key_scale,
            value_scale,
            page_rows: self.pages.page_rows(head_dim),
        })
    }

    /// The queries come from `queries`, or if that is 0, from `write`.
    fn launch_attention(
        &self,
        kv_layer: KvLayer,
        (group, cache): (&GroupLayout, u64),
        (queries, write): (u64, CacheWriteArgs),
        Softmax { scale, sinks }: Softmax,
    ) -> Result<Activation> {
        let KvGroup { heads, kv_heads, head_dim, window, .. } = self.pages.group(kv_layer)?;
        let (cuda, tiler, precision) =
            (self.cuda, &self.pages.tilers[kv_layer.group], self.pages.shape.precision);
        let (result, out) = cuda.output(group.slot_mapping.count, heads * head_dim)?;
        let [key_scale, value_scale] = kv_layer.scales_in(precision);
        let is_fp8 = usize::from(precision == Precision::Fp8);
        let wgmma = cuda.kernels.attn_wgmma.as_ref().filter(|_| tiler.uses_wgmma);
        for form in [PREFILL, DECODE].into_iter().filter(|&form| group.tiles[form].count > 0) {
            let (tiles, merges) = (group.tiles[form], group.merges[form]);
            let args = AttentionArgs {
                write,
                queries,
                cache,
                tiles: self.staged.at(tiles.at),
                merges: self.staged.at(merges.at),
                counters: cuda.reductions.counters.address,
                tables: self.staged.address,
                out,
                partials: self.pages.partials.address,
                sinks: sinks.map_or(Ok(0), |sinks| rowwise::vector(sinks, heads))?,
                kv_heads: kv_heads as i32,
                group: (heads / kv_heads) as i32,
                head_dim: head_dim as i32,
                window: window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
                scale: scale * key_scale * std::f32::consts::LOG2_E,
                value_scale,
                first_key: kv_layer.skips_first.into(),
                page_rows: self.pages.page_rows(head_dim),
                tile_count: tiles.count as i32,
                max_polls: if cuda.capacity.paths.strict { SELF_TEST_POLLS } else { 0 },
            };
            let (decodes, grid) =
                (form == DECODE && cuda.uses(Path::DecodeAttention), [tiles.count, kv_heads, tiler.slices]);
            let (kernels, grid, threads) = match wgmma {
                _ if decodes => (&cuda.kernels.attn_decode, grid, ATTENTION_THREADS),
                Some(kernels) => (
                    kernels,
                    [cuda.gpu.card.multiprocessors.min(tiles.count * kv_heads), 1, 1],
                    WGMMA_THREADS,
                ),
                None => (&cuda.kernels.attn_prefill, grid, ATTENTION_THREADS),
            };
            // SAFETY: the tiles were cut for this shape and batch, and for the room in `partials` and the counters.
            unsafe {
                kernels[is_fp8][tiler.size].launch(grid, threads, args)?;
                if !decodes && merges.count > 0 && cuda.uses(Path::SplitKv) {
                    let grid = [merges.count, kv_heads, tiler.forms[form].queries * 32 / ATTENTION_THREADS];
                    cuda.kernels.merge_partials.launch(grid, ATTENTION_THREADS, args)?;
                }
            }
        }
        Ok(result)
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
        let args = self.write_args(kv_layer, qkv, norm, cos_sin)?;
        let (result, queries) = self.cuda.output(qkv.rows(), (8 * args.heads * args.head_chunks) as usize)?;
        let threads = ((args.heads + 2 * args.kv_heads * args.kv_sets.min(1)) * args.head_lanes) as usize;
        let grid = [qkv.rows(), threads.div_ceil(WRITING_THREADS), 1];
        // SAFETY: the tensors have been checked against the shape, and the batch's blocks as it was staged.
        unsafe {
            self.cuda.kernels.cache_write.launch(grid, WRITING_THREADS, CacheWriteArgs { queries, ..args })
        }?;
        Ok(result)
    }

    fn fused_attention(
        &mut self,
        kv_layer: KvLayer,
        qkv: &Activation,
        norm: Option<QkNorm>,
        cos_sin: &Activation,
        softmax: Softmax,
    ) -> Result<Option<Activation>> {
        let shape = self.pages.group(kv_layer)?;
        if !(self.layout.only_decodes
            && shape.mask != Mask::Bidirectional
            && self.pages.tilers[kv_layer.group].slices == 1
            && self.cuda.uses(Path::DecodeAttention)
            && self.cuda.uses(Path::Fusion))
        {
            return Ok(None);
        }
        let (write, place) = (
            self.write_args(kv_layer, qkv, norm, cos_sin)?,
            self.locate(kv_layer, qkv.tensor(), shape.projected_width(kv_layer.projected))?,
        );
        self.launch_attention(kv_layer, place, (0, write), softmax).map(Some)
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

    fn attend(&self, kv_layer: KvLayer, queries: &Activation, softmax: Softmax) -> Result<Activation> {
        let (shape, queries) = (self.pages.group(kv_layer)?, queries.tensor());
        let place = self.locate(kv_layer, queries, shape.heads * shape.head_dim)?;
        self.launch_attention(kv_layer, place, (self.cuda.input(queries)?, Zeroable::zeroed()), softmax)
    }
}

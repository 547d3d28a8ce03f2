//! A mixture of experts. For a few rows it is three launches: the router's GEMM, and `moe_decode` for each of an expert's
//! two weights. More rows are first sorted by expert. Nothing waits for the host, so it all fits in a graph.

mod weights;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::Zeroable;
use candle_core::{DType, Result, bail};

use self::weights::ExpertWeights;
use super::linear::{NormInput, Weight, fuse_norm};
use super::{Cuda, rowwise};
use crate::abi::{MOE_DECODE_WARPS, MOE_TILE_OUTPUTS, MoeArgs};
use crate::plan::{COUNTERS, Path};
use crate::{Backend, GemmInput, Moe, MoeShape, MoeShards, PendingMoe, Routing};

const TILE_THREADS: usize = 128;
const ROUTE_THREADS: usize = 256;
/// Of the down projections that are asked of L2 ahead. The smallest L2 of a card that can be asked is three times this.
const MAX_PREFETCHED_BYTES: usize = 16 << 20;

const _: () = assert!(Routing::MAX_EXPERTS + 2 <= COUNTERS);

pub struct GpuMoe {
    cuda: Cuda,
    shape: MoeShape,
    router: Weight,
    experts: ExpertWeights,
}

impl GpuMoe {
    pub fn new(cuda: &Cuda, shards: &MoeShards) -> Result<Self> {
        let (shape, router) = (shards.shape()?, Weight::new(cuda, &shards.router, 0)?);
        rowwise::chunks(shape.inner)?;
        Ok(Self { cuda: cuda.clone(), shape, router, experts: ExpertWeights::new(cuda, &shards.experts)? })
    }

    fn decodes(&self, rows: usize) -> bool {
        rows <= MOE_DECODE_WARPS && !self.experts.is_permuted && self.cuda.uses(Path::MoeDecode)
    }

    /// For a weight with these many outputs: the decode kernel's warps for a strip, and the blocks for each expert.
    fn split(&self, rows: usize, outputs: usize) -> (usize, usize) {
        match self.decodes(rows) {
            true => self.shape.decode_split(&self.cuda.gpu.card, rows, outputs),
            false => (0, outputs.div_ceil(MOE_TILE_OUTPUTS)),
        }
    }

    /// One of the two GEMMs of all the chosen experts.
    ///
    /// # Safety
    /// `args` has buffers of this mixture's shape for its rows, and the launches before this one have been made.
    unsafe fn multiply(&self, args: MoeArgs, outputs: usize) -> Result<()> {
        let (kernels, rows) = (&self.cuda.kernels, args.rows as usize);
        let (strip_warps, blocks) = self.split(rows, outputs);
        let (kernel, tiles, threads) = match self.decodes(rows) {
            true => (&kernels.moe_decode, rows * self.shape.routing.choices(), 32 * MOE_DECODE_WARPS),
            false => (&kernels.moe_tiles, args.max_tiles as usize, TILE_THREADS),
        };
        // SAFETY: by the caller's promise.
        unsafe {
            kernel.launch([blocks, tiles, 1], threads, MoeArgs { strip_warps: strip_warps as i32, ..args })
        }
    }

    /// `buffers` are the addresses of the shape's workspace.
    fn arguments(&self, input: &NormInput, buffers: [u64; 4]) -> Result<MoeArgs> {
        let (cuda, MoeShape { routing, router_outputs, hidden, inner }) = (&self.cuda, self.shape);
        let ([logits, mut words, inner_buffer, results], rows) = (buffers, input.x.rows());
        let [choices, tiles, sorted, arrivals, row_scales] = self.shape.route_words().map(|each| {
            let following = words + (4 * rows * each) as u64;
            std::mem::replace(&mut words, following)
        });
        let (linear, cubic) = routing.act_fn.coefficients();
        Ok(MoeArgs {
            weights: self.experts.table,
            logits,
            x: cuda.input(input.x.tensor())?,
            x_squares: input.squares,
            live_rows: cuda.live_rows.load(Ordering::Relaxed),
            choices,
            tiles,
            sorted,
            arrivals,
            row_scales,
            counters: cuda.reductions.counters.address,
            inner: inner_buffer,
            results,
            rows: rows as i32,
            hidden: hidden as i32,
            inner_stride: inner as i32,
            logit_stride: router_outputs as i32,
            arrival_stride: self.split(rows, hidden).1 as i32,
            experts: routing.experts as i32,
            top_k: routing.top_k as i32,
            choices_per_row: routing.choices() as i32,
            renormalize: routing.renormalize.into(),
            linear,
            cubic,
            max_tiles: self.shape.max_tiles(rows) as i32,
            is_permuted: self.experts.is_permuted.into(),
            prefetches: (self.shape.max_tiles(rows) * self.experts.down_bytes <= MAX_PREFETCHED_BYTES).into(),
            ..Zeroable::zeroed()
        })
    }
}

impl Moe for GpuMoe {
    fn forward(self: Arc<Self>, _backend: &dyn Backend, input: GemmInput) -> Result<PendingMoe> {
        let (cuda, MoeShape { routing, hidden, inner, .. }) = (&self.cuda, self.shape);
        let input = NormInput::new(cuda, input)?;
        let rows = input.x.rows();
        let [logits, words, inner_buffer, results] =
            self.shape.workspace(cuda.precision).map(|(dtype, width)| {
                let max_rows =
                    if dtype == DType::F32 { cuda.capacity.rows } else { cuda.capacity.padded_rows() };
                cuda.arena.lend(dtype, (rows, width), max_rows)
            });
        let workspace = [logits?, words?, inner_buffer?, results?];
        self.router.multiply_into((input.x.tensor(), None), None, &workspace[0].0)?;
        let mut args = self.arguments(&input, workspace.each_ref().map(|buffer| buffer.1))?;
        if args.max_tiles > i32::from(u16::MAX) {
            bail!("{rows} rows are too many for a mixture of experts. Lower --max-num-batched-tokens");
        }
        // SAFETY: the router has checked `x`, and the workspace is that of this shape.
        unsafe {
            if !self.decodes(rows) {
                cuda.kernels.moe_route.launch(
                    [rows.div_ceil(ROUTE_THREADS / 32), 1, 1],
                    ROUTE_THREADS,
                    args,
                )?;
            }
            if self.experts.is_permuted {
                cuda.kernels.moe_permute.launch([rows * routing.choices(), 1, 1], ROUTE_THREADS, args)?;
            }
            self.multiply(args, 2 * inner)?;
        }
        drop(input);
        Ok(Box::new(move |next| {
            let (parts, mut old_residual, x) =
                (args.arrival_stride as usize, None, self.cuda.output(rows, hidden)?);
            let prologue =
                fuse_norm(&self.cuda, next, (rows, hidden, parts), &mut args.norm, &mut old_residual)?;
            // SAFETY: as above, and the result has this shape too.
            unsafe { self.multiply(MoeArgs { is_down: 1, out: x.1, ..args }, hidden) }?;
            drop((workspace, old_residual));
            Ok(GemmInput { x: x.0, prologue })
        }))
    }
}

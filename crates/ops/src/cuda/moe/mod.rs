//! A mixture of experts. For a few rows it is three launches: the router's GEMM, and `moe_decode` for each of an expert's
//! two weights. More rows are first sorted by expert. Nothing waits for the host, so it all fits in a graph.

mod weights;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::Zeroable;
use candle_core::{DType, Result, Tensor, bail};

use self::weights::ExpertWeights;
use super::linear::{NormInput, Weight, fuse_norm};
use super::{Cuda, memory, rowwise};
use crate::abi::{MOE_DECODE_WARPS, MOE_TILE_OUTPUTS, MoeArgs};
use crate::plan::{COUNTERS, Path};
use crate::{Activation, Backend, ExpertVectors, GemmInput, Moe, MoeShape, MoeShards, PendingMoe, Routing};

const TILE_THREADS: usize = 128;
const ROUTE_THREADS: usize = 256;
/// The most bytes of down projections to prefetch into L2. The smallest L2 of a card that can prefetch is three times
/// this.
const MAX_PREFETCHED_BYTES: usize = 16 << 20;

const _: () = assert!(Routing::MAX_EXPERTS + 2 <= COUNTERS);

pub struct GpuMoe {
    cuda: Cuda,
    shape: MoeShape,
    router: Weight,
    experts: ExpertWeights,
    vectors: ExpertVectors,
}

impl GpuMoe {
    pub fn new(cuda: &Cuda, shards: &MoeShards) -> Result<Self> {
        let (shape, router) = (shards.shape()?, Weight::new(cuda, &shards.router, 0)?);
        rowwise::chunks(shape.inner)?;
        let (experts, vectors) =
            (ExpertWeights::new(cuda, &shards.experts, shape.hidden)?, shards.vectors.clone());
        Ok(Self { cuda: cuda.clone(), shape, router, experts, vectors })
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
        let (linear, cubic) =
            routing.clamped.map_or(routing.act_fn.coefficients(), |clamped| (clamped.alpha, 0.0));
        let address = |vector: &Option<Tensor>| {
            vector.as_ref().map_or(Ok(0), |vector| memory::address(vector, DType::F32))
        };
        Ok(MoeArgs {
            weights: self.experts.table,
            logits,
            router_bias: address(&self.vectors.router_bias)?,
            gate_up_bias: address(&self.vectors.gate_up_bias)?,
            down_bias: address(&self.vectors.down_bias)?,
            expert_scales: address(&self.vectors.scales)?,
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
            limit: routing.clamped.map_or(0.0, |clamped| clamped.limit),
            max_tiles: self.shape.max_tiles(rows) as i32,
            is_permuted: self.experts.is_permuted.into(),
            prefetches: (self.shape.max_tiles(rows) * self.experts.down_bytes <= MAX_PREFETCHED_BYTES).into(),
            ..Zeroable::zeroed()
        })
    }
}

impl Moe for GpuMoe {
    fn forward(
        self: Arc<Self>,
        backend: &dyn Backend,
        input: GemmInput,
        router_input: Option<&Activation>,
    ) -> Result<PendingMoe> {
        let (cuda, MoeShape { routing, hidden, inner, .. }) = (&self.cuda, self.shape);
        // The kernels would finish the norm of `x` on the logits too.
        let input = if router_input.is_some() { input.compute(backend)?.into() } else { input };
        let input = NormInput::new(cuda, input)?;
        let rows = input.x.rows();
        if input.x.width() != hidden {
            bail!("{:?} does not fit experts of {hidden} inputs", input.x);
        }
        let [logits, words, inner_buffer, results] = self
            .shape
            .workspace(cuda.precision)
            .map(|(dtype, width)| cuda.lend_for_batch(dtype, (rows, width)));
        let workspace = [logits?, words?, inner_buffer?, results?];
        self.router.multiply_into(
            (router_input.unwrap_or(&input.x).tensor(), None),
            None,
            &workspace[0].0,
        )?;
        let mut args = self.arguments(&input, workspace.each_ref().map(|buffer| buffer.1))?;
        if args.max_tiles > i32::from(u16::MAX) {
            bail!("{rows} rows are too many for a mixture of experts. Lower --max-num-batched-tokens");
        }
        // SAFETY: `x` has been checked, and the workspace is that of this shape.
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

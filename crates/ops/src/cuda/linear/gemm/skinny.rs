//! `skinny_gemm.cuh`: a few 16-bit rows by a weight of any format. Every card has it.

use bytemuck::Zeroable;
use candle_core::Result;

use super::{GemmKernel, GemmProblem, Segment};
use crate::abi::{GemmOut, GemmPart, QuantWeight, SkinnyGemmArgs};
use crate::cuda::Cuda;
use crate::plan::GemmChoice;
use crate::plan::skinny::{Code, MAX_ROWS, ROWS, Shape};

const THREADS: usize = 256;
/// About the most blocks that a small second segment gets.
const TAIL_BLOCKS: usize = 8;
const PREFETCHED_STEPS: i32 = 4;

pub struct Skinny;

impl GemmKernel for Skinny {
    fn supports(&self, _problem: GemmProblem) -> bool {
        true
    }

    unsafe fn run(&self, problem: GemmProblem, x: u64, target: GemmOut) -> Result<bool> {
        let segments = Segments { main: problem.segment, tail: None };
        for (first, target) in target.groups(MAX_ROWS) {
            let x = x + (2 * first * problem.segment.shape().1) as u64;
            // SAFETY: by the caller's promise. Each group of rows is part of them.
            unsafe { segments.launch(problem.cuda, SkinnyGemmArgs { target, x, ..Zeroable::zeroed() }) }?;
        }
        Ok(true)
    }
}

impl Segment {
    fn layout(&self) -> (Code, QuantWeight) {
        match self {
            Self::Dense(dense) => {
                let (qweight, outputs, chunks) =
                    (dense.elements.address, dense.outputs as i32, dense.inputs as i32 / 8);
                (Code::Wide, QuantWeight { qweight, outputs, chunks, ..Zeroable::zeroed() })
            }
            Self::QuantLinear(weight) => (Code::of(Some(weight.format)), weight.layout),
        }
    }
}

/// What one launch takes of a weight.
#[derive(Clone, Copy)]
pub struct Segments<'a> {
    pub main: &'a Segment,
    /// A small 16-bit segment that follows a quantized `main`.
    pub tail: Option<&'a Segment>,
}

impl Segments<'_> {
    pub fn shape(self, cuda: &Cuda, rows: usize) -> Shape {
        let tile_rows = match cuda.capacity.paths.choices.gemm(rows) {
            GemmChoice::Skinny(tile_rows) => tile_rows.into(),
            GemmChoice::Library => rows,
        };
        Shape::new(self.main.layout().0, tile_rows)
    }

    /// Fills in all of `args` that says what the weight is, and how the blocks share it.
    ///
    /// # Safety
    /// The target has up to [`MAX_ROWS`] rows, and room for the segments' outputs. All else in `args` fits it and the
    /// weight.
    pub unsafe fn launch(self, cuda: &Cuda, args: SkinnyGemmArgs) -> Result<()> {
        let (card, rows) = (&cuda.gpu.card, args.target.rows as usize);
        let shape = self.shape(cuda, rows);
        let part = |segment: &Segment, first_output: usize, blocks| {
            let (code, weight) = segment.layout();
            let schedule = Shape::new(code, ROWS[shape.size]).schedule(
                card,
                (weight.outputs as usize, weight.chunks as usize),
                rows,
                blocks,
            );
            let part = GemmPart {
                weight,
                first_output: first_output as i32,
                blocks: schedule.blocks as i32,
                steps_per_block: schedule.steps_per_block as i32,
                stages: schedule.stages as i32,
            };
            (part, schedule.shared_bytes)
        };
        let (main, main_bytes) =
            part(self.main, 0, card.multiprocessors.min(crate::plan::MAX_SPLIT_BLOCKS - TAIL_BLOCKS));
        let (tail, tail_bytes) =
            self.tail.map_or((Zeroable::zeroed(), 0), |tail| part(tail, self.main.shape().0, TAIL_BLOCKS));
        let args = SkinnyGemmArgs {
            main,
            tail,
            partials: cuda.gpu.workspace.address,
            counters: cuda.reductions.counters.address,
            prefetched_steps: PREFETCHED_STEPS,
            ..args
        };
        let kernel = &cuda.kernels.skinny_gemm[shape.code as usize][shape.size];
        // SAFETY: by the caller's promise, and the workspace and the counters have room for these many blocks.
        unsafe {
            kernel.launch_sharing(
                [(main.blocks + tail.blocks) as usize, 1, 1],
                THREADS,
                main_bytes.max(tail_bytes),
                args,
            )
        }
    }
}

//! Weights and their GEMMs. A weight is a list of row-major segments, each of one format and in one kind of
//! memory, and each writes its own columns of the result.

mod dense;
mod fused;
mod gemm;
mod paths;
pub(super) mod pieces;
mod post_norm;
mod quant;
mod scratch;

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use self::dense::Dense;
pub use self::fused::{NormInput, fuse_norm};
pub use self::gemm::CublasLt;
use self::gemm::GemmProblem;
use self::pieces::Piece;
use self::quant::QuantLinear;
pub use self::scratch::Scratch;
use super::{Cuda, memory, rowwise};
use crate::abi::{GemmOut, PermuteArgs, QuantizeArgs};
use crate::plan::{CUBLASLT_ROWS, Native, Path};
use crate::{
    ActQuant, Activation, Backend, Epilogue, GemmInput, LinearWeight, PostNorm, Prologue, SCALE_BLOCK, Shard,
};

impl GemmOut {
    /// The part of the target from this row and column on.
    fn at(self, row: usize, column: usize) -> Self {
        let bytes = (row * self.stride as usize + column) * if self.is_f32 == 1 { 4 } else { 2 };
        let bias = if self.bias == 0 { 0 } else { self.bias + 4 * column as u64 };
        Self { first: self.first + bytes as u64, bias, rows: self.rows - row as i32, ..self }
    }

    /// Cuts the target into groups of at most `max` rows, each with the index of its first row.
    fn groups(self, max: usize) -> impl Iterator<Item = (usize, Self)> {
        let rows = self.rows as usize;
        (0..rows)
            .step_by(max)
            .map(move |first| (first, Self { rows: max.min(rows - first) as i32, ..self.at(first, 0) }))
    }
}

pub enum Segment {
    Dense(Dense),
    QuantLinear(QuantLinear),
}

impl Segment {
    /// Outputs and inputs.
    fn shape(&self) -> (usize, usize) {
        match self {
            Self::Dense(dense) => (dense.outputs, dense.inputs),
            Self::QuantLinear(weight) => weight.shape,
        }
    }

    /// The address of the input that each column stands for, if they are not in order.
    fn input_order(&self) -> Option<u64> {
        match self {
            Self::Dense(_) => None,
            Self::QuantLinear(weight) => Some(weight.layout.input_order).filter(|&address| address != 0),
        }
    }
}

pub struct Weight {
    cuda: Cuda,
    /// Each with its first output.
    segments: Arc<[(usize, Segment)]>,
    outputs: usize,
    inputs: usize,
}

impl Weight {
    pub fn new(cuda: &Cuda, parts: &[Shard], offloaded_rows: usize) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.shape().1);
        rowwise::chunks(inputs)?;
        if inputs == 0 || parts.iter().any(|part| part.shape().1 != inputs) {
            bail!("the parts of a weight must have the same number of columns, above 0");
        }
        let (mut runs, mut outputs) = (Vec::<Vec<Piece>>::new(), 0);
        for &part in parts {
            let (count, left) = (part.shape().0, offloaded_rows.saturating_sub(outputs));
            let cut = if left >= count { count } else { left / SCALE_BLOCK * SCALE_BLOCK };
            for (rows, on_host) in
                [(0..cut, true), (cut..count, false)].into_iter().filter(|(rows, _)| !rows.is_empty())
            {
                let piece = Piece { part, rows, on_host };
                match runs.last_mut() {
                    Some(run) if run[run.len() - 1].joins(&piece)? => run.push(piece),
                    _ => runs.push(vec![piece]),
                }
            }
            outputs += count;
        }

        let (mut segments, mut first) = (Vec::new(), 0);
        for pieces in runs {
            let shape = (pieces.iter().map(|piece| piece.rows.len()).sum(), inputs);
            let segment = match pieces[0].part {
                Shard::Dense(_) => Segment::Dense(Dense::new(cuda, &pieces, shape)?),
                Shard::Quantized(source) => {
                    let aligned = first % 8 == 0 && outputs % 8 == 0;
                    Segment::QuantLinear(QuantLinear::new(cuda, source, &pieces, shape, aligned)?)
                }
            };
            segments.push((first, segment));
            first += shape.0;
        }
        Ok(Self { cuda: cuda.clone(), segments: segments.into(), outputs, inputs })
    }

    /// The same memory, for a back end that differs only in its choices.
    pub fn on(&self, cuda: &Cuda) -> Self {
        Self { cuda: cuda.clone(), segments: self.segments.clone(), ..*self }
    }

    fn problem<'a>(&'a self, segment: &'a Segment, rows: usize, dtype: DType) -> GemmProblem<'a> {
        GemmProblem { cuda: &self.cuda, segment, rows, is_f32: dtype == DType::F32 }
    }

    fn check_input(&self, x: &Tensor) -> Result<()> {
        if x.dim(1)? != self.inputs {
            bail!("linear: {x:?} does not fit a weight of {:?}", (self.outputs, self.inputs));
        }
        Ok(())
    }

    fn output(
        &self,
        (rows, width): (usize, usize),
        bias: Option<&Tensor>,
        dtype: DType,
    ) -> Result<(Activation, GemmOut)> {
        let (out, _) = self.cuda.lend(dtype, (rows, width))?;
        self.target(&out, bias).map(|target| (out, target))
    }

    fn target(&self, out: &Activation, bias: Option<&Tensor>) -> Result<GemmOut> {
        let dtype = out.tensor().dtype();
        Ok(GemmOut {
            first: memory::address(out.tensor(), dtype)?,
            bias: bias.map_or(Ok(0), |bias| rowwise::vector(bias, self.outputs))?,
            rows: out.rows() as i32,
            stride: out.width() as i32,
            is_f32: (dtype == DType::F32).into(),
            unused: 0,
        })
    }

    fn multiply(
        &self,
        x: (&Tensor, Option<ActQuant>),
        bias: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Activation> {
        let (out, _) = self.output((x.0.dim(0)?, self.outputs), bias, dtype)?;
        self.multiply_into(x, bias, &out).map(|()| out)
    }

    /// Segment by segment, into a slot of the arena. `quantized` says how the scratch has `x` already, if it does.
    pub fn multiply_into(
        &self,
        (x, mut quantized): (&Tensor, Option<ActQuant>),
        bias: Option<&Tensor>,
        out: &Activation,
    ) -> Result<()> {
        self.check_input(x)?;
        let (cuda, rows, dtype, target) =
            (&self.cuda, x.dim(0)?, out.tensor().dtype(), self.target(out, bias)?);
        if out.tensor().dims() != [rows, self.outputs] {
            bail!("linear: {out:?} does not fit the product of {x:?}");
        }
        // The libraries add their product to a bias that the target already holds. Our own kernels write over it.
        let by_library =
            self.segments.iter().any(|(_, segment)| !self.problem(segment, rows, dtype).is_skinny());
        if let Some(bias) = bias.filter(|_| by_library) {
            rowwise::spread_bias(cuda, bias, out.tensor())?;
        }
        let source = cuda.input(x)?;
        for (first, segment) in self.segments.iter() {
            let problem = self.problem(segment, rows, dtype);
            if let Some(order) = segment.input_order() {
                // SAFETY: `x` has been checked against the weight, and the target has the segment's columns for its rows.
                unsafe { multiply_permuted(problem, source, order, target.at(0, *first)) }?;
                quantized = None;
                continue;
            }
            for kernel in problem.kernels() {
                if let Some(wanted) = kernel.act_quant(problem).filter(|&wanted| quantized != Some(wanted)) {
                    let args = (|to| QuantizeArgs { source, to }, 0);
                    // SAFETY: `source` is `x`, and this weight has asked for it.
                    unsafe {
                        cuda.scratch()?.quantize(cuda, |kernels| &kernels.quantize_rows, args, x, wanted)
                    }?;
                    quantized = Some(wanted);
                }
                // SAFETY: as above.
                if unsafe { kernel.run(problem, source, target.at(0, *first)) }? {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Copies as many rows at a time as the scratch holds, in the `order` of the segment's columns.
///
/// # Safety
/// As for [`gemm::GemmKernel::run`], and `order` is the segment's.
unsafe fn multiply_permuted(problem: GemmProblem, x: u64, order: u64, target: GemmOut) -> Result<()> {
    let (cuda, width) = (problem.cuda, problem.segment.shape().1);
    let room = &cuda.scratch()?.values;
    for (first, target) in
        target.groups(room.tensor.elem_count() / (2 * width) / CUBLASLT_ROWS * CUBLASLT_ROWS)
    {
        let problem = GemmProblem { rows: target.rows as usize, ..problem };
        let args =
            PermuteArgs { x: x + (2 * first * width) as u64, order, out: room.address, width: width as i32 };
        let kernel = problem.kernels().next().unwrap_or(&gemm::Skinny);
        // SAFETY: by the caller's promise, and the scratch has room for these rows.
        unsafe {
            cuda.kernels.permute_inputs.launch(rowwise::grid(problem.rows, width), rowwise::THREADS, args)?;
            kernel.run(problem, room.address, target)?;
        }
    }
    Ok(())
}

impl LinearWeight for Weight {
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation> {
        self.gemm(&self.cuda, x.view().into(), Epilogue { bias, gelu: None })
    }

    /// A prologue's kernel also quantizes its result, if the GEMM wants that.
    fn gemm(&self, backend: &dyn Backend, input: GemmInput, epilogue: Epilogue) -> Result<Activation> {
        let (cuda, dtype) = (&self.cuda, self.cuda.precision.dtype());
        if let Some(segments) = self.as_one_launch(input.x.rows()) {
            return epilogue
                .activate(backend, self.multiply_fused(segments, input, epilogue.bias, Prologue::None)?.x);
        }
        let mut problems =
            self.segments.iter().map(|(_, segment)| self.problem(segment, input.x.rows(), dtype));
        let wanted = problems.find_map(|problem| problem.kernels().next()?.act_quant(problem));
        let quantized = wanted.filter(|_| {
            cuda.uses(Path::Rowwise)
                && matches!(input.prologue, Prologue::AddNorm { .. } | Prologue::GatedActivation(_))
        });
        let x = match (input, quantized) {
            (GemmInput { x, prologue: Prologue::AddNorm { residual, norm, .. } }, Some(_)) => {
                let (normed, sum) = rowwise::add_norm(
                    cuda,
                    x.tensor(),
                    residual.as_ref().map(Activation::tensor),
                    norm,
                    quantized,
                )?;
                *residual = Some(sum);
                normed
            }
            (GemmInput { x, prologue: Prologue::GatedActivation(act_fn) }, Some(_)) => {
                rowwise::gated_activation(cuda, x.tensor(), act_fn, quantized)?
            }
            (input, _) => input.compute(cuda)?,
        };
        let product = self.multiply((x.tensor(), quantized), epilogue.bias, dtype)?;
        drop(x);
        epilogue.activate(backend, product)
    }

    fn gemm_before<'a>(
        &self,
        backend: &dyn Backend,
        input: GemmInput,
        bias: Option<&Tensor>,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        match self.as_one_launch(input.x.rows()) {
            Some(segments) => self.multiply_fused(segments, input, bias, next),
            None => {
                Ok(GemmInput { x: self.gemm(backend, input, Epilogue { bias, gelu: None })?, prologue: next })
            }
        }
    }

    fn gemm_post_norm<'a>(
        &self,
        _backend: &dyn Backend,
        input: GemmInput,
        bias: Option<&Tensor>,
        post_norm: PostNorm,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        self.multiply_post_norm(input, bias, post_norm, next)
    }

    fn logits(&self, x: &Activation) -> Result<Activation> {
        self.multiply((x.tensor(), None), None, DType::F32)
    }

    fn embedding(&self, ids: &Tensor, first_id: usize, scale: f32) -> Result<Activation> {
        let table = |(first, segment): &(usize, Segment)| match segment {
            Segment::Dense(dense) => {
                Ok((dense.elements.address, first_id + first..first_id + first + dense.outputs))
            }
            Segment::QuantLinear(_) => bail!("an embedding cannot be quantized"),
        };
        let tables = self.segments.iter().map(table).collect::<Result<Vec<_>>>()?;
        // SAFETY: each segment has those rows.
        unsafe { rowwise::embedding(&self.cuda, &tables, self.inputs, ids, scale) }
    }
}

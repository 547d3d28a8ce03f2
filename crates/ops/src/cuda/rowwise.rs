//! The operations of `rowwise.cu`.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use super::memory::address;
use super::{Cuda, lock};
use crate::abi::{
    AddNormArgs, AddNormQuantArgs, BiasArgs, ConcatArgs, CosSinArgs, EmbeddingArgs, FeedArgs, GateArgs,
    GateQuantArgs, HeadGateArgs, PerLayerArgs, PointwiseArgs, SoftcapArgs,
};
use crate::{ActFn, ActQuant, Activation, Norm, PerLayerInputs, Pointwise, Rope};

pub const THREADS: usize = 256;
pub const MAX_NORM_THREADS: usize = 1024;

/// A row's length in 16-byte accesses.
pub fn chunks(width: usize) -> Result<usize> {
    if !width.is_multiple_of(8) {
        bail!("on a GPU a layer's width must be a multiple of 8, not {width}. Pass --device cpu");
    }
    Ok(width / 8)
}

pub fn grid(rows: usize, columns: usize) -> [usize; 3] {
    [rows, columns.div_ceil(THREADS), 1]
}

/// The address of an F32 vector that has to have this length.
pub fn vector(tensor: &Tensor, len: usize) -> Result<u64> {
    if tensor.dims() != [len] {
        bail!("{tensor:?} does not fit a width of {len}");
    }
    address(tensor, DType::F32)
}

pub fn position_count(positions: &Tensor) -> Result<usize> {
    match positions.dims2()? {
        (rows, 3) => Ok(rows),
        _ => bail!("{positions:?} does not have three positions for each row"),
    }
}

pub fn add_norm(
    cuda: &Cuda,
    x: &Tensor,
    residual: Option<&Tensor>,
    norm: Norm,
    act_quant: Option<ActQuant>,
) -> Result<(Activation, Activation)> {
    let (rows, width) = x.dims2()?;
    let chunks = chunks(width)?;
    if chunks > 2 * MAX_NORM_THREADS {
        bail!("on a GPU the hidden size may be at most {}, not {width}", 16 * MAX_NORM_THREADS);
    }
    if residual.is_some_and(|residual| residual.shape() != x.shape()) {
        bail!("add_norm: the residual does not fit {x:?}");
    }
    let (normed, sum) = (cuda.output(rows, width)?, cuda.output(rows, width)?);
    let args = AddNormArgs {
        x: cuda.input(x)?,
        residual: residual.map_or(Ok(0), |residual| cuda.input(residual))?,
        weight: vector(norm.weight, width)?,
        normed: normed.1,
        sum: sum.1,
        chunks: chunks as i32,
        eps: norm.eps,
    };
    let threads = chunks.next_multiple_of(32).min(MAX_NORM_THREADS);
    // SAFETY: all four tensors are `[rows, width]`, and the weight has that width.
    unsafe {
        match act_quant {
            Some(act_quant) => cuda.scratch()?.quantize(
                cuda,
                |kernels| &kernels.add_norm,
                (|to| AddNormQuantArgs { source: args, to }, threads),
                normed.0.tensor(),
                act_quant,
            ),
            None => cuda.kernels.add_norm.launch([rows, 1, 1], threads, args),
        }
    }?;
    Ok((normed.0, sum.0))
}

pub fn gated_activation(
    cuda: &Cuda,
    gate_up: &Tensor,
    activation: ActFn,
    act_quant: Option<ActQuant>,
) -> Result<Activation> {
    let (rows, both) = gate_up.dims2()?;
    let (chunks, (linear, cubic)) = (chunks(both / 2)?, activation.coefficients());
    let (result, out) = cuda.output(rows, both / 2)?;
    let args = GateArgs { gate_up: cuda.input(gate_up)?, out, chunks: chunks as i32, linear, cubic };
    // SAFETY: the input's rows have twice the chunks of the output's.
    unsafe {
        match act_quant {
            Some(act_quant) => cuda.scratch()?.quantize(
                cuda,
                |kernels| &kernels.gated_activation,
                (|to| GateQuantArgs { source: args, to }, 0),
                result.tensor(),
                act_quant,
            ),
            None => cuda.kernels.gated_activation.launch(grid(rows, chunks), THREADS, args),
        }
    }?;
    Ok(result)
}

pub fn gate_heads(cuda: &Cuda, x: &Tensor, projected: &Tensor, head_dim: usize) -> Result<Activation> {
    let ((rows, width), stride) = (x.dims2()?, projected.dim(1)?);
    if projected.dim(0)? != rows || stride < 2 * width || !width.is_multiple_of(head_dim) {
        bail!("gate_heads: {projected:?} has no gates for {x:?}");
    }
    let (result, out) = cuda.output(rows, width)?;
    let args = HeadGateArgs {
        x: cuda.input(x)?,
        projected: cuda.input(projected)?,
        out,
        chunks: chunks(width)? as i32,
        projected_chunks: chunks(stride)? as i32,
        head_chunks: chunks(head_dim)? as i32,
    };
    // SAFETY: `projected` has two numbers for each of `x`, in whole heads.
    unsafe { cuda.kernels.gate_heads.launch(grid(rows, width / 8), THREADS, args) }?;
    Ok(result)
}

pub fn concat(cuda: &Cuda, left: &Tensor, right: &Tensor) -> Result<Activation> {
    let ((rows, left_width), (right_rows, right_width)) = (left.dims2()?, right.dims2()?);
    if right_rows != rows {
        bail!("concat: {right:?} does not fit {left:?}");
    }
    let (result, out) = cuda.output(rows, left_width + right_width)?;
    let (left_chunks, right_chunks) = (chunks(left_width)? as i32, chunks(right_width)? as i32);
    let args =
        ConcatArgs { left: cuda.input(left)?, right: cuda.input(right)?, out, left_chunks, right_chunks };
    // SAFETY: the output's rows have the chunks of both inputs'.
    unsafe { cuda.kernels.concat.launch(grid(rows, result.width() / 8), THREADS, args) }?;
    Ok(result)
}

pub fn pointwise(
    cuda: &Cuda,
    x: &Tensor,
    Pointwise { added, scale, min, max }: Pointwise,
) -> Result<Activation> {
    let (rows, width) = x.dims2()?;
    if added.is_some_and(|added| added.tensor().shape() != x.shape()) {
        bail!("pointwise: {added:?} does not fit {x:?}");
    }
    let (chunks, (result, out)) = (chunks(width)?, cuda.output(rows, width)?);
    let added = added.map_or(Ok(0), |added| cuda.input(added.tensor()))?;
    let args = PointwiseArgs { x: cuda.input(x)?, added, out, chunks: chunks as i32, scale, min, max };
    // SAFETY: all the tensors are `[rows, width]`.
    unsafe { cuda.kernels.pointwise.launch(grid(rows, chunks), THREADS, args) }?;
    Ok(result)
}

pub fn gate_per_layer_inputs(cuda: &Cuda, gates: &Activation, inputs: PerLayerInputs) -> Result<Activation> {
    let (first, (rows, width)) = (inputs.first_column(gates)?, gates.tensor().dims2()?);
    let own = |all: &Activation| cuda.input(all.tensor()).map(|address| address + 2 * first as u64);
    let ((result, out), (linear, cubic)) = (cuda.output(rows, width)?, ActFn::GeluTanh.coefficients());
    let args = PerLayerArgs {
        gates: cuda.input(gates.tensor())?,
        embedded: own(inputs.embedded)?,
        projected: own(inputs.projected)?,
        weight: vector(inputs.norm.weight, width)?,
        out,
        chunks: chunks(width)? as i32,
        input_chunks: chunks(inputs.embedded.width())? as i32,
        eps: inputs.norm.eps,
        linear,
        cubic,
    };
    // SAFETY: the inputs have the layer's columns for each row of the gates.
    unsafe { cuda.kernels.gate_per_layer_inputs.launch([rows, 1, 1], 32, args) }?;
    Ok(result)
}

/// In place.
pub fn softcap(cuda: &Cuda, logits: &Tensor, cap: f32) -> Result<()> {
    let (rows, width) = logits.dims2()?;
    let args = SoftcapArgs { logits: address(logits, DType::F32)?, width: width as i32, cap };
    // SAFETY: it stays within the logits, which the caller has given up.
    unsafe { cuda.kernels.softcap.launch(grid(rows, width.div_ceil(4)), THREADS, args) }
}

/// Writes `bias` to every row of `out`.
pub fn spread_bias(cuda: &Cuda, bias: &Tensor, out: &Tensor) -> Result<()> {
    let (rows, width) = out.dims2()?;
    let chunks = chunks(width)?;
    let args = BiasArgs { bias: vector(bias, width)?, out: cuda.input(out)?, chunks: chunks as i32 };
    // SAFETY: the bias is as long as a row.
    unsafe { cuda.kernels.spread_bias.launch(grid(rows, chunks), THREADS, args) }
}

pub fn select(cuda: &Cuda, x: &Tensor, rows: &Tensor) -> Result<Activation> {
    let (count, width) = x.dims2()?;
    // SAFETY: the tensor has those rows.
    unsafe { embedding(cuda, &[(cuda.input(x)?, 0..count)], width, rows, 1.0) }
}

/// # Safety
/// Each table is at its address, with a row of this width for each of its ids.
pub unsafe fn embedding(
    cuda: &Cuda,
    tables: &[(u64, Range<usize>)],
    width: usize,
    ids: &Tensor,
    scale: f32,
) -> Result<Activation> {
    let (rows, chunks, ids) = (ids.dims1()?, chunks(width)?, address(ids, DType::U32)?);
    let (result, out) = cuda.output(rows, width)?;
    for (index, (table, own)) in tables.iter().enumerate() {
        let (first_id, id_count) = (own.start as u32, own.len() as u32);
        let args = EmbeddingArgs {
            table: *table,
            ids,
            out,
            chunks: chunks as i32,
            scale,
            first_id,
            id_count,
            clears: (index == 0).into(),
            unused: 0,
        };
        // SAFETY: by the caller's promise, and the output has a row for each id.
        unsafe { cuda.kernels.embedding.launch(grid(rows, chunks), THREADS, args) }?;
    }
    Ok(result)
}

pub fn cos_sin(cuda: &Cuda, rope: &Rope, positions: &Tensor) -> Result<Activation> {
    let mut ropes = lock(&cuda.ropes);
    let index = ropes.iter().position(|known| known.0 == *rope).unwrap_or(ropes.len());
    if index == ropes.len() {
        if rope.axes.len() != rope.frequencies.len() || rope.axes.iter().any(|&axis| axis > 2) {
            bail!("{rope:?} does not have an axis for each frequency");
        }
        let device = &cuda.gpu.device;
        ropes.push((
            rope.clone(),
            Tensor::new(&rope.frequencies[..], device)?,
            Tensor::new(&rope.axes[..], device)?,
        ));
    }
    let (rows, count) = (position_count(positions)?, rope.frequencies.len());
    let (result, out) = cuda.lend_for_batch(DType::F32, (rows, 2 * count))?;
    let args = CosSinArgs {
        positions: address(positions, DType::U32)?,
        frequencies: vector(&ropes[index].1, count)?,
        axes: address(&ropes[index].2, DType::U32)?,
        out,
        count: count as i32,
        magnitude: rope.magnitude,
    };
    // SAFETY: the output has two numbers for each position and frequency.
    unsafe { cuda.kernels.cos_sin.launch(grid(rows, count), THREADS, args) }?;
    Ok(result)
}

/// Replaces each token that stands for a sample with what was sampled.
///
/// # Safety
/// Those tokens must name places that `sampled_id` has.
pub unsafe fn feed_sampled(cuda: &Cuda, tokens: &Tensor, sampled_id: u64) -> Result<()> {
    let count = tokens.dims1()?;
    let args = FeedArgs { tokens: address(tokens, DType::U32)?, sampled_id, count: count as i32 };
    // SAFETY: it stays within `count` tokens, and the caller vouches for the rest.
    unsafe { cuda.kernels.feed_sampled.launch([count.div_ceil(THREADS), 1, 1], THREADS, args) }
}

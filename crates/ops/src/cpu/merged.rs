//! A weight from its stored parts. Neighbours of one format are packed together, and multiplied in one go.

use std::io;

use candle_core::{Result, bail};
use half::{bf16, f16};

use super::Cpu;
use super::bf16_linear::Bf16Linear;
use super::compress::{Compress, Compressed};
use super::linear::{Segment, Weight};
use super::pack::{ArrangePairs, Packed, Transpose};
use super::qweight::{Fp4, Fp8, Int4, Int8, PairedCode, Plain, RUN};
use super::scales::Scales;
use super::simd::dot::Bf16Dot;
use super::simd::{E4m3, Element, GROUP, HALF};
use crate::moe::stacked_shape;
use crate::{FP4_GROUP, Format, Precision, Quantized, RowSource, Shard};

const _: () = assert!(RUN == FP4_GROUP);

pub fn weight(cpu: &Cpu, parts: &[Shard]) -> Result<Weight> {
    let Some((outputs, inputs)) = stacked_shape(parts).filter(|shape| shape.1 > 0) else {
        bail!("the parts of a weight must have the same number of columns, above 0");
    };
    let kinds = parts.iter().map(|&part| Ok(((part.format(), part.input_order()?), part)));
    let (kinds, mut segments) = (kinds.collect::<Result<Vec<_>>>()?, Vec::new());
    for alike in kinds.chunk_by(|a, b| a.0 == b.0) {
        let (mut dense, mut quantized) = (Vec::new(), Vec::new());
        for (_, part) in alike {
            match *part {
                Shard::Dense(source) => dense.push(source),
                Shard::Quantized(source) => quantized.push(source),
            }
        }
        let shape = (alike.iter().map(|(_, part)| part.shape().0).sum(), inputs);
        let all = |precision| dense.iter().all(|part| part.precision() == precision);
        let dot = cpu.dot_for(inputs).filter(|_| cpu.rounds_weights || all(Precision::Bf16));
        segments.push(match (alike[0].1.format(), dot) {
            (None, Some(dot)) if cpu.compresses_weights && dot.amx().is_none() => {
                Box::new(Bf16Linear::compressed(compressed(cpu, dot, shape, &dense)?, dot))
                    as Box<dyn Segment>
            }
            (None, Some(dot)) => Box::new(Bf16Linear::dense(pairs(cpu, shape, &dense)?, dot)),
            (None, _) if all(Precision::Bf16) => {
                Box::new(plain::<bf16>(cpu, Precision::Bf16, shape, &dense)?)
            }
            (None, _) if all(Precision::F16) => Box::new(plain::<f16>(cpu, Precision::F16, shape, &dense)?),
            (None, _) => Box::new(plain::<f32>(cpu, Precision::F32, shape, &dense)?),
            (Some(Format::Fp8Rows | Format::Fp8Blocks), _) => scaled::<Fp8>(cpu, shape, &quantized, bytes)?,
            (Some(Format::Nvfp4), _) => scaled::<Fp4>(cpu, shape, &quantized, nibbles)?,
            (Some(Format::Int(int)), _) if int.bits == 4 => scaled::<Int4>(cpu, shape, &quantized, nibbles)?,
            (Some(Format::Int(_)), _) => scaled::<Int8>(cpu, shape, &quantized, bytes)?,
        });
    }
    Ok(Weight { cpu: cpu.clone(), segments, outputs, inputs })
}

/// Reads the rows of one panel, `width` units each, from the parts that have them. Rows past the last part keep their
/// values; their results are dropped.
fn read_panel<U: bytemuck::Pod>(
    counts: impl Iterator<Item = usize>,
    panel: usize,
    width: usize,
    read: impl Fn(usize, std::ops::Range<usize>, &mut [U]) -> io::Result<()>,
) -> io::Result<Vec<U>> {
    let (mut rows, top, mut first) = (vec![U::zeroed(); GROUP * width], panel * GROUP, 0);
    for (part, count) in counts.enumerate() {
        let (start, end) = (top.max(first), (top + GROUP).min(first + count));
        if start < end {
            read(part, start - first..end - first, &mut rows[(start - top) * width..(end - top) * width])?;
        }
        first += count;
    }
    Ok(rows)
}

/// `precision` is that of `E`.
fn read_as<E: Element>(
    part: &dyn RowSource,
    precision: Precision,
    rows: std::ops::Range<usize>,
    into: &mut [E],
) -> io::Result<()> {
    if part.precision() == precision {
        return part.read(rows, bytemuck::cast_slice_mut(into));
    }
    let wide = part.upcast(rows).and_then(|wide| wide.flatten_all()?.to_vec1::<f32>());
    into.iter_mut().zip(wide.map_err(io::Error::other)?).for_each(|(into, wide)| *into = E::downcast(wide));
    Ok(())
}

fn plain<E: Element>(
    cpu: &Cpu,
    precision: Precision,
    shape: (usize, usize),
    parts: &[&dyn RowSource],
) -> Result<Packed<Plain<E>>> {
    Packed::new(cpu, shape, |index, runs| {
        let counts = parts.iter().map(|part| part.shape().0);
        let rows = read_panel(counts, index, shape.1, |part, rows, into| {
            read_as::<E>(parts[part], precision, rows, into)
        })?;
        cpu.isa.run(Transpose { rows: &rows, runs });
        Ok(())
    })
}

/// Each two inputs are packed as one F32.
fn fill_pairs(cpu: &Cpu, parts: &[&dyn RowSource], panel: usize, runs: &mut [&mut [f32]]) -> io::Result<()> {
    let counts = parts.iter().map(|part| part.shape().0);
    let rows = read_panel(counts, panel, parts[0].shape().1 / 2, |part, rows, into: &mut [f32]| {
        read_as::<bf16>(parts[part], Precision::Bf16, rows, bytemuck::cast_slice_mut(into))
    })?;
    cpu.isa.run(Transpose { rows: &rows, runs });
    Ok(())
}

fn pairs(
    cpu: &Cpu,
    (outputs, inputs): (usize, usize),
    parts: &[&dyn RowSource],
) -> Result<Packed<Plain<f32>>> {
    Packed::new(cpu, (outputs, inputs / 2), |panel, runs| fill_pairs(cpu, parts, panel, runs))
}

fn compressed(
    cpu: &Cpu,
    dot: Bf16Dot,
    (outputs, inputs): (usize, usize),
    parts: &[&dyn RowSource],
) -> Result<Packed<Compressed>> {
    Packed::with_codebooks(cpu, (outputs, inputs / 2), |panel, runs| {
        let mut pairs = vec![[0.0; RUN * GROUP]; runs.len()];
        fill_pairs(cpu, parts, panel, &mut Vec::from_iter(pairs.iter_mut().map(|run| &mut run[..])))?;
        Ok(dot.run(Compress { pairs: &pairs, runs }))
    })
}

fn counts(parts: &[&dyn Quantized]) -> impl Iterator<Item = usize> {
    parts.iter().map(|part| part.shape().0)
}

/// Fills the runs of one panel of a quantized weight.
type FillPanel<U> = fn(&Cpu, &[&dyn Quantized], usize, &mut [&mut [U]]) -> io::Result<()>;

fn bytes<E: Element>(
    cpu: &Cpu,
    parts: &[&dyn Quantized],
    panel: usize,
    runs: &mut [&mut [E]],
) -> io::Result<()> {
    let rows = read_panel(counts(parts), panel, parts[0].shape().1, |part, rows, into: &mut [E]| {
        parts[part].read_qweight(rows, bytemuck::cast_slice_mut(into))
    })?;
    cpu.isa.run(Transpose { rows: &rows, runs });
    Ok(())
}

fn nibbles(cpu: &Cpu, parts: &[&dyn Quantized], panel: usize, runs: &mut [&mut [u8]]) -> io::Result<()> {
    let (format, inputs) = (parts[0].format(), parts[0].shape().1);
    let (multiple, groups) = if format == Format::Nvfp4 { (FP4_GROUP, inputs / FP4_GROUP) } else { (2, 0) };
    if !inputs.is_multiple_of(multiple) {
        return Err(io::Error::other(format!(
            "{format} needs a multiple of {multiple} inputs, not {inputs}"
        )));
    }
    let width = inputs / 2;
    let rows =
        read_panel(counts(parts), panel, width, |part, rows, into| parts[part].read_qweight(rows, into))?;
    // Each group of these has two inputs of every channel.
    let mut by_input = vec![[0; RUN * GROUP]; width.div_ceil(RUN)];
    cpu.isa.run(Transpose {
        rows: &rows,
        runs: &mut Vec::from_iter(by_input.iter_mut().map(|run| &mut run[..])),
    });
    let scales = read_panel(counts(parts), panel, groups, |part, rows, into| match groups {
        0 => Ok(()),
        _ => parts[part].read_group_scales(rows, into),
    })?;
    for (group, (run, source)) in runs.iter_mut().zip(by_input.as_flattened().chunks(RUN * HALF)).enumerate()
    {
        let (qweight, own_scales) = run.split_at_mut(RUN * HALF);
        for (qweight, source) in
            qweight.as_chunks_mut::<GROUP>().0.iter_mut().zip(source.as_chunks::<GROUP>().0)
        {
            for lane in 0..HALF {
                let (low, high) = (source[lane], source[HALF + lane]);
                (qweight[lane], qweight[HALF + lane]) = (low & 15 | high << 4, low >> 4 | high & 0xf0);
            }
        }
        for channel in 0..own_scales.len() {
            own_scales[E4m3::place(channel)] = scales[channel * groups + group];
        }
    }
    Ok(())
}

fn scaled<C: PairedCode + 'static>(
    cpu: &Cpu,
    shape: (usize, usize),
    parts: &[&dyn Quantized],
    fill: FillPanel<C::Unit>,
) -> Result<Box<dyn Segment>> {
    let dot = cpu.dot_for(shape.1);
    let mut packed = Packed::<C>::new(cpu, shape, |panel, runs| {
        fill(cpu, parts, panel, runs)?;
        if dot.is_some_and(|dot| !dot.rounds_dequantized_weights()) {
            cpu.isa.run(ArrangePairs::<C>(runs));
        }
        Ok(())
    })?;
    packed.scales = Scales::read::<C>(parts, shape)?;
    packed.input_order = parts[0].input_order()?;
    Ok(match dot {
        Some(dot) => Box::new(Bf16Linear::quantized(packed, dot)),
        None => Box::new(packed),
    })
}

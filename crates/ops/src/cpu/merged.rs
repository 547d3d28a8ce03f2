//! A weight from its stored parts. Neighbours of one format are packed together, and multiplied in one go.

use std::io;

use candle_core::{Result, Tensor, bail};
use half::{bf16, f16};

use super::Cpu;
use super::bf16_linear::Bf16Linear;
use super::pack::{Packed, Transpose};
use super::qweight::{Code, Fp4, Fp8, Plain, RUN};
use super::simd::{E4m3, Element, GROUP, HALF};
use crate::quant::scale_at;
use crate::{
    Activation, FP4_GROUP, Format, LinearWeight, Precision, Quantized, RowSource, SCALE_BLOCK, Shard,
};

const _: () = assert!(RUN == FP4_GROUP && (SCALE_BLOCK / RUN).is_power_of_two());

pub fn matrix(cpu: &Cpu, parts: &[Shard]) -> Result<Box<dyn LinearWeight>> {
    let inputs = parts.first().map_or(0, |part| part.shape().1);
    if inputs == 0 || parts.iter().any(|part| part.shape().1 != inputs) {
        bail!("the parts of a weight must have the same number of columns, above 0");
    }
    let mut packed = Vec::new();
    for alike in parts.chunk_by(|a, b| a.format() == b.format()) {
        let (mut dense, mut quantized) = (Vec::new(), Vec::new());
        for part in alike {
            match *part {
                Shard::Dense(source) => dense.push(source),
                Shard::Quantized(source) => quantized.push(source),
            }
        }
        let shape = (alike.iter().map(|part| part.shape().0).sum(), inputs);
        let all = |precision| dense.iter().all(|part| part.precision() == precision);
        let matrix: Box<dyn LinearWeight> = match alike[0].format() {
            None if all(Precision::Bf16) => match cpu.bf16_dot.filter(|_| inputs.is_multiple_of(2)) {
                Some(dot) => Box::new(Bf16Linear { pairs: pairs(cpu, shape, &dense)?, dot }),
                None => Box::new(plain::<bf16>(cpu, shape, &dense)?),
            },
            None if all(Precision::F16) => Box::new(plain::<f16>(cpu, shape, &dense)?),
            None => Box::new(plain::<f32>(cpu, shape, &dense)?),
            Some(Format::Nvfp4) => Box::new(scaled(fp4(cpu, shape, &quantized)?, &quantized)?),
            Some(_) => Box::new(scaled(fp8(cpu, shape, &quantized)?, &quantized)?),
        };
        packed.push((shape.0, matrix));
    }
    Ok(if packed.len() == 1 { packed.remove(0).1 } else { Box::new(Mixed(packed)) })
}

/// Each with its outputs.
struct Mixed(Vec<(usize, Box<dyn LinearWeight>)>);

impl LinearWeight for Mixed {
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation> {
        let (mut products, mut first) = (Vec::new(), 0);
        for (outputs, matrix) in &self.0 {
            let bias = bias.map(|bias| bias.narrow(0, first, *outputs)).transpose()?;
            products.push(matrix.linear(x, bias.as_ref())?.tensor().clone());
            first += outputs;
        }
        Ok(Tensor::cat(&products, 1)?.into())
    }

    fn embedding(&self, _ids: &Tensor, _scale: f32) -> Result<Activation> {
        bail!("an embedding cannot be quantized")
    }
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

/// The parts are all of type `E`, or `E` is F32.
fn plain<E: Element>(cpu: &Cpu, shape: (usize, usize), parts: &[&dyn RowSource]) -> Result<Packed<Plain<E>>> {
    Packed::new(cpu, shape, |index, runs| {
        let rows = read_panel(
            parts.iter().map(|part| part.shape().0),
            index,
            shape.1,
            |part, rows, into: &mut [E]| {
                if parts[part].precision().bytes() == size_of::<E>() {
                    return parts[part].read(rows, bytemuck::cast_slice_mut(into));
                }
                let wide = parts[part].upcast(rows).and_then(|wide| wide.flatten_all()?.to_vec1::<f32>());
                into.iter_mut()
                    .zip(wide.map_err(io::Error::other)?)
                    .for_each(|(into, wide)| *into = E::downcast(wide));
                Ok(())
            },
        )?;
        cpu.isa.run(Transpose { rows: &rows, runs });
        Ok(())
    })
}

/// The parts are all BF16. Each two inputs are packed as one F32.
fn pairs(
    cpu: &Cpu,
    (outputs, inputs): (usize, usize),
    parts: &[&dyn RowSource],
) -> Result<Packed<Plain<f32>>> {
    Packed::new(cpu, (outputs, inputs / 2), |index, runs| {
        let counts = parts.iter().map(|part| part.shape().0);
        let rows = read_panel(counts, index, inputs / 2, |part, rows, into: &mut [f32]| {
            parts[part].read(rows, bytemuck::cast_slice_mut(into))
        })?;
        cpu.isa.run(Transpose { rows: &rows, runs });
        Ok(())
    })
}

fn counts(parts: &[&dyn Quantized]) -> impl Iterator<Item = usize> {
    parts.iter().map(|part| part.shape().0)
}

fn fp8(cpu: &Cpu, shape: (usize, usize), parts: &[&dyn Quantized]) -> Result<Packed<Fp8>> {
    Packed::new(cpu, shape, |index, runs| {
        let rows = read_panel(counts(parts), index, shape.1, |part, rows, into: &mut [E4m3]| {
            parts[part].read_qweight(rows, bytemuck::cast_slice_mut(into))
        })?;
        cpu.isa.run(Transpose { rows: &rows, runs });
        Ok(())
    })
}

fn fp4(cpu: &Cpu, shape @ (_, inputs): (usize, usize), parts: &[&dyn Quantized]) -> Result<Packed<Fp4>> {
    if !inputs.is_multiple_of(FP4_GROUP) {
        bail!("NVFP4 needs a multiple of {FP4_GROUP} inputs, not {inputs}");
    }
    let (width, groups) = (inputs / 2, inputs / FP4_GROUP);
    Packed::new(cpu, shape, |index, runs: Vec<&mut [u8]>| {
        let rows =
            read_panel(counts(parts), index, width, |part, rows, into| parts[part].read_qweight(rows, into))?;
        let scales = read_panel(counts(parts), index, groups, |part, rows, into| {
            parts[part].read_group_scales(rows, into)
        })?;
        for (group, run) in runs.into_iter().enumerate() {
            let (qweight, own_scales) = run.split_at_mut(RUN * HALF);
            for (pair, qweight) in qweight.chunks_exact_mut(2 * HALF).enumerate() {
                for lane in 0..HALF {
                    let [low, high] =
                        [lane, HALF + lane].map(|channel| rows[channel * width + group * RUN / 2 + pair]);
                    (qweight[lane], qweight[HALF + lane]) = (low & 15 | high << 4, low >> 4 | high & 0xf0);
                }
            }
            for channel in 0..GROUP {
                own_scales[E4m3::place(channel)] = scales[channel * groups + group];
            }
        }
        Ok(())
    })
}

/// Gives each channel scales of its own, so that parts need not end where panels or blocks do.
fn scaled<C: Code>(mut packed: Packed<C>, parts: &[&dyn Quantized]) -> Result<Packed<C>> {
    let by_blocks = parts[0].format() == Format::Fp8Blocks;
    let runs_per_scale = if by_blocks { SCALE_BLOCK / RUN } else { packed.runs.next_power_of_two() };
    let (stretches, mut channel) = (packed.runs.div_ceil(runs_per_scale), 0);
    packed.scale_shift = runs_per_scale.ilog2();
    packed.scales = vec![[0.0; GROUP]; packed.outputs.div_ceil(GROUP) * stretches];
    for &part in parts {
        let scales = part.scales()?;
        for row in 0..part.shape().0 {
            for (block, group) in
                packed.scales[channel / GROUP * stretches..][..stretches].iter_mut().enumerate()
            {
                group[channel % GROUP] =
                    scale_at(part, &scales, row, block * SCALE_BLOCK) * C::SHORTFALL.unwrap_or(1.0);
            }
            channel += 1;
        }
    }
    Ok(packed)
}

//! The layout of a weight in memory.
//!
//! A panel is 32 output channels. It holds one group per input, so a product reads it front to back with the
//! channels in the vector lanes, and no sum ever crosses lanes.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{Result, Tensor, bail};
use half::{bf16, f16};

use super::memory::Region;
use super::simd::{Element, GROUP};
use super::{Cpu, linear};
use crate::{Matrix, Precision, RowSource, Rows};

/// A panel is padded with zeros to a whole number of runs of this many inputs.
pub const RUN: usize = 16;
const PANELS_PER_TASK: usize = 4;

pub struct Packed<E> {
    pub cpu: Cpu,
    pub outputs: usize,
    pub inputs: usize,
    /// The groups in a panel.
    pub padded_inputs: usize,
    panels: Region,
    element: PhantomData<E>,
}

impl<E: Element> Packed<E> {
    /// The parts are all of type `E`, or `E` is F32.
    pub fn new(cpu: &Cpu, parts: &[&dyn RowSource]) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.shape().1);
        if inputs == 0 || parts.iter().any(|part| part.shape().1 != inputs) {
            bail!("the parts of a weight must have the same number of columns, above 0");
        }
        let outputs: usize = parts.iter().map(|part| part.shape().0).sum();
        let padded_inputs = inputs.next_multiple_of(RUN);
        let (count, panel_len) = (outputs.div_ceil(GROUP), padded_inputs * GROUP);
        let panels = cpu.slabs.take(count * panel_len * size_of::<E>())?;
        let results = cpu.team.map(count.div_ceil(PANELS_PER_TASK), |task| {
            let mut rows = vec![E::zeroed(); inputs * GROUP];
            for index in task * PANELS_PER_TASK..count.min((task + 1) * PANELS_PER_TASK) {
                read_stacked(parts, index * GROUP..(index + 1) * GROUP, &mut rows)?;
                // SAFETY: the panel lies within the region, which nothing reads yet, and is this task's alone.
                let panel = unsafe {
                    std::slice::from_raw_parts_mut(panels.start::<E>().add(index * panel_len), panel_len)
                };
                transpose(&rows, panel);
            }
            Ok(())
        });
        results.into_iter().collect::<io::Result<()>>()?;
        Ok(Self { cpu: cpu.clone(), outputs, inputs, padded_inputs, panels, element: PhantomData })
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[E] {
        let len = self.padded_inputs * GROUP;
        &self.panels.as_slice()[index * len..][..len]
    }
}

/// Reads rows of the stack of `parts`. Rows past its end keep their old values; their results are dropped.
fn read_stacked<E: Element>(parts: &[&dyn RowSource], rows: Range<usize>, into: &mut [E]) -> io::Result<()> {
    let mut first = 0;
    for part in parts {
        let (count, inputs) = part.shape();
        let (start, end) = (rows.start.max(first), rows.end.min(first + count));
        if start < end {
            let into = &mut into[(start - rows.start) * inputs..(end - rows.start) * inputs];
            let rows = start - first..end - first;
            match part.precision() {
                stored if stored.bytes() == size_of::<E>() => {
                    part.read(rows, bytemuck::cast_slice_mut(into))?
                }
                Precision::Bf16 => read_widened::<bf16, E>(*part, rows, into)?,
                _ => read_widened::<f16, E>(*part, rows, into)?,
            }
        }
        first += count;
    }
    Ok(())
}

fn read_widened<Stored: Element, E: Element>(
    part: &dyn RowSource,
    rows: Range<usize>,
    into: &mut [E],
) -> io::Result<()> {
    let mut stored = vec![Stored::zeroed(); into.len()];
    part.read(rows, bytemuck::cast_slice_mut(&mut stored))?;
    into.iter_mut().zip(stored).for_each(|(into, stored)| *into = E::narrow(stored.widen()));
    Ok(())
}

/// Goes in squares, which stay in the first-level cache whatever the length of a row.
fn transpose<E: Element>(rows: &[E], panel: &mut [E]) {
    let inputs = rows.len() / GROUP;
    for (square, groups) in panel.as_chunks_mut::<GROUP>().0.chunks_mut(GROUP).enumerate() {
        for (channel, row) in rows.chunks_exact(inputs).enumerate() {
            let place = E::place(channel) % GROUP;
            for (group, &value) in groups.iter_mut().zip(&row[square * GROUP..]) {
                group[place] = value;
            }
        }
    }
}

impl<E: Element> Matrix for Packed<E> {
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Rows> {
        Ok(linear::linear(self, x, bias)?.into())
    }

    fn gather(&self, ids: &Tensor, scale: f32) -> Result<Rows> {
        let ids = ids.to_vec1::<u32>()?;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.outputs) {
            bail!("there is no row {id} among {}", self.outputs);
        }
        let [out] = self.cpu.by_rows((ids.len(), self.inputs), |row, [out]| {
            let id = ids[row] as usize;
            for (out, group) in out.iter_mut().zip(self.panel(id / GROUP).chunks_exact(GROUP)) {
                *out = group[E::place(id % GROUP)].widen() * scale;
            }
        })?;
        Ok(out.into())
    }
}

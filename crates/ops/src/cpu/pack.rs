//! The layout of a weight in memory.
//!
//! A panel is 32 output channels. It holds one group per input, so a product reads it front to back with the
//! channels in the vector lanes, and no sum ever crosses lanes.

use std::io;
use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};

use super::codes::Code;
use super::memory::Region;
use super::simd::GROUP;
use super::{Cpu, linear};
use crate::{Matrix, Rows};

/// A panel is padded with zeros to a whole number of runs of this many inputs.
pub const RUN: usize = 16;

pub struct Packed<C> {
    pub cpu: Cpu,
    pub outputs: usize,
    pub inputs: usize,
    /// In a panel.
    pub runs: usize,
    /// If the code has scales: for each panel, a group for every `runs_per_scale` runs.
    pub scales: Vec<[f32; GROUP]>,
    pub runs_per_scale: usize,
    panels: Region,
    code: PhantomData<C>,
}

impl<C: Code> Packed<C> {
    /// `fill` gets each panel's index, and its zeros.
    pub fn new(
        cpu: &Cpu,
        (outputs, inputs): (usize, usize),
        fill: impl Fn(usize, &mut [C::Unit]) -> io::Result<()> + Sync,
    ) -> Result<Self> {
        let (count, runs) = (outputs.div_ceil(GROUP), inputs.div_ceil(RUN));
        let len = runs * C::RUN_LEN;
        let panels = cpu.slabs.take(count * len * size_of::<C::Unit>())?;
        // SAFETY: the panel lies within the region, which nothing reads yet, and is this task's alone.
        let panel = |index: usize| unsafe {
            std::slice::from_raw_parts_mut(panels.start::<C::Unit>().add(index * len), len)
        };
        cpu.team.map(count, |index| fill(index, panel(index))).into_iter().collect::<io::Result<()>>()?;
        Ok(Self {
            cpu: cpu.clone(),
            outputs,
            inputs,
            runs,
            scales: Vec::new(),
            runs_per_scale: runs,
            panels,
            code: PhantomData,
        })
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[C::Unit] {
        let len = self.runs * C::RUN_LEN;
        &self.panels.as_slice()[index * len..][..len]
    }

    #[inline(always)]
    pub fn scales(&self, panel: usize) -> &[[f32; GROUP]] {
        let len = self.scales.len() / self.outputs.div_ceil(GROUP);
        &self.scales[panel * len..][..len]
    }
}

/// Goes in squares, which stay in the first-level cache whatever the length of a row.
pub fn transpose<U: Copy>(rows: &[U], panel: &mut [U], place: impl Fn(usize) -> usize) {
    let inputs = rows.len() / GROUP;
    for (square, groups) in panel.as_chunks_mut::<GROUP>().0.chunks_mut(GROUP).enumerate() {
        for (channel, row) in rows.chunks_exact(inputs).enumerate() {
            let place = place(channel) % GROUP;
            for (group, &value) in groups.iter_mut().zip(&row[square * GROUP..]) {
                group[place] = value;
            }
        }
    }
}

impl<C: Code> Matrix for Packed<C> {
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Rows> {
        Ok(linear::linear(self, x, bias)?.into())
    }

    fn gather(&self, ids: &Tensor, scale: f32) -> Result<Rows> {
        let ids = ids.to_vec1::<u32>()?;
        if C::SHORTFALL.is_some() {
            bail!("an embedding cannot be quantised");
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.outputs) {
            bail!("there is no row {id} among {}", self.outputs);
        }
        let [out] = self.cpu.by_rows((ids.len(), self.inputs), |row, [out]| {
            let id = ids[row] as usize;
            for (out, run) in out.chunks_mut(RUN).zip(self.panel(id / GROUP).chunks_exact(C::RUN_LEN)) {
                for (input, out) in out.iter_mut().enumerate() {
                    *out = C::number(run, input, id % GROUP).unwrap_or_default() * scale;
                }
            }
        })?;
        Ok(out.into())
    }
}

//! Shares GEMMs out among threads, in bands of rows and panels of outputs. Several GEMMs can be one job of the pool: those of
//! a weight's segments, or of a mixture's experts.

use std::cell::RefCell;
use std::ops::Range;

use super::gemm::{PanelTask, ROWS_PER_BAND, Scratch, Target, store};
use super::linear::Segment;
use super::memory::Output;
use super::prefetch::prefetch_for_reading;
use super::qweight::RUN;
use super::shares::{Shares, share};
use super::simd::GROUP;
use super::{Cpu, Isa, rowwise};
use crate::ActFn;

/// Each thread makes its own copy of a band, which then stays in its cache.
struct ThreadBuffers {
    band: Vec<f32>,
    row: [Vec<f32>; 2],
    scratch: Box<Scratch>,
    /// For each row of the band, a group of gates and the group that they gate.
    gate_up: Output,
}

thread_local! {
    static BUFFERS: RefCell<ThreadBuffers> = RefCell::new(ThreadBuffers {
        band: Vec::new(),
        row: Default::default(),
        scratch: Box::new(bytemuck::Zeroable::zeroed()),
        gate_up: Output::new(ROWS_PER_BAND * 2 * GROUP),
    });
}

/// Some rows times one segment.
pub struct Gemm<'a> {
    segment: &'a dyn Segment,
    rows: &'a [&'a [f32]],
    tiles: Vec<Range<usize>>,
    panels_per_task: usize,
    target: Target<'a>,
    gated: Option<ActFn>,
}

impl<'a> Gemm<'a> {
    pub fn new(cpu: &Cpu, segment: &'a dyn Segment, rows: &'a [&'a [f32]], target: Target<'a>) -> Self {
        let count = rows.len().div_ceil(segment.tile_rows());
        let tiles = (0..count).map(|tile| share(rows.len(), count, tile)).collect();
        let has_panels_to_spare = segment.outputs() >= 2 * GROUP * cpu.pool.threads();
        let panels_per_task =
            if rows.len() == 1 && segment.takes_two_panels() && has_panels_to_spare { 2 } else { 1 };
        Self { segment, rows, tiles, panels_per_task, target, gated: None }
    }

    /// With an activation, the segment is gates and then what they gate, each in whole panels. The target gets the result of that.
    pub fn gated(self, gated: Option<ActFn>) -> Self {
        Self { gated, panels_per_task: if gated.is_some() { 1 } else { self.panels_per_task }, ..self }
    }

    fn bands(&self) -> usize {
        self.rows.len().div_ceil(ROWS_PER_BAND)
    }

    /// Of the result.
    fn panels(&self) -> usize {
        self.segment.outputs().div_ceil(GROUP) / if self.gated.is_some() { 2 } else { 1 }
    }

    /// Computes a panel of gates and the panel that they gate, and writes only their activation. So the product, which is
    /// the widest of a layer, never leaves the thread's cache.
    ///
    /// # Safety
    /// Nothing else uses those rows of that panel of the target.
    unsafe fn multiply_gated(
        &self,
        isa: Isa,
        act_fn: ActFn,
        panel: usize,
        tiles: &[Range<usize>],
        own: &mut ThreadBuffers,
    ) {
        let rows = tiles[0].start..tiles[tiles.len() - 1].end;
        for (side, panel) in [panel, self.panels() + panel].into_iter().enumerate() {
            let origin = rows.start * 2 * GROUP + panel * GROUP;
            let target = Target {
                out: &own.gate_up,
                first: (side * GROUP).wrapping_sub(origin),
                stride: 2 * GROUP,
                ..self.target
            };
            if side == 1 {
                self.target.prefetch(rows.clone(), panel - self.panels());
            }
            let (band, scratch) = (&own.band[..], &mut *own.scratch);
            self.segment.multiply(PanelTask { panel, panels: 1, tiles, band, target, scratch });
        }
        // SAFETY: both panels have just been written for all those rows.
        let gate_up = unsafe { own.gate_up.written(rows.len() * 2 * GROUP) };
        let activated = &mut own.scratch.sums[..rows.len()];
        rowwise::gate(isa, gate_up, act_fn, GROUP, activated.as_flattened_mut());
        let target = Target { bias: None, ..self.target };
        // SAFETY: by the caller's promise.
        unsafe { store(activated, target, self.panels() * GROUP, (rows.start, panel * GROUP)) };
    }

    fn tasks_per_band(&self) -> usize {
        self.panels().div_ceil(self.panels_per_task)
    }

    /// Copies some tiles of rows. A tile's rows are interleaved run by run, so that one pointer reaches them all.
    fn interleave<const STEPS: usize>(
        &self,
        tiles: &[Range<usize>],
        ThreadBuffers { band, row: room, .. }: &mut ThreadBuffers,
    ) {
        let (first, runs) = (tiles[0].start, self.segment.runs());
        band.resize(band.len().max((tiles[tiles.len() - 1].end - first) * runs * STEPS), 0.0);
        for tile in tiles {
            let out = &mut band.as_chunks_mut::<STEPS>().0[(tile.start - first) * runs..];
            for (row, source) in self.rows[tile.clone()].iter().enumerate() {
                prefetch_for_reading(self.rows.get(tile.start + row + 1).copied().unwrap_or_default());
                let (runs, rest) = self.segment.prepare(source, room).as_chunks::<STEPS>();
                for (index, run) in runs.iter().enumerate() {
                    out[index * tile.len() + row] = *run;
                }
                if !rest.is_empty() {
                    out[runs.len() * tile.len() + row] =
                        std::array::from_fn(|at| *rest.get(at).unwrap_or(&0.0));
                }
            }
        }
    }
}

/// # Safety
/// No two of the GEMMs write the same place, and nothing else uses their targets meanwhile.
pub unsafe fn multiply(cpu: &Cpu, gemms: &[Gemm]) {
    let mut total = 0;
    let starts = Vec::from_iter(gemms.iter().map(|gemm| {
        let start = total;
        total += gemm.bands() * gemm.tasks_per_band();
        start
    }));
    let shares = Shares::new(total, cpu.pool.threads());
    cpu.pool.run(shares.count(), &|task| {
        BUFFERS.with_borrow_mut(|own| {
            let mut copied = None;
            for piece in shares.claims(task) {
                let index = starts.partition_point(|&start| start <= piece) - 1;
                let (gemm, piece) = (&gemms[index], piece - starts[index]);
                let (band, panel) =
                    (piece / gemm.tasks_per_band(), piece % gemm.tasks_per_band() * gemm.panels_per_task);
                let panels = gemm.panels_per_task.min(gemm.panels() - panel);
                let tiles = &gemm.tiles[share(gemm.tiles.len(), gemm.bands(), band)];
                if copied.replace((index, band)) != Some((index, band)) {
                    // Memory would be idle while the rows are copied.
                    gemm.segment.prefetch(panel);
                    match gemm.segment.steps() {
                        RUN => gemm.interleave::<RUN>(tiles, own),
                        _ => gemm.interleave::<{ RUN / 2 }>(tiles, own),
                    }
                }
                if let Some(act_fn) = gemm.gated {
                    // SAFETY: each piece is claimed once, and the caller vouches for the other GEMMs.
                    unsafe { gemm.multiply_gated(cpu.isa, act_fn, panel, tiles, own) };
                    continue;
                }
                let (band, scratch) = (&own.band[..], &mut *own.scratch);
                gemm.segment.multiply(PanelTask { panel, panels, tiles, band, target: gemm.target, scratch });
            }
        })
    });
}

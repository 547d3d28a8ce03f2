//! GEMMs. One kernel serves one row and thousands, which threads share out in bands and panels. Several GEMMs can be one
//! job of the pool: those of a weight's segments, or of a mixture's experts.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::gemm::{PanelTask, Product, ROWS_PER_BAND, Scratch, Target, TwoPanelProduct, store};
use super::memory::Output;
use super::pack::Packed;
use super::prefetch::Head;
use super::qweight::{Code, RUN};
use super::shares::{Shares, share};
use super::simd::{GROUP, HALF};
use super::{Cpu, Floats, Isa, rowwise};
use crate::{ActFn, Activation, Backend, GemmInput, LinearWeight, Prologue};

/// Consecutive outputs of a weight that are packed in one format.
pub trait Segment: Send + Sync {
    fn outputs(&self) -> usize;
    /// Of a panel.
    fn runs(&self) -> usize;
    /// The numbers of a prepared row that each run takes: [`RUN`], or half of that.
    fn steps(&self) -> usize;
    /// The most rows whose sums fit the registers.
    fn tile_rows(&self) -> usize;
    /// A row as the kernel takes it, made in `room` if that differs.
    fn prepare<'a>(&self, row: &'a [f32], room: &'a mut [Vec<f32>; 2]) -> &'a [f32];
    /// Whether one row is faster with two panels in a task.
    fn takes_two_panels(&self) -> bool;
    /// Starts fetching the beginning of a panel.
    fn prefetch(&self, panel: usize);
    fn multiply(&self, task: PanelTask);
    fn embedding(&self, ids: &[u32], scale: f32) -> Result<Tensor>;
}

impl<C: Code> Segment for Packed<C> {
    fn outputs(&self) -> usize {
        self.outputs
    }

    fn runs(&self) -> usize {
        self.runs
    }

    fn steps(&self) -> usize {
        RUN
    }

    fn tile_rows(&self) -> usize {
        self.cpu.isa.rows()
    }

    fn prepare<'a>(&self, row: &'a [f32], [room, _]: &'a mut [Vec<f32>; 2]) -> &'a [f32] {
        self.in_order(row, room)
    }

    fn takes_two_panels(&self) -> bool {
        C::SHORTFALL.is_some() && self.cpu.isa.lanes() == HALF
    }

    fn prefetch(&self, panel: usize) {
        self.cpu.isa.run(Head(self.piece(panel, 0..self.runs).prefetch(0)));
    }

    fn multiply(&self, task: PanelTask) {
        match C::SHORTFALL.is_some() && task.panels == 2 {
            true => self.cpu.isa.run(TwoPanelProduct(self, task)),
            false => self.cpu.isa.run(Product(self, task)),
        }
    }

    fn embedding(&self, ids: &[u32], scale: f32) -> Result<Tensor> {
        self.gather(ids, |number| [number * scale])
    }
}

/// Each thread makes its own copy of a band, which then stays in its cache.
struct Own {
    band: Vec<f32>,
    row: [Vec<f32>; 2],
    scratch: Box<Scratch>,
    /// For each row of the band, a group of gates and the group that they gate.
    gate_up: Output,
}

thread_local! {
    static OWN: RefCell<Own> = RefCell::new(Own {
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
    /// If given, the segment is gates and then what they gate, and the target gets the gated activation.
    gated: Option<ActFn>,
}

impl Gemm<'_> {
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
        own: &mut Own,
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
    fn interleave<const STEPS: usize>(&self, tiles: &[Range<usize>], Own { band, row: room, .. }: &mut Own) {
        let (first, runs) = (tiles[0].start, self.segment.runs());
        band.resize(band.len().max((tiles[tiles.len() - 1].end - first) * runs * STEPS), 0.0);
        for tile in tiles {
            let out = &mut band.as_chunks_mut::<STEPS>().0[(tile.start - first) * runs..];
            for (row, source) in self.rows[tile.clone()].iter().enumerate() {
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
        OWN.with_borrow_mut(|own| {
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

pub struct Weight {
    pub cpu: Cpu,
    pub segments: Vec<Box<dyn Segment>>,
    pub outputs: usize,
    pub inputs: usize,
}

impl Weight {
    /// Those that multiply `rows`, each of its width, by the whole weight.
    pub fn gemms<'a>(
        &'a self,
        rows: &'a [&'a [f32]],
        mut target: Target<'a>,
    ) -> impl Iterator<Item = Gemm<'a>> {
        self.segments.iter().map(move |segment| {
            let (count, outputs) = (rows.len().div_ceil(segment.tile_rows()), segment.outputs());
            let tiles = (0..count).map(|tile| share(rows.len(), count, tile)).collect();
            let panels_per_task = if rows.len() == 1
                && segment.takes_two_panels()
                && outputs >= 2 * GROUP * self.cpu.pool.threads()
            {
                2
            } else {
                1
            };
            let gemm = Gemm { segment: segment.as_ref(), rows, tiles, panels_per_task, target, gated: None };
            target = Target {
                first: target.first + outputs,
                bias: target.bias.map(|bias| &bias[outputs..]),
                ..target
            };
            gemm
        })
    }

    /// The product, or its gated activation. That takes several rows, and one segment whose halves are whole panels.
    fn product(&self, x: &Activation, bias: Option<&Tensor>, gated: Option<ActFn>) -> Result<Activation> {
        let Self { outputs, inputs, .. } = *self;
        if x.width() != inputs || bias.is_some_and(|bias| bias.dims() != [outputs]) {
            bail!("linear: the input or the bias does not fit a weight of {:?}", (outputs, inputs));
        }
        let (bias, x) = (bias.map(Floats::of).transpose()?, Floats::of(x.tensor())?);
        let (rows, width) =
            (Vec::from_iter(x.chunks(inputs)), if gated.is_some() { outputs / 2 } else { outputs });
        let out = Output::new(rows.len() * width);
        let target = Target { out: &out, first: 0, stride: width, bias: bias.as_deref() };
        // SAFETY: each segment has columns of its own, and together they have all.
        let results = unsafe {
            multiply(
                &self.cpu,
                &Vec::from_iter(self.gemms(&rows, target).map(|gemm| Gemm { gated, ..gemm })),
            );
            out.finish()
        };
        Tensor::from_vec(results, (rows.len(), width), &Device::Cpu).map(Activation::from)
    }
}

impl LinearWeight for Weight {
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation> {
        self.product(x, bias, None)
    }

    fn gemm_before<'a>(
        &self,
        backend: &dyn Backend,
        input: GemmInput,
        bias: Option<&Tensor>,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        let x = input.compute(backend)?;
        // One row's product is small, and its panels are better shared out singly.
        let can_gate = x.rows() > 1 && self.segments.len() == 1 && self.outputs.is_multiple_of(2 * GROUP);
        let (gated, prologue) = match next {
            Prologue::GatedActivation(act_fn) if can_gate => (Some(act_fn), Prologue::None),
            next => (None, next),
        };
        Ok(GemmInput { x: self.product(&x, bias, gated)?, prologue })
    }

    fn embedding(&self, ids: &Tensor, first_id: usize, scale: f32) -> Result<Activation> {
        let ids =
            Vec::from_iter(ids.to_vec1::<u32>()?.into_iter().map(|id| id.wrapping_sub(first_id as u32)));
        match &self.segments[..] {
            [segment] => segment.embedding(&ids, scale).map(Activation::from),
            _ => bail!("an embedding cannot be quantized"),
        }
    }
}

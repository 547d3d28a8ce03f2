//! Linear weights. One GEMM kernel serves one row and thousands.

use candle_core::{Device, Result, Tensor, bail};

use super::gemm::{PanelTask, Product, Target, TwoPanelProduct};
use super::gemm_job::{Gemm, multiply};
use super::memory::Output;
use super::pack::Packed;
use super::prefetch::Head;
use super::qweight::{Code, RUN};
use super::simd::{GROUP, HALF};
use super::{Cpu, Floats};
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
            let (gemm, outputs) = (Gemm::new(&self.cpu, segment.as_ref(), rows, target), segment.outputs());
            target = Target {
                first: target.first + outputs,
                bias: target.bias.map(|bias| &bias[outputs..]),
                ..target
            };
            gemm
        })
    }

    /// The product, or its gated activation. That takes one segment whose halves are whole panels.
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
            multiply(&self.cpu, &Vec::from_iter(self.gemms(&rows, target).map(|gemm| gemm.gated(gated))));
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

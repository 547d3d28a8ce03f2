//! A BF16 weight whose GEMMs round their rows to BF16 too, and multiply both in pairs of inputs.

use std::cell::Cell;

use candle_core::{Result, Tensor};

use super::gemm::{PanelTask, Product};
use super::linear::Segment;
use super::pack::Packed;
use super::qweight::Plain;
use super::simd::dot::{Bf16Dot, pack, unpack};

pub struct Bf16Linear {
    /// Each of its inputs is a pair.
    pub pairs: Packed<Plain<f32>>,
    pub dot: Bf16Dot,
}

impl Segment for Bf16Linear {
    fn outputs(&self) -> usize {
        self.pairs.outputs
    }

    fn runs(&self) -> usize {
        self.pairs.runs
    }

    fn tile_rows(&self) -> usize {
        self.dot.rows()
    }

    fn prepare<'a>(&self, row: &'a [f32], room: &'a mut Vec<f32>) -> &'a [f32] {
        room.resize(self.pairs.inputs, 0.0);
        let rounded = Cell::from_mut(&mut room[..]).as_slice_of_cells();
        self.pairs.cpu.isa.run(
            #[inline(always)]
            || rounded.iter().zip(row.as_chunks().0).for_each(|(out, &pair)| out.set(pack(pair))),
        );
        room
    }

    fn multiply(&self, task: PanelTask) {
        self.dot.run(Product(&self.pairs, task));
    }

    fn embedding(&self, ids: &[u32], scale: f32) -> Result<Tensor> {
        self.pairs.gather(ids, |pair| unpack(pair).map(|number| number * scale))
    }
}

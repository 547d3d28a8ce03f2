//! The matrix GEMM. One kernel serves one row and thousands, which threads share out in bands and panels.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::Floats;
use super::gemm::{Product, ROWS_PER_BAND, Scratch};
use super::memory::Output;
use super::pack::Packed;
use super::qweight::{Code, RUN};
use super::shares::{Shares, share};
use super::simd::GROUP;
use crate::{Activation, LinearWeight};

thread_local! {
    /// Each thread makes its own copy of a band, which then stays in its cache.
    static OWN: RefCell<(Vec<[f32; RUN]>, Box<Scratch>)> =
        RefCell::new((Vec::new(), Box::new(bytemuck::Zeroable::zeroed())));
}

/// Copies some tiles of rows. A tile's rows are interleaved run by run, so that one pointer reaches them all.
fn interleave(x: &[f32], inputs: usize, tiles: &[Range<usize>], band: &mut [[f32; RUN]]) {
    for tile in tiles {
        let out = &mut band[(tile.start - tiles[0].start) * inputs.div_ceil(RUN)..];
        for (row, source) in x[tile.start * inputs..tile.end * inputs].chunks(inputs).enumerate() {
            let (runs, rest) = source.as_chunks::<RUN>();
            for (index, run) in runs.iter().enumerate() {
                out[index * tile.len() + row] = *run;
            }
            if !rest.is_empty() {
                out[runs.len() * tile.len() + row] = std::array::from_fn(|at| *rest.get(at).unwrap_or(&0.0));
            }
        }
    }
}

/// `run` has an instruction set whose registers fit a tile of `tile_rows`.
pub fn linear<C: Code>(
    weight: &Packed<C>,
    x: &Tensor,
    bias: Option<&Tensor>,
    tile_rows: usize,
    run: impl Fn(Product<C>) + Sync,
) -> Result<Tensor> {
    let (cpu, (rows, inputs)) = (&weight.cpu, x.dims2()?);
    if inputs != weight.inputs || bias.is_some_and(|bias| bias.dims() != [weight.outputs]) {
        bail!("linear: the input or the bias does not fit a weight of {:?}", (weight.outputs, weight.inputs));
    }
    let bias = bias.map(Floats::of).transpose()?;
    let (bias, x, out) = (bias.as_deref(), &*Floats::of(x)?, Output::new(rows * weight.outputs));
    let count = rows.div_ceil(tile_rows);
    let tiles = Vec::from_iter((0..count).map(|tile| share(rows, count, tile)));

    let (panels, bands) = (weight.outputs.div_ceil(GROUP), rows.div_ceil(ROWS_PER_BAND));
    let shares = Shares::new(bands * panels, cpu.pool.threads());
    cpu.pool.run(shares.count(), &|task| {
        OWN.with_borrow_mut(|(copy, scratch)| {
            let mut copied = None;
            for piece in shares.claims(task) {
                let (band, panel) = (piece / panels, piece % panels);
                let tiles = &tiles[share(count, bands, band)];
                if copied.replace(band) != Some(band) {
                    let runs = (tiles[tiles.len() - 1].end - tiles[0].start) * weight.runs;
                    copy.resize(copy.len().max(runs), [0.0; RUN]);
                    interleave(x, inputs, tiles, copy);
                }
                run(Product { weight, panel, tiles, band: copy, bias, out: &out, scratch });
            }
        })
    });
    // SAFETY: the bands and panels cover every row and channel.
    Tensor::from_vec(unsafe { out.finish() }, (rows, weight.outputs), &Device::Cpu)
}

impl<C: Code> LinearWeight for Packed<C> {
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation> {
        let isa = self.cpu.isa;
        Ok(linear(self, x.tensor(), bias, isa.rows(), |product| isa.run(product))?.into())
    }

    fn embedding(&self, ids: &Tensor, scale: f32) -> Result<Activation> {
        self.gather(ids, |number| [number * scale]).map(Activation::from)
    }
}

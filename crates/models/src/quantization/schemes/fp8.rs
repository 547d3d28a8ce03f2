//! E4M3 weights, with a scale for the tensor, for each row or for each block.

use std::io;
use std::ops::Range;

use anyhow::{Result, bail};
use safetensors::Dtype;
use sconce_ops::{Format, Quantized, SCALE_BLOCK};

use super::StoredLinear;
use crate::checkpoint::Entry;

struct Fp8<'a> {
    format: Format,
    shape: (usize, usize),
    qweight: Entry<'a>,
    scales: Entry<'a>,
    quantizes_activations: bool,
}

/// A stored `input_scale` goes unused: a scale of each token's own is more exact.
pub fn open<'a>(layer: &StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>> {
    let Some(qweight) = layer.optional("weight").filter(|weight| weight.dtype() == Dtype::F8_E4M3) else {
        return Ok(None);
    };
    let (shape @ (rows, inputs), quantizes_activations) = (layer.shape, layer.quantizes_activations());
    let usual = if layer.setting.is_some_and(|setting| setting.format == Format::Fp8Blocks) {
        "weight_scale_inv"
    } else {
        "weight_scale"
    };
    let scales = layer.optional("weight_scale_inv").or_else(|| layer.optional("weight_scale"));
    let scales = scales.map_or_else(|| layer.needed(usual), Ok)?;
    let grid = [rows, inputs].map(|size| size.div_ceil(SCALE_BLOCK));
    let format = match scales.shape() {
        [] | [1] | [1, 1] | [1, 1, 1, 1] => Format::Fp8Rows,
        // ModelOpt keeps a dimension of 1 for the inside of a block.
        &[down, across] | &[down, 1, across, 1] if [down, across] == grid => Format::Fp8Blocks,
        [count] | [count, 1] if *count == rows => Format::Fp8Rows,
        other => {
            bail!("{scales} has shape {other:?}, which is no scale for the tensor, its rows or its blocks")
        }
    };
    Ok(Some(Box::new(Fp8 {
        format,
        shape,
        qweight: qweight.shaped(&[rows, inputs])?,
        scales,
        quantizes_activations,
    })))
}

impl Quantized for Fp8<'_> {
    fn format(&self) -> Format {
        self.format
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        self.qweight.read_rows(rows, bytes)
    }

    fn read_qweight_columns(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        self.qweight.read_columns(rows, columns, bytes)
    }

    fn read_group_scales(&self, _rows: Range<usize>, _bytes: &mut [u8]) -> io::Result<()> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        let scales = self.scales.elements().map_err(io::Error::other)?;
        Ok(if self.format == Format::Fp8Rows && scales.len() == 1 {
            scales.repeat(self.shape.0)
        } else {
            scales
        })
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        Ok(self.quantizes_activations.then_some(1.0))
    }
}

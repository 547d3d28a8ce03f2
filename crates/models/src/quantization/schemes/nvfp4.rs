//! E2M1 weights, two in a byte, with an E4M3 scale for each group and an F32 one for the tensor.

use std::io;
use std::ops::Range;

use anyhow::{Result, ensure};
use safetensors::Dtype;
use sconce_ops::{FP4_GROUP, Format, Quantized};

use super::StoredLinear;
use crate::checkpoint::Entry;

struct Nvfp4<'a> {
    shape: (usize, usize),
    qweight: Entry<'a>,
    group_scales: Entry<'a>,
    global_scale: Entry<'a>,
    /// Set only if activations are quantized too.
    input_scale: Option<Entry<'a>>,
    /// compressed-tensors divides by its global scales, where ModelOpt multiplies.
    divides: bool,
}

pub fn open<'a>(layer: &StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>> {
    let packed = layer.optional("weight_packed");
    let divides = packed.is_some();
    let Some(qweight) =
        packed.or_else(|| layer.optional("weight")).filter(|weight| weight.dtype() == Dtype::U8)
    else {
        return Ok(None);
    };
    let shape @ (rows, inputs) = layer.shape;
    let group_scales = layer.needed("weight_scale")?.shaped(&[rows, inputs / FP4_GROUP])?;
    ensure!(
        group_scales.dtype() == Dtype::F8_E4M3,
        "{group_scales} is stored as {:?}, and NVFP4's are FP8",
        group_scales.dtype()
    );
    let global_scale = layer.needed(if divides { "weight_global_scale" } else { "weight_scale_2" })?;
    let input_scale = layer.optional(if divides { "input_global_scale" } else { "input_scale" });
    input_scale.iter().chain([&global_scale]).try_for_each(Entry::check_scalar)?;
    let qweight = qweight.shaped(&[rows, Format::Nvfp4.qweight_bytes(inputs)])?;
    let input_scale = input_scale.filter(|_| layer.quantizes_activations());
    Ok(Some(Box::new(Nvfp4 { shape, qweight, group_scales, global_scale, input_scale, divides })))
}

impl Quantized for Nvfp4<'_> {
    fn format(&self) -> Format {
        Format::Nvfp4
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

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        self.group_scales.read_rows(rows, bytes)
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        let scale = self.global_scale.scale().map_err(io::Error::other)?;
        Ok(vec![if self.divides { 1.0 / scale } else { scale }])
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        let scale = self.input_scale.as_ref().map(Entry::scale).transpose().map_err(io::Error::other)?;
        Ok(scale.map(|scale| if self.divides { scale } else { 1.0 / scale }))
    }
}

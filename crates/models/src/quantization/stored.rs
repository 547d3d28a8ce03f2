//! A quantized linear layer in a checkpoint, known by the tensors that it has.

use std::io;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use sconce_ops::{FP4_GROUP, Format, Quantized, SCALE_BLOCK};

use crate::checkpoint::{Entry, Shards};

struct Stored<'a> {
    format: Format,
    shape: (usize, usize),
    qweight: Entry<'a>,
    group_scales: Option<Entry<'a>>,
    scales: Entry<'a>,
    /// Of NVFP4, where its activations are rounded.
    input_scale: Option<Entry<'a>>,
    /// compressed-tensors divides by its global scales, where ModelOpt multiplies.
    divides: bool,
    quantizes_activations: bool,
}

/// `None` if the module's weight is not quantized. Unless it `quantizes_activations`, its activations stay wide.
pub fn find<'a>(
    shards: &'a Shards,
    module: &str,
    shape @ (rows, inputs): (usize, usize),
    quantizes_activations: bool,
) -> Result<Option<Box<dyn Quantized + 'a>>> {
    let optional = |leaf: &str| shards.find(&format!("{module}.{leaf}"));
    let needed = |leaf: &str| shards.entry(&format!("{module}.{leaf}"));
    let packed = optional("weight_packed");
    let divides = packed.is_some();
    let qweight = packed.map_or_else(|| needed("weight"), Ok)?;
    // For FP8 it goes unused: a scale of each token's own is more exact.
    let input_scale = optional(if divides { "input_global_scale" } else { "input_scale" });

    let stored = match qweight.dtype() {
        Dtype::F8_E4M3 => {
            let scales = optional("weight_scale_inv").map_or_else(|| needed("weight_scale"), Ok)?;
            let grid = [rows, inputs].map(|size| size.div_ceil(SCALE_BLOCK));
            let format = match scales.shape() {
                [] | [1] | [1, 1] | [1, 1, 1, 1] => Format::Fp8Rows,
                // ModelOpt keeps a dimension of 1 for the inside of a block.
                &[down, across] | &[down, 1, across, 1] if [down, across] == grid => Format::Fp8Blocks,
                [count] | [count, 1] if *count == rows => Format::Fp8Rows,
                other => bail!(
                    "{scales} has shape {other:?}, which is no scale for the tensor, its rows or its blocks"
                ),
            };
            Stored {
                format,
                shape,
                qweight,
                group_scales: None,
                scales,
                input_scale: None,
                divides: false,
                quantizes_activations,
            }
        }
        Dtype::U8 => {
            let groups = needed("weight_scale")?.shaped(&[rows, inputs / FP4_GROUP])?;
            ensure!(
                groups.dtype() == Dtype::F8_E4M3,
                "{groups} is stored as {:?}, and NVFP4's are FP8",
                groups.dtype()
            );
            let scales = needed(if divides { "weight_global_scale" } else { "weight_scale_2" })?;
            for scale in input_scale.iter().chain([&scales]) {
                ensure!(scale.len() == 1, "{scale} has shape {:?}, but has to be one number", scale.shape());
            }
            Stored {
                format: Format::Nvfp4,
                shape,
                qweight,
                group_scales: Some(groups),
                scales,
                input_scale,
                divides,
                quantizes_activations,
            }
        }
        other if divides => {
            bail!("{qweight} is stored as {other:?}, and only NVFP4 is supported in that packing")
        }
        _ => return Ok(None),
    };
    stored.qweight.clone().shaped(&[rows, stored.format.qweight_bytes(inputs)])?;
    Ok(Some(Box::new(stored)))
}

impl Quantized for Stored<'_> {
    fn format(&self) -> Format {
        self.format
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        self.qweight.read_rows(rows, bytes)
    }

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        self.group_scales.as_ref().ok_or(io::ErrorKind::NotFound)?.read_rows(rows, bytes)
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        let read = || match self.format {
            Format::Nvfp4 => {
                self.scales.scale().map(|scale| vec![if self.divides { 1.0 / scale } else { scale }])
            }
            Format::Fp8Rows if self.scales.len() == 1 => Ok(self.scales.elements()?.repeat(self.shape.0)),
            Format::Fp8Rows | Format::Fp8Blocks => self.scales.elements(),
        };
        read().map_err(io::Error::other)
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        if !self.quantizes_activations || self.format != Format::Nvfp4 {
            return Ok(self.quantizes_activations.then_some(1.0));
        }
        let scale = self.input_scale.as_ref().map(Entry::scale).transpose().map_err(io::Error::other)?;
        Ok(scale.map(|scale| if self.divides { scale } else { 1.0 / scale }))
    }
}

//! An FP8 or FP4 segment. One copy of its weights and scales serves all kernels, so their layouts are those that
//! cuBLASLt wants.

use candle_core::{Result, bail};

use super::{Native, Piece, read_pieces, scratch};
use crate::abi::QuantWeight;
use crate::cuda::Cuda;
use crate::cuda::upload::{Load, Resident};
use crate::quant::scale_at;
use crate::{ActQuant, FP4_GROUP, Format, Quantized, SCALE_BLOCK, Shard};

pub struct QuantLinear {
    pub layout: QuantWeight,
    pub format: Format,
    pub shape: (usize, usize),
    /// The scale of a whole NVFP4 weight.
    pub global_scale: f32,
    /// If its activations may be quantized too: by which kernel, and how.
    pub native: Option<(Native, ActQuant)>,
    _memory: Vec<Resident>,
}

fn quantized(part: Shard<'_>) -> Result<&dyn Quantized> {
    match part {
        Shard::Quantized(source) => Ok(source),
        Shard::Dense(_) => bail!("a segment has one format"),
    }
}

impl QuantLinear {
    /// `source` is one of the pieces' parts. If `aligned`, the result's rows begin at multiples of 16 bytes.
    pub(super) fn new(
        cuda: &Cuda,
        source: &dyn Quantized,
        pieces: &[Piece],
        shape: (usize, usize),
        aligned: bool,
    ) -> Result<Self> {
        let (format, (outputs, inputs)) = (source.format(), shape);
        let row_bytes = format.qweight_bytes(inputs);
        if !row_bytes.is_multiple_of(16) {
            let multiple = if format == Format::Nvfp4 { 32 } else { 16 };
            bail!(
                "on a GPU, {} needs a multiple of {multiple} inputs, not {inputs}. Pass --device cpu",
                format.name()
            );
        }
        if inputs > cuda.capacity.quantized_inputs {
            bail!("the plan has no room for a quantized weight of {inputs} inputs");
        }
        let load = Load { rows: outputs, row_bytes, on_host: pieces[0].on_host };
        let qweight = cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| {
            read_pieces(pieces, rows, bytes, |part, rows, bytes| {
                Ok(quantized(part)?.read_qweight(rows, bytes)?)
            })
        })?;
        let group_scales =
            (format == Format::Nvfp4).then(|| upload_group_scales(cuda, pieces, shape)).transpose()?;

        // Rows of blocks are padded to a multiple of 4.
        let (blocks, mut scales) = (inputs.div_ceil(SCALE_BLOCK), Vec::new());
        let scale_stride = if format == Format::Fp8Blocks { blocks.next_multiple_of(4) } else { 0 };
        for piece in pieces {
            let source = quantized(piece.part)?;
            let own = source.scales()?;
            for row in piece.rows.clone().step_by(if scale_stride > 0 { SCALE_BLOCK } else { 1 }) {
                let at = |block: usize| scale_at(source, &own, row, block.min(blocks - 1) * SCALE_BLOCK);
                scales.extend((0..scale_stride.max(1)).map(at));
            }
        }
        let load = Load { rows: scales.len(), row_bytes: 4, on_host: false };
        let on_device = cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| {
            bytes.copy_from_slice(bytemuck::cast_slice(&scales[rows]));
            Ok(())
        })?;

        // On sm_103, cuBLASLt before CUDA 13.2 gets other NVFP4 shapes wrong.
        let multiple = if cuda.gpu.card.capability == 103 { 64 } else { 16 };
        let fits = aligned && outputs.is_multiple_of(multiple) && scratch::takes_width(inputs);
        let act_quant =
            source.activation_scale()?.filter(|_| fits).map(|global_scale| ActQuant { format, global_scale });
        let layout = QuantWeight {
            qweight: qweight.address,
            group_scales: group_scales.as_ref().map_or(0, |scales| scales.address),
            scales: on_device.address,
            scale_stride: scale_stride as i32,
            outputs: outputs as i32,
            chunks: row_bytes as i32 / 16,
            unused: 0,
        };
        let (native, _memory) = (
            cuda.capacity.paths.native(format).zip(act_quant),
            [qweight, on_device].into_iter().chain(group_scales).collect(),
        );
        Ok(Self { layout, format, shape, global_scale: scales[0], native, _memory })
    }
}

/// In the tiles that `quant.cuh` describes, padded with zeros.
fn upload_group_scales(cuda: &Cuda, pieces: &[Piece], (outputs, inputs): (usize, usize)) -> Result<Resident> {
    let groups = inputs / FP4_GROUP;
    let row_bytes = SCALE_BLOCK * groups.next_multiple_of(4);
    let load = Load { rows: outputs.div_ceil(SCALE_BLOCK), row_bytes, on_host: false };
    cuda.uploader.upload(&cuda.gpu, load, |bands, bytes| {
        let rows = bands.start * SCALE_BLOCK..outputs.min(bands.end * SCALE_BLOCK);
        let mut plain = vec![0; rows.len() * groups];
        read_pieces(pieces, rows, &mut plain, |part, rows, bytes| {
            Ok(quantized(part)?.read_group_scales(rows, bytes)?)
        })?;
        bytes.fill(0);
        for (row, scales) in plain.chunks_exact(groups).enumerate() {
            let within = row / SCALE_BLOCK * row_bytes + row % 32 * 16 + row % SCALE_BLOCK / 32 * 4;
            for (tile, four) in scales.chunks(4).enumerate() {
                bytes[within + 512 * tile..][..four.len()].copy_from_slice(four);
            }
        }
        Ok(())
    })
}

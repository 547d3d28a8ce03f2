//! A quantized segment. One copy of its weights and scales serves all kernels, so FP8's and FP4's layouts are those that
//! cuBLASLt wants.

use candle_core::{Result, bail};

use super::pieces::{BandedScales, Piece, float_scales, read_codes, read_pieces, row_bytes};
use super::{Native, scratch};
use crate::abi::QuantWeight;
use crate::cuda::Cuda;
use crate::cuda::upload::{Load, Resident, address_of};
use crate::plan::skinny::Code;
use crate::{ActQuant, FP4_GROUP, Format, Quantized, SCALE_BLOCK};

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
        let row_bytes = row_bytes(Some(format), inputs)?;
        if inputs > cuda.capacity.quantized_inputs {
            bail!("the plan has no room for a quantized weight of {inputs} inputs");
        }
        let load = Load { rows: outputs, row_bytes, on_host: pieces[0].on_host };
        let qweight =
            cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| read_codes(cuda, pieces, rows, bytes))?;
        // Rows of blocks are padded to a multiple of 4.
        let scale_stride =
            if format == Format::Fp8Blocks { inputs.div_ceil(SCALE_BLOCK).next_multiple_of(4) } else { 0 };
        let banded = match format {
            Format::Int(int) => BandedScales::of_integers(cuda, int, pieces, shape)?,
            _ => BandedScales {
                row_scales: float_scales(pieces, inputs, scale_stride)?,
                ..BandedScales::default()
            },
        };
        let (uploader, gpu) = (&cuda.uploader, &cuda.gpu);
        let memory = [
            match format {
                Format::Nvfp4 => Some(upload_group_scales(cuda, pieces, shape)?),
                _ => uploader.upload_all(gpu, &banded.group_scales)?,
            },
            uploader.upload_all(gpu, &banded.zero_points)?,
            uploader.upload_all(gpu, &banded.row_scales)?,
            uploader.upload_all(gpu, &source.input_order()?.unwrap_or_default())?,
        ];

        // On sm_103, cuBLASLt before CUDA 13.2 gets other NVFP4 shapes wrong.
        let multiple = if cuda.gpu.card.capability == 103 { 64 } else { 16 };
        let fits = aligned && outputs.is_multiple_of(multiple) && scratch::takes_width(inputs);
        let act_quant =
            source.activation_scale()?.filter(|_| fits).map(|global_scale| ActQuant { format, global_scale });
        let [group_scales, zero_points, scales, input_order] = memory.each_ref().map(address_of);
        let layout = QuantWeight {
            qweight: qweight.address,
            group_scales,
            zero_points,
            scales,
            input_order,
            scale_stride: scale_stride as i32,
            outputs: outputs as i32,
            chunks: row_bytes as i32 / 16,
            group_shift: banded.group_shift as i32,
            groups: banded.groups as i32,
            code: Code::of(Some(format)) as i32,
        };
        Ok(Self {
            layout,
            format,
            shape,
            global_scale: banded.row_scales.first().copied().unwrap_or(1.0),
            native: cuda.capacity.paths.native(format).zip(act_quant),
            _memory: memory.into_iter().flatten().chain([qweight]).collect(),
        })
    }
}

/// Uploads NVFP4's group scales in the tiles that `quant.cuh` describes, padded with zeros.
fn upload_group_scales(cuda: &Cuda, pieces: &[Piece], (outputs, inputs): (usize, usize)) -> Result<Resident> {
    let groups = inputs / FP4_GROUP;
    let row_bytes = SCALE_BLOCK * groups.next_multiple_of(4);
    let load = Load { rows: outputs.div_ceil(SCALE_BLOCK), row_bytes, on_host: false };
    cuda.uploader.upload(&cuda.gpu, load, |bands, bytes| {
        let rows = bands.start * SCALE_BLOCK..outputs.min(bands.end * SCALE_BLOCK);
        let mut plain = vec![0; rows.len() * groups];
        read_pieces(pieces, rows, &mut plain, |part, rows, bytes| {
            Ok(part.quantized()?.read_group_scales(rows, bytes)?)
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

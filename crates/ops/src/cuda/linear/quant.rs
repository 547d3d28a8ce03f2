//! An FP8 or FP4 segment, and the GEMMs of `quant_gemm.cu`, which every card has. One copy of its codes and
//! scales serves all paths, so their layouts are those that cuBLASLt wants.

use candle_core::{Result, Tensor, bail};

use super::{GemmOut, Native, Path, Piece, cublas, native, read_pieces};
use crate::abi::{DequantizeArgs, QuantGemmArgs, QuantWeight};
use crate::cuda::Cuda;
use crate::cuda::upload::{Load, Resident};
use crate::quant::scale_at;
use crate::{ActQuant, FP4_GROUP, Format, Quantized, SCALE_BLOCK, Shard};

/// The rows of each of the kernel's shapes.
pub const GEMV_ROWS: [usize; 4] = [8, 16, 32, 64];
const MAX_QUANT_GEMM_ROWS: usize = GEMV_ROWS[3];
/// Up to here, reading a weight once for every 64 rows costs less than dequantizing it in memory.
const MAX_REPEATED_ROWS: usize = 256;
const THREADS: usize = 256;
/// Of the shapes whose warps share `x`. A block of the others makes a quarter of these outputs.
const OUTPUTS_PER_BLOCK: usize = 128;
const SHARING_THREADS: usize = 128;

/// Shapes that keep `x` in shared memory take two turns of it.
pub fn shared_bytes(fp4: bool, rows: usize) -> usize {
    if rows <= 16 { 0 } else { 2 * rows * if fp4 { 512 } else { 256 } }
}

pub struct QuantLinear {
    pub layout: QuantWeight,
    pub format: Format,
    pub shape: (usize, usize),
    /// The scale of a whole NVFP4 weight.
    pub global_scale: f32,
    native: Option<(Native, ActQuant)>,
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
        let fits = aligned && outputs.is_multiple_of(multiple) && native::takes_width(inputs);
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

    /// How these many rows are multiplied, if in narrow arithmetic.
    pub fn native(&self, rows: usize) -> Option<(Native, ActQuant)> {
        self.native.filter(|_| rows > MAX_QUANT_GEMM_ROWS)
    }

    /// # Safety
    /// `x` has the target's rows and this segment's inputs. The target has room for its outputs, and if it is 16-bit,
    /// for rows up to a multiple of [`crate::plan::CUBLASLT_ROWS`].
    pub(super) unsafe fn multiply(&self, cuda: &Cuda, x: &Tensor, target: GemmOut) -> Result<()> {
        let (rows, address, paths) = (target.rows as usize, cuda.input(x)?, cuda.capacity.paths);
        // SAFETY: by the caller's promise. Each group of rows is part of them.
        unsafe {
            if let Some((path, act_quant)) = self.native(rows).filter(|_| target.is_f32 == 0)
                && native::multiply(cuda, self, path, act_quant, x, target)?
            {
                return Ok(());
            }
            if paths.uses(Path::Dequantize) && (rows > MAX_REPEATED_ROWS || !paths.uses(Path::QuantizedGemm))
            {
                return self.upcast(cuda, address, target);
            }
            target.groups(MAX_QUANT_GEMM_ROWS).try_for_each(|(first, target)| {
                self.gemv(cuda, address + (2 * first * self.shape.1) as u64, target)
            })
        }
    }

    /// # Safety
    /// As for [`Self::multiply`].
    unsafe fn gemv(&self, cuda: &Cuda, x: u64, target: GemmOut) -> Result<()> {
        let (rows, outputs) = (target.rows as usize, self.shape.0);
        let form = GEMV_ROWS.partition_point(|&max| max < rows);
        let kernel = &cuda.kernels.quant_gemm[usize::from(self.format == Format::Nvfp4)][form];
        // Two blocks for each multiprocessor, as long as each has a few turns.
        let (blocks, scratch) = (outputs.div_ceil(OUTPUTS_PER_BLOCK), cuda.scratch()?);
        let max_splits =
            (self.layout.chunks as usize / 32).min(scratch.wide.tensor.elem_count() / (4 * rows * outputs));
        let splits = (2 * cuda.gpu.card.multiprocessors / blocks).min(max_splits).max(1);
        let args = QuantGemmArgs {
            weight: self.layout,
            target,
            x,
            partials: scratch.wide.address,
            splits: splits as i32,
        };
        // SAFETY: by the caller's promise, and the scratch has room for the partial sums.
        unsafe {
            if GEMV_ROWS[form] <= 16 {
                return kernel.launch([4 * blocks, 1, 1], THREADS, args);
            }
            kernel.launch([blocks, splits, 1], SHARING_THREADS, args)?;
            if splits > 1 {
                cuda.kernels.add_partials.launch([outputs.div_ceil(THREADS), rows, 1], THREADS, args)?;
            }
        }
        Ok(())
    }

    /// In slabs of about one size that fit the scratch.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    unsafe fn upcast(&self, cuda: &Cuda, x: u64, target: GemmOut) -> Result<()> {
        let ((outputs, inputs), wide) = (self.shape, &cuda.scratch()?.wide);
        let max = wide.tensor.elem_count() / (2 * inputs) / SCALE_BLOCK * SCALE_BLOCK;
        let slab = outputs.div_ceil(outputs.div_ceil(max)).next_multiple_of(SCALE_BLOCK);
        let alpha = if self.format == Format::Nvfp4 { self.global_scale } else { 1.0 };
        for first in (0..outputs).step_by(slab) {
            let (count, octets) = (slab.min(outputs - first), inputs / 8);
            let args = DequantizeArgs {
                weight: self.layout,
                out: wide.address,
                first_row: first as i32,
                octets: octets as i32,
            };
            // SAFETY: by the caller's promise, and the slab fits the scratch.
            unsafe {
                cuda.kernels.dequantize.launch([count, octets.div_ceil(THREADS), 1], THREADS, args)?;
                cublas::gemm(cuda, wide.address, (count, inputs), alpha, x, target.at(0, first))?;
            }
        }
        Ok(())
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

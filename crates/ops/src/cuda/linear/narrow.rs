//! An FP8 or FP4 segment, and the products of `narrow_linear.cu`, which every card has. One copy of its codes and
//! scales serves all paths, so their layouts are those that cuBLASLt wants.

use candle_core::{Result, Tensor, bail};

use super::{Native, Path, Piece, Target, cublas, native, read_pieces};
use crate::cuda::Cuda;
use crate::cuda::upload::{Load, Resident};
use crate::narrow::scale_at;
use crate::{FP4_GROUP, Format, Part, Quantised, Rounding, SCALE_BLOCK};

/// The rows of each of the kernel's shapes.
pub const FEW_ROWS: [usize; 4] = [8, 16, 32, 64];
const MOST_FEW_ROWS: usize = FEW_ROWS[3];
/// Up to here, reading a weight once for every 64 rows costs less than widening it in memory.
const MOST_REPEATED_ROWS: usize = 256;
const THREADS: usize = 256;
/// Of the shapes whose warps share `x`. A block of the others makes a quarter of these outputs.
const OUTPUTS_PER_BLOCK: usize = 128;
const SHARING_THREADS: usize = 128;

/// Shapes that keep `x` in shared memory take two turns of it.
pub fn shared_bytes(fp4: bool, rows: usize) -> usize {
    if rows <= 16 { 0 } else { 2 * rows * if fp4 { 512 } else { 256 } }
}

/// The twin of the kernels' `NarrowWeight`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Layout {
    pub codes: u64,
    pub group_scales: u64,
    pub scales: u64,
    scale_stride: i32,
    outputs: i32,
    chunks: i32,
    unused: i32,
}

pub struct Narrow {
    pub layout: Layout,
    pub format: Format,
    pub shape: (usize, usize),
    /// The scale of a whole NVFP4 weight.
    pub global_scale: f32,
    native: Option<(Native, Rounding)>,
    _memory: Vec<Resident>,
}

fn quantised(part: Part<'_>) -> Result<&dyn Quantised> {
    match part {
        Part::Quantised(source) => Ok(source),
        Part::Dense(_) => bail!("a segment has one format"),
    }
}

impl Narrow {
    /// `source` is one of the pieces' parts. If `aligned`, the result's rows begin at multiples of 16 bytes.
    pub(super) fn new(
        cuda: &Cuda,
        source: &dyn Quantised,
        pieces: &[Piece],
        shape: (usize, usize),
        aligned: bool,
    ) -> Result<Self> {
        let (format, (outputs, inputs)) = (source.format(), shape);
        let row_bytes = format.code_bytes(inputs);
        if !row_bytes.is_multiple_of(16) {
            let multiple = if format == Format::Nvfp4 { 32 } else { 16 };
            bail!(
                "on a GPU, {} needs a multiple of {multiple} inputs, not {inputs}. Pass --device cpu",
                format.name()
            );
        }
        if inputs > cuda.capacity.quantised_inputs {
            bail!("the plan has no room for a quantised weight of {inputs} inputs");
        }
        let load = Load { rows: outputs, row_bytes, on_host: pieces[0].on_host };
        let codes =
            cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| {
                read_pieces(pieces, rows, bytes, |part, rows, bytes| {
                    Ok(quantised(part)?.read_codes(rows, bytes)?)
                })
            })?;
        let group_scales =
            (format == Format::Nvfp4).then(|| upload_group_scales(cuda, pieces, shape)).transpose()?;

        // Rows of blocks are padded to a multiple of 4.
        let (blocks, mut scales) = (inputs.div_ceil(SCALE_BLOCK), Vec::new());
        let scale_stride = if format == Format::Fp8Blocks { blocks.next_multiple_of(4) } else { 0 };
        for piece in pieces {
            let source = quantised(piece.part)?;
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
        let rounding =
            source.activation_scale()?.filter(|_| fits).map(|global_scale| Rounding { format, global_scale });
        let layout = Layout {
            codes: codes.address,
            group_scales: group_scales.as_ref().map_or(0, |scales| scales.address),
            scales: on_device.address,
            scale_stride: scale_stride as i32,
            outputs: outputs as i32,
            chunks: row_bytes as i32 / 16,
            unused: 0,
        };
        let (native, _memory) = (
            cuda.capacity.paths.native(format).zip(rounding),
            [codes, on_device].into_iter().chain(group_scales).collect(),
        );
        Ok(Self { layout, format, shape, global_scale: scales[0], native, _memory })
    }

    /// How these many rows are multiplied, if in narrow arithmetic.
    pub fn native(&self, rows: usize) -> Option<(Native, Rounding)> {
        self.native.filter(|_| rows > MOST_FEW_ROWS)
    }

    /// # Safety
    /// `x` has the target's rows and this segment's inputs. The target has room for its outputs, and if it is 16-bit,
    /// for rows up to a multiple of [`crate::plan::CUBLASLT_ROWS`].
    pub(super) unsafe fn multiply(&self, cuda: &Cuda, x: &Tensor, target: Target) -> Result<()> {
        let (rows, address, paths) = (target.rows as usize, cuda.input(x)?, cuda.capacity.paths);
        // SAFETY: by the caller's promise. Each group of rows is part of them.
        unsafe {
            if let Some((path, rounding)) = self.native(rows).filter(|_| target.is_f32 == 0)
                && native::multiply(cuda, self, path, rounding, x, target)?
            {
                return Ok(());
            }
            if paths.uses(Path::Dequantize) && (rows > MOST_REPEATED_ROWS || !paths.uses(Path::QuantizedGemm))
            {
                return self.widened(cuda, address, target);
            }
            target.groups(MOST_FEW_ROWS).try_for_each(|(first, target)| {
                self.few_rows(cuda, address + (2 * first * self.shape.1) as u64, target)
            })
        }
    }

    /// # Safety
    /// As for [`Self::multiply`].
    unsafe fn few_rows(&self, cuda: &Cuda, x: u64, target: Target) -> Result<()> {
        #[repr(C)]
        #[derive(Clone, Copy)]
        struct Args {
            weight: Layout,
            target: Target,
            x: u64,
            partials: u64,
            splits: i32,
        }

        let (rows, outputs) = (target.rows as usize, self.shape.0);
        let form = FEW_ROWS.partition_point(|&most| most < rows);
        let kernel = &cuda.kernels.narrow_rows[usize::from(self.format == Format::Nvfp4)][form];
        // Two blocks for each multiprocessor, as long as each has a few turns.
        let (blocks, scratch) = (outputs.div_ceil(OUTPUTS_PER_BLOCK), cuda.scratch()?);
        let most_splits =
            (self.layout.chunks as usize / 32).min(scratch.wide.tensor.elem_count() / (4 * rows * outputs));
        let splits = (2 * cuda.gpu.card.multiprocessors / blocks).min(most_splits).max(1);
        let args =
            Args { weight: self.layout, target, x, partials: scratch.wide.address, splits: splits as i32 };
        // SAFETY: by the caller's promise, and the scratch has room for the partial sums.
        unsafe {
            if FEW_ROWS[form] <= 16 {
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
    unsafe fn widened(&self, cuda: &Cuda, x: u64, target: Target) -> Result<()> {
        #[repr(C)]
        struct Args {
            weight: Layout,
            out: u64,
            first_row: i32,
            octets: i32,
        }

        let ((outputs, inputs), wide) = (self.shape, &cuda.scratch()?.wide);
        let most = wide.tensor.elem_count() / (2 * inputs) / SCALE_BLOCK * SCALE_BLOCK;
        let slab = outputs.div_ceil(outputs.div_ceil(most)).next_multiple_of(SCALE_BLOCK);
        let alpha = if self.format == Format::Nvfp4 { self.global_scale } else { 1.0 };
        for first in (0..outputs).step_by(slab) {
            let (count, octets) = (slab.min(outputs - first), inputs / 8);
            let args = Args {
                weight: self.layout,
                out: wide.address,
                first_row: first as i32,
                octets: octets as i32,
            };
            // SAFETY: by the caller's promise, and the slab fits the scratch.
            unsafe {
                cuda.kernels.widen.launch([count, octets.div_ceil(THREADS), 1], THREADS, args)?;
                cublas::gemm(cuda, wide.address, (count, inputs), alpha, x, target.at(0, first))?;
            }
        }
        Ok(())
    }
}

/// In the tiles that `narrow.cuh` describes, padded with zeros.
fn upload_group_scales(cuda: &Cuda, pieces: &[Piece], (outputs, inputs): (usize, usize)) -> Result<Resident> {
    let groups = inputs / FP4_GROUP;
    let row_bytes = SCALE_BLOCK * groups.next_multiple_of(4);
    let load = Load { rows: outputs.div_ceil(SCALE_BLOCK), row_bytes, on_host: false };
    cuda.uploader.upload(&cuda.gpu, load, |bands, bytes| {
        let rows = bands.start * SCALE_BLOCK..outputs.min(bands.end * SCALE_BLOCK);
        let mut plain = vec![0; rows.len() * groups];
        read_pieces(pieces, rows, &mut plain, |part, rows, bytes| {
            Ok(quantised(part)?.read_group_scales(rows, bytes)?)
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

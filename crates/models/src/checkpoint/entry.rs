//! One tensor in a safetensors file.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use sconce_ops::{Precision, RowSource};

#[derive(Clone)]
pub struct Entry<'a> {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) shape: &'a [usize],
    pub(super) path: &'a Path,
    pub(super) file: &'a File,
    /// The offset of the tensor's data in the file.
    pub(super) start: u64,
}

impl fmt::Display for Entry<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} in {}", self.name, self.path.display())
    }
}

impl<'a> Entry<'a> {
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        self.shape
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    fn bytes(&self) -> usize {
        self.len() * self.dtype.bitsize() / 8
    }

    /// One of the `count` tensors that are stacked in it. It stays whole if it has no such dimension.
    pub fn unstacked(self, index: usize, count: usize) -> Self {
        match self.shape.split_first() {
            Some((&first, shape)) if first == count => {
                Self { start: self.start + (self.bytes() / count * index) as u64, shape, ..self }
            }
            _ => self,
        }
    }

    pub fn typed(self, dtype: Dtype) -> Result<Self> {
        ensure!(self.dtype == dtype, "{self} is stored as {:?}, where {dtype:?} is expected", self.dtype);
        Ok(self)
    }

    /// Reads the whole tensor as elements of `T`, without checking its type.
    pub fn read_all<T: bytemuck::Pod>(&self) -> std::io::Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.bytes() / size_of::<T>()];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut all), self.start).map(|()| all)
    }

    pub fn shaped(self, shape: &[usize]) -> Result<Self> {
        let stored = self.shape();
        ensure!(
            stored == shape,
            "{self} has shape {stored:?}, but config.json implies {shape:?}. Check that it belongs to these weights"
        );
        Ok(self)
    }

    /// A row runs along the last dimension.
    pub fn read_rows(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        self.file.read_exact_at(bytes, self.start + (rows.start * self.row_bytes()) as u64)
    }

    /// Reads a part of each row. `columns` counts bytes, not elements.
    pub fn read_columns(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        bytes: &mut [u8],
    ) -> std::io::Result<()> {
        if columns.len() == self.row_bytes() {
            return self.read_rows(rows, bytes);
        }
        rows.zip(bytes.chunks_exact_mut(columns.len())).try_for_each(|(row, own)| {
            self.file.read_exact_at(own, self.start + (row * self.row_bytes() + columns.start) as u64)
        })
    }

    fn row_bytes(&self) -> usize {
        super::as_rows(self.shape()).1 * self.dtype().bitsize() / 8
    }

    /// Whether it has the other's type, shape and bytes.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        const PIECE: usize = 1 << 20;
        if (self.dtype(), self.shape()) != (other.dtype(), other.shape()) {
            return Ok(false);
        }
        let (length, mut pieces) = (self.bytes(), [Vec::new(), Vec::new()]);
        for start in (0..length).step_by(PIECE) {
            for (entry, piece) in [self, other].into_iter().zip(&mut pieces) {
                piece.resize(PIECE.min(length - start), 0);
                let at = entry.start + start as u64;
                entry.file.read_exact_at(piece, at).with_context(|| format!("cannot read {entry}"))?;
            }
            if pieces[0] != pieces[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn floats(self) -> Result<Floats<'a>> {
        let precision = match self.dtype() {
            Dtype::BF16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
            Dtype::F32 => Precision::F32,
            other => bail!(
                "{self} is stored as {other:?}, where BF16, F16 or F32 is expected. If the checkpoint is quantized, \
                 check that config.json has its quantization_config"
            ),
        };
        Ok(Floats { entry: self, precision })
    }

    pub fn elements(&self) -> Result<Vec<f32>> {
        let floats = self.clone().floats()?;
        Ok(floats.upcast(0..floats.shape().0)?.flatten_all()?.to_vec1()?)
    }

    pub fn check_scalar(&self) -> Result<()> {
        ensure!(self.len() == 1, "{self} has shape {:?}, but has to be one number", self.shape());
        Ok(())
    }

    /// Reads a single positive number, which is safe to divide by.
    pub fn scale(&self) -> Result<f32> {
        self.check_scalar()?;
        let scale = self.elements()?[0];
        ensure!(scale.is_normal() && scale > 0.0, "{self} is {scale}, but a scale has to be above 0");
        Ok(scale)
    }
}

pub struct Floats<'a> {
    entry: Entry<'a>,
    precision: Precision,
}

impl RowSource for Floats<'_> {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn shape(&self) -> (usize, usize) {
        super::as_rows(self.entry.shape())
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        self.entry.read_rows(rows, bytes)
    }

    fn read_columns(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        bytes: &mut [u8],
    ) -> std::io::Result<()> {
        self.entry.read_columns(rows, columns, bytes)
    }
}

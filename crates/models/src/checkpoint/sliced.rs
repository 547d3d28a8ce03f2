//! One rank's rows and columns of a stored weight.

use std::io;
use std::ops::Range;

use sconce_ops::{Format, IntFormat, Precision, Quantized, RowSource, SCALE_BLOCK, cut_columns};

pub struct Sliced<T> {
    pub stored: T,
    pub rows: Vec<Range<usize>>,
    pub columns: Range<usize>,
}

/// Ranks may split a weight of this format only at multiples of these: one for its rows, and one for its columns.
pub fn cut_multiples(format: Format) -> [usize; 2] {
    match format {
        Format::Fp8Rows => [1, 16],
        Format::Fp8Blocks => [SCALE_BLOCK; 2],
        // A GPU takes two groups at a time.
        Format::Nvfp4 => [1, 32],
        Format::Int(int) => [1, int.group_size.unwrap_or(IntFormat::MIN_GROUP)],
    }
}

impl<T> Sliced<T> {
    fn own_shape(&self) -> (usize, usize) {
        (self.rows.iter().map(Range::len).sum(), self.columns.len())
    }

    /// Maps `rows` of the slice to runs of stored rows, and calls `read` for each run with its share of `bytes`.
    fn by_runs(
        &self,
        rows: Range<usize>,
        mut bytes: &mut [u8],
        read: impl Fn(Range<usize>, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (width, mut first) = (bytes.len() / rows.len().max(1), 0);
        for run in &self.rows {
            let [start, end] =
                [rows.start, rows.end].map(|row| run.start + row.saturating_sub(first).min(run.len()));
            if let Some(own) = bytes.split_off_mut(..(end - start) * width).filter(|own| !own.is_empty()) {
                read(start..end, own)?;
            }
            first += run.len();
        }
        Ok(())
    }

    fn column_bytes(&self, bytes_of: impl Fn(usize) -> usize) -> Range<usize> {
        bytes_of(self.columns.start)..bytes_of(self.columns.end)
    }
}

impl RowSource for Sliced<Box<dyn RowSource + '_>> {
    fn precision(&self) -> Precision {
        self.stored.precision()
    }

    fn shape(&self) -> (usize, usize) {
        self.own_shape()
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let columns = self.column_bytes(|count| count * self.precision().bytes());
        self.by_runs(rows, bytes, |rows, bytes| self.stored.read_columns(rows, columns.clone(), bytes))
    }
}

/// Its cuts fall on [`cut_multiples`].
impl Quantized for Sliced<Box<dyn Quantized + '_>> {
    fn format(&self) -> Format {
        self.stored.format()
    }

    fn shape(&self) -> (usize, usize) {
        self.own_shape()
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let columns = self.column_bytes(|count| self.format().qweight_bytes(count));
        self.by_runs(rows, bytes, |rows, bytes| {
            self.stored.read_qweight_columns(rows, columns.clone(), bytes)
        })
    }

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let width = self.format().group_scale_bytes(self.stored.shape().1);
        let columns = match self.format() {
            Format::Int(IntFormat { group_size: None, .. }) => 0..width,
            format => self.column_bytes(|count| format.group_scale_bytes(count)),
        };
        self.by_runs(rows, bytes, |rows, bytes| {
            cut_columns((rows, columns.clone()), width, bytes, |rows, whole| {
                self.stored.read_group_scales(rows, whole)
            })
        })
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        let (all, rows) = (self.stored.scales()?, self.rows.iter().cloned());
        let blocks = |range: &Range<usize>| range.start / SCALE_BLOCK..range.end.div_ceil(SCALE_BLOCK);
        Ok(match self.format() {
            Format::Fp8Rows => rows.flatten().map(|row| all[row]).collect(),
            Format::Fp8Blocks => {
                let across = self.stored.shape().1.div_ceil(SCALE_BLOCK);
                let own = |down: usize| &all[down * across..][blocks(&self.columns)];
                rows.flat_map(|run| blocks(&run)).flat_map(own).copied().collect()
            }
            Format::Nvfp4 | Format::Int(_) => all,
        })
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        self.stored.activation_scale()
    }

    fn input_order(&self) -> io::Result<Option<Vec<u32>>> {
        match self.stored.input_order()? {
            Some(_) if self.columns.len() < self.stored.shape().1 => Err(io::Error::other(
                "its g_idx reorders its inputs, though the quantization config does not say so. Correct that config, \
                 or serve it without --tensor-parallel-size",
            )),
            order => Ok(order),
        }
    }
}

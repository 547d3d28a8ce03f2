//! A weight whose elements are stored in another order than its GEMM wants.

use std::ops::Range;
use std::sync::Arc;

use sconce_ops::{Precision, RowSource};

use super::WholeTensor;

/// How many rows are copied together, so that reading down the columns uses whole cache lines.
const ROWS_AT_ONCE: usize = 32;

/// How to get a weight from the stored tensor. The default changes nothing.
#[derive(Clone, Default)]
pub struct Arrangement {
    pub is_transposed: bool,
    /// For each row, the one that it comes from.
    pub row_order: Option<Arc<[usize]>>,
    /// How many columns of zeros follow the stored ones.
    pub zero_columns: usize,
}

impl Arrangement {
    pub fn apply<'a>(self, stored: Box<dyn RowSource + 'a>) -> Box<dyn RowSource + 'a> {
        match self {
            Self { is_transposed: false, row_order: None, zero_columns: 0 } => stored,
            arrangement => Box::new(Arranged { stored, arrangement, whole: WholeTensor::default() }),
        }
    }
}

struct Arranged<'a> {
    stored: Box<dyn RowSource + 'a>,
    arrangement: Arrangement,
    whole: WholeTensor<u8>,
}

impl Arranged<'_> {
    fn read_stored(&self) -> std::io::Result<Vec<u8>> {
        let (rows, columns) = self.stored.shape();
        let mut bytes = vec![0; rows * columns * self.precision().bytes()];
        self.stored.read(0..rows, &mut bytes)?;
        Ok(bytes)
    }

    /// Copies `rows` of the arranged weight from the `whole` stored tensor to `bytes`. An element has `N` bytes.
    fn gather<const N: usize>(&self, whole: &[u8], rows: Range<usize>, bytes: &mut [u8]) {
        let Arrangement { is_transposed, row_order, zero_columns } = &self.arrangement;
        let width = self.shape().1;
        let (whole, stored_width) = (whole.as_chunks::<N>().0, self.stored.shape().1);
        let (row_stride, column_stride) = if *is_transposed { (1, stored_width) } else { (stored_width, 1) };
        let starts =
            Vec::from_iter(rows.map(|row| row_stride * row_order.as_ref().map_or(row, |order| order[row])));
        bytes.fill(0);
        let targets = bytes.as_chunks_mut::<N>().0.chunks_mut(ROWS_AT_ONCE * width);
        for (starts, target) in starts.chunks(ROWS_AT_ONCE).zip(targets) {
            for column in 0..width - zero_columns {
                for (row, start) in starts.iter().enumerate() {
                    target[row * width + column] = whole[start + column * column_stride];
                }
            }
        }
    }
}

impl RowSource for Arranged<'_> {
    fn precision(&self) -> Precision {
        self.stored.precision()
    }

    fn shape(&self) -> (usize, usize) {
        let (rows, columns) = self.stored.shape();
        let (rows, columns) = if self.arrangement.is_transposed { (columns, rows) } else { (rows, columns) };
        (rows, columns + self.arrangement.zero_columns)
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        let whole = self.whole.get(rows.len(), self.shape().0, || self.read_stored())?;
        match self.precision() {
            Precision::F32 => self.gather::<4>(&whole, rows, bytes),
            Precision::Bf16 | Precision::F16 => self.gather::<2>(&whole, rows, bytes),
            Precision::Fp8 => self.gather::<1>(&whole, rows, bytes),
        }
        Ok(())
    }
}

//! A weight whose elements are stored in another order than its GEMM wants.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use sconce_ops::{Precision, RowSource};

/// That are copied together, so that reading down the columns uses whole cache lines.
const ROWS_AT_ONCE: usize = 32;

/// By default, a weight is as it is stored.
#[derive(Clone, Default)]
pub struct Arrangement {
    pub is_transposed: bool,
    /// For each row, the one that it comes from.
    pub row_order: Option<Arc<[usize]>>,
    /// They follow the others.
    pub zero_columns: usize,
}

impl Arrangement {
    pub fn apply<'a>(self, stored: Box<dyn RowSource + 'a>) -> Box<dyn RowSource + 'a> {
        match self {
            Self { is_transposed: false, row_order: None, zero_columns: 0 } => stored,
            arrangement => Box::new(Arranged { stored, arrangement, held: Mutex::default() }),
        }
    }
}

struct Arranged<'a> {
    stored: Box<dyn RowSource + 'a>,
    arrangement: Arrangement,
    /// All of the stored weight, until each row has been read, and how many have.
    held: Mutex<Option<(Arc<Vec<u8>>, usize)>>,
}

impl Arranged<'_> {
    fn whole(&self, rows_read: usize) -> std::io::Result<Arc<Vec<u8>>> {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let (whole, done) = match held.take() {
            Some(held) => held,
            None => {
                let (rows, columns) = self.stored.shape();
                let mut bytes = vec![0; rows * columns * self.precision().bytes()];
                self.stored.read(0..rows, &mut bytes)?;
                (Arc::new(bytes), 0)
            }
        };
        *held = Some((whole.clone(), done + rows_read)).filter(|held| held.1 < self.shape().0);
        Ok(whole)
    }

    /// Of elements of `N` bytes.
    fn gather<const N: usize>(&self, whole: &[u8], rows: Range<usize>, bytes: &mut [u8]) {
        let (Arrangement { is_transposed, row_order, zero_columns }, width) =
            (&self.arrangement, self.shape().1);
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
        let whole = self.whole(rows.len())?;
        match self.precision() {
            Precision::F32 => self.gather::<4>(&whole, rows, bytes),
            Precision::Bf16 | Precision::F16 => self.gather::<2>(&whole, rows, bytes),
            Precision::Fp8 => self.gather::<1>(&whole, rows, bytes),
        }
        Ok(())
    }
}

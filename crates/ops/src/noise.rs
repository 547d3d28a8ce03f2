//! Random weights of any size, to measure speed and memory without a download.

use std::ops::Range;
use std::sync::Arc;

use crate::{Precision, RowSource};

/// A prime, so that rows of any length begin at different places in it.
const PERIOD: usize = 65_521;

#[derive(Clone)]
pub struct Noise {
    precision: Precision,
    shape: (usize, usize),
    /// The matrix is this, repeated: drawing billions of numbers would take longer than reading them.
    period: Arc<[u8]>,
}

impl Noise {
    pub fn new(precision: Precision) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let numbers: Vec<f32> = (0..PERIOD).map(|_| (rng.f32() - 0.5) / 16.0).collect();
        let mut period = vec![0; PERIOD * precision.bytes()];
        precision.encode(numbers, &mut period);
        Self { precision, shape: (0, 0), period: period.into() }
    }

    pub fn shaped(&self, shape: (usize, usize)) -> Self {
        Self { shape, ..self.clone() }
    }
}

impl RowSource for Noise {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        let (end, beginning) =
            self.period.split_at(rows.start * self.shape.1 % PERIOD * self.precision.bytes());
        for chunk in bytes.chunks_mut(self.period.len()) {
            let (first, second) = chunk.split_at_mut(beginning.len().min(chunk.len()));
            first.copy_from_slice(&beginning[..first.len()]);
            second.copy_from_slice(&end[..second.len()]);
        }
        Ok(())
    }
}

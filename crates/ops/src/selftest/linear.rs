//! A case for weights that are not quantized.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{Case, TestLimits, TestRun};
use crate::{Precision, RowSource, Shard};

pub(super) struct Stored {
    pub precision: Precision,
    pub width: usize,
    pub elements: Vec<f32>,
}

impl RowSource for Stored {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn shape(&self) -> (usize, usize) {
        (self.elements.len() / self.width, self.width)
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        self.precision.encode(self.elements[rows.start * self.width..].iter().copied(), bytes);
        Ok(())
    }
}

/// A weight of two parts: its GEMMs, with a bias where the rows are even, and its use as an embedding.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub stored: [Precision; 2],
    pub outputs: [usize; 2],
    pub inputs: usize,
    pub offloaded_rows: usize,
    pub rows: &'static [usize],
}

impl Case for Linear {
    fn name(&self) -> String {
        format!("linear and embedding, {:?} rows", self.rows)
    }

    fn limits(&self) -> TestLimits {
        TestLimits { rows: self.rows.iter().copied().fold(3, usize::max), ..TestLimits::MIN }
    }

    /// The error of adding in another order grows with the root of the number of terms.
    fn limit(&self) -> f32 {
        1e-5 * (self.inputs as f32 / 1024.0).sqrt().max(1.0)
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        // So that sums stay of one size.
        let spread = (100.0 / self.inputs as f32).sqrt().min(1.0);
        let [first, second] = [0, 1].map(|part| -> Result<Stored> {
            let elements = test.random(&[self.outputs[part] * self.inputs], spread)?.to_vec1()?;
            Ok(Stored { precision: self.stored[part], width: self.inputs, elements })
        });
        let parts = [Shard::Dense(&first?), Shard::Dense(&second?)];
        let matrix = test.backend.linear_weight(&parts, self.offloaded_rows)?;
        let total = self.outputs[0] + self.outputs[1];
        let bias = test.random_vector(total)?;
        for &rows in self.rows {
            let x = test.random_activations(&[rows, self.inputs], 1.0)?;
            test.keep(&matrix.linear(&x, rows.is_multiple_of(2).then_some(&bias))?)?;
            if rows <= 32 {
                test.keep(&matrix.logits(&x)?)?;
            }
        }
        let ids = Tensor::new(&[total as u32 - 1, 0, self.outputs[0] as u32], test.backend.device())?;
        [0, 5].into_iter().try_for_each(|first_id| test.keep(&matrix.embedding(&ids, first_id, 1.5)?))
    }
}

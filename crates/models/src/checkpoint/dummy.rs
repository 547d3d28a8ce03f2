//! Random weights, to measure speed and memory without a download.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16};
use sconce_ops::{Precision, RowSource};

use super::TensorStore;

/// A prime, so that rows of any length begin at different places in it.
const NOISE_LEN: usize = 65_521;

pub struct Dummy {
    precision: Precision,
    /// Every tensor is this, repeated: drawing billions of numbers would take longer than reading them.
    noise: Vec<u8>,
}

impl Dummy {
    pub fn new(precision: Precision) -> Self {
        let (mut rng, mut noise) = (fastrand::Rng::with_seed(0), Vec::new());
        for value in (0..NOISE_LEN).map(|_| (rng.f32() - 0.5) / 16.0) {
            match precision {
                Precision::Bf16 => noise.extend(bf16::from_f32(value).to_le_bytes()),
                Precision::F16 => noise.extend(f16::from_f32(value).to_le_bytes()),
                Precision::F32 => noise.extend(value.to_le_bytes()),
            }
        }
        Self { precision, noise }
    }
}

impl TensorStore for Dummy {
    fn tensor(&self, _name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        Ok(Box::new(Noise { dummy: self, shape: super::as_rows(shape) }))
    }
}

struct Noise<'a> {
    dummy: &'a Dummy,
    shape: (usize, usize),
}

impl RowSource for Noise<'_> {
    fn precision(&self) -> Precision {
        self.dummy.precision
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        let noise = &self.dummy.noise;
        let (end, beginning) =
            noise.split_at(rows.start * self.shape.1 % NOISE_LEN * self.precision().bytes());
        for chunk in bytes.chunks_mut(noise.len()) {
            let (first, second) = chunk.split_at_mut(beginning.len().min(chunk.len()));
            first.copy_from_slice(&beginning[..first.len()]);
            second.copy_from_slice(&end[..second.len()]);
        }
        Ok(())
    }
}

//! Random weights, to measure speed and memory without a download.

use anyhow::Result;
use sconce_ops::{Noise, RowSource};

use super::TensorStore;

impl TensorStore for Noise {
    fn tensor(&self, _name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        Ok(Box::new(self.shaped(super::as_rows(shape))))
    }
}

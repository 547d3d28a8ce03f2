//! Random weights, to measure speed and memory without a download.

use anyhow::Result;
use sconce_ops::{DummyWeights, Quantized, QuantizedNoise, RowSource};

use super::TensorStore;
use crate::quantization::Setting;

impl TensorStore for DummyWeights {
    fn tensor(&self, _name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        Ok(Box::new(self.shaped(super::as_rows(shape))))
    }

    fn quantized(
        &self,
        _module: &str,
        shape: (usize, usize),
        setting: Option<Setting>,
    ) -> Result<Option<Box<dyn Quantized + '_>>> {
        Ok(setting.map(|setting| {
            Box::new(QuantizedNoise::new(setting.format, shape, setting.quantizes_activations)) as _
        }))
    }

    fn scale(&self, _name: &str) -> Result<Option<f32>> {
        Ok(None)
    }
}

//! Random weights, to measure speed and memory without a download.

use anyhow::Result;
use sconce_ops::{Noise, Quantised, QuantisedNoise, RowSource};

use super::TensorStore;
use crate::quantisation::Setting;

impl TensorStore for Noise {
    fn tensor(&self, _name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        Ok(Box::new(self.shaped(super::as_rows(shape))))
    }

    fn quantised(
        &self,
        _module: &str,
        shape: (usize, usize),
        setting: Option<Setting>,
    ) -> Result<Option<Box<dyn Quantised + '_>>> {
        Ok(setting.map(|setting| Box::new(QuantisedNoise::new(setting.format, shape, setting.rounds)) as _))
    }

    fn scale(&self, _name: &str) -> Result<Option<f32>> {
        Ok(None)
    }
}

//! The back end that overrides no operation, with a GEMM, a cache and a sampler that are as plain.

mod attention;
mod delta;
mod sampling;

use candle_core::{Result, Tensor};

use crate::host::HostRunner;
use crate::op::rms_norm;
use crate::{
    Activation, Backend, CacheShape, DeviceRunner, EncoderWorkspace, Footprint, LinearWeight, Shard,
};

pub struct Reference;

struct Dequantized(Tensor);

impl LinearWeight for Dequantized {
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation> {
        let product = x.tensor().matmul(&self.0.t()?)?;
        Ok(bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))?.into())
    }

    fn embedding(&self, ids: &Tensor, first_id: usize, scale: f32) -> Result<Activation> {
        let rows = self.0.dim(0)? as u32;
        let own = ids.to_vec1::<u32>()?.into_iter().map(|id| id.wrapping_sub(first_id as u32).min(rows));
        let table = self.0.pad_with_zeros(0, 0, 1)?;
        Ok((table.index_select(&Tensor::from_iter(own, ids.device())?, 0)? * f64::from(scale))?.into())
    }
}

impl Backend for Reference {
    fn encoder_workspace(&self, _encoder_workspace: EncoderWorkspace) -> Box<dyn Backend> {
        Box::new(Self)
    }

    fn linear_weight(&self, parts: &[Shard], _offloaded_rows: usize) -> Result<Box<dyn LinearWeight>> {
        let parts = parts.iter().map(|part| part.upcast()).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(Dequantized(Tensor::cat(&parts, 0)?)))
    }

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint> {
        Ok(Footprint {
            block_bytes: shape.layers * shape.page_bytes(),
            state_blocks: shape.delta.is_some().into(),
        })
    }

    fn device_runner(&self, shape: &CacheShape, _blocks: usize) -> Result<Box<dyn DeviceRunner>> {
        Ok(HostRunner::boxed(Self, Box::new(attention::SlotMap::new(shape.clone())), shape))
    }
}

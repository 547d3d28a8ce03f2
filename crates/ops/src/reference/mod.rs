//! Every operation in its plainest form: slow, and easy to check by eye.

mod attention;
mod delta;
mod sampling;

use candle_core::{D, DType, Device, Result, Tensor};

use crate::backend::interpolation_steps;
use crate::host::HostRunner;
use crate::{
    ActFn, Backend, CacheShape, DeviceRunner, EncoderWorkspace, Footprint, Gelu, LinearWeight, Norm, Rope,
    Rows, Shard,
};

pub struct Reference;

struct Dequantized(Tensor);

impl LinearWeight for Dequantized {
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Rows> {
        let product = x.matmul(&self.0.t()?)?;
        Ok(bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))?.into())
    }

    fn embedding(&self, ids: &Tensor, scale: f32) -> Result<Rows> {
        Ok((self.0.index_select(ids, 0)? * f64::from(scale))?.into())
    }
}

fn rms_norm(x: &Tensor, norm: Norm) -> Result<Tensor> {
    let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(norm.eps))?.sqrt()?;
    x.broadcast_div(&rms)?.broadcast_mul(norm.weight)
}

impl Backend for Reference {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn encoder_workspace(&self, _encoder_workspace: EncoderWorkspace) -> Box<dyn Backend> {
        Box::new(Self)
    }

    fn linear_weight(&self, parts: &[Shard], _offloaded_rows: usize) -> Result<Box<dyn LinearWeight>> {
        let parts = parts.iter().map(|part| part.upcast()).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(Dequantized(Tensor::cat(&parts, 0)?)))
    }

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint> {
        Ok(Footprint { block_bytes: shape.block_bytes(), state_blocks: shape.delta.is_some().into() })
    }

    fn device_runner(&self, shape: &CacheShape, _blocks: usize) -> Result<Box<dyn DeviceRunner>> {
        Ok(HostRunner::boxed(Self, Box::new(attention::SlotMap::new(shape.clone())), shape))
    }

    fn add_norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: Norm) -> Result<(Rows, Rows)> {
        let sum = residual.map_or(Ok(x.clone()), |residual| x + residual)?;
        Ok((rms_norm(&sum, norm)?.into(), sum.into()))
    }

    fn add_layer_norm(
        &self,
        x: &Tensor,
        residual: &Tensor,
        norm: Norm,
        bias: &Tensor,
    ) -> Result<(Rows, Rows)> {
        let sum = (x + residual)?;
        let centred = sum.broadcast_sub(&sum.mean_keepdim(1)?)?;
        Ok((rms_norm(&centred, norm)?.broadcast_add(bias)?.into(), sum.into()))
    }

    fn gelu(&self, x: Rows, form: Gelu) -> Result<Rows> {
        Ok(if form == Gelu::Tanh { x.gelu() } else { x.gelu_erf() }?.into())
    }

    fn interpolate(&self, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Rows> {
        let lines = Tensor::arange(0.0, table.dim(0)? as f32, self.device())?;
        let steps = interpolation_steps(table, grid)?;
        // Each line of the table counts by how near it is.
        let shares = |axis: usize| {
            let at = (positions.narrow(1, 1 + axis, 1)?.to_dtype(DType::F32)? * f64::from(steps[axis]))?;
            (1.0 - at.broadcast_sub(&lines)?.abs()?)?.relu()
        };
        let shares = shares(0)?.unsqueeze(2)?.broadcast_mul(&shares(1)?.unsqueeze(1)?)?;
        Ok(shares.flatten_from(1)?.matmul(&table.flatten_to(1)?)?.into())
    }

    fn gated_activation(&self, gate_up: &Tensor, activation: ActFn) -> Result<Rows> {
        let halves = gate_up.chunk(2, 1)?;
        let gate = match activation {
            ActFn::Silu => halves[0].silu()?,
            ActFn::GeluTanh => halves[0].gelu()?,
        };
        Ok((gate * &halves[1])?.into())
    }

    fn gate_heads(&self, x: &Tensor, projected: &Tensor, head_dim: usize) -> Result<Rows> {
        let (rows, width) = x.dims2()?;
        let gates = projected.narrow(1, 0, 2 * width)?.reshape((rows, (), 2, head_dim))?.narrow(2, 1, 1)?;
        Ok((x * candle_nn::ops::sigmoid(&gates.reshape((rows, width))?)?)?.into())
    }

    fn cos_sin(&self, rope: &Rope, positions: &Tensor) -> Result<Rows> {
        let frequencies = Tensor::new(rope.frequencies.as_slice(), self.device())?;
        let along = positions.index_select(&Tensor::new(rope.axes.as_slice(), self.device())?, 1)?;
        let angles = along.to_dtype(DType::F32)?.broadcast_mul(&frequencies)?;
        Ok((Tensor::cat(&[angles.cos()?, angles.sin()?], 1)? * f64::from(rope.magnitude))?
            .contiguous()?
            .into())
    }
}

//! Every operation in its plainest form: slow, and easy to check by eye.

mod attention;
mod sampling;

use candle_core::{D, DType, Device, Result, Tensor};

use crate::{
    Activation, Backend, CacheShape, KvCache, Matrix, Norm, PAGE_TOKENS, Pick, Picked, Report, Rope,
    RowSource, Scores, Unpickable,
};

pub struct Reference;

struct Widened(Tensor);

impl Matrix for Widened {
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let product = x.matmul(&self.0.t()?)?;
        bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))
    }

    fn gather(&self, ids: &Tensor) -> Result<Tensor> {
        self.0.index_select(ids, 0)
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

    fn matrix(&self, parts: &[&dyn RowSource]) -> Result<Box<dyn Matrix>> {
        let parts = parts.iter().map(|part| part.to_tensor(self.device())).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(Widened(Tensor::cat(&parts, 0)?)))
    }

    fn block_bytes(&self, shape: &CacheShape) -> usize {
        2 * shape.layers * shape.kv_heads * shape.head_dim * PAGE_TOKENS * shape.precision.bytes()
    }

    fn kv_cache(&self, shape: &CacheShape, _blocks: usize) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(attention::SlotMap::new(*shape)))
    }

    fn add_norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: Norm) -> Result<(Tensor, Tensor)> {
        let sum = residual.map_or(Ok(x.clone()), |residual| x + residual)?;
        Ok((rms_norm(&sum, norm)?, sum))
    }

    fn gated_activation(&self, gate_up: &Tensor, activation: Activation) -> Result<Tensor> {
        let halves = gate_up.chunk(2, 1)?;
        let gate = match activation {
            Activation::Silu => halves[0].silu()?,
            Activation::GeluTanh => halves[0].gelu()?,
        };
        gate * &halves[1]
    }

    fn rotations(&self, rope: &Rope, positions: &Tensor) -> Result<Tensor> {
        let frequencies = Tensor::new(rope.frequencies.as_slice(), self.device())?;
        let angles = positions.to_dtype(DType::F32)?.unsqueeze(1)?.broadcast_mul(&frequencies)?;
        (Tensor::cat(&[angles.cos()?, angles.sin()?], 1)? * f64::from(rope.magnitude))?.contiguous()
    }

    fn sample(
        &self,
        logits: &Tensor,
        picks: &[Pick],
    ) -> Result<Vec<std::result::Result<Picked, Unpickable>>> {
        let rows = logits.to_vec2::<f32>()?;
        Ok(picks.iter().map(|pick| sampling::sample(&rows[pick.row], pick)).collect())
    }

    fn score(&self, logits: &Tensor, tokens: &[u32], report: &Report) -> Result<Vec<Scores>> {
        let rows = logits.to_vec2::<f32>()?;
        Ok(rows.iter().zip(tokens).map(|(row, &token)| sampling::score(row, token, report)).collect())
    }
}

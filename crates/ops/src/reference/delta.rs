//! The delta net one token at a time, over states that are a map from their first block to tensors.

use std::collections::HashMap;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::sigmoid;

use super::rms_norm;
use crate::{DELTA_TAPS, DeltaShape, DeltaWeights, StateSpan};

#[derive(Clone)]
struct State {
    /// The latest inputs of the convolution, `[DELTA_TAPS - 1, channels]`.
    history: Tensor,
    /// `[value_heads, key_dim, value_dim]`
    memory: Tensor,
}

#[derive(Default)]
pub struct States {
    /// By layer and first block.
    layers: HashMap<(usize, u32), State>,
    carried: HashMap<u32, Tensor>,
}

impl States {
    pub fn shift(&mut self, runs: &[StateSpan], x: &Tensor) -> Result<Tensor> {
        let mut rows = Vec::new();
        for run in runs {
            let (zeros, first) = (x.get(0)?.zeros_like()?, rows.len());
            rows.push(run.source.map_or(zeros, |table| self.carried[&table[0]].clone()));
            for row in first..first + run.rows() - 1 {
                rows.push(x.get(row)?);
            }
            for &(end, table) in &run.writes {
                self.carried.insert(table[0], x.get(first + end - 1)?);
            }
        }
        Tensor::stack(&rows, 0)
    }

    pub fn gated_delta_rule(
        &mut self,
        shape: DeltaShape,
        layer: usize,
        runs: &[StateSpan],
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Tensor> {
        let zeros = State {
            history: Tensor::zeros((DELTA_TAPS - 1, shape.channels()), DType::F32, &Device::Cpu)?,
            memory: Tensor::zeros(
                (shape.value_heads, shape.key_dim, shape.value_dim),
                DType::F32,
                &Device::Cpu,
            )?,
        };
        let mut rows = Vec::new();
        for run in runs {
            let mut state = run.source.map_or(&zeros, |table| &self.layers[&(layer, table[0])]).clone();
            let first = rows.len();
            for &(end, table) in &run.writes {
                for row in rows.len()..first + end {
                    rows.push(token(shape, &mut state, &projected.get(row)?, weights)?);
                }
                self.layers.insert((layer, table[0]), state.clone());
            }
        }
        Tensor::stack(&rows, 0)
    }
}

fn token(shape: DeltaShape, state: &mut State, row: &Tensor, weights: DeltaWeights) -> Result<Tensor> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, .. } = shape;
    let (channels, key_width, value_width) = (shape.channels(), key_heads * key_dim, shape.value_width());
    let inputs = Tensor::cat(&[&state.history, &row.narrow(0, 0, channels)?.unsqueeze(0)?], 0)?;
    state.history = inputs.narrow(0, 1, DELTA_TAPS - 1)?;
    let mixed = (inputs * weights.conv_weight.reshape((DELTA_TAPS, channels))?)?.sum(0)?.silu()?;

    let key_head_of = Tensor::from_iter(
        (0..value_heads).map(|head| (head * key_heads / value_heads) as u32),
        &Device::Cpu,
    )?;
    let unit = |start: usize| {
        let heads = mixed.narrow(0, start, key_width)?.reshape((key_heads, 1, key_dim))?;
        heads
            .broadcast_div(&(heads.sqr()?.sum_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?
            .index_select(&key_head_of, 0)
    };
    let (query, key) = ((unit(0)? / (key_dim as f64).sqrt())?, unit(key_width)?);
    let value = mixed.narrow(0, 2 * key_width, value_width)?.reshape((value_heads, 1, value_dim))?;

    let scalars = |index: usize| row.narrow(0, channels + value_width + index * value_heads, value_heads);
    let beta = sigmoid(&scalars(0)?)?.reshape((value_heads, 1, 1))?;
    let softplus = ((scalars(1)? + weights.dt_bias)?.to_dtype(DType::F64)?.exp()? + 1.0)?.log()?;
    let decay = (weights.a_log.exp()? * softplus.to_dtype(DType::F32)?)?.neg()?.exp()?;

    let memory = state.memory.broadcast_mul(&decay.reshape((value_heads, 1, 1))?)?;
    let change = (value - key.matmul(&memory)?)?.broadcast_mul(&beta)?;
    state.memory = (memory + key.t()?.broadcast_mul(&change)?)?;
    rms_norm(&query.matmul(&state.memory)?, weights.norm)?.flatten_all()?
        * row.narrow(0, channels, value_width)?.silu()?
}

//! Attention one query at a time, over a cache that is a map from slots to tensors.

use std::collections::HashMap;

use candle_core::{D, Result, Tensor};

use super::delta::States;
use super::rms_norm;
use crate::host::{HostCache, HostKvLayer};
use crate::{CacheShape, DeltaShape, DeltaWeights, KvGroup, PAGE_TOKENS, QkNorm, StateSpan};

pub struct SlotMap {
    shape: CacheShape,
    /// Keys and values, each `[kv_heads, head_dim]`, by layer, block and slot.
    slots: HashMap<(usize, usize, usize), (Tensor, Tensor)>,
    states: States,
}

impl SlotMap {
    pub fn new(shape: CacheShape) -> Self {
        Self { shape, slots: HashMap::new(), states: States::default() }
    }
}

/// `heads` is `[rows, heads, head_dim]`.
fn rotate(heads: &Tensor, cos_sin: &Tensor) -> Result<Tensor> {
    let half = cos_sin.dim(1)? / 2;
    let (cos, sin) =
        (cos_sin.narrow(1, 0, half)?.unsqueeze(1)?, cos_sin.narrow(1, half, half)?.unsqueeze(1)?);
    let (a, b) = (heads.narrow(2, 0, half)?, heads.narrow(2, half, half)?);
    let mut parts = vec![
        (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?,
        (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?,
    ];
    if heads.dim(2)? > 2 * half {
        parts.push(heads.narrow(2, 2 * half, heads.dim(2)? - 2 * half)?);
    }
    Tensor::cat(&parts, 2)
}

impl HostCache for SlotMap {
    fn write(
        &mut self,
        kv_layer: HostKvLayer,
        qkv: &Tensor,
        norm: Option<QkNorm>,
        cos_sin: &Tensor,
    ) -> Result<Tensor> {
        let (KvGroup { heads, kv_heads, head_dim, .. }, precision) = (kv_layer.group, self.shape.precision);
        let all = qkv.reshape((qkv.dim(0)?, (), head_dim))?;
        let first_key = all.dim(1)? - 2 * kv_heads;
        let mut queries =
            all.narrow(1, 0, first_key)?.reshape((qkv.dim(0)?, heads, ()))?.narrow(2, 0, head_dim)?;
        let mut keys = all.narrow(1, first_key, kv_heads)?;
        if let Some(norm) = norm {
            (queries, keys) = (rms_norm(&queries, norm.query)?, rms_norm(&keys, norm.key)?);
        }
        let stored = |tensor: Tensor, scale: f32| {
            let elements = tensor.flatten_all()?.to_vec1::<f32>()?.into_iter();
            Tensor::from_iter(elements.map(|x| precision.round(x / scale) * scale), tensor.device())?
                .reshape(tensor.shape())
        };
        let keys = stored(rotate(&keys, cos_sin)?, kv_layer.scales[0])?;
        let values = stored(all.narrow(1, first_key + kv_heads, kv_heads)?, kv_layer.scales[1])?;
        for (row, (block, slot)) in kv_layer.slots().enumerate() {
            self.slots.insert((kv_layer.layer, block, slot), (keys.get(row)?, values.get(row)?));
        }
        rotate(&queries, cos_sin)?.flatten_from(1)?.contiguous()
    }

    fn attend(&self, kv_layer: HostKvLayer, queries: &Tensor, scale: f32) -> Result<Tensor> {
        let KvGroup { kv_heads, head_dim, window, causal, .. } = kv_layer.group;
        let mut rows = Vec::new();
        for span in kv_layer.spans {
            let earliest = |end: usize| end.saturating_sub(window.unwrap_or(end)).max(kv_layer.first_key);
            let (first, last) = (earliest(span.start + 1), span.start + span.rows);
            let slot = |at: usize| (kv_layer.layer, span.table[at / PAGE_TOKENS] as usize, at % PAGE_TOKENS);
            let (keys, values): (Vec<_>, Vec<_>) =
                (first..last).map(|at| self.slots[&slot(at)].clone()).unzip();
            let stacked = |tokens: &[Tensor]| Tensor::stack(tokens, 0)?.transpose(0, 1)?.contiguous();
            let (keys, values) = (stacked(&keys)?, stacked(&values)?);
            for end in span.start + 1..=last {
                let end = if causal { end } else { last };
                let seen =
                    |all: &Tensor| all.narrow(1, earliest(end) - first, end - earliest(end))?.contiguous();
                let (keys, values) = (seen(&keys)?, seen(&values)?);
                let query = queries.get(rows.len())?.reshape((kv_heads, (), head_dim))?;
                let scores = (query.matmul(&keys.t()?)? * f64::from(scale))?;
                let weights = candle_nn::ops::softmax(&scores, D::Minus1)?;
                rows.push(weights.matmul(&values)?.flatten_all()?);
            }
        }
        Tensor::stack(&rows, 0)
    }

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        runs: &[StateSpan],
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Tensor> {
        let shape = DeltaShape::checked(self.shape.delta, layer, projected, weights)?;
        self.states.gated_delta_rule(shape, layer, runs, projected, weights)
    }

    fn shift(&mut self, runs: &[StateSpan], x: &Tensor) -> Result<Tensor> {
        self.states.shift(runs, x)
    }
}

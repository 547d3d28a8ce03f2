//! Attention one query at a time, over a cache that is a map from slots to tensors.

use std::collections::HashMap;

use candle_core::{D, Result, Tensor};

use super::delta::States;
use super::rms_norm;
use crate::host::{HostCache, HostKvLayer};
use crate::{
    CacheShape, DeltaShape, DeltaWeights, KvGroup, Norm, PAGE_TOKENS, Projected, QkNorm, Softmax, StateSpan,
};

/// The layer with its first head, the block, and the place in it.
type Slot = ((usize, usize), usize, usize);

pub struct SlotMap {
    shape: CacheShape,
    /// Keys and values, each `[kv_heads, head_dim]`.
    slots: HashMap<Slot, (Tensor, Tensor)>,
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
        let first_key = all.dim(1)? - kv_layer.projected as usize * kv_heads;
        let mut queries =
            all.narrow(1, 0, first_key)?.reshape((qkv.dim(0)?, heads, ()))?.narrow(2, 0, head_dim)?;
        if let Some(norm) = norm {
            queries = rms_norm(&queries, norm.query)?;
        }
        let queries = rotate(&queries, cos_sin)?.flatten_from(1)?.contiguous()?;
        if kv_layer.projected == Projected::OnlyQueries {
            return Ok(queries);
        }
        let (mut keys, mut values) =
            (all.narrow(1, first_key, kv_heads)?, all.narrow(1, all.dim(1)? - kv_heads, kv_heads)?);
        if let Some(norm) = norm {
            keys = rms_norm(&keys, norm.key)?;
            if norm.norms_values {
                values = rms_norm(&values, Norm { weight: &norm.key.weight.ones_like()?, ..norm.key })?;
            }
        }
        let stored = |tensor: Tensor, scale: f32| {
            let elements = tensor.flatten_all()?.to_vec1::<f32>()?.into_iter();
            Tensor::from_iter(elements.map(|x| precision.round(x / scale) * scale), tensor.device())?
                .reshape(tensor.shape())
        };
        let keys = stored(rotate(&keys, cos_sin)?, kv_layer.scales[0])?;
        let values = stored(values, kv_layer.scales[1])?;
        for (row, (block, slot)) in kv_layer.slots().enumerate() {
            self.slots.insert(
                ((kv_layer.layer, kv_layer.first_head), block, slot),
                (keys.get(row)?, values.get(row)?),
            );
        }
        Ok(queries)
    }

    fn attend(&self, kv_layer: HostKvLayer, queries: &Tensor, softmax: Softmax) -> Result<Tensor> {
        let KvGroup { kv_heads, head_dim, .. } = kv_layer.group;
        let (mut rows, visible, place) =
            (Vec::new(), kv_layer.visible_keys(), (kv_layer.layer, kv_layer.first_head));
        for span in kv_layer.spans {
            let (first, last) = (visible[rows.len()].start, span.start + span.rows);
            let slot = |at: usize| (place, span.table[at / PAGE_TOKENS] as usize, at % PAGE_TOKENS);
            let (keys, values): (Vec<_>, Vec<_>) =
                (first..last).map(|at| self.slots[&slot(at)].clone()).unzip();
            let stacked = |tokens: &[Tensor]| Tensor::stack(tokens, 0)?.transpose(0, 1)?.contiguous();
            let (keys, values) = (stacked(&keys)?, stacked(&values)?);
            for own in &visible[rows.len()..][..span.rows] {
                let seen = |all: &Tensor| all.narrow(1, own.start - first, own.len())?.contiguous();
                let (keys, values) = (seen(&keys)?, seen(&values)?);
                let query = queries.get(rows.len())?.reshape((kv_heads, (), head_dim))?;
                let mut scores = (query.matmul(&keys.t()?)? * f64::from(softmax.scale))?;
                if let Some(sinks) = softmax.sinks {
                    scores = Tensor::cat(&[scores, sinks.reshape((kv_heads, (), 1))?], 2)?;
                }
                let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.narrow(2, 0, own.len())?;
                rows.push(weights.contiguous()?.matmul(&values)?.flatten_all()?);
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

//! A shape-only pass, which sizes a device's arena.
//!
//! An arena keeps slots by their width, each with room for the largest batch. So it needs, of each width, as many as
//! are ever alive at once. That number depends on no weight and no batch, and a few rows of zeros are enough to find it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use crate::{
    Activation, Backend, CacheShape, DeltaShape, DeltaWeights, DeviceRunner, EncoderWorkspace, Footprint,
    GemmInput, Inputs, KvCache, KvLayer, LinearWeight, Lora, LoraPart, LoraShape, Moe, MoeShape, PendingMoe,
    Precision, QkNorm, Shard, Softmax,
};

/// A limit on all of a trace's results together, since a config can claim any size. No real model comes near it.
const MAX_ELEMENTS: usize = 1 << 27;

#[derive(Clone, Copy, Default)]
struct Count {
    alive: usize,
    peak: usize,
}

/// Counts of activations, by their type and width.
type Counts = Arc<Mutex<HashMap<(DType, usize), Count>>>;

fn update(counts: &Counts, class: (DType, usize), change: impl FnOnce(&mut Count)) {
    change(counts.lock().unwrap_or_else(PoisonError::into_inner).entry(class).or_default());
}

struct Slot(Counts, (DType, usize));

impl Drop for Slot {
    fn drop(&mut self) {
        update(&self.0, self.1, |count| count.alive -= 1);
    }
}

/// A back end that computes nothing of use, and counts activations. An operation with a default body needs no
/// entry here.
#[derive(Clone)]
pub struct Trace {
    precision: Precision,
    counts: Counts,
    elements: Arc<AtomicUsize>,
}

impl Trace {
    pub fn new(precision: Precision) -> Self {
        Self { precision, counts: Counts::default(), elements: Arc::default() }
    }

    /// Zeros that take no memory.
    pub fn blank(shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        Tensor::zeros((), dtype, &Device::Cpu)?.broadcast_as(shape)
    }

    /// A weight with so many outputs and inputs.
    pub fn weight(&self, shape: (usize, usize)) -> Box<dyn LinearWeight> {
        Box::new(TracedWeight { trace: self.clone(), shape })
    }

    pub fn moe(&self, shape: MoeShape) -> Arc<dyn Moe> {
        Arc::new(TracedMoe { trace: self.clone(), shape })
    }

    /// Gives `network` a batch of these many rows.
    pub fn run<T>(
        &self,
        shape: &CacheShape,
        rows: usize,
        network: impl FnOnce(Inputs) -> Result<T>,
    ) -> Result<T> {
        let (ids, positions) = (Self::blank(rows, DType::U32)?, Self::blank((rows, 3), DType::U32)?);
        network(Inputs {
            cache: &mut TracedCache { trace: self, shape },
            tokens: ids.clone(),
            positions,
            adapters: ids.clone(),
            logits_indices: ids,
        })
    }

    /// What an arena needs for each row of its largest batch, to run all that has run here.
    pub fn row_bytes(&self) -> usize {
        let counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        counts.iter().map(|((dtype, width), count)| dtype.size_in_bytes() * width * count.peak).sum()
    }

    fn output(&self, (rows, width): (usize, usize), dtype: DType) -> Result<Activation> {
        if self.elements.fetch_add(width, Ordering::Relaxed).saturating_add(width) > MAX_ELEMENTS {
            bail!("config.json implies over {MAX_ELEMENTS} activations for one token, which is too large");
        }
        update(&self.counts, (dtype, width), |count| {
            count.alive += 1;
            count.peak = count.peak.max(count.alive);
        });
        Ok(Activation::in_slot(Self::blank((rows, width), dtype)?, Slot(self.counts.clone(), (dtype, width))))
    }

    fn rows_of(&self, rows: usize, width: usize) -> Result<Activation> {
        self.output((rows, width), self.precision.dtype())
    }
}

impl Backend for Trace {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn encoder_workspace(&self, _workspace: EncoderWorkspace) -> Box<dyn Backend> {
        Box::new(Self::new(self.precision))
    }

    fn linear_weight(&self, shards: &[Shard], _offloaded_rows: usize) -> Result<Box<dyn LinearWeight>> {
        let inputs = shards.first().map_or(0, |shard| shard.shape().1);
        Ok(self.weight((shards.iter().map(|shard| shard.shape().0).sum(), inputs)))
    }

    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>> {
        Ok(Arc::new(TracedLora { trace: self.clone(), shrunk: shape.parts.len() * shape.padded_rank() }))
    }

    fn footprint(&self, _shape: &CacheShape) -> Result<Footprint> {
        bail!("a trace has no cache")
    }

    fn device_runner(&self, _shape: &CacheShape, _blocks: usize) -> Result<Box<dyn DeviceRunner>> {
        bail!("a trace has no cache")
    }

    fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.elem_count() > MAX_ELEMENTS {
            bail!("the model has a tensor of {:?}", tensor.dims());
        }
        Tensor::zeros(tensor.shape(), tensor.dtype(), &Device::Cpu)
    }

    fn upload(&self, host: &Tensor) -> Result<Activation> {
        self.output(host.dims2()?, host.dtype())
    }

    fn all_reduce(&self, x: Activation) -> Result<Activation> {
        Ok(x)
    }

    fn all_gather(&self, x: &Activation, width: usize) -> Result<Activation> {
        let _by_rank = self.rows_of(x.rows(), width)?;
        self.rows_of(x.rows(), width)
    }

    fn overwrite(&self, _x: &mut Activation, _first: usize, _host: &Tensor) -> Result<()> {
        Ok(())
    }
}

struct TracedWeight {
    trace: Trace,
    shape: (usize, usize),
}

impl LinearWeight for TracedWeight {
    fn linear(&self, x: &Activation, _bias: Option<&Tensor>) -> Result<Activation> {
        if x.width() != self.shape.1 {
            bail!("linear: rows of {} do not fit a weight of {:?}", x.width(), self.shape);
        }
        self.trace.rows_of(x.rows(), self.shape.0)
    }

    /// Logits have memory of their own.
    fn logits(&self, x: &Activation) -> Result<Activation> {
        Ok(Trace::blank((x.rows(), self.shape.0), DType::F32)?.into())
    }

    fn embedding(&self, ids: &Tensor, _first_id: usize, _scale: f32) -> Result<Activation> {
        self.trace.rows_of(ids.dims1()?, self.shape.1)
    }
}

struct TracedLora {
    trace: Trace,
    /// The width between its two matrices.
    shrunk: usize,
}

impl Lora for TracedLora {
    fn load(&self, _slot: usize, _parts: &[Option<LoraPart>]) -> Result<()> {
        bail!("a trace has no weights")
    }

    fn add(&self, _: &dyn Backend, x: &Activation, y: Activation, _: &Tensor) -> Result<Activation> {
        self.trace.rows_of(x.rows(), self.shrunk).map(|_| y)
    }
}

struct TracedMoe {
    trace: Trace,
    shape: MoeShape,
}

impl Moe for TracedMoe {
    fn forward(
        self: Arc<Self>,
        backend: &dyn Backend,
        input: GemmInput,
        _: Option<&Activation>,
    ) -> Result<PendingMoe> {
        let x = input.compute(backend)?;
        let buffers = self.shape.workspace(self.trace.precision).into_iter();
        let workspace = buffers.map(|(dtype, width)| self.trace.output((x.rows(), width), dtype));
        let workspace = workspace.collect::<Result<Vec<_>>>()?;
        Ok(Box::new(move |prologue| {
            Ok(GemmInput { x: self.trace.rows_of(workspace[0].rows(), self.shape.hidden)?, prologue })
        }))
    }
}

struct TracedCache<'a> {
    trace: &'a Trace,
    shape: &'a CacheShape,
}

impl KvCache for TracedCache<'_> {
    fn write(
        &mut self,
        kv_layer: KvLayer,
        qkv: &Activation,
        _: Option<QkNorm>,
        _: &Activation,
    ) -> Result<Activation> {
        let group = &self.shape.groups[kv_layer.group];
        self.trace.rows_of(qkv.rows(), group.heads * group.head_dim)
    }

    fn attend(&self, _kv_layer: KvLayer, queries: &Activation, _: Softmax) -> Result<Activation> {
        self.trace.rows_of(queries.rows(), queries.width())
    }

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        projected: &Activation,
        weights: DeltaWeights,
    ) -> Result<Activation> {
        let delta = DeltaShape::checked(self.shape.delta, layer, projected.tensor(), weights)?;
        let _prepared = self.trace.rows_of(projected.rows(), delta.prepared_width())?;
        self.trace.rows_of(projected.rows(), delta.value_width())
    }

    fn shift(&mut self, x: &Activation) -> Result<Activation> {
        self.trace.rows_of(x.rows(), x.width())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ActFn;

    #[test]
    fn of_each_width_it_counts_the_most_that_are_alive_at_once() {
        let trace = Trace::new(Precision::Bf16);
        let (up, down) = (trace.weight((64, 8)), trace.weight((8, 32)));
        let mut x = trace.rows_of(2, 8).unwrap();
        for _ in 0..3 {
            let inner = trace.gated_activation(&up.linear(&x, None).unwrap(), ActFn::Silu).unwrap();
            x = down.linear(&inner, None).unwrap();
        }
        assert_eq!(trace.row_bytes(), 2 * (2 * 8 + 64 + 32));
        // A view keeps its slot.
        let _view = x.narrow(0..1).unwrap();
        drop(x);
        let _others = [trace.rows_of(2, 8), trace.rows_of(2, 8)];
        assert_eq!(trace.row_bytes(), 2 * (3 * 8 + 64 + 32));
    }
}

//! What a device has to offer to run a model.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};

use crate::lora::HostLora;
use crate::{
    ActFn, Activation, CacheShape, DeviceRunner, Footprint, Gelu, LinearWeight, LogitIds, Lora, LoraShape,
    Moe, MoeShards, Norm, PerLayerInputs, Pointwise, Precision, Rope, Shard, op,
};

/// The working memory of an encoder, which takes one sequence at a time.
#[derive(Clone, Copy, Debug)]
pub struct EncoderWorkspace {
    pub rows: usize,
    /// The bytes of activations for each row, from a [`crate::Trace`].
    pub row_bytes: usize,
}

/// One device's operations. Biases and the weights of norms are F32.
///
/// Each operation's default body is its reference in [`op`], which runs in candle on the host. So a new one works on
/// every device at once, and a tuned kernel only overrides it.
pub trait Backend: Send + Sync {
    /// Where this back end's tensors live.
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    /// The type of its activations.
    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// The same device, with working memory of its own.
    fn encoder_workspace(&self, workspace: EncoderWorkspace) -> Box<dyn Backend>;

    /// Merges `shards` into one weight, so that one GEMM serves several projections. A device with memory of its own
    /// leaves about the first `offloaded_rows` in the host's.
    fn linear_weight(&self, shards: &[Shard], offloaded_rows: usize) -> Result<Box<dyn LinearWeight>>;

    /// Room for adapters beside a linear weight. Its slots are empty.
    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>> {
        Ok(Arc::new(HostLora::new(shape)))
    }

    fn moe(&self, shards: &MoeShards) -> Result<Arc<dyn Moe>> {
        op::moe(self, shards)
    }

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint>;

    /// Makes a cache of these many blocks, and what runs steps over it.
    fn device_runner(&self, shape: &CacheShape, blocks: usize) -> Result<Box<dyn DeviceRunner>>;

    /// A tensor of this device on the host, in its own type. It waits for the device.
    fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.clone())
    }

    /// Makes an activation of a contiguous tensor on the host, which is F32 or has the activations' type.
    fn upload(&self, host: &Tensor) -> Result<Activation> {
        Ok(host.clone().into())
    }

    /// The same for F32 logits, of which a device has room for fewer rows.
    fn upload_logits(&self, host: &Tensor) -> Result<Activation> {
        self.upload(host)
    }

    fn download(&self, x: &Activation) -> Result<Tensor> {
        self.to_host(x.tensor())
    }

    /// Replaces the rows of `x` from `first` on. The tensor on the host has the activations' type.
    fn overwrite(&self, x: &mut Activation, first: usize, host: &Tensor) -> Result<()> {
        x.tensor().slice_set(host, 0, first)
    }

    /// Returns `norm(x + residual)` and `x + residual`.
    fn add_norm(
        &self,
        x: &Activation,
        residual: Option<&Activation>,
        norm: Norm,
    ) -> Result<(Activation, Activation)> {
        op::add_norm(self, x, residual, norm)
    }

    /// The same with a norm that first takes off the mean, and adds `bias` last.
    fn add_layer_norm(
        &self,
        x: &Activation,
        residual: &Activation,
        norm: Norm,
        bias: &Tensor,
    ) -> Result<(Activation, Activation)> {
        op::add_layer_norm(self, x, residual, norm, bias)
    }

    /// The result takes the memory of `x`, on a device with an arena.
    fn gelu(&self, x: Activation, form: Gelu) -> Result<Activation> {
        op::gelu(self, x, form)
    }

    /// Stretches an F32 `table` of `[side, side, width]` bilinearly over a grid of this height and width, corner to
    /// corner. Returns what lies at each of the `positions`.
    fn interpolate(&self, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Activation> {
        op::interpolate(self, table, grid, positions)
    }

    /// `act_fn(gate) · up`, where each row is `gate` followed by `up`.
    fn gated_activation(&self, gate_up: &Activation, act_fn: ActFn) -> Result<Activation> {
        op::gated_activation(self, gate_up, act_fn)
    }

    /// Attention's results times the sigmoid of their gates, which follow each query head in `projected`.
    fn gate_heads(&self, x: &Activation, projected: &Activation, head_dim: usize) -> Result<Activation> {
        op::gate_heads(self, x, projected, head_dim)
    }

    fn pointwise(&self, x: &Activation, terms: Pointwise) -> Result<Activation> {
        op::pointwise(self, x, terms)
    }

    /// The GELU of `gates`, in its form with tanh, times a layer's inputs.
    fn gate_per_layer_inputs(&self, gates: &Activation, inputs: PerLayerInputs) -> Result<Activation> {
        op::gate_per_layer_inputs(self, gates, inputs)
    }

    /// `cap · tanh(logits / cap)`, in their own memory.
    fn softcap(&self, logits: Activation, cap: f32) -> Result<Activation> {
        op::softcap(self, logits, cap)
    }

    /// For each of the `positions`, the F32 cosines and then the sines of its rotation.
    fn cos_sin(&self, rope: &Rope, positions: &Tensor) -> Result<Activation> {
        op::cos_sin(self, rope, positions)
    }

    /// Each row of `left`, followed by that of `right`.
    fn concat(&self, left: &Activation, right: &Activation) -> Result<Activation> {
        op::concat(self, left, right)
    }

    /// The rows of `x` at the U32 indices `rows`.
    fn select(&self, x: &Activation, rows: &Tensor) -> Result<Activation> {
        op::select(self, x, rows)
    }

    /// For each row, its best logit and that one's token. One that is not finite wins, and so does the first of equals.
    fn best_logits(&self, logits: &Activation, ids: &LogitIds) -> Result<Activation> {
        op::best_logits(self, logits, ids)
    }

    /// Whole rows of logits from some [`Self::best_logits`] side by side, with -1e30 for the other tokens.
    fn spread_logits(&self, best: &Activation, vocabulary: usize) -> Result<Activation> {
        op::spread_logits(self, best, vocabulary)
    }

    /// The sum of all ranks' `x`, with the same bits on each. It takes the memory of `x`, on a device with an arena.
    fn all_reduce(&self, _x: Activation) -> Result<Activation> {
        bail!("this device has no other ranks")
    }

    /// All ranks' `x` side by side, cut to this width.
    fn all_gather(&self, _x: &Activation, _width: usize) -> Result<Activation> {
        bail!("this device has no other ranks")
    }

    /// After a failure: ends the other ranks' waits for this one.
    fn abort_collectives(&self) {}
}

//! The gated delta net: a causal convolution, a recurrent state for each value head, and a gated norm.

use candle_core::{Result, Tensor, bail};

use crate::Norm;

/// The convolution sees a token and the three before it.
pub const DELTA_TAPS: usize = 4;

/// A row of a layer's projection has all queries, keys, values, output gates, write strengths and decay inputs, in
/// that order. Consecutive value heads share a key head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub layers: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The width of the one row that a state carries besides, or 0.
    pub carried: usize,
}

impl DeltaShape {
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The queries, keys and values, which pass through the convolution.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    /// The width of a row of the projection. It is padded to a multiple of 8, to align rows for any number of heads.
    pub fn projected_width(&self) -> usize {
        (self.channels() + self.value_width() + 2 * self.value_heads).next_multiple_of(8)
    }

    /// The width of the scratch row in which a GPU's chunked kernels keep a token's queries, keys, factors and decays.
    pub(crate) fn prepared_width(&self) -> usize {
        (2 * self.key_heads * self.key_dim + 36 * self.value_heads).next_multiple_of(64)
    }

    /// A cache's shape, if it carries rows such as those of `x`.
    pub(crate) fn carrying(shape: Option<Self>, x: &Tensor) -> Result<Self> {
        match shape.filter(|shape| x.dims().get(1) == Some(&shape.carried)) {
            Some(shape) => Ok(shape),
            None => bail!("shift: {x:?} does not fit {shape:?}"),
        }
    }

    /// A cache's shape, if it has this layer and the tensors fit it.
    pub(crate) fn checked(
        shape: Option<Self>,
        layer: usize,
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Self> {
        let fits = |shape: &Self| {
            layer < shape.layers
                && projected.dims().get(1) == Some(&shape.projected_width())
                && weights.conv_weight.dims() == [DELTA_TAPS * shape.channels()]
                && [weights.a_log, weights.dt_bias].iter().all(|each| each.dims() == [shape.value_heads])
                && weights.norm.weight.dims() == [shape.value_dim]
        };
        match shape.filter(fits) {
            Some(shape) => Ok(shape),
            None => {
                bail!("gated_delta_rule: {projected:?} or the weights of layer {layer} do not fit {shape:?}")
            }
        }
    }
}

/// F32 vectors.
#[derive(Clone, Copy)]
pub struct DeltaWeights<'a> {
    /// All channels of the oldest tap first.
    pub conv_weight: &'a Tensor,
    /// A head's state shrinks by `exp(-exp(a_log) · softplus(decay input + bias))` at each token.
    pub a_log: &'a Tensor,
    pub dt_bias: &'a Tensor,
    pub norm: Norm<'a>,
}

/// One sequence's rows in a ragged batch, and the blocks of its states. No run reads or writes a block that another
/// writes.
#[derive(Clone, Debug)]
pub struct StateSpan<'a> {
    /// The state to start from, or `None` for zeros.
    pub source: Option<&'a [u32]>,
    /// After these many rows, the state is written to these blocks. The last is at the run's end. Only it may
    /// be the source too, except in a [`crate::PendingSpan`].
    pub writes: Vec<(usize, &'a [u32])>,
}

impl StateSpan<'_> {
    pub(crate) fn rows(&self) -> usize {
        self.writes.last().map_or(0, |stop| stop.0)
    }

    /// Kernels do not check the runs' rows and blocks, so this does.
    pub(crate) fn check(runs: &[Self], rows: usize, state_blocks: usize, blocks: usize) -> Result<()> {
        let whole = |table: &[u32]| {
            table.len() == state_blocks && table.iter().all(|&block| (block as usize) < blocks)
        };
        let sound = |run: &Self| {
            run.writes.first().is_some_and(|stop| stop.0 > 0)
                && run.writes.is_sorted_by_key(|stop| stop.0)
                && run.writes.iter().map(|stop| stop.1).chain(run.source).all(whole)
        };
        if !runs.iter().all(sound) || runs.iter().map(Self::rows).sum::<usize>() != rows {
            bail!("the runs do not fit {rows} rows and states of {state_blocks} blocks");
        }
        Ok(())
    }
}

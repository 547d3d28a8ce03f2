//! The settings of norms and of activation functions.

use candle_core::Tensor;

use crate::Activation;

/// RMS normalisation over the last dimension, times `weight`.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a Tensor,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActFn {
    Silu,
    GeluTanh,
}

impl ActFn {
    /// Both are `x · sigmoid(linear · x + cubic · x³)`. Returns `linear` and `cubic`.
    pub(crate) fn coefficients(self) -> (f32, f32) {
        match self {
            Self::Silu => (1.0, 0.0),
            Self::GeluTanh => (1.595_769_2, 1.595_769_2 * 0.044_715),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    Tanh,
    Erf,
}

/// `(x + added) · scale`, clamped.
#[derive(Clone, Copy)]
pub struct Pointwise<'a> {
    pub added: Option<&'a Activation>,
    pub scale: f32,
    pub min: f32,
    pub max: f32,
}

impl<'a> Pointwise<'a> {
    pub const IDENTITY: Self = Self { added: None, scale: 1.0, min: f32::NEG_INFINITY, max: f32::INFINITY };

    pub fn adding(added: &'a Activation) -> Self {
        Self { added: Some(added), ..Self::IDENTITY }
    }
}

/// Gemma 4's inputs for one layer: `(embedded + norm(projected)) / √2`, of that layer's columns of both.
#[derive(Clone, Copy)]
pub struct PerLayerInputs<'a> {
    pub embedded: &'a Activation,
    pub projected: &'a Activation,
    pub norm: Norm<'a>,
    pub layer: usize,
}

impl PerLayerInputs<'_> {
    /// The layer's first column, if they fit these gates.
    pub(crate) fn first_column(&self, gates: &Activation) -> candle_core::Result<usize> {
        let (first, all) = (self.layer * gates.width(), self.embedded.tensor().dims());
        let fits = self.projected.tensor().dims() == all && self.norm.weight.dims() == [gates.width()];
        if !fits || all[0] != gates.rows() || all[1] < first + gates.width() {
            candle_core::bail!("the inputs of layer {} do not fit {gates:?}", self.layer);
        }
        Ok(first)
    }
}

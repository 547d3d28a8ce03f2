//! The settings of norms and of activation functions.

use candle_core::Tensor;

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

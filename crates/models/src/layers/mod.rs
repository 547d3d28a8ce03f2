//! The layers that architectures are made of. None of them knows a device or a storage format.

mod attention;
mod delta;

use candle_core::{Result, Tensor};
use sconce_ops::{ActFn, Backend, Inputs, Norm, Rows};

pub use self::attention::{Attention, AttentionConfig};
pub use self::delta::DeltaNet;
use crate::weights::{MatrixSlot, Role, Slot, Weights};

/// One forward pass over a ragged batch.
pub struct Pass<'a> {
    pub backend: &'a dyn Backend,
    pub inputs: Inputs<'a>,
    /// What stands in for the embeddings of images' tokens, each with its first row.
    features: &'a [(usize, Tensor)],
}

impl<'a> Pass<'a> {
    pub fn new<'b: 'a>(
        backend: &'a dyn Backend,
        inputs: Inputs<'b>,
        features: &'a [(usize, Tensor)],
    ) -> Self {
        let Inputs { cache, tokens, positions, logits_indices } = inputs;
        Self { backend, inputs: Inputs { cache, tokens, positions, logits_indices }, features }
    }

    pub fn embed(&self, table: &Linear, scale: f32) -> Result<Rows> {
        let mut x = table.weight.get()?.embedding(&self.inputs.tokens, scale)?;
        for (first, rows) in self.features {
            self.backend.overwrite(&mut x, *first, rows)?;
        }
        Ok(x)
    }

    /// The rows of `x` whose results are needed.
    pub fn logits_indices(&self, x: &Tensor) -> Result<Rows> {
        self.backend.select(x, &self.inputs.logits_indices)
    }
}

#[derive(Clone)]
pub struct Linear {
    weight: MatrixSlot,
    bias: Option<Slot<Tensor>>,
}

impl Linear {
    /// Joins `modules`, each with its number of outputs, into one GEMM.
    pub fn new(weights: &Weights, modules: &[(&str, usize)], inputs: usize, biased: bool) -> Self {
        Self {
            weight: weights.matrix(modules, &[inputs], Role::Projection),
            bias: biased.then(|| weights.bias(modules)),
        }
    }

    /// A weight with a row for each token.
    pub fn table(weights: &Weights, module: &str, (tokens, width): (usize, usize), role: Role) -> Self {
        Self { weight: weights.matrix(&[(module, tokens)], &[width], role), bias: None }
    }

    /// One of a vision tower, with a bias and a weight that is stored in this shape.
    pub fn seeing(weights: &Weights, module: &str, shape: &[usize], role: Role) -> Self {
        let modules = [(module, shape[0])];
        Self { weight: weights.matrix(&modules, &shape[1..], role), bias: Some(weights.bias(&modules)) }
    }

    pub fn forward(&self, x: &Tensor) -> Result<Rows> {
        self.weight.get()?.linear(x, self.bias.as_ref().map(Slot::get).transpose()?)
    }

    /// Uses the weight as a language model's head.
    pub fn logits(&self, hidden: &Tensor) -> Result<Rows> {
        self.weight.get()?.logits(hidden)
    }
}

#[derive(Clone, Copy)]
pub struct NormConfig {
    pub eps: f32,
    /// Whether the factor is 1 plus the stored weight.
    pub zero_centred: bool,
}

pub struct RmsNorm {
    weight: Slot<Tensor>,
    eps: f32,
}

impl RmsNorm {
    pub fn new(weights: &Weights, module: &str, width: usize, config: NormConfig) -> Self {
        let prepare = if config.zero_centred { |weight: Tensor| weight + 1.0 } else { Ok };
        Self { weight: weights.vector(&format!("{module}.weight"), &[width], prepare), eps: config.eps }
    }

    fn parameters(&self) -> Result<Norm<'_>> {
        Ok(Norm { weight: self.weight.get()?, eps: self.eps })
    }

    /// Adds `x` to the residual stream. Returns the normed sum, and the sum.
    pub fn forward(&self, pass: &Pass, x: &Tensor, residual: Option<&Tensor>) -> Result<(Rows, Rows)> {
        pass.backend.add_norm(x, residual, self.parameters()?)
    }

    /// The same, where the normed sum goes straight to `next`.
    pub fn forward_for(
        &self,
        pass: &Pass,
        x: &Tensor,
        residual: Option<&Tensor>,
        next: &Linear,
    ) -> Result<(Rows, Rows)> {
        pass.backend.add_norm_for(x, residual, self.parameters()?, next.weight.get()?.as_ref())
    }
}

pub struct Mlp {
    pub gate_up: Linear,
    down: Linear,
    activation: ActFn,
}

impl Mlp {
    pub fn new(weights: &Weights, hidden: usize, inner: usize, biased: bool, activation: ActFn) -> Self {
        Self {
            gate_up: Linear::new(weights, &[("gate_proj", inner), ("up_proj", inner)], hidden, biased),
            down: Linear::new(weights, &[("down_proj", hidden)], inner, biased),
            activation,
        }
    }

    pub fn forward(&self, pass: &Pass, x: &Tensor) -> Result<Rows> {
        let (gate_up, down) = (self.gate_up.forward(x)?, self.down.weight.get()?.as_ref());
        self.down.forward(&*pass.backend.gated_activation_for(&gate_up, self.activation, down)?)
    }
}

//! Linear layers and embeddings.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, Epilogue, Gelu, GemmInput, LinearWeight, Lora, PendingMoe, Prologue};

use super::{Residual, Step};
use crate::loader::{HEAD, Head, LinearSpec, Loader, Role};

/// The projections of `modules`, each with its number of outputs, merged.
pub fn projections(modules: &[(&str, usize)], inputs: usize, vb: &VarBuilder) -> LinearSpec {
    let modules = modules.iter().map(|&(module, rows)| (vb.pp(module).prefix(), rows)).collect();
    LinearSpec::new(modules, &[inputs], Role::Projection)
}

/// The weight of the module that `vb` is at, stored in this shape.
pub fn single(shape: &[usize], role: Role, vb: &VarBuilder) -> LinearSpec {
    LinearSpec::new(vec![(vb.prefix(), shape[0])], &shape[1..], role)
}

#[derive(Clone)]
pub struct Linear {
    weight: Arc<dyn LinearWeight>,
    bias: Option<Tensor>,
    lora: Option<Arc<dyn Lora>>,
}

impl Linear {
    /// Merges `modules`, each with its number of outputs, into one GEMM.
    pub fn new(
        modules: &[(&str, usize)],
        inputs: usize,
        biased: bool,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let spec = projections(modules, inputs, vb);
        if biased { Self::biased(spec, vb, cx) } else { Self::unbiased(spec, cx) }
    }

    pub fn unbiased(spec: LinearSpec, cx: &Loader) -> anyhow::Result<Self> {
        Ok(Self { lora: cx.lora(&spec)?, weight: cx.linear(spec)?, bias: None })
    }

    pub fn biased(spec: LinearSpec, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let biases = spec.modules.iter().map(|(module, rows)| vb.root().pp(module).get(*rows, "bias"));
        let bias = cx.vector(Tensor::cat(&biases.collect::<Result<Vec<_>>>()?, 0)?)?;
        Ok(Self { bias: Some(bias), ..Self::unbiased(spec, cx)? })
    }

    pub fn forward<'a>(&self, step: &Step, x: impl Into<GemmInput<'a>>) -> Result<Activation> {
        self.activated(step, x.into(), None)
    }

    pub fn activated(&self, step: &Step, x: GemmInput, gelu: Option<Gelu>) -> Result<Activation> {
        let Some(lora) = &self.lora else { return self.gemm(step.backend, x, gelu) };
        // An adapter needs the inputs whole, and comes before the activation, so neither can be fused.
        let x = x.compute(step.backend)?;
        let y = lora.add(
            step.backend,
            &x,
            self.gemm(step.backend, x.view().into(), None)?,
            &step.inputs.adapters,
        )?;
        match gelu {
            Some(form) => step.backend.gelu(y, form),
            None => Ok(y),
        }
    }

    pub fn defer(&self, x: impl Into<GemmInput<'static>>) -> Deferred {
        Deferred::Linear(self.clone(), x.into())
    }

    /// For a result that goes to another GEMM, whose prologue is `next`.
    pub(super) fn before<'a>(&self, step: &Step, x: GemmInput, next: Prologue<'a>) -> Result<GemmInput<'a>> {
        match self.lora {
            Some(_) => Ok(GemmInput { x: self.forward(step, x)?, prologue: next }),
            None => self.weight.gemm_before(step.backend, x, self.bias.as_ref(), next),
        }
    }

    /// Without adapters.
    pub fn gemm(&self, backend: &dyn Backend, x: GemmInput, gelu: Option<Gelu>) -> Result<Activation> {
        self.weight.gemm(backend, x, Epilogue { bias: self.bias.as_ref(), gelu })
    }
}

impl Step<'_> {
    /// For a layer to call once it has filled the cache. In the last layer, the rest is needed only for rows with logits.
    pub(crate) fn drop_unused_rows(&mut self, x: Deferred, residual: &mut Residual) -> Result<Deferred> {
        if !std::mem::take(&mut self.may_drop_rows) {
            return Ok(x);
        }
        let x = x.compute(self)?;
        *residual = residual.as_ref().map(|residual| self.logits_rows(residual)).transpose()?;
        self.logits_rows(&x).map(Deferred::from)
    }
}

/// Rows whose last GEMM has not run yet, so that it can take the residual and the norm after it into its epilogue.
pub enum Deferred {
    Computed(Activation),
    Linear(Linear, GemmInput<'static>),
    Moe(PendingMoe),
}

impl From<Activation> for Deferred {
    fn from(x: Activation) -> Self {
        Self::Computed(x)
    }
}

impl Deferred {
    pub fn compute(self, step: &Step) -> Result<Activation> {
        self.before(step, Prologue::None)?.compute(step.backend)
    }

    pub(super) fn before<'a>(self, step: &Step, next: Prologue<'a>) -> Result<GemmInput<'a>> {
        match self {
            Self::Computed(x) => Ok(GemmInput { x, prologue: next }),
            Self::Linear(linear, input) => linear.before(step, input, next),
            Self::Moe(pending) => pending(next),
        }
    }
}

#[derive(Clone)]
pub struct Embedding {
    weight: Arc<dyn LinearWeight>,
    /// Tokens, and width.
    pub shape: (usize, usize),
    tied: bool,
    scale: f32,
}

impl Embedding {
    pub fn new(shape: (usize, usize), tied: bool, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let role =
            if tied && cx.wanted.head == Head::Language { Role::TiedEmbedding } else { Role::Embedding };
        Ok(Self { weight: cx.linear(single(&[shape.0, shape.1], role, vb))?, shape, tied, scale: 1.0 })
    }

    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The same weight if it is tied, and otherwise the one under the checkpoint's `root`.
    pub fn lm_head(&self, root: &VarBuilder, cx: &Loader) -> anyhow::Result<Arc<dyn LinearWeight>> {
        match self.tied {
            true => Ok(self.weight.clone()),
            false => cx.linear(single(&[self.shape.0, self.shape.1], Role::Head, &root.pp(HEAD))),
        }
    }

    /// The rows of the step's tokens. Those of an image have token 0.
    pub fn look_up(&self, step: &Step) -> Result<Activation> {
        // The model was trained with the scale rounded like its activations.
        self.weight.embedding(&step.inputs.tokens, step.backend.precision().round(self.scale))
    }

    /// The same, with images' features in their places.
    pub fn forward(&self, step: &Step) -> Result<Activation> {
        step.with_features(self.look_up(step)?, 0)
    }
}

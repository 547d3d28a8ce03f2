//! Linear layers.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, Epilogue, Gelu, GemmInput, LinearWeight, Lora, PendingMoe, Prologue};

use super::{RmsNorm, Step};
use crate::loader::{LinearSpec, Loader, Part, Role, Split};

/// The projections of `modules`, each with its number of outputs, merged.
pub fn projections(modules: &[(&str, usize)], inputs: usize, vb: &VarBuilder) -> LinearSpec {
    let modules = modules.iter().map(|&(module, rows)| (vb.pp(module).prefix(), rows)).collect();
    LinearSpec::new(modules, &[inputs], Role::Projection)
}

/// [`projections`] whose outputs are split among the ranks, each module's in these parts.
pub fn column_parallel(modules: &[(&str, &[Part])], inputs: usize, vb: &VarBuilder) -> LinearSpec {
    let stored = Vec::from_iter(
        modules.iter().map(|(module, parts)| (*module, parts.iter().map(|part| part.len).sum())),
    );
    projections(&stored, inputs, vb).split_rows(modules.iter().map(|(_, parts)| parts.to_vec()).collect())
}

/// The weight of the module that `vb` is at, stored in this shape.
pub fn single(shape: &[usize], role: Role, vb: &VarBuilder) -> LinearSpec {
    LinearSpec::new(vec![(vb.prefix(), shape[0])], &shape[1..], role)
}

/// How the ranks' results become one.
#[derive(Clone, Copy)]
enum Collective {
    AllReduce,
    /// Gathers the inputs first, and then the outputs, to these widths.
    AllGather([usize; 2]),
}

#[derive(Clone)]
pub struct Linear {
    weight: Arc<dyn LinearWeight>,
    bias: Option<Tensor>,
    lora: Option<Arc<dyn Lora>>,
    collective: Option<Collective>,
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
        Self::of(projections(modules, inputs, vb), biased, vb, cx)
    }

    pub fn of(spec: LinearSpec, biased: bool, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        if biased { Self::biased(spec, vb, cx) } else { Self::unbiased(spec, cx) }
    }

    /// Takes each rank's piece of the inputs, and gives every rank the whole result.
    pub fn row_parallel(
        (module, outputs): (&str, usize),
        inputs: Part,
        biased: bool,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let spec = projections(&[(module, outputs)], inputs.len, vb);
        let (spec, collective) = if inputs.is_whole() {
            (spec, None)
        } else if cx.wanted.reorders_inputs {
            let rows = cx.wanted.parallelism.divide(outputs, "hidden dimensions")?;
            (spec.split_rows(vec![vec![rows]]), Some(Collective::AllGather([inputs.len, outputs])))
        } else {
            (spec.split_columns(inputs), Some(Collective::AllReduce))
        };
        Ok(Self { collective, ..Self::of(spec, biased, vb, cx)? })
    }

    pub fn unbiased(spec: LinearSpec, cx: &Loader) -> anyhow::Result<Self> {
        Ok(Self { lora: cx.lora(&spec)?, weight: cx.linear(spec)?, bias: None, collective: None })
    }

    pub fn biased(spec: LinearSpec, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let biases = spec.modules.iter().map(|(module, rows)| vb.root().pp(module).get(*rows, "bias"));
        let bias = Tensor::cat(&biases.collect::<Result<Vec<_>>>()?, 0)?;
        let bias = match &spec.split {
            Split::Rows(parts) => Some(cx.own(&parts.concat(), bias)?),
            // Only the first rank adds the bias, so that the all-reduced sum has it once.
            Split::Columns(_) if cx.wanted.rank > 0 => None,
            _ => Some(bias),
        };
        Ok(Self { bias: bias.map(|bias| cx.vector(bias)).transpose()?, ..Self::unbiased(spec, cx)? })
    }

    pub fn forward<'a>(&self, step: &Step, x: impl Into<GemmInput<'a>>) -> Result<Activation> {
        let (x, backend) = (x.into(), step.backend);
        match self.collective {
            None => self.activated(step, x, None),
            Some(Collective::AllReduce) => backend.all_reduce(self.activated(step, x, None)?),
            Some(Collective::AllGather([inputs, outputs])) => {
                let x = backend.all_gather(&x.compute(backend)?, inputs)?;
                backend.all_gather(&self.activated(step, x.into(), None)?, outputs)
            }
        }
    }

    /// This rank's result, with any adapters and GELU, and without a collective.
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

    /// Computes a result that goes to another GEMM, whose prologue is `next`.
    pub(super) fn before<'a>(&self, step: &Step, x: GemmInput, next: Prologue<'a>) -> Result<GemmInput<'a>> {
        if self.can_fuse() {
            return self.weight.gemm_before(step.backend, x, self.bias.as_ref(), next);
        }
        Ok(GemmInput { x: self.forward(step, x)?, prologue: next })
    }

    /// Whether the GEMM's result is final, so that its epilogue can go on with it.
    fn can_fuse(&self) -> bool {
        self.lora.is_none() && self.collective.is_none()
    }

    /// The GEMM alone, without adapters or a collective.
    pub fn gemm(&self, backend: &dyn Backend, x: GemmInput, gelu: Option<Gelu>) -> Result<Activation> {
        self.weight.gemm(backend, x, Epilogue { bias: self.bias.as_ref(), gelu })
    }
}

/// Rows whose last GEMM has not run yet, so that it can take the residual and the norm after it into its epilogue.
pub enum Deferred {
    Computed(Activation),
    Linear(Linear, GemmInput<'static>),
    Moe(PendingMoe),
    /// The norm of other rows, with [`sconce_ops::PostNorm::scaled_sum`].
    PostNorm(Box<Deferred>, RmsNorm, Option<(Activation, f32)>),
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
            Self::PostNorm(x, norm, scaled_sum) => match (*x, norm.as_post_norm(scaled_sum)) {
                (Self::Linear(linear, input), post_norm) if linear.can_fuse() => {
                    linear.weight.gemm_post_norm(step.backend, input, linear.bias.as_ref(), post_norm, next)
                }
                (x, post_norm) => post_norm.before(step.backend, x.compute(step)?, next),
            },
        }
    }
}

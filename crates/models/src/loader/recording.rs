//! The first pass over a constructor, which notes what it asks for and gives it blanks.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use sconce_ops::{Backend, LinearWeight, Lora, LoraShape, Moe, MoeShape, Trace};

use super::WeightSource;
use super::spec::{Declared, LinearSpec, MoeSpec, Role};

/// Limits for a whole model. A constructor may compute on a blank, and a config can claim any size.
const MAX_VECTOR_ELEMENTS: usize = 1 << 26;
const MAX_LINEARS: usize = 1 << 18;

pub struct Recorder<'a> {
    /// The language model's trace, and the vision tower's.
    traces: [&'a Trace; 2],
    declared: Mutex<Declared>,
    vector_elements: AtomicUsize,
}

impl<'a> Recorder<'a> {
    pub fn new(traces: [&'a Trace; 2]) -> Self {
        Self { traces, declared: Mutex::default(), vector_elements: AtomicUsize::new(0) }
    }

    pub fn var_builder(&self) -> VarBuilder<'_> {
        VarBuilder::from_backend(Box::new(self), DType::F32, Device::Cpu)
    }

    pub fn finish(self) -> Declared {
        std::mem::take(&mut self.declared())
    }

    fn record(&self, spec: LinearSpec) -> Result<()> {
        let linears = &mut self.declared().linears;
        ensure!(
            linears.len() < MAX_LINEARS,
            "config.json implies over {MAX_LINEARS} weights, which is too large"
        );
        linears.push(spec);
        Ok(())
    }

    fn declared(&self) -> MutexGuard<'_, Declared> {
        self.declared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SimpleBackend for &Recorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        _: &Device,
    ) -> candle_core::Result<Tensor> {
        let elements = shape.dims().iter().copied().fold(1, usize::saturating_mul);
        if self.vector_elements.fetch_add(elements, Ordering::Relaxed).saturating_add(elements)
            > MAX_VECTOR_ELEMENTS
        {
            bail!("config.json implies a model that is too large, with {name} of shape {:?}", shape.dims());
        }
        self.declared().vectors.push((name.into(), shape.dims().into()));
        Trace::blank(shape, dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        bail!("the shape of {name} has to follow from config.json")
    }

    /// No checkpoint is open yet, so a model's form cannot depend on one.
    fn contains_tensor(&self, _name: &str) -> bool {
        true
    }
}

impl WeightSource for Recorder<'_> {
    fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>> {
        let weight = self.traces[usize::from(spec.role == Role::Tower)].weight((spec.rows(), spec.columns()));
        self.record(spec).map(|()| weight.into())
    }

    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>> {
        Ok(self.traces[0].lora(shape)?)
    }

    fn moe(&self, MoeSpec { routing, router, experts, .. }: MoeSpec) -> Result<Arc<dyn Moe>> {
        let inner = experts.iter().map(|[_, down]| down.columns()).max().unwrap_or(0);
        let shape = MoeShape { routing, router_outputs: router.rows(), hidden: router.columns(), inner };
        [router].into_iter().chain(experts.into_flattened()).try_for_each(|spec| self.record(spec))?;
        Ok(self.traces[0].moe(shape))
    }

    fn draft_head(&self) -> Result<Option<Arc<dyn LinearWeight>>> {
        self.declared().wants_draft_head = true;
        Ok(None)
    }

    fn scale(&self, names: Vec<String>) -> Result<f32> {
        self.declared().scales.push(names);
        Ok(1.0)
    }

    fn token_ids(&self, name: String, len: usize, _vocabulary: usize) -> Result<Tensor> {
        self.declared().tables.push((name, len));
        Ok(Trace::blank(len, DType::U32)?)
    }

    fn pass_over(&self, module: String) {
        self.declared().passed_over.push(module);
    }

    fn to_device(&self, host: Tensor) -> Result<Tensor> {
        Ok(Trace::blank(host.shape(), host.dtype())?)
    }
}

//! The devices of one replica, self-tested. They make a back end for each rank, as often as the model is loaded.

use std::collections::BTreeSet;

use anyhow::Result;
use sconce_engine::Heartbeat;
use sconce_models::{Head, Model};
use sconce_ops::selftest::{TestBackend, bf16_self_tests, judge};
use sconce_ops::{Backend, Bf16Dot, Cpu, Isa, Precision, Rank};

use crate::config::WorkerConfig;
use crate::device::Device;
use crate::memory_plan::MemoryPlan;
use crate::numa::Cores;

pub enum Backends {
    Cpu(Vec<(Cpu, Option<Cores>)>),
    #[cfg(feature = "cuda")]
    Gpu(Box<crate::gpu::Planned>),
}

impl Backends {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn new(
        devices: Vec<Device>,
        plan: &MemoryPlan,
        model: &Model,
        config: &WorkerConfig,
    ) -> Result<Self> {
        let dot = match devices.first() {
            Some(Device::Cpu { cpu, isa, .. }) if wants_bf16(model, config) => bf16_dot(cpu, *isa, model),
            _ => None,
        };
        let rounds_weights = model.precision() != Precision::Bf16;
        let mut teams = Vec::new();
        for device in &devices {
            match device {
                Device::Cpu { cpu, cores, .. } => {
                    let with_dot = dot.map(|dot| cpu.with_bf16_dot(dot).rounding_weights(rounds_weights));
                    teams.push((with_dot.unwrap_or_else(|| cpu.clone()), cores.clone()));
                }
                #[cfg(feature = "cuda")]
                Device::Gpu(_) => {
                    return Ok(Self::Gpu(crate::gpu::Planned::new(&devices, plan, model, config)?.into()));
                }
            }
        }
        Ok(Self::Cpu(teams))
    }

    pub(crate) fn make(&self) -> Result<Vec<Box<dyn Backend>>> {
        match self {
            Self::Cpu(teams) => {
                let ranks =
                    Rank::group(teams.len()).into_iter().map(|rank| Some(rank).filter(|_| teams.len() > 1));
                Ok(teams.iter().zip(ranks).map(|((cpu, _), rank)| Box::new(cpu.sibling(rank)) as _).collect())
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(planned) => planned.make(),
        }
    }

    /// For each rank, where its thread is to run.
    pub(crate) fn cores(&self) -> Vec<Option<Cores>> {
        match self {
            Self::Cpu(teams) => teams.iter().map(|(_, cores)| cores.clone()).collect(),
            #[cfg(feature = "cuda")]
            Self::Gpu(planned) => vec![None; planned.gpus.len()],
        }
    }

    /// A step on a GPU is short, but on a CPU it may take any time.
    pub(crate) fn heartbeat(&self) -> Heartbeat {
        match self {
            Self::Cpu(teams) => {
                let teams = teams.clone();
                Box::new(move || teams.iter().map(|(cpu, _)| cpu.heartbeat()).fold(0, u64::wrapping_add))
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(_) => Box::new(|| 0),
        }
    }

    /// Lets other programs have what has been freed.
    pub(crate) fn settle(&self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "cuda")]
            Self::Gpu(planned) => Ok(planned.gpus.iter().try_for_each(sconce_ops::cuda::Gpu::settle)?),
        }
    }
}

/// Most embedders are published in F32, which vLLM's `auto` narrows too.
fn wants_bf16(model: &Model, config: &WorkerConfig) -> bool {
    let is_wide_pooler = model.head() != Head::Language && model.precision() == Precision::F32;
    config
        .dtype
        .map_or(is_wide_pooler || model.precision() == Precision::Bf16, |dtype| dtype == Precision::Bf16)
}

/// If the processor has one that is faster than F32, and that passes its self-test.
fn bf16_dot(cpu: &Cpu, isa: Isa, model: &Model) -> Option<Bf16Dot> {
    let dot = Bf16Dot::available().into_iter().find(|dot| dot.is_faster() && dot.isa_name() == isa.name())?;
    let formats = model.formats().into_iter().chain(model.expert_formats().into_iter().flatten());
    for case in bf16_self_tests(dot, BTreeSet::from_iter(formats)) {
        let result = judge(case.as_ref(), &TestBackend::Cpu(cpu.with_bf16_dot(dot)));
        if !result.as_ref().is_ok_and(|result| result.passed()) {
            tracing::warn!(
                "Serving in F32, since the self-test {:?} gives {result:?}. {}",
                case.name(),
                crate::WHAT_TO_SEND
            );
            return None;
        }
    }
    tracing::info!(
        "GEMMs and attention round their inputs to BF16, which is faster here ({}). --dtype float32 does not",
        dot.name()
    );
    Some(dot)
}

//! The devices of one replica, self-tested. They make a back end for each rank, as often as the model is loaded.

use anyhow::Result;
use sconce_engine::Heartbeat;
use sconce_models::Model;
use sconce_ops::selftest::{ExactInBf16, TestBackend, judge};
use sconce_ops::{Backend, Bf16Dot, Cpu, Precision, Rank};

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
        let (mut teams, mut dot) = (Vec::new(), None);
        for device in &devices {
            match device {
                Device::Cpu { cpu, isa, cores, .. } => {
                    if teams.is_empty() && config.dtype == Some(Precision::Bf16) && isa.name() == "avx512" {
                        dot = bf16_dot(cpu);
                    }
                    teams
                        .push((dot.map_or_else(|| cpu.clone(), |dot| cpu.with_bf16_dot(dot)), cores.clone()));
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

/// If the processor has one that is faster than F32, and that passes its self-test.
fn bf16_dot(cpu: &Cpu) -> Option<Bf16Dot> {
    let dot = Bf16Dot::native().filter(|dot| dot.is_faster())?;
    match judge(&ExactInBf16::SMALL, &TestBackend::Cpu(cpu.with_bf16_dot(dot))) {
        Ok(result) if result.passed() => {
            tracing::info!("GEMMs with BF16 weights round their inputs to BF16, for AVX512-BF16");
            Some(dot)
        }
        failure => {
            tracing::warn!(
                "Serving without AVX512-BF16, whose self-test gives {failure:?}. {}",
                crate::WHAT_TO_SEND
            );
            None
        }
    }
}

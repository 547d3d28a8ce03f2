//! Which device serves.

use std::fmt;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use sconce_engine::Heartbeat;
use sconce_models::Model;
use sconce_ops::selftest::{ExactInBf16, TestBackend, judge};
use sconce_ops::{Backend, Bf16Dot, Cpu, Isa, Precision};

use crate::config::{DeviceChoice, WorkerConfig};
use crate::memory_plan::{self, MemoryPlan};

pub enum Device {
    Cpu {
        cpu: Cpu,
        isa: Isa,
        threads: usize,
    },
    #[cfg(feature = "cuda")]
    Gpu(sconce_ops::cuda::Gpu),
}

/// Makes the planned back end, as often as the model is loaded.
pub enum Backends {
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Gpu(Box<crate::gpu::Planned>),
}

impl Backends {
    pub fn make(&self) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Cpu(cpu) => Box::new(cpu.sibling()),
            #[cfg(feature = "cuda")]
            Self::Gpu(planned) => Box::new(planned.make()?),
        })
    }

    /// A step on a GPU is short, but on a CPU it may take any time.
    pub fn heartbeat(&self) -> Heartbeat {
        match self {
            Self::Cpu(cpu) => {
                let cpu = cpu.clone();
                Box::new(move || cpu.heartbeat())
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(_) => Box::new(|| 0),
        }
    }

    /// Lets other programs have what has been freed.
    pub fn settle(&self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "cuda")]
            Self::Gpu(planned) => Ok(planned.gpu.settle()?),
        }
    }
}

impl Device {
    /// Where the CPU is not what its user may expect, the remark says why it was chosen.
    pub fn open(choice: DeviceChoice, isa: Isa, threads: Option<usize>) -> Result<(Self, Option<String>)> {
        let remark = match choice {
            DeviceChoice::Cpu => None,
            #[cfg(feature = "cuda")]
            DeviceChoice::Auto | DeviceChoice::Cuda(_) => match crate::gpu::open(choice)? {
                Ok(gpu) => return Ok((Self::Gpu(gpu), None)),
                Err(reason) => Some(format!("No GPU is used, because {reason}")),
            },
            #[cfg(not(feature = "cuda"))]
            DeviceChoice::Auto => sconce_ops::machine_has_gpu().then(|| {
                "This machine has an NVIDIA GPU, but this build has no CUDA support, so sconce runs on the CPU. \
                 Build it with --features cuda".into()
            }),
            #[cfg(not(feature = "cuda"))]
            DeviceChoice::Cuda(index) => anyhow::bail!(
                "--device cuda:{index} asks for a GPU, but this build has no CUDA support. Build it with \
                 --features cuda, or pass --device cpu"
            ),
        };
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = threads.unwrap_or_else(cores);
        let cpu = Cpu::new(isa, threads).context("cannot start the compute threads")?;
        Ok((Self::Cpu { cpu, isa, threads }, remark))
    }

    /// As vLLM's log lines name it.
    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Cpu { .. }) { "CPU" } else { "GPU" }
    }

    /// The types of the activations and of the KV cache.
    pub fn precisions(&self, model: &Model, config: &WorkerConfig) -> Result<(Precision, Precision)> {
        let (activations, cache) = match self {
            Self::Cpu { .. } => (
                Precision::F32,
                config
                    .kv_cache_dtype
                    .or(config.dtype)
                    .or(model.wants_fp8_cache().then_some(Precision::Fp8))
                    .unwrap_or(model.precision()),
            ),
            #[cfg(feature = "cuda")]
            Self::Gpu(_) => memory_plan::gpu::precisions(model, config)?,
        };
        model.check_cache(cache).map(|()| (activations, cache))
    }

    /// Plans the memory, and logs the plan.
    pub fn plan(self, model: &mut Model, config: &WorkerConfig) -> Result<(MemoryPlan, Backends)> {
        let precisions = self.precisions(model, config)?;
        match self {
            Self::Cpu { cpu, isa, .. } => {
                let cpu = match config.dtype {
                    Some(Precision::Bf16) if isa.name() == "avx512" => with_bf16_dot(cpu),
                    _ => cpu,
                };
                Ok((memory_plan::cpu::plan(&cpu, precisions.1, model, config)?, Backends::Cpu(cpu)))
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(gpu) => {
                let (plan, planned) = crate::gpu::plan(gpu, precisions, model, config)?;
                Ok((plan, Backends::Gpu(Box::new(planned))))
            }
        }
    }
}

/// If the processor has one that is faster than F32, and that passes its self-test.
fn with_bf16_dot(cpu: Cpu) -> Cpu {
    let Some(dot) = Bf16Dot::native().filter(|dot| dot.is_faster()) else { return cpu };
    let rounding = cpu.with_bf16_dot(dot);
    match judge(&ExactInBf16::SMALL, &TestBackend::Cpu(rounding.clone())) {
        Ok(result) if result.passed() => {
            tracing::info!("GEMMs with BF16 weights round their inputs to BF16, for AVX512-BF16");
            rounding
        }
        failure => {
            tracing::warn!(
                "Serving without AVX512-BF16, whose self-test gives {failure:?}. {}",
                crate::WHAT_TO_SEND
            );
            cpu
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu { isa, threads, .. } => {
                write!(out, "the CPU with {threads} threads and {} kernels", isa.name())
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(gpu) => {
                use crate::memory_plan::gib;

                let card = &gpu.card;
                write!(
                    out,
                    "{}, sm_{} with {} multiprocessors, ",
                    card.name, card.capability, card.multiprocessors
                )?;
                write!(out, "{} of {} free, {}", gib(card.free_bytes), gib(card.total_bytes), gpu.libraries)
            }
        }
    }
}

//! One device: a GPU, or a team of the CPU's threads.

use std::fmt;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, anyhow};
use sconce_models::Model;
use sconce_ops::{Cpu, Isa, Precision};

use crate::config::{DeviceChoice, WorkerConfig};
use crate::memory_plan::{self, MemoryPlan};
use crate::numa::Cores;

pub enum Device {
    Cpu {
        cpu: Cpu,
        isa: Isa,
        threads: usize,
        cores: Option<Cores>,
    },
    #[cfg(feature = "cuda")]
    Gpu(sconce_ops::cuda::Gpu),
}

pub(crate) fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

impl Device {
    /// Never gives `Auto`. Where the CPU is not what its user may expect, the remark says why it was chosen.
    pub(crate) fn resolve(choice: DeviceChoice) -> Result<(DeviceChoice, Option<String>)> {
        let remark = match choice {
            DeviceChoice::Cpu => None,
            #[cfg(feature = "cuda")]
            DeviceChoice::Auto | DeviceChoice::Cuda(_) => match crate::gpu::find(choice)? {
                Ok(index) => return Ok((DeviceChoice::Cuda(index), None)),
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
        Ok((DeviceChoice::Cpu, remark))
    }

    /// How many GPUs the driver shows.
    pub(crate) fn cards() -> usize {
        #[cfg(feature = "cuda")]
        return sconce_ops::cuda::libraries().map_or(0, |libraries| libraries.devices);
        #[cfg(not(feature = "cuda"))]
        0
    }

    /// Where the CPU is not what its user may expect, the remark says why it was chosen.
    pub fn open(choice: DeviceChoice, isa: Isa, threads: Option<usize>) -> Result<(Self, Option<String>)> {
        match Self::resolve(choice)? {
            #[cfg(feature = "cuda")]
            (DeviceChoice::Cuda(index), _) => Ok((Self::Gpu(crate::gpu::open(index)?), None)),
            (_, remark) => Ok((Self::cpu(isa, threads.unwrap_or_else(available_threads), None)?, remark)),
        }
    }

    pub(crate) fn cpu(isa: Isa, threads: usize, cores: Option<Cores>) -> Result<Self> {
        // The threads inherit their cores from the one that starts them.
        let start = || {
            cores.iter().for_each(Cores::enter);
            Cpu::new(isa, threads).context("cannot start the compute threads")
        };
        let cpu = std::thread::scope(|scope| scope.spawn(start).join())
            .map_err(|_| anyhow!("a thread has panicked"))??;
        Ok(Self::Cpu { cpu, isa, threads, cores })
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

    /// Plans the memory of each rank, and logs the plan. All ranks of all replicas get the same.
    pub fn plan(replicas: &[Vec<Self>], model: &mut Model, config: &WorkerConfig) -> Result<MemoryPlan> {
        let devices = Vec::from_iter(replicas.iter().flatten());
        let first = *devices.first().context("there is no device")?;
        let precisions = first.precisions(model, config)?;
        let plan = match first {
            Self::Cpu { cpu, .. } => {
                memory_plan::cpu::plan((cpu, devices.len()), precisions.1, model, config)?
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(_) => {
                memory_plan::gpu::plan(&crate::gpu::fullest(&devices)?, precisions, model, config)?
            }
        };
        memory_plan::check_host_tier(&plan, config, replicas.len()).map(|()| plan)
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

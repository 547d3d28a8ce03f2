//! The cards that the simulator can pose as.

use crate::error::{Result, Status, fault};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Card {
    /// The card's index among the machine's.
    pub ordinal: usize,
    pub name: String,
    /// Ten times the compute capability.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block can opt in to.
    pub shared_per_block: usize,
    pub l2_bytes: usize,
    pub memory_bytes: usize,
    /// The memory that other processes hold.
    pub taken_bytes: usize,
    /// The most host memory that can be pinned at once.
    pub pinnable_bytes: usize,
    /// Whether its memory is the host's.
    pub integrated: bool,
    /// The most nodes that a graph can be instantiated with.
    pub graph_nodes: usize,
    pub blas_lt: BlasLt,
    /// Prefixes of the names of kernels and calls that compute wrongly.
    pub broken: Vec<String>,
    /// The prefix of a kernel or call after which every call fails, as after an illegal address.
    pub faulting: Option<String>,
    /// The prefix of a kernel or call after which the card never gets to another collective.
    pub hanging: Option<String>,
    /// If set, `faulting` and `hanging` have no effect until this file exists.
    pub switch: Option<std::path::PathBuf>,
}

/// How cuBLASLt behaves, for testing a program's defences against a bad release.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlasLt {
    Works,
    Refuses,
    /// Has no algorithm for more than 128 columns of B.
    RefusesLong,
    /// Ignores A's scales.
    Miscomputes,
}

impl Card {
    /// The most cards in one machine.
    pub(crate) const MOST: usize = 8;
    /// The shared memory that a block gets without opting in to more.
    pub const PLAIN_SHARED: usize = 48 * KIB;
    pub const THREADS_PER_BLOCK: u32 = 1024;
    pub const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];
    pub const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

    pub fn named(name: &str) -> Result<Self> {
        let (model, architecture, multiprocessors, shared_kib, l2_mib, memory_gib) = match name {
            "sm_80" => ("A100", 80, 108, 163, 40, 80),
            "sm_89" => ("RTX 4090", 89, 128, 99, 72, 24),
            "sm_90" => ("H100", 90, 132, 227, 50, 80),
            "sm_120" => ("RTX 5090", 120, 170, 99, 96, 32),
            _ => fault!("the card `{name}` is not sm_80, sm_89, sm_90 or sm_120"),
        };
        Ok(Self {
            name: format!("simulated {model} ({name})"),
            architecture,
            multiprocessors,
            shared_per_block: shared_kib * KIB,
            l2_bytes: l2_mib * MIB,
            memory_bytes: memory_gib * 1024 * MIB,
            taken_bytes: 0,
            pinnable_bytes: usize::MAX,
            integrated: false,
            graph_nodes: usize::MAX,
            blas_lt: BlasLt::Works,
            broken: Vec::new(),
            faulting: None,
            hanging: None,
            switch: None,
            ordinal: 0,
        })
    }

    pub(crate) fn count() -> Result<usize> {
        let visible =
            std::env::var("CUDA_VISIBLE_DEVICES").map_or(usize::MAX, |list| list.split(',').count());
        Ok(setting("GPU_SIM_DEVICES")?.unwrap_or(1).min(visible).clamp(1, Self::MOST))
    }

    pub(crate) fn from_environment(ordinal: usize) -> Result<Self> {
        // Only the last card has the planted faults.
        let planted = |name: &str| std::env::var(name).ok().filter(|_| Self::count() == Ok(ordinal + 1));
        let hidden =
            std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.split(',').next() != Some("0"));
        let name = std::env::var("GPU_SIM_CARD").ok().filter(|_| !hidden).ok_or(Status::NoDevice)?;
        let card = Self::named(&name)?;
        Ok(Self {
            memory_bytes: setting("GPU_SIM_MEMORY_MIB")?.map_or(card.memory_bytes, |mib| mib * MIB),
            taken_bytes: setting("GPU_SIM_TAKEN_MIB")?.map_or(0, |mib| mib * MIB),
            multiprocessors: setting("GPU_SIM_SMS")?.unwrap_or(card.multiprocessors),
            pinnable_bytes: setting("GPU_SIM_PINNED_MIB")?.map_or(card.pinnable_bytes, |mib| mib * MIB),
            integrated: setting("GPU_SIM_INTEGRATED")? == Some(1),
            graph_nodes: setting("GPU_SIM_GRAPH_NODES")?.unwrap_or(card.graph_nodes),
            broken: planted("GPU_SIM_BROKEN")
                .iter()
                .flat_map(|list| list.split_terminator(','))
                .map(String::from)
                .collect(),
            faulting: planted("GPU_SIM_FAULTING"),
            hanging: planted("GPU_SIM_HANGING"),
            switch: std::env::var_os("GPU_SIM_SWITCH").map(Into::into),
            ordinal,
            blas_lt: match std::env::var("GPU_SIM_CUBLASLT").as_deref() {
                Err(_) => BlasLt::Works,
                Ok("refuses") => BlasLt::Refuses,
                Ok("refuses-long") => BlasLt::RefusesLong,
                Ok("miscomputes") => BlasLt::Miscomputes,
                Ok(other) => {
                    fault!("GPU_SIM_CUBLASLT is `{other}`, not `refuses`, `refuses-long` or `miscomputes`")
                }
            },
            ..card
        })
    }

    pub(crate) fn is_broken(&self, name: &str) -> bool {
        self.broken.iter().any(|start| name.starts_with(start))
    }

    /// The value of a `CUdevice_attribute`.
    pub(crate) fn attribute(&self, attribute: i32) -> Result<usize> {
        Ok(match attribute {
            1 => Self::THREADS_PER_BLOCK as usize,
            8 => Self::PLAIN_SHARED,
            16 => self.multiprocessors,
            18 => self.integrated.into(),
            // Host memory can be mapped.
            19 => 1,
            38 => self.l2_bytes,
            75 => self.architecture as usize / 10,
            76 => self.architecture as usize % 10,
            // Shared memory per multiprocessor, of which the system keeps a kibibyte for each block.
            81 => self.shared_per_block + KIB,
            97 => self.shared_per_block,
            // Memory pools are supported.
            115 => 1,
            _ => fault!("device attribute {attribute} is not modelled"),
        })
    }
}

pub(crate) fn setting(name: &str) -> Result<Option<usize>> {
    let Ok(text) = std::env::var(name) else { return Ok(None) };
    let Ok(number) = text.parse() else { fault!("{name} is `{text}`, which is not a whole number") };
    Ok(Some(number))
}

//! Loads the driver, cuBLAS and NCCL when they are first needed, or says what is missing and how to get it.

mod folders;
mod pci;
mod stubs;

use std::error::Error as _;
use std::ffi::c_int;
use std::fmt;
use std::path::Path;
use std::sync::OnceLock;

use candle_core::cuda::cudarc::driver::sys::{self, CUresult};
use candle_core::cuda::cudarc::driver::{CudaContext, DriverError};
use libloading::Library;

use super::BUILD;
use super::build::Version;
use super::nccl::OLDEST_NCCL;

/// The first version with all of cuBLASLt's scale modes.
const OLDEST_CUBLAS: Version = Version(12, 9);

#[derive(Clone, Debug)]
pub struct Libraries {
    /// The newest CUDA that the driver runs.
    pub driver: Version,
    pub devices: usize,
    /// Its version, and where it was found.
    cublas: String,
}

impl fmt::Display for Libraries {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "driver for CUDA {}, cuBLAS {}", self.driver, self.cublas)
    }
}

#[derive(Clone, Debug)]
pub enum Unavailable {
    /// The machine has no card, or its user has hidden them all.
    NoGpu(String),
    /// It has one that cannot be used.
    Broken(String),
}

impl fmt::Display for Unavailable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::NoGpu(reason) | Self::Broken(reason)) = self;
        out.write_str(reason)
    }
}

pub fn libraries() -> Result<&'static Libraries, &'static Unavailable> {
    static LOADED: OnceLock<Result<Libraries, Unavailable>> = OnceLock::new();
    let load = || {
        let (driver, devices) = driver()?;
        Ok(Libraries { driver, devices, cublas: cublas().map_err(Unavailable::Broken)? })
    };
    LOADED.get_or_init(load).as_ref()
}

/// The error is the dynamic loader's.
fn open(file: &Path) -> Result<Library, String> {
    // SAFETY: only NVIDIA's libraries are named, whose initialisers ask nothing of their caller.
    unsafe { Library::new(file.as_os_str()) }
        .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

fn get_driver() -> String {
    let series = match BUILD.cuda.0 {
        12 => " 525 or later".into(),
        13 => " 580 or later".into(),
        major => format!(" for CUDA {major}"),
    };
    format!("Install NVIDIA's driver{series}, from your distribution or https://www.nvidia.com/drivers")
}

/// Loads the driver, and returns its version and how many devices it shows.
fn driver() -> Result<(Version, usize), Unavailable> {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    if let Some(list @ ("" | "-1")) = visible.as_deref().map(str::trim) {
        return Err(Unavailable::NoGpu(format!("CUDA_VISIBLE_DEVICES={list:?} shows no GPU")));
    }
    let without_device = |reason: String| {
        if !pci::has_card(Path::new(pci::DEVICES)) {
            return Unavailable::NoGpu(reason);
        }
        Unavailable::Broken(format!(
            "this machine has an NVIDIA GPU, but {reason}. {}, or start the container with --gpus all",
            get_driver()
        ))
    };
    let in_folder = |folder: &str| open(&Path::new(folder).join("libcuda.so.1"));
    let library = in_folder("")
        .or_else(|error| folders::OF_DRIVER.iter().find_map(|folder| in_folder(folder).ok()).ok_or(error));
    let library = library.map_err(|error| without_device(format!("there is no NVIDIA driver ({error})")))?;
    let lacking = stubs::bind(library, stubs::DRIVER);

    let mut version = 0;
    // SAFETY: it writes one integer, and may be called before `cuInit`.
    let _stays_zero = unsafe { sys::cuDriverGetVersion(&mut version) };
    let version = Version(version / 1000, version % 1000 / 10);
    let devices = match (CudaContext::device_count(), visible) {
        (Ok(count @ 1..), _) => count as usize,
        (Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)), _) => {
            return Err(without_device("libcuda.so.1 is a toolkit's stub, not the NVIDIA driver".into()));
        }
        (Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)), None) => {
            return Err(without_device("the NVIDIA driver shows no GPU".into()));
        }
        (Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)), Some(list)) => {
            return Err(Unavailable::Broken(format!(
                "CUDA_VISIBLE_DEVICES={list:?} names no GPU that the NVIDIA driver has. Check nvidia-smi -L"
            )));
        }
        (Err(error), _) => {
            return Err(Unavailable::Broken(format!(
                "the NVIDIA driver, for CUDA {version}, does not start: {error}. Check nvidia-smi"
            )));
        }
    };
    // Machine code runs on any driver of its toolkit's major version.
    let needed = Version(BUILD.cuda.0, 0);
    let fault = match lacking {
        _ if version < needed => format!("runs CUDA up to {version}, and this build needs {needed}"),
        Some(name) => format!("runs CUDA {version}, but lacks {name}"),
        None => return Ok((version, devices)),
    };
    Err(Unavailable::Broken(format!("the NVIDIA driver {fault}. {}", get_driver())))
}

/// One of cuBLAS's two libraries.
struct Found {
    library: Library,
    version: Version,
    patch: c_int,
}

impl Found {
    fn open(folder: &Path, name: &str, major: i32) -> Result<Self, String> {
        let library = open(&folder.join(format!("lib{name}.so.{major}")))?;
        // SAFETY: both libraries have this function, which needs no device and writes one integer.
        let [major, minor, patch] = unsafe {
            let get =
                library.get::<unsafe extern "C" fn(c_int, *mut c_int) -> c_int>(format!("{name}GetProperty"));
            let get = get.map_err(|error| format!("lib{name} does not tell its version: {error}"))?;
            [0, 1, 2].map(|property| {
                let mut value = 0;
                get(property, &mut value);
                value
            })
        };
        Ok(Self { library, version: Version(major, minor), patch })
    }

    fn describe(&self, folder: &Path) -> String {
        let place =
            if folder == Path::new("") { "the library path".into() } else { folder.to_string_lossy() };
        format!("{}.{} in {place}", self.version, self.patch)
    }
}

/// Binds the first cuBLAS that is new enough, and describes it.
fn cublas() -> Result<String, String> {
    let (major, folders) = (BUILD.cuda.0, folders::of_library("cublas"));
    let (needed, mut old, mut first_error) = (Version(major, 0).max(OLDEST_CUBLAS), None, None);
    for folder in &folders {
        // cuBLASLt first, so that cuBLAS takes the one beside it.
        let both = Found::open(folder, "cublasLt", major)
            .and_then(|lt| Ok([lt, Found::open(folder, "cublas", major)?]));
        match both {
            Ok([lt, blas]) if lt.version.min(blas.version) >= needed => {
                let found = blas.describe(folder);
                let lacking =
                    stubs::bind(lt.library, stubs::CUBLAS_LT).or(stubs::bind(blas.library, stubs::CUBLAS));
                return lacking.map_or(Ok(found.clone()), |name| Err(format!("cuBLAS {found} lacks {name}")));
            }
            Ok([lt, blas]) if lt.version < blas.version => {
                old = old.or(Some(format!("cuBLASLt {}", lt.describe(folder))))
            }
            Ok([_, blas]) => old = old.or(Some(format!("cuBLAS {}", blas.describe(folder)))),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    let mut earlier = (11..major).rev().flat_map(|major| folders.iter().map(move |folder| (folder, major)));
    let old = old.or_else(|| {
        earlier.find_map(|(folder, major)| {
            Some(format!("cuBLAS {}", Found::open(folder, "cublasLt", major).ok()?.describe(folder)))
        })
    });
    let found = match old {
        Some(old) => format!("found only {old}"),
        None => format!("found none ({})", first_error.unwrap_or_default()),
    };
    let wheel = if major == 12 { "nvidia-cublas-cu12" } else { "nvidia-cublas" };
    Err(format!(
        "this build needs cuBLAS {needed} or a later {major}.x, and {found}. Run pip install '{wheel}>={needed},<{}' \
         in sconce's or the active Python environment, or put a CUDA toolkit's lib64 in LD_LIBRARY_PATH",
        major + 1
    ))
}

/// Binds the first NCCL that is new enough, and describes it.
pub fn nccl() -> Result<&'static str, &'static str> {
    static LOADED: OnceLock<Result<String, String>> = OnceLock::new();
    let named = |code: c_int| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
    let load = || {
        let mut found = "none".to_owned();
        for folder in folders::of_library("nccl") {
            let Ok(library) = open(&folder.join("libnccl.so.2")) else { continue };
            let mut code = 0;
            // SAFETY: every release has this function, which needs no device and writes one integer.
            let _stays_zero = unsafe {
                library
                    .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")
                    .map(|get| get(&mut code))
            };
            if code >= OLDEST_NCCL {
                let lacking = stubs::bind(library, stubs::NCCL);
                return lacking
                    .map_or(Ok(named(code)), |name| Err(format!("NCCL {} lacks {name}", named(code))));
            }
            found = format!("only {}", named(code));
        }
        Err(format!(
            "this needs NCCL {} or later, and found {found}. Run pip install nvidia-nccl-cu{} in sconce's or the active \
             Python environment, or put the folder of libnccl.so.2 in LD_LIBRARY_PATH",
            named(OLDEST_NCCL),
            BUILD.cuda.0
        ))
    };
    LOADED.get_or_init(load).as_deref().map_err(String::as_str)
}

//! What the doctor has found, as JSON or as tables.

use std::collections::BTreeMap;
use std::{env, fmt, fs};

use serde::Serialize;
use serde_json::{Map, Value};

use sconce_worker::WHAT_TO_SEND;

/// The variables that decide which card and libraries are found. None holds a secret, so a report can be posted as it is.
const VARIABLES: [&str; 7] = [
    "CONDA_PREFIX",
    "CUDA_HOME",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "NVIDIA_VISIBLE_DEVICES",
    "VIRTUAL_ENV",
];

#[derive(Default, Serialize)]
pub struct Report {
    version: &'static str,
    cuda_kernels: String,
    system: String,
    /// The version line of NVIDIA's kernel module.
    kernel_module: Option<String>,
    environment: BTreeMap<&'static str, String>,
    /// The driver's and cuBLAS's versions, if the device cannot be opened.
    pub libraries: Option<String>,
    /// `None` if the device cannot be opened.
    pub device: Option<String>,
    pub remark: Option<String>,
    pub tests: Vec<Test>,
    pub speed: Option<Speed>,
    pub errors: Vec<String>,
}

#[derive(Serialize)]
pub struct Test {
    pub name: String,
    pub dtype: &'static str,
    pub passed: bool,
    /// The test's error and its limit, or why it did not run.
    pub result: String,
}

#[derive(Serialize)]
pub struct Speed {
    pub bytes_per_second: f64,
    pub flops_per_second: f64,
    /// The kernels that were chosen, in the form that `SCONCE_KERNELS` takes.
    pub choices: String,
    pub kernels: Vec<Timing>,
}

#[derive(Serialize)]
pub struct Timing {
    pub kernel: &'static str,
    pub shape: Map<String, Value>,
    pub seconds: f64,
    pub share_of_ceiling: f64,
}

impl Report {
    pub fn of_this_machine() -> Self {
        #[cfg(feature = "cuda")]
        let cuda_kernels = sconce_ops::cuda::BUILD.to_string();
        #[cfg(not(feature = "cuda"))]
        let cuda_kernels = "none: built without --features cuda".into();
        let first_line = |file| Some(fs::read_to_string(file).ok()?.lines().next()?.to_owned());
        let system = sysinfo::System::long_os_version().unwrap_or_default();
        let release = first_line("/proc/sys/kernel/osrelease").unwrap_or_default();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            cuda_kernels,
            system: format!("{system}, kernel {release}, {}", env::consts::ARCH),
            kernel_module: first_line("/proc/driver/nvidia/version"),
            environment: VARIABLES
                .into_iter()
                .filter_map(|name| Some((name, env::var(name).ok()?)))
                .collect(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Build:        sconce {}", self.version)?;
        writeln!(out, "CUDA kernels: {}", self.cuda_kernels)?;
        writeln!(out, "System:       {}", self.system)?;
        self.kernel_module.iter().try_for_each(|module| writeln!(out, "              {module}"))?;
        self.environment
            .iter()
            .try_for_each(|(name, value)| writeln!(out, "              {name}={value:?}"))?;
        self.libraries.iter().try_for_each(|libraries| writeln!(out, "Libraries:    {libraries}"))?;
        writeln!(out, "Device:       {}", self.device.as_deref().unwrap_or("none"))?;
        self.remark.iter().try_for_each(|remark| writeln!(out, "              {remark}"))?;
        if !self.tests.is_empty() {
            writeln!(out, "\nSelf-tests against the reference")?;
        }
        for Test { name, dtype, passed, result } in &self.tests {
            writeln!(out, "  {:4}  {name:52} {dtype:9} {result}", if *passed { "ok" } else { "FAIL" })?;
        }
        self.speed.iter().try_for_each(|speed| speed.fmt(out))?;
        self.errors.iter().try_for_each(|error| writeln!(out, "\nFailed: {error}"))?;
        writeln!(out, "\n{WHAT_TO_SEND}.")
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (gigabytes, teraflops) = (self.bytes_per_second / 1e9, self.flops_per_second / 1e12);
        writeln!(out, "\nSpeed in bfloat16, and its share of the nearer ceiling")?;
        writeln!(
            out,
            "  A copy moves {gigabytes:.1} GB/s, and a large product runs at {teraflops:.2} TFLOP/s"
        )?;
        writeln!(out, "  The kernels are SCONCE_KERNELS={}", self.choices)?;
        for Timing { kernel, shape, seconds, share_of_ceiling } in &self.kernels {
            let shape: Vec<String> = shape.iter().map(|(name, size)| format!("{name} {size}")).collect();
            let (micros, percent) = (seconds * 1e6, share_of_ceiling * 100.0);
            writeln!(out, "  {kernel:17} {micros:9.1} us {percent:4.0}%  {}", shape.join(", "))?;
        }
        Ok(())
    }
}

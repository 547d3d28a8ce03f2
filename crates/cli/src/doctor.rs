//! `sconce doctor`: the build, the device, and whether and how fast each kernel works there.

use std::fmt;
use std::io::Write;

use anyhow::{Result, ensure};
use sconce_ops::Precision;
use sconce_ops::trials::{self, Case, Subject};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::args::DoctorArgs;
use crate::device::Device;
use crate::environment::Environment;

#[cfg(feature = "cuda")]
const KERNELS: &str = sconce_ops::cuda::BUILD;
#[cfg(not(feature = "cuda"))]
const KERNELS: &str = "none: built without --features cuda";

#[derive(Serialize)]
struct Report {
    version: &'static str,
    cuda_kernels: &'static str,
    device: String,
    remark: Option<&'static str>,
    tests: Vec<Test>,
    speed: Option<Speed>,
}

#[derive(Serialize)]
struct Test {
    name: String,
    dtype: &'static str,
    passed: bool,
    /// Its error beside the limit, or why it did not run.
    result: String,
}

#[derive(Serialize)]
struct Speed {
    bytes_per_second: f64,
    flops_per_second: f64,
    kernels: Vec<Timing>,
}

#[derive(Serialize)]
struct Timing {
    kernel: &'static str,
    shape: Map<String, Value>,
    seconds: f64,
    share_of_ceiling: f64,
}

pub fn doctor(args: &DoctorArgs, environment: &Environment) -> Result<()> {
    let (device, remark) = Device::open(args.device, environment)?;
    let tests: Vec<Test> = cases(&device).into_iter().map(test).collect();
    let failures = tests.iter().filter(|test| !test.passed).count();
    let (speed, fault) = speed(&device).map_or_else(|error| (None, Some(error)), |speed| (speed, None));
    let (version, device) = (env!("CARGO_PKG_VERSION"), device.to_string());
    let report = Report { version, cuda_kernels: KERNELS, device, remark, tests, speed };
    let text = if args.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    std::io::stdout().write_all(text.as_bytes())?;
    ensure!(
        failures == 0,
        "{failures} of {} self-tests have failed. Do not serve on this device",
        report.tests.len()
    );
    fault.map_or(Ok(()), |error| Err(error.context("cannot time the kernels")))
}

/// A case and what it runs on, with the type's name and anything more that sets it apart.
type Planned = (Box<dyn Case>, Subject, &'static str, String);

fn cases(device: &Device) -> Vec<Planned> {
    let common = |subject: &dyn Fn() -> Subject, precision: Precision| -> Vec<Planned> {
        trials::self_tests()
            .into_iter()
            .map(|case| (case, subject(), precision.name(), String::new()))
            .collect()
    };
    match device {
        Device::Cpu { cpu, .. } => common(&|| Subject::Cpu(cpu.clone()), Precision::F32),
        #[cfg(feature = "cuda")]
        Device::Gpu(gpu) => {
            use sconce_ops::cuda::{Native, Paths};

            let mut cases = Vec::new();
            for precision in [Precision::Bf16, Precision::F16] {
                cases.extend(common(&|| Subject::Gpu(gpu.clone(), precision, Paths::default()), precision));
                for format in sconce_ops::Format::ALL {
                    for path in Native::possible(&gpu.card, format) {
                        let subject = Subject::Gpu(gpu.clone(), precision, Paths::only(format, path));
                        cases.push((
                            Box::new(trials::Narrow::rounded(format)),
                            subject,
                            precision.name(),
                            format!(", {}", path.name()),
                        ));
                    }
                }
            }
            cases
        }
    }
}

fn test((case, subject, dtype, detail): Planned) -> Test {
    let (passed, result) = match trials::judge(case.as_ref(), &subject) {
        Ok(finding) => {
            (finding.passed(), format!("error {:.1e}, limit {:.1e}", finding.error, finding.limit))
        }
        Err(error) => (false, error.to_string()),
    };
    Test { name: case.name() + &detail, dtype, passed, result }
}

fn speed(device: &Device) -> Result<Option<Speed>> {
    match device {
        Device::Cpu { .. } => Ok(None),
        #[cfg(feature = "cuda")]
        Device::Gpu(gpu) => {
            let (ceilings, speeds) = sconce_ops::cuda::measure(gpu)?;
            let timing = |speed: &sconce_ops::cuda::Speed| Timing {
                kernel: speed.kernel,
                shape: speed.shape.iter().map(|&(name, size)| (name.to_owned(), size.into())).collect(),
                seconds: speed.seconds,
                share_of_ceiling: speed.share(ceilings),
            };
            let sconce_ops::cuda::Ceilings { bytes_per_second, flops_per_second } = ceilings;
            Ok(Some(Speed {
                bytes_per_second,
                flops_per_second,
                kernels: speeds.iter().map(timing).collect(),
            }))
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Build:        sconce {}", self.version)?;
        writeln!(out, "CUDA kernels: {}", self.cuda_kernels)?;
        writeln!(out, "Device:       {}", self.device)?;
        self.remark.map_or(Ok(()), |remark| writeln!(out, "              {remark}"))?;
        writeln!(out, "\nSelf-tests against the reference")?;
        for Test { name, dtype, passed, result } in &self.tests {
            writeln!(out, "  {:4}  {name:52} {dtype:9} {result}", if *passed { "ok" } else { "FAIL" })?;
        }
        let Some(speed) = &self.speed else { return Ok(()) };
        let (gigabytes, teraflops) = (speed.bytes_per_second / 1e9, speed.flops_per_second / 1e12);
        writeln!(out, "\nSpeed in bfloat16, and its share of the nearer ceiling")?;
        writeln!(
            out,
            "  A copy moves {gigabytes:.1} GB/s, and a large product runs at {teraflops:.2} TFLOP/s"
        )?;
        for Timing { kernel, shape, seconds, share_of_ceiling } in &speed.kernels {
            let shape: Vec<String> = shape.iter().map(|(name, size)| format!("{name} {size}")).collect();
            let (micros, percent) = (seconds * 1e6, share_of_ceiling * 100.0);
            writeln!(out, "  {kernel:17} {micros:9.1} us {percent:4.0}%  {}", shape.join(", "))?;
        }
        Ok(())
    }
}

//! `sconce doctor`: the build, the machine, and whether and how fast each kernel works there.

#[cfg(feature = "cuda")]
mod gpu;
mod report;

use std::io::Write;

use anyhow::{Result, bail};
use sconce_ops::selftest::{self, Case, TestBackend};
use sconce_ops::{Bf16Dot, Format, Precision};
use sconce_worker::{Device, WHAT_TO_SEND};

use self::report::{Report, Test};
use crate::args::DoctorArgs;
use crate::environment::Environment;

/// Prints the whole report even if something fails, and only then returns the error.
pub fn doctor(args: &DoctorArgs, environment: &Environment) -> Result<()> {
    let mut report = Report::of_this_machine();
    match Device::open(args.device, environment.cpu_isa, environment.cpu_threads) {
        Ok((device, remark)) => {
            (report.device, report.remark) = (Some(device.to_string()), remark);
            examine(device, environment, &mut report);
        }
        Err(error) => {
            report.errors.push(format!("{error:#}"));
            #[cfg(feature = "cuda")]
            gpu::note_libraries(&mut report);
        }
    }
    if let failures @ 1.. = report.tests.iter().filter(|test| !test.passed).count() {
        report.errors.insert(0, format!("{failures} of {} self-tests have failed", report.tests.len()));
    }
    let text = if args.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    std::io::stdout().write_all(text.as_bytes())?;
    if !report.errors.is_empty() {
        bail!("{}. {WHAT_TO_SEND}", report.errors.join("; "));
    }
    Ok(())
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn examine(device: Device, environment: &Environment, report: &mut Report) {
    match device {
        Device::Cpu { cpu, .. } => {
            let tested = TestBackend::Cpu(cpu.clone());
            report.tests.extend(
                selftest::self_tests().iter().map(|case| test(case.as_ref(), &tested, Precision::F32)),
            );
            if let Some(&dot) = Bf16Dot::available().first() {
                let (tested, cases) =
                    (TestBackend::Cpu(cpu.with_bf16_dot(dot)), selftest::bf16_self_tests(dot, Format::ALL));
                report.tests.extend(cases.iter().map(|case| test(case.as_ref(), &tested, Precision::Bf16)));
            }
        }
        #[cfg(feature = "cuda")]
        Device::Gpu(gpu) => gpu::examine(&gpu, environment.kernel_choices, report),
    }
}

fn test(case: &dyn Case, tested: &TestBackend, precision: Precision) -> Test {
    let (passed, result) = match selftest::judge(case, tested) {
        Ok(finding) => {
            (finding.passed(), format!("error {:.1e}, limit {:.1e}", finding.error, finding.limit))
        }
        Err(error) => (false, error.to_string()),
    };
    Test { name: case.name(), dtype: precision.name(), passed, result }
}

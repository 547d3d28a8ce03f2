//! The doctor's tests and timings on a GPU.

use sconce_ops::cuda::{self, Ceilings, Gpu, Native, Needs, Paths, Tested};
use sconce_ops::plan::KernelChoices;
use sconce_ops::selftest::{self, QuantLinear, TestBackend};
use sconce_ops::{Format, Precision};

use super::report::{Report, Speed, Test, Timing};
use super::test;

pub fn examine(gpu: &Gpu, pinned: Option<KernelChoices>, report: &mut Report) {
    let [paths, _] = [Precision::Bf16, Precision::F16].map(|precision| {
        test_kernels(gpu, precision, &mut report.tests);
        start_up(gpu, precision, &mut report.tests)
    });
    match speed(gpu, paths, pinned) {
        Ok(speed) => report.speed = Some(speed),
        Err(error) => report.errors.push(format!("cannot time the kernels: {error}")),
    }
}

pub fn note_libraries(report: &mut Report) {
    report.libraries = cuda::libraries().ok().map(ToString::to_string);
}

fn test_kernels(gpu: &Gpu, precision: Precision, tests: &mut Vec<Test>) {
    let tested = |paths| TestBackend::Gpu(gpu.clone(), precision, paths);
    tests.extend(
        selftest::self_tests().iter().map(|case| test(case.as_ref(), &tested(Paths::default()), precision)),
    );
    for format in Format::FLOATS {
        for path in Native::possible(&gpu.card, format) {
            let test =
                test(&QuantLinear::with_act_quant(format), &tested(Paths::only(format, path)), precision);
            tests.push(Test { name: format!("{}, {}", test.name, path.name()), ..test });
        }
    }
}

/// Says what a server would do about a failure, and returns the paths that it would take.
fn start_up(gpu: &Gpu, precision: Precision, tests: &mut Vec<Test>) -> Paths {
    let (paths, faults) = match cuda::self_test(gpu, &Needs::all(precision)) {
        Ok(Tested { paths, warnings }) => (paths, warnings),
        Err(error) => (Paths::default(), vec![format!("A server that needs it stops: {error}")]),
    };
    let result = if faults.is_empty() { "no fallback is needed".into() } else { faults.join(". ") };
    let name = "the start-up self-tests of all models".into();
    tests.push(Test { name, dtype: precision.name(), passed: faults.is_empty(), result });
    paths
}

fn speed(gpu: &Gpu, paths: Paths, pinned: Option<KernelChoices>) -> anyhow::Result<Speed> {
    let (ceilings @ Ceilings { bytes_per_second, flops_per_second }, choices, speeds) =
        cuda::measure(gpu, paths, pinned)?;
    let timing = |speed: &cuda::Speed| Timing {
        kernel: speed.kernel,
        shape: speed.shape.iter().map(|&(name, size)| (name.to_owned(), size.into())).collect(),
        seconds: speed.seconds,
        share_of_ceiling: speed.share(ceilings),
    };
    Ok(Speed {
        bytes_per_second,
        flops_per_second,
        choices: choices.to_string(),
        kernels: speeds.iter().map(timing).collect(),
    })
}

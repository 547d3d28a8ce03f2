//! `sconce doctor`, on the best device that this build can use.

use serde_json::Value;

use crate::harness::*;

fn doctor(flags: &[&str]) -> String {
    let output = sconce().arg("doctor").args(flags).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_names_the_build_and_the_device_and_passes_its_tests() {
    let text = doctor(&["--device", "cpu"]);
    assert!(text.contains(env!("CARGO_PKG_VERSION")) && text.contains("the CPU with"), "{text}");
    assert_eq!(text.contains("without --features cuda"), cfg!(not(feature = "cuda")), "{text}");
    let of_dot_products = sconce_ops::Bf16Dot::available().first().map_or(0, |_| 9);
    assert_eq!(text.matches("\n  ok ").count(), 41 + of_dot_products, "{text}");
    assert!(text.lines().last().unwrap().contains("sconce doctor --json"), "{text}");
}

#[test]
fn its_json_has_speeds_where_there_is_a_gpu() {
    let report: Value = serde_json::from_str(&doctor(&["--json"])).unwrap();
    assert!(report["tests"].as_array().unwrap().iter().all(|test| test["passed"] == true), "{report}");
    let kernels = report["speed"]["kernels"].as_array().cloned().unwrap_or_default();
    for name in
        ["linear", "linear_nvfp4", "add_norm", "cache_write", "attention", "delta_net", "sample_filtered"]
    {
        let timed =
            kernels.iter().any(|kernel| kernel["kernel"] == name && kernel["seconds"].as_f64() > Some(0.0));
        assert_eq!(timed, cfg!(feature = "cuda"), "{name} in {report}");
    }
}

#[test]
fn a_device_that_cannot_be_opened_still_gets_a_report() {
    let mut command = sconce();
    command
        .args(["doctor", "--json", "--device", "cuda:99"])
        .env("CUDA_HOME", "/cuda")
        .env("HF_TOKEN", "secret");
    let output = command.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        report["device"].is_null() && report["errors"][0].as_str().unwrap().contains("cuda:99"),
        "{report}"
    );
    assert!(
        report["environment"]["CUDA_HOME"] == "/cuda" && !report.to_string().contains("secret"),
        "{report}"
    );
    assert!(report["system"].as_str().unwrap().contains(std::env::consts::ARCH), "{report}");
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("To report a fault")
    );
}

//! A first start on machines that lack something, and on cards where something is broken.

use std::collections::BTreeSet;
use std::path::Path;

use sconce_models::testing::Exporter;
use serde_json::{Value, json};

use super::{Calls, Traced};
use crate::drafts::MTP;
use crate::gpu::{ON_GPU, mixed_traffic};
use crate::harness::*;
use crate::images::{RED, SMALL, data_url, scores, seeing_checkpoint};
use crate::quantized::{logprobs, mean_error, on_cpu, twins};

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{phrases:?} in {text}");
}

/// Makes each of the simulator's libraries appear in `folder`.
fn link_libraries(folder: &Path, names: &[&str]) {
    let simulator = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap())
        .find(|folder| folder.join("libcuda.so.1").exists())
        .unwrap();
    std::fs::create_dir_all(folder).unwrap();
    for name in names {
        std::os::unix::fs::symlink(simulator.join(name), folder.join(name)).unwrap();
    }
}

#[test]
fn without_a_driver_it_says_so_once_and_serves_on_the_cpu() {
    let folder = checkpoint();
    let server = Server::start(command(folder.path(), "--device auto").env_remove("LD_LIBRARY_PATH"));
    let warnings: Vec<_> = server.start_log.lines().filter(|line| line.contains("WARN")).collect();
    assert!(matches!(warnings[..], [line] if line.contains("libcuda.so.1")), "{}", server.start_log);
    assert_eq!(server.complete(json!({}))["finish_reason"], "length");
    let message = refusal(command(folder.path(), "--device cuda").env_remove("LD_LIBRARY_PATH"));
    assert_says(&message, &["no NVIDIA driver", "--device cpu"]);
}

#[test]
fn a_card_that_cannot_be_used_stops_the_server_with_the_remedy() {
    let folder = checkpoint();
    for (variable, value, phrases) in [
        ("GPU_SIM_DRIVER_VERSION", "12040", ["up to 12.4", "needs 13.0", "driver 580 or later"]),
        ("GPU_SIM_CUBLAS_VERSION", "120405", ["only cuBLAS 12.4.5", "needs cuBLAS 13.0", "pip install"]),
        ("CUDA_VISIBLE_DEVICES", "7", ["\"7\" names no GPU", "nvidia-smi", "--device cpu"]),
    ] {
        assert_says(&refusal(command(folder.path(), "--device auto").env(variable, value)), &phrases);
    }
}

#[test]
fn cublas_is_found_in_nvidia_s_wheel_and_is_asked_for_without_it() {
    let (folder, python) = (checkpoint(), tempfile::tempdir().unwrap());
    link_libraries(&python.path().join("driver"), &["libcuda.so.1"]);
    let start = || {
        let mut command = command(folder.path(), "--device auto --kv-cache-memory-bytes 4M --max-num-seqs 1");
        command.env("LD_LIBRARY_PATH", python.path().join("driver")).env("VIRTUAL_ENV", python.path());
        command
    };
    // A toolkit of the machine's own would be found.
    if !Path::new("/usr/local/cuda").exists() {
        assert_says(
            &refusal(&mut start()),
            &["found none", "libcublasLt.so.13", "pip install 'nvidia-cublas>=13.0,<14'"],
        );
    }
    let wheel = python.path().join("lib/python3.12/site-packages/nvidia/cu13/lib");
    link_libraries(&wheel, &["libcublas.so.13", "libcublasLt.so.13"]);
    assert_says(&Server::start(&mut start()).start_log, &[&format!("cuBLAS 13.1.0 in {}", wheel.display())]);
}

/// Each kernel's name, and each library call with its types and scale modes.
fn paths_in(calls: &Calls) -> BTreeSet<String> {
    let path = |call: &String| match call.split(' ').collect::<Vec<_>>()[..] {
        ["cuLaunchKernel" | "cuLaunchKernelEx", kernel, ..] => Some(kernel.to_owned()),
        ["cublasLtMatmul", _, _, _, _, _, _, ref mode @ ..] => Some(mode.join(" ")),
        [name @ ("cublasGemmEx" | "cuGraphLaunch"), ..] => Some(name.to_owned()),
        _ => None,
    };
    calls.0.iter().filter_map(path).collect()
}

#[test]
fn the_self_test_reaches_all_that_serving_does() {
    let seeing = seeing_checkpoint(json!({ "mtp_num_hidden_layers": 1 }));
    let ([blocks, _], [mixed, _]) = (twins(Exporter::Fp8Blocks), twins(Exporter::ModelOptMixed));
    for (card, folder, flags) in [
        ("sm_80", &seeing, format!("{SMALL} --max-model-len 512 {MTP} --dtype half")),
        ("sm_90", &blocks, "--kv-cache-dtype fp8".into()),
        ("sm_120", &mixed, "--enforce-eager".into()),
    ] {
        let start = || {
            let mut command = command(folder.path(), &format!("{ON_GPU} {flags}"));
            command.env("GPU_SIM_CARD", card);
            command
        };
        let (tested, mut traced) =
            (paths_in(&Calls::of_self_test(&mut start())), Traced::start(&mut start()));
        mixed_traffic(&traced.server);
        if flags.contains(SMALL) {
            scores(&traced.server, &[&data_url(RED)]);
        }
        let served = paths_in(&traced.calls());
        assert!(
            served.len() > 12 && served.is_subset(&tested),
            "{card}: {:?}",
            Vec::from_iter(served.difference(&tested))
        );
    }
}

/// The logprobs of a long prompt and of three tokens after it, of which there is no choice.
fn prefill_and_decode(server: &Server) -> Vec<f64> {
    let prompt: Vec<u32> = (0..300).map(|at| at * at % 251).collect();
    let request =
        json!({ "prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 3, "allowed_token_ids": [97] });
    let scores = server.complete(request)["logprobs"]["token_logprobs"].take();
    scores.as_array().unwrap()[1..].iter().map(|score| score.as_f64().unwrap()).collect()
}

#[test]
fn a_wrong_kernel_gives_way_to_another_and_is_named() {
    let (hybrid, [quantized, _]) = (checkpoint_of("Qwen3_5"), twins(Exporter::Fp8Blocks));
    let of_hybrid = [
        ("skinny_gemm", "skinny_gemm"),
        ("cublasGemmEx", "cuBLAS's GEMM"),
        ("attn_decode", "attn_decode"),
        ("attn_wgmma", "attn_wgmma"),
        ("attn_wgmma,attn_prefill", "attn_prefill"),
        ("merge_partials", "merge_partials"),
        ("delta_step", "delta_step"),
        ("delta_scan", "delta_chunks"),
        ("cuGraphLaunch", "CUDA graph"),
        ("add_norm", "norms"),
    ];
    for (folder, faults) in [
        (hybrid, &of_hybrid[..]),
        (quantized, &[("skinny_gemm_fp8", "for quantized weights"), ("dequantize", "dequantize")]),
    ] {
        let expected = prefill_and_decode(&Server::start(&mut command(folder.path(), "--dtype float32")));
        for (broken, name) in faults {
            let flags = "--device cuda --kv-cache-memory-bytes 16M --max-num-seqs 2 --dtype half --linear-backend marlin";
            let mut traced = Traced::start(
                command(folder.path(), flags).env("GPU_SIM_CARD", "sm_90").env("GPU_SIM_BROKEN", broken),
            );
            let warnings: Vec<_> =
                traced.server.start_log.lines().filter(|line| line.contains("Serving without")).collect();
            assert!(
                matches!(warnings[..], [line] if line.contains("WARN") && line.contains(name)),
                "{broken}: {warnings:?}"
            );
            traced.calls();
            let got = prefill_and_decode(&traced.server);
            let worst =
                got.iter().zip(&expected).map(|(got, expected)| (got - expected).abs()).fold(0.0, f64::max);
            assert!(got.len() == 302 && worst < 0.1, "{broken}: {worst}");
            let calls = traced.calls();
            broken.split(',').for_each(|kernel| assert_eq!(calls.with(kernel), [""; 0]));
        }
    }
}

#[test]
fn a_wrong_kernel_with_nothing_to_fall_back_on_stops_the_server() {
    let folder = checkpoint();
    for (broken, name) in [
        ("cache_write", "cache and attention"),
        ("sample", "sampling"),
        ("skinny_gemm,cublasGemmEx", "linear"),
        ("attn_", "attention"),
    ] {
        let message = refusal(command(folder.path(), ON_GPU).env("GPU_SIM_BROKEN", broken));
        assert_says(&message, &[name, "nothing to fall back on", "sconce doctor --json"]);
    }
}

#[test]
fn a_fault_that_ends_the_context_stops_the_server_with_its_cause() {
    let [folder, _] = twins(Exporter::Fp8Blocks);
    for (faulting, phrase) in [("skinny_gemm", "linear"), ("cublasLtMatmul", "--linear-backend marlin")] {
        let mut command = command(folder.path(), ON_GPU);
        let message = refusal(command.env("GPU_SIM_CARD", "sm_90").env("GPU_SIM_FAULTING", faulting));
        assert_says(&message, &[phrase, "illegal memory access", "sconce doctor --json"]);
    }
}

#[test]
fn a_shape_that_cublaslt_has_no_algorithm_for_is_dequantized_and_named_once() {
    let [folder, twin] = twins(Exporter::Fp8Blocks);
    let mut command = command(folder.path(), &format!("{ON_GPU} --kv-cache-dtype bfloat16"));
    let mut traced =
        Traced::start(command.env("GPU_SIM_CARD", "sm_90").env("GPU_SIM_CUBLASLT", "refuses-long"));
    let warnings: Vec<_> =
        traced.server.start_log.lines().filter_map(|line| line.split_once("no algorithm")).collect();
    let distinct: BTreeSet<_> = warnings.iter().map(|line| line.1).collect();
    assert!(!warnings.is_empty() && distinct.len() == warnings.len(), "{}", traced.server.start_log);

    traced.calls();
    let (got, expected) = (
        prefill_and_decode(&traced.server),
        prefill_and_decode(&Server::start(&mut self::command(twin.path(), "--dtype float32"))),
    );
    assert!(mean_error(&got[200..299], &expected[200..299]) < 0.06);
    assert_eq!(traced.calls().with("cublasLtMatmul"), [""; 0]);
    assert!(mean_error(&logprobs(&traced.server), &on_cpu(&twin, "--dtype float32")) < 0.4);
    assert!(!traced.calls().with("cublasLtMatmul").is_empty());
}

#[test]
fn a_step_that_cannot_be_captured_is_launched_kernel_by_kernel() {
    let folder = checkpoint();
    let start = |flags: &str| command(folder.path(), &format!("{ON_GPU} {flags}"));
    // The self-test's graphs are smaller than that.
    let server = Server::start(start("").env("GPU_SIM_GRAPH_NODES", "8"));
    assert_says(&server.start_log, &["Cannot capture a CUDA graph", "out of memory"]);
    assert_eq!(server.complete(json!({})), Server::start(&mut start("--enforce-eager")).complete(json!({})));
}

#[test]
fn an_integrated_gpu_has_the_memory_that_the_host_has_available() {
    let folder = checkpoint();
    let dry_run = |integrated| {
        let mut command = command(folder.path(), "--device cuda --max-num-seqs 1 --dry-run");
        // As if the page cache held all of it but a few MiB.
        command
            .env("GPU_SIM_MEMORY_MIB", "8192")
            .env("GPU_SIM_TAKEN_MIB", "8000")
            .env("GPU_SIM_INTEGRATED", integrated);
        command.output().unwrap()
    };
    assert_says(&String::from_utf8_lossy(&dry_run("0").stderr), &["only 192.0 MiB"]);
    let log = String::from_utf8(dry_run("1").stdout).unwrap();
    let free: f64 =
        log.split(" GiB of 8.00 GiB free").next().unwrap().rsplit(' ').next().unwrap().parse().expect(&log);
    assert!((1.0..=4.0).contains(&free), "{log}");
}

#[test]
fn the_doctor_names_a_wrong_kernel_and_its_fallback() {
    let mut command = sconce();
    let output = command.args(["doctor", "--json"]).env("GPU_SIM_BROKEN", "delta_step_f16").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let failed: Vec<_> =
        report["tests"].as_array().unwrap().iter().filter(|test| test["passed"] == false).collect();
    assert!(!output.status.success() && failed.len() == 2, "{report}");
    assert_says(&failed[1].to_string(), &["float16", "without the decode kernel delta_step"]);
    assert_says(&report["device"].to_string(), &["driver for CUDA 13.0", "cuBLAS 13.1.0"]);
}

//! What only the simulator can show: the calls that reach the driver, and cards with little memory.

mod first_contact;
mod launches;
mod offload;
mod ranks;

use std::collections::BTreeMap;
use std::process::Command;

use sconce_models::testing::{Exporter, write_release};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::drafts::{MTP, NGRAM, with_head};
use crate::gpu::{ON_GPU, mixed_traffic};
use crate::harness::*;
use crate::images::{RED, SMALL, data_url, scores, seeing_checkpoint};
use crate::quantized::{logprobs, mean_error, on_cpu, twins};

struct Traced {
    server: Server,
    trace: NamedTempFile,
    lines_read: usize,
}

impl Traced {
    fn start(command: &mut Command) -> Self {
        assert!(
            std::env::var_os("GPU_SIM_CARD").is_some(),
            "use scripts/with-gpu-sim, or pass --skip simulated"
        );
        let trace = NamedTempFile::new().unwrap();
        Self { server: Server::start(command.env("GPU_SIM_TRACE", trace.path())), trace, lines_read: 0 }
    }

    /// The calls since the last time.
    fn calls(&mut self) -> Calls {
        let trace = std::fs::read_to_string(self.trace.path()).unwrap();
        let calls: Vec<String> = trace.lines().skip(self.lines_read).map(String::from).collect();
        self.lines_read += calls.len();
        Calls(calls)
    }
}

#[derive(Debug)]
struct Calls(Vec<String>);

impl Calls {
    /// A dry run ends after it.
    fn of_self_test(command: &mut Command) -> Self {
        let trace = NamedTempFile::new().unwrap();
        let output = command.arg("--dry-run").env("GPU_SIM_TRACE", trace.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Self(std::fs::read_to_string(trace.path()).unwrap().lines().map(String::from).collect())
    }

    fn with(&self, phrase: &str) -> Vec<&String> {
        self.0.iter().filter(|call| call.contains(phrase)).collect()
    }

    fn bytes(&self, phrase: &str) -> Vec<usize> {
        let bytes = |call: &String| call.split(" bytes").next()?.rsplit(' ').next()?.parse().ok();
        self.with(phrase).into_iter().map(|call| bytes(call).expect(call)).collect()
    }
}

#[test]
fn nothing_is_compiled_and_serving_loads_and_allocates_nothing() {
    for (family, flags) in [
        ("Llama", ""),
        ("Gemma3", "--enforce-eager"),
        ("Qwen3_5", ""),
        ("Qwen3_5", MTP),
        ("Qwen3_5Moe", "--cpu-offload-gb 0.0001"),
        ("Llama", "--kv-cache-dtype fp8 --cpu-offload-gb 1"),
    ] {
        let folder = if flags == MTP { with_head() } else { checkpoint_of(family) };
        let mut traced = Traced::start(&mut command(folder.path(), &format!("{ON_GPU} {flags}")));
        let start = traced.calls();
        // candle's modules are PTX text.
        let modules = start.with("cuModuleLoad");
        assert!(
            modules.len() >= 7 && modules.iter().all(|call| call.contains("machine code")),
            "{modules:?}"
        );

        mixed_traffic(&traced.server);
        let serving = traced.calls();
        assert!(!serving.with("attn_").is_empty() && !serving.with("cublasGemmEx").is_empty());
        for call in ["cuModule", "Alloc", "Free", "cuGraphInstantiate", "cuStreamSynchronize"] {
            assert_eq!(serving.with(call), [""; 0], "{flags}");
        }
    }
}

#[test]
fn an_image_allocates_nothing_and_gives_the_numbers_of_the_cpu() {
    let (folder, url) = (seeing_checkpoint(json!({ "mtp_num_hidden_layers": 1 })), data_url(RED));
    let first = |server: &Server| scores(server, &[&url])["content"][0]["logprob"].as_f64().unwrap();
    let expected = first(&Server::start(&mut command(folder.path(), &format!("{SMALL} --dtype float32"))));
    // Steps of three tokens look like decoding, and so would replay a graph.
    for flags in ["--cpu-offload-gb 1", &format!("{MTP} --max-num-batched-tokens 3")] {
        let mut traced = Traced::start(&mut command(
            folder.path(),
            &format!("{ON_GPU} {SMALL} --max-model-len 512 --dtype half {flags}"),
        ));
        traced.calls();
        let (got, calls) = (first(&traced.server), traced.calls());
        assert!((got - expected).abs() < 0.02, "{flags}: {got} for {expected}");
        assert!(calls.with("Alloc").is_empty() && calls.with("interpolate").len() == 1, "{flags}");
    }
}

#[test]
fn a_decode_step_is_one_upload_one_graph_and_one_download_of_tokens() {
    let mut traced = Traced::start(&mut command(checkpoint().path(), ON_GPU));
    traced.calls();
    let request = json!({
        "prompt": [1], "max_tokens": 10, "temperature": 1, "top_k": 9, "logprobs": 5, "repetition_penalty": 1.1,
    });
    traced.server.complete(request.clone());
    let calls = traced.calls();
    let counts =
        ["cuMemcpyHtoD", "cuGraphLaunch", "cuLaunchKernel", "cublas"].map(|call| calls.with(call).len());
    assert_eq!(counts, [10, 10, 0, 0], "{calls:?}");
    assert_eq!(calls.bytes("cuMemcpyDtoH"), [24 + 5 * 8; 10]);
    // One for the upload before, and one for the tokens of the step before, when this one is under way.
    let names = calls.0.iter().map(|call| call.split([' ', '_']).next().unwrap());
    let second_step = [
        "cuEventSynchronize",
        "cuMemcpyHtoDAsync",
        "cuGraphLaunch",
        "cuMemcpyDtoHAsync",
        "cuEventSynchronize",
    ];
    assert_eq!(Vec::from_iter(names.skip(4).take(5)), second_step);

    // A mask has to wait for the token before it, so the sampler is launched apart.
    traced.server.complete(merged(request, json!({ "structured_outputs": { "regex": "[a-z]{99}" } })));
    let calls = traced.calls();
    assert_eq!(["cuGraphLaunch", "cuLaunchKernel"].map(|call| calls.with(call).len()), [10, 10]);
}

#[test]
fn a_graph_s_samples_count_the_drafts_and_the_token_that_the_host_has_not_seen() {
    let folder = with_head();
    let reply = |flags: &str, settings: &serde_json::Value| {
        let server = Server::start(
            command(folder.path(), &format!("{ON_GPU} --logprobs-mode processed_logits {flags}"))
                .env("VLLM_BATCH_INVARIANT", "1"),
        );
        let request = json!({ "prompt": [97], "max_tokens": 30, "seed": 1, "logprobs": 3, "allowed_token_ids": [97, 98, 99, 257] });
        settings
            .as_array()
            .unwrap()
            .iter()
            .map(|own| server.complete(merged(request.clone(), own.clone())))
            .collect::<Vec<_>>()
    };
    let settings = json!([
        { "repetition_penalty": 1.7 },
        { "frequency_penalty": 0.9, "presence_penalty": 0.4, "logit_bias": { "98": 1 }, "temperature": 1 },
        { "prompt": [[97], [98, 99], vec![99; 13]], "repetition_penalty": 1.2, "frequency_penalty": 0.1, "temperature": 1 },
        { "min_tokens": 5, "logit_bias": { "257": 100 }, "ignore_eos": false },
    ]);
    let expected = reply("--enforce-eager --no-async-scheduling", &settings);
    for flags in ["", MTP, NGRAM] {
        assert_eq!(reply(flags, &settings), expected, "{flags}");
    }
}

#[test]
fn a_step_with_drafts_from_the_prompt_is_one_graph_too() {
    let mut traced = Traced::start(&mut command(checkpoint().path(), &format!("{ON_GPU} {NGRAM}")));
    traced.calls();
    traced.server.complete(json!({ "prompt": [97], "max_tokens": 40, "allowed_token_ids": [97] }));
    let calls = traced.calls();
    let [steps, rest @ ..] = ["cuGraphLaunch", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuLaunchKernel"]
        .map(|call| calls.with(call).len());
    assert!(steps < 20 && rest == [steps, steps, 0], "{calls:?}");
}

#[test]
fn a_round_of_drafts_is_one_upload_one_graph_and_one_download() {
    let mut traced = Traced::start(&mut command(with_head().path(), &format!("{ON_GPU} {MTP}")));
    traced.calls();
    // No draft is this token, so each round gives one. Rounds get shorter as the reply runs out of room.
    let request = json!({ "prompt": [1], "max_tokens": 9, "allowed_token_ids": [97], "presence_penalty": 1 });
    traced.server.complete(request.clone());
    let counts = |calls: &Calls| ["cuGraphLaunch", "cuLaunchKernel"].map(|call| calls.with(call).len());
    let calls = traced.calls();
    assert_eq!(counts(&calls), [9, 0]);
    assert_eq!(calls.bytes("cuMemcpyDtoH"), [0, 3, 3, 2, 2, 1, 1, 1, 0].map(|drafts| 24 * (1 + 2 * drafts)));

    // Only a grammar's own samples come after the graph.
    traced.server.complete(merged(request, json!({ "structured_outputs": { "regex": "a{99}" } })));
    assert_eq!(counts(&traced.calls()), [9, 9]);
}

#[test]
fn a_round_of_drafts_is_launched_before_the_host_has_seen_the_one_before() {
    let mut traced = Traced::start(&mut command(with_head().path(), &format!("{ON_GPU} {MTP}")));
    traced.calls();
    let request =
        json!({ "prompt": [1], "max_tokens": 40, "allowed_token_ids": [97], "presence_penalty": 1 });
    traced.server.complete(request);
    let calls = traced.calls();
    // Each step waits twice: for the upload before its own, and for its results.
    let (mut launches, mut waits, mut overlapped) = (0, 0, Vec::new());
    for call in &calls.0 {
        waits += usize::from(call.starts_with("cuEventSynchronize"));
        if call.starts_with("cuGraphLaunch") {
            launches += 1;
            overlapped.push(waits + 2 == 2 * launches);
        }
    }
    // Each round gives one token. The first follows the prompt, and those after these are too near the reply's end.
    assert_eq!(overlapped[..34], [[false; 2].as_slice(), &[true; 32]].concat(), "{calls:?}");
}

#[test]
fn a_grammar_s_masks_are_made_while_its_round_runs_and_the_next_round_follows_at_once() {
    let mut traced = Traced::start(&mut command(with_head().path(), &format!("{ON_GPU} {MTP}")));
    traced.calls();
    let request = json!({ "prompt": [1], "max_tokens": 40, "structured_outputs": { "regex": "a{99}" } });
    traced.server.complete(request);
    let calls = traced.calls();
    let rounds = Vec::from_iter(calls.0.split(|call| call.starts_with("cuGraphLaunch")));
    for calls in &rounds[4..30] {
        let find = |name: &str| calls.iter().position(|call| call.starts_with(name)).expect(name);
        let (drafts, sampler) = (find("cuStreamWaitEvent"), find("cuLaunchKernel"));
        let waits =
            |calls: &[String]| calls.iter().filter(|call| call.starts_with("cuEventSynchronize")).count();
        // For the two kinds of samples of the round before, for this round's drafts, and for this round's upload.
        let parts = [&calls[..drafts], &calls[drafts..sampler], &calls[sampler..]];
        assert_eq!(parts.map(waits), [2, 1, 1], "{calls:#?}");
    }
}

#[test]
fn kernels_that_stream_load_16_bytes_at_a_time_and_banks_seldom_conflict() {
    let census = NamedTempFile::new().unwrap();
    let mut doctor = sconce();
    // Blocks that share a head all load its inputs, which are few beside the states of a batch.
    doctor.args(["doctor", "--device", "cuda"]).env("SCONCE_KERNELS", "delta=whole");
    let output = doctor.env("GPU_SIM_CENSUS", census.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let (census, mut totals) = (std::fs::read_to_string(census.path()).unwrap(), BTreeMap::new());
    for (kernel, counts) in census.lines().filter_map(|line| line.split_once(' ')) {
        for (name, count) in counts.split(' ').filter_map(|count| count.split_once('=')) {
            *totals.entry((kernel, name)).or_insert(0.0) += count.parse::<f64>().unwrap();
        }
    }
    for (&(kernel, _), conflicts) in totals.iter().filter(|(key, _)| key.1 == "conflicts") {
        // The sampler's histograms go by their data, the chunked delta rule reads a few columns, and FP4's scales lie as
        // cuBLASLt wants them.
        let is_excused =
            ["sample", "delta_prepare", "skinny_gemm_fp4"].iter().any(|name| kernel.starts_with(name));
        let share = if is_excused { 0.05 } else { 0.0 };
        assert!(*conflicts <= share * totals[&(kernel, "turns")], "{kernel}: {conflicts}");
    }
    for kernel in [
        "skinny_gemm_16bit_8",
        "skinny_gemm_fp8_8",
        "skinny_gemm_fp4_8",
        "attn_decode_128",
        "attn_decode_64_fp8",
        "delta_step",
    ] {
        let total = |name| totals[&(format!("{kernel}_bf16").as_str(), name)];
        assert!(total("wide") > 0.9 * total("loaded"), "{kernel}");
    }
}

#[test]
fn it_stays_within_its_share_of_a_card_that_others_use() {
    const MIB: usize = 1 << 20;
    let folder = checkpoint();
    let on_shared_card = |share: &str| {
        let mut command = command(folder.path(), &format!("--device cuda --gpu-memory-utilization {share}"));
        command.env("GPU_SIM_MEMORY_MIB", "143000").env("GPU_SIM_TAKEN_MIB", "129000");
        command
    };
    assert!(refusal(&mut on_shared_card("0.2")).contains("only 13.67 GiB of the GPU's 139.65 GiB is free"));
    let mut traced = Traced::start(&mut on_shared_card("0.04"));
    // All of the share but the driver's reserve, short of the arithmetic's slack.
    let allocated = |calls: Calls| calls.bytes("cuMemAlloc").into_iter().sum::<usize>();
    // The self-test has freed all but cuBLAS's workspace.
    let freed = allocated(Calls::of_self_test(&mut on_shared_card("0.04"))) - 32 * MIB;
    let (taken, planned) = (allocated(traced.calls()) - freed, (5720 - 384) * MIB);
    assert!((planned - 16 * MIB..=planned).contains(&taken), "{taken} of {planned}");
}

#[test]
fn sleep_frees_all_that_the_model_has_on_the_card() {
    let folder = seeing_checkpoint(json!({ "mtp_num_hidden_layers": 1 }));
    let mut command = command(
        folder.path(),
        &format!("{ON_GPU} {SMALL} --max-model-len 512 {MTP} -q fp8 --linear-backend marlin"),
    );
    let mut traced = Traced::start(command.env("VLLM_SERVER_DEV_MODE", "1"));
    let start = traced.calls();
    traced.server.ok("/sleep", &json!({}));
    let asleep = traced.calls();
    // What stays is cuBLAS's workspace.
    assert_eq!(
        start.with("cuMemAlloc").len()
            - start.with("cuMemFreeAsync").len()
            - asleep.with("cuMemFreeAsync").len(),
        1,
        "{asleep:?}"
    );
    assert!(asleep.0.last().unwrap().contains("cuStreamSynchronize"), "{asleep:?}");
    traced.server.ok("/wake_up", &json!({}));
    scores(&traced.server, &[&data_url(RED)]);
}

#[test]
fn the_longest_length_that_fits_is_found_and_served() {
    let flags = "--device cuda --max-model-len auto --max-num-seqs 1 --max-num-batched-tokens 64 --load-format dummy \
        --hf-overrides.max_position_embeddings 1000000 --gpu-memory-utilization 1";
    let server = Server::start(command(checkpoint().path(), flags).env("GPU_SIM_MEMORY_MIB", "512"));
    let length = server.ok("/tokenize", &json!({ "prompt": "" }))["max_model_len"].as_u64().unwrap();
    assert!((200_000..500_000).contains(&length), "{length}");
    assert_eq!(server.complete(json!({}))["finish_reason"], "length");
}

#[test]
fn weights_pass_through_a_few_pinned_buffers() {
    let overrides = json!({ "vocab_size": 20_000, "hidden_size": 4096, "head_dim": 16 });
    let flags = format!(
        "{ON_GPU} --enforce-eager --max-num-batched-tokens 9 --load-format dummy --hf-overrides {overrides}"
    );
    let folder = checkpoint();
    let start = || command(folder.path(), &format!("{flags} -q fp8 --linear-backend marlin"));
    let (calls, freed) =
        (Traced::start(&mut start()).calls(), Calls::of_self_test(&mut start()).with("cuMemHostAlloc").len());
    let (copies, pinned) = (calls.bytes("cuMemcpyHtoD"), calls.bytes("cuMemHostAlloc").split_off(freed));
    assert!(copies.iter().sum::<usize>() > 320_000_000 && copies.iter().all(|&bytes| bytes <= 8 << 20));
    assert!(pinned.iter().sum::<usize>() < 70 << 20, "{pinned:?}");
}

#[test]
fn each_card_takes_its_own_arithmetic_once_that_has_passed_its_self_test() {
    use Exporter::{CompressedChannel, CompressedNvfp4, Fp8Blocks, ModelOptMixed};

    let (own, library, dequantized) = ("fp8_gemm", "cublasLtMatmul", "");
    for (card, exporter, cublaslt, kernel, logged) in [
        ("sm_80", Fp8Blocks, None, dequantized, "weights are dequantized"),
        ("sm_89", Fp8Blocks, None, own, "for sconce's kernel"),
        ("sm_90", Fp8Blocks, None, library, "for cuBLASLt"),
        ("sm_90", CompressedChannel, None, library, "for cuBLASLt"),
        ("sm_90", CompressedNvfp4, None, dequantized, "weights are dequantized"),
        ("sm_120", CompressedNvfp4, None, library, "for cuBLASLt"),
        ("sm_120", ModelOptMixed, None, own, "for sconce's kernel"),
        ("sm_90", Fp8Blocks, Some("miscomputes"), dequantized, "without cuBLASLt, whose self-test is off by"),
        ("sm_120", CompressedNvfp4, Some("refuses"), dequantized, "cuBLASLt has no algorithm"),
    ] {
        let [folder, twin] = twins(exporter);
        let mut command = command(folder.path(), &format!("{ON_GPU} --kv-cache-dtype bfloat16"));
        let mut traced = Traced::start(
            command.env("GPU_SIM_CARD", card).envs(cublaslt.map(|fault| ("GPU_SIM_CUBLASLT", fault))),
        );
        assert!(traced.server.start_log.contains(logged), "{}", traced.server.start_log);
        traced.calls();
        let error = mean_error(&logprobs(&traced.server), &on_cpu(&twin, "--dtype float32"));
        let (calls, label) = (traced.calls(), format!("{exporter:?} on {card}"));
        for each in [own, library] {
            assert_eq!(!calls.with(each).is_empty(), each == kernel, "{each} for {label}");
        }
        assert_eq!(!calls.with("add_norm_quant").is_empty(), kernel != dequantized, "{label}");
        assert_eq!(calls.with("Alloc"), [""; 0], "{label}");
        // Rounding to FP4 loses much of a random model, but a wrong scale would lose all.
        let limit = if kernel == dequantized {
            0.06
        } else if exporter == CompressedNvfp4 {
            1.0
        } else {
            0.4
        };
        assert!(error < limit, "{label}: {error}");
    }
}

#[test]
fn a_refusal_to_pin_memory_names_the_limit_of_wsl2() {
    let flags = format!("{ON_GPU} --cpu-offload-gb 1 --load-format dummy --hf-overrides.vocab_size 400000");
    let message = refusal(command(checkpoint().path(), &flags).env("GPU_SIM_PINNED_MIB", "70"));
    assert!(
        message.contains("cannot pin 74 MiB")
            && message.contains("WSL2")
            && message.contains("--cpu-offload-gb"),
        "{message}"
    );
}

/// The log of a start that plans its memory, and then meets a sampling default that is out of range.
fn plan_of(release: &str, flags: &str, total_mib: usize, taken_mib: usize) -> String {
    let (folder, tokenizer) = (tempfile::tempdir().unwrap(), checkpoint());
    write_release(folder.path(), release).unwrap();
    let mut command = command(
        folder.path(),
        &format!("--device cuda {flags} --override-generation-config.top_p 7 --tokenizer"),
    );
    command.env("GPU_SIM_MEMORY_MIB", total_mib.to_string()).env("GPU_SIM_TAKEN_MIB", taken_mib.to_string());
    let output = command.arg(tokenizer.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("top_p"), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn deployed(name: &str) -> String {
    format!("--config {}/configs/{name}.yaml", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn real_deployments_get_at_least_the_cache_that_vllm_gives_them() {
    // About the usable memory of an L40S, an H200, an H100, an RTX PRO 6000 and an RTX 5090, with half a GiB taken by
    // the context.
    for (log, least) in [
        (plan_of("Qwen2.5-7B-Instruct", &deployed("load"), 45_458, 512), 299_584),
        (plan_of("functiongemma-270m-it", &deployed("tools"), 143_155, 143_155 - 14 * 1024), 278_202),
        (plan_of("Qwen3.8-27B", "", 81_079, 512), 262_144),
        (plan_of("Qwen3.8-27B-FP8", &deployed("judge"), 97_249, 512), 699_050),
        (
            plan_of("Qwen3.8-27B-NVFP4", &(deployed("vision") + " --kv-cache-dtype bfloat16"), 32_583, 512),
            80_554,
        ),
        (plan_of("Qwen3.8-27B-NVFP4", &deployed("agent"), 32_583, 512), 138_519),
    ] {
        let tokens =
            log.split("GPU KV cache size: ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
        println!("{tokens:?}");
        assert!(tokens >= Some(least), "{log}");
    }
}

#[test]
fn three_gib_of_the_27b_are_offloaded_without_any_weight_that_a_step_reads_whole() {
    let log = plan_of("Qwen3.8-27B-NVFP4", &deployed("agent"), 32_583, 512);
    assert!(
        log.contains("Offloading 2.37 GiB of the embedding, 6") && log.contains("and 0.0 MiB of weights"),
        "{log}"
    );
    assert!(log.contains("Drafts read the whole lm_head") && !log.contains("no room for drafts"), "{log}");
    let log = plan_of("Qwen3.8-27B-NVFP4", &(deployed("agent") + " --max-model-len 120k"), 32_583, 512);
    assert!(log.contains("Drafts come from a quantized copy"), "{log}");
}

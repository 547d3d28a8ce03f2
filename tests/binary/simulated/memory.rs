//! What a server plans, allocates and frees on a card.

use sconce_models::testing::write_release;
use serde_json::json;

use super::{Calls, Traced};
use crate::drafts::{MTP, with_head};
use crate::gpu::{ON_GPU, mixed_traffic};
use crate::harness::*;
use crate::images::{RED, SMALL, data_url, scores, seeing_checkpoint};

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

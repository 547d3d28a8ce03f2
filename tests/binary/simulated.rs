//! What only the simulator can show: the calls that reach the driver, and cards with little memory.

use std::process::Command;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::gpu::{ON_GPU, mixed_traffic};
use crate::harness::*;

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
    for (family, flags) in [("Llama", ""), ("Gemma3", "--enforce-eager"), ("Qwen3_5", "")] {
        let mut traced =
            Traced::start(&mut command(checkpoint_of(family).path(), &format!("{ON_GPU} {flags}")));
        let start = traced.calls();
        // candle's modules are PTX text.
        let modules = start.with("cuModuleLoad");
        assert!(
            modules.len() == 6 && modules.iter().all(|call| call.contains("machine code")),
            "{modules:?}"
        );

        mixed_traffic(&traced.server);
        let serving = traced.calls();
        assert!(!serving.with("attend_many").is_empty() && !serving.with("cublasGemmEx").is_empty());
        for call in ["cuModule", "Alloc", "Free", "cuGraphInstantiate", "cuStreamSynchronize"] {
            assert_eq!(serving.with(call), [""; 0], "{flags}");
        }
    }
}

#[test]
fn a_decode_step_is_one_graph_and_the_logits_stay_on_the_device() {
    let mut traced = Traced::start(&mut command(checkpoint().path(), ON_GPU));
    traced.calls();
    traced
        .server
        .complete(json!({ "prompt": [1], "max_tokens": 10, "temperature": 1, "top_k": 9, "logprobs": 5 }));
    let calls = traced.calls();
    // The two launches are the head and the sampler.
    assert_eq!(
        (calls.with("cuGraphLaunch").len(), calls.with("cuLaunchKernel").len()),
        (10, 20),
        "{calls:?}"
    );
    assert_eq!(calls.bytes("cuMemcpyDtoH"), [24 + 5 * 8; 10]);

    // The second step is under way before the first one's token is waited for.
    let after_download = calls.0.iter().skip_while(|call| !call.contains("cuMemcpyDtoH"));
    let before_sampling = after_download.take_while(|call| !call.contains("cuLaunchKernel"));
    let order: Vec<&str> = before_sampling.map(|call| call.split(' ').next().unwrap()).collect();
    assert!(order.ends_with(&["cuGraphLaunch", "cuEventSynchronize"]), "{order:?}");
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
    let (taken, planned) =
        (traced.calls().bytes("cuMemAlloc").into_iter().sum::<usize>(), (5720 - 384) * MIB);
    assert!((planned - 16 * MIB..=planned).contains(&taken), "{taken} of {planned}");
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
    let calls = Traced::start(&mut command(checkpoint().path(), &flags)).calls();
    let (copies, pinned) = (calls.bytes("cuMemcpyHtoD"), calls.bytes("cuMemHostAlloc"));
    assert!(copies.iter().sum::<usize>() > 320_000_000 && copies.iter().all(|&bytes| bytes <= 8 << 20));
    assert!(pinned.iter().sum::<usize>() < 70 << 20, "{pinned:?}");
}

/// The log of a start that plans its memory, and then finds no weights.
fn plan_of(release: &str, flags: &str, total_mib: usize, taken_mib: usize) -> String {
    let folder = format!("{}/tests/releases/{release}", env!("CARGO_MANIFEST_DIR"));
    let (tokenizer, mut command) =
        (checkpoint(), command(folder, &format!("--device cuda {flags} --tokenizer")));
    command.env("GPU_SIM_MEMORY_MIB", total_mib.to_string()).env("GPU_SIM_TAKEN_MIB", taken_mib.to_string());
    let output = command.arg(tokenizer.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("has neither model.safetensors"), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn real_deployments_get_at_least_the_cache_that_vllm_gives_them() {
    let load = "--max-model-len 1024 --kv-cache-memory-bytes 17179869184 --no-enable-prefix-caching --max-num-seqs 256 -O2";
    let tools = "--max-model-len 2048 --enforce-eager --gpu-memory-utilization 0.04 --max-num-seqs 4";
    // About the usable memory of an L40S, an H200 and an H100, with half a GiB taken by the context.
    for (log, least) in [
        (plan_of("Qwen2.5-7B-Instruct", load, 45_458, 512), 299_584),
        (plan_of("functiongemma-270m-it", tools, 143_155, 143_155 - 14 * 1024), 278_202),
        (plan_of("Qwen3.8-27B", "", 81_079, 512), 262_144),
    ] {
        let tokens =
            log.split("GPU KV cache size: ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
        assert!(tokens >= Some(least), "{log}");
    }
}

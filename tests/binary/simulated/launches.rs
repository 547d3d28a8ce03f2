//! Which kernels a step launches, on how many blocks, and how they use memory.

use std::collections::BTreeMap;

use sconce_models::testing::{Exporter, IntExporter, quantize};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Calls, Traced};
use crate::gpu::ON_GPU;
use crate::harness::*;
use crate::quantized::{logprobs, mean_error, on_cpu, twins};

impl Calls {
    fn launches(&self) -> Vec<&String> {
        self.0
            .iter()
            .filter(|call| call.starts_with("cuLaunchKernel") || call.starts_with("cublas"))
            .collect()
    }
}

/// One step, in which each of these many sequences has one row.
fn one_step(traced: &mut Traced, rows: usize) -> Calls {
    traced.calls();
    let prompts = Vec::from_iter((0..rows).map(|token| [token]));
    traced.server.complete(json!({ "prompt": prompts, "max_tokens": 1 }));
    traced.calls()
}

fn eager(folder: &std::path::Path, card: &str, flags: &str) -> Traced {
    let flags =
        format!("--device cuda --kv-cache-memory-bytes 256M --max-num-seqs 128 --enforce-eager {flags}");
    Traced::start(command(folder, &flags).env("GPU_SIM_CARD", card))
}

#[test]
fn a_layer_is_five_launches_in_every_format_and_they_overlap_from_sm_90_on() {
    use Exporter::{CompressedChannel, CompressedNvfp4, Fp8Blocks, Int};

    let quantized =
        [Fp8Blocks, CompressedChannel, CompressedNvfp4, Int(IntExporter::Awq), Int(IntExporter::W8A8)].map(
            |exporter| {
                let [folder, _] = twins(exporter);
                (folder, "sm_90")
            },
        );
    let dense = [
        ("Llama", "sm_89"),
        ("Qwen3", "sm_120"),
        ("Qwen3_5", "sm_90"),
        ("Gemma3", "sm_90"),
        ("Gemma4", "sm_120"),
    ];
    for (folder, card) in
        dense.map(|(family, card)| (checkpoint_of(family), card)).into_iter().chain(quantized)
    {
        let is_gemma = std::fs::read_to_string(folder.path().join("config.json")).unwrap().contains("Gemma");
        let dtype = if card == "sm_120" && !is_gemma { "float16" } else { "bfloat16" };
        let mut traced = eager(
            folder.path(),
            card,
            &format!("--dtype {dtype} --load-format dummy --hf-overrides.intermediate_size 256"),
        );
        for rows in [1, 9, 64] {
            let calls = one_step(&mut traced, rows);
            // The rotations are made once for all layers.
            let launches =
                Vec::from_iter(calls.launches().into_iter().filter(|call| !call.contains("cos_sin")));
            let is_mixer = |call: &&String| call.contains("attn_decode") || call.contains("delta_step");
            let layers: Vec<_> = launches.split_inclusive(is_mixer).skip(1).collect();
            // The last of them is the rest of the step.
            let between = &layers[..layers.len() - 1];
            assert!(
                !between.is_empty() && between.iter().all(|layer| layer.len() <= 5),
                "{rows}: {launches:#?}"
            );
            // The page tables are patched and the tokens fed first.
            assert!(
                launches[2..].iter().all(|call| call.ends_with("overlapping") == (card != "sm_89")),
                "{launches:#?}"
            );
        }
    }
}

#[test]
fn a_mixture_of_experts_is_three_launches_for_a_few_rows_and_four_for_more() {
    let folders = [None, Some(Exporter::Fp8Blocks), Some(Exporter::Int(IntExporter::Gptq))].map(|exporter| {
        let folder = checkpoint_of("Qwen3_5Moe");
        exporter.inspect(|&exporter| {
            quantize(folder.path(), tempfile::tempdir().unwrap().path(), exporter).unwrap()
        });
        folder
    });
    for folder in folders {
        let mut traced = eager(folder.path(), "sm_90", "");
        for (rows, launches) in [(1, 3), (8, 3), (9, 4), (64, 4)] {
            let calls = one_step(&mut traced, rows);
            // Rotations are computed once for a step.
            let all = Vec::from_iter(calls.launches().into_iter().filter(|call| !call.contains("cos_sin")));
            let [first, second] = ["delta_step", "attn_decode"]
                .map(|name| all.iter().position(|call| call.contains(name)).unwrap());
            // With the projections after one mixer and before the next.
            assert_eq!(second - first - 1, launches + 2, "{rows}: {all:#?}");
            assert!(all[2..].iter().all(|call| call.ends_with("overlapping")), "{all:#?}");
        }
    }
}

#[test]
fn a_decode_step_reads_each_chosen_expert_once_and_none_for_its_padding() {
    const EXPERT_BYTES: usize = 2 * 3 * 96 * 512;
    let sizes = json!({ "num_experts": 64, "moe_intermediate_size": 512, "num_hidden_layers": 1 });
    let (folder, census) = (checkpoint_with("Qwen3Moe", sizes), NamedTempFile::new().unwrap());
    let flags = format!("{ON_GPU} --max-num-seqs 4 --max-num-batched-tokens 4");
    let server = Server::start(command(folder.path(), &flags).env("GPU_SIM_CENSUS", census.path()));
    // Three rows replay the graph for four.
    let [alone, alike] = [1, 3].map(|rows| {
        std::fs::write(census.path(), "").unwrap();
        server.complete(json!({ "prompt": vec![[7]; rows], "max_tokens": 1 }));
        let text = std::fs::read_to_string(census.path()).unwrap();
        let counts = text.lines().filter(|line| line.contains("moe_decode")).flat_map(str::split_whitespace);
        counts.filter_map(|count| count.strip_prefix("read=")?.parse::<usize>().ok()).sum::<usize>()
    });
    for bytes in [alone, alike] {
        assert!((2 * EXPERT_BYTES..2 * EXPERT_BYTES * 104 / 100).contains(&bytes), "{alone} and {alike}");
    }
}

/// Of the last launch of that kernel.
fn blocks(calls: &Calls, kernel: &str) -> usize {
    let call = calls.with(kernel).pop().expect(kernel);
    let grid = call.split(['[', ']']).nth(1).expect(call);
    grid.split(", ").map(|side| side.parse::<usize>().unwrap()).product()
}

#[test]
fn one_row_spreads_the_delta_rule_and_the_sampler_over_the_card() {
    let sizes = json!({ "linear_num_key_heads": 16, "linear_num_value_heads": 48, "vocab_size": 151_936 });
    let (folder, flags) = (checkpoint_of("Qwen3_5"), format!("--load-format dummy --hf-overrides {sizes}"));
    let flags = format!(
        "{ON_GPU} --enforce-eager --max-model-len 64 --max-num-batched-tokens 8 --kv-cache-memory-bytes 64M {flags}"
    );
    let mut traced = Traced::start(command(folder.path(), &flags).env("GPU_SIM_CARD", "sm_90"));
    let calls = one_step(&mut traced, 1);
    assert!(["delta_step", " sample "].iter().all(|kernel| blocks(&calls, kernel) >= 128), "{calls:?}");
}

#[test]
fn a_short_prompt_replays_a_graph_and_launches_only_its_logits_and_its_sampler() {
    for family in ["Llama", "Qwen3_5"] {
        let mut traced = Traced::start(&mut command(checkpoint_of(family).path(), ON_GPU));
        traced.calls();
        traced.server.complete(json!({ "prompt": vec![97; 40], "max_tokens": 1 }));
        let calls = traced.calls();
        assert_eq!((calls.with("cuGraphLaunch").len(), calls.launches().len()), (1, 2), "{calls:?}");
    }
}

#[test]
fn a_step_s_upload_does_not_grow_with_its_context_or_its_penalties() {
    let flags = format!("{ON_GPU} --max-model-len 3000 --hf-overrides.max_position_embeddings 3000");
    let mut traced = Traced::start(&mut command(checkpoint().path(), &flags));
    let [short, long] = [2, 2000].map(|length| {
        let prompt = Vec::from_iter((0..length).map(|at| at % 251));
        traced.server.complete(json!({ "prompt": prompt, "max_tokens": 8, "repetition_penalty": 1.2 }));
        traced.calls().bytes("cuMemcpyHtoD").pop().unwrap()
    });
    // But for a changed count or a new token, with their places.
    assert!(long.abs_diff(short) <= 16, "{short} and {long}");
}

#[test]
fn kernels_are_timed_at_start_unless_they_are_pinned() {
    let folder = checkpoint();
    let start = |kernels: &str| {
        let mut command =
            command(folder.path(), &format!("{ON_GPU} --enforce-eager --max-num-batched-tokens 64"));
        command.env("GPU_SIM_CARD", "sm_90").env("SCONCE_KERNELS", kernels);
        command
    };
    let timed = Server::start(&mut start(""));
    let chosen = timed.start_log.split("and chose SCONCE_KERNELS=").nth(1).expect(&timed.start_log);
    let chosen = chosen.lines().next().unwrap();
    let (pinned, request) =
        (Server::start(&mut start(chosen)), json!({ "prompt": vec![97; 40], "logprobs": 2 }));
    assert!(pinned.start_log.contains(&format!("pinned: SCONCE_KERNELS={chosen}")), "{}", pinned.start_log);
    let replies: [Value; 2] = [timed, pinned].map(|server| server.complete(request.clone()));
    assert_eq!(replies[0], replies[1]);

    for (kernels, used, unused) in [
        ("default", ["skinny_gemm_16bit_64", "attn_wgmma"], ["cublasGemmEx", "attn_prefill"]),
        ("gemm=8/16/32/library,attention=mma", ["cublasGemmEx", "attn_prefill"], ["_16bit_64", "attn_wgmma"]),
    ] {
        let mut traced = Traced::start(&mut start(kernels));
        traced.calls();
        traced.server.complete(request.clone());
        let calls = traced.calls();
        assert_eq!(
            [used, unused].map(|names| names.map(|name| calls.with(name).is_empty())),
            [[false; 2], [true; 2]]
        );
    }
    assert!(refusal(&mut start("attention=fast")).contains("SCONCE_KERNELS"));
}

#[test]
fn vllm_s_variable_makes_a_quantized_model_batch_invariant() {
    let [folder, _] = twins(Exporter::Fp8Blocks);
    let server = Server::start(
        command(folder.path(), &format!("{ON_GPU} --no-enable-prefix-caching"))
            .env("VLLM_BATCH_INVARIANT", "1"),
    );
    let prompts = [30, 100, 1].map(|length| Vec::from_iter((0..length).map(|at| at * at % 251)));
    let first =
        |prompts: &[Vec<u32>]| server.complete(json!({ "prompt": prompts, "logprobs": 3, "max_tokens": 5 }));
    assert_eq!(first(&prompts[..1]), first(&prompts));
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

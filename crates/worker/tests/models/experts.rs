//! The ways in which experts are stored, and what a plan makes of them.

use sconce_models::testing::{Exporter, IntExporter, edit_tensors, quantize, stack_experts};

use super::*;

fn scores(folder: &TempDir) -> Vec<TokenLogprobs> {
    prompt_scores(folder.path(), Precision::F32, 20)
}

fn wide(family: &str) -> TempDir {
    checkpoint(
        family,
        json!({ "hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2 }),
    )
}

#[test]
fn stacked_experts_give_what_single_ones_do() {
    let packed = Exporter::Int(IntExporter::W8A16);
    for (family, exporter) in [
        ("Qwen3_5Moe", None),
        ("Mixtral", None),
        ("Qwen3Moe", Some(Exporter::Fp8Blocks)),
        ("Qwen3Moe", Some(packed)),
    ] {
        let folder = wide(family);
        if let Some(exporter) = exporter {
            quantize(folder.path(), tempfile::tempdir().unwrap().path(), exporter).unwrap();
        }
        let single = scores(&folder);
        stack_experts(folder.path()).unwrap();
        assert_eq!(scores(&folder), single, "{family}");
    }
}

#[test]
fn experts_in_each_exporter_s_layout_give_the_numbers_of_their_twins() {
    // The command line reads `hf_quant_config.json`, and these two differ from the others in no more than that.
    for exporter in Exporter::all()
        .filter(|exporter| !matches!(exporter, Exporter::ModelOptNvfp4 | Exporter::ModelOptWeightOnly))
    {
        let folders = [wide("Qwen3_5Moe"), tempfile::tempdir().unwrap()];
        quantize(folders[0].path(), folders[1].path(), exporter).unwrap();
        let [got, expected] = folders.each_ref().map(scores);
        let close =
            got.iter().zip(&expected).all(|(got, expected)| (got.logprob - expected.logprob).abs() < 2e-4);
        assert!(close && got.len() == 19, "{exporter:?}");
    }
}

#[test]
fn experts_that_do_not_fit_their_config_are_refused_by_name() {
    let folder = checkpoint("Qwen3_5Moe", json!({}));
    for (top_k, phrase) in [(6, "6 of 5 experts"), (32, "31 of 1024")] {
        edit_config(folder.path(), json!({ "num_experts_per_tok": top_k }));
        assert!(refusal(folder.path()).contains(phrase), "{}", refusal(folder.path()));
    }
    edit_config(folder.path(), json!({ "num_experts_per_tok": 2 }));
    stack_experts(folder.path()).unwrap();
    let name = "model.layers.1.mlp.experts.down_proj";
    edit_tensors(folder.path(), |all| _ = all.insert(name.into(), all[name].narrow(0, 0, 4).unwrap()))
        .unwrap();
    let message = refusal(folder.path());
    assert!(
        message.contains(name) && message.contains("[4, 96, 32], but config.json implies [5, 96, 32]"),
        "{message}"
    );
}

#[test]
fn offloading_takes_whole_experts_first_and_a_step_reads_only_the_chosen() {
    let folder = checkpoint("Qwen3Moe", json!({}));
    let (model, projection) = (open(folder.path(), Options::default()).unwrap().0, 2 * 96 * 32);
    let offloaded = |bytes| model.clone().offload(bytes, Precision::Bf16);
    // The second expert's gate would fit, but not with what it gates.
    assert_eq!(offloaded(4 * projection + 1).experts, 3 * projection);
    let most = offloaded(2 * 6 * 3 * projection + 2 * 96 * VOCAB_SIZE);
    assert_eq!([most.experts, most.embedding, most.layers], [2 * 6 * 3 * projection, 2 * 96 * VOCAB_SIZE, 0]);
    assert!((model.traffic(Precision::Bf16).expert_bytes - (2 * 2 * 3 * projection) as f64).abs() < 1.0);
}

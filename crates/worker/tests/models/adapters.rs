//! LoRA adapters give the results of the merged weights, in any batch.

use sconce_models::testing::{Exporter, merge_adapter, quantize, write_adapter};

use super::*;

pub const ROOM: Option<LoraRoom> = Some(LoraRoom { slots: 2, max_rank: 24 });
/// Each one's rank and modules.
const ADAPTERS: [(usize, &[&str]); 3] = [
    (24, &["_proj", "proj_qkv", "proj_z", "proj_a"]),
    (1, &["v_proj", "up_proj", "proj_b"]),
    (8, &["o_proj", "down_proj"]),
];

pub fn read(base: &Path, folder: &Path) -> anyhow::Result<Arc<Adapter>> {
    let reader =
        open(base, Options { lora: ROOM, ..Options::default() })?.0.adapter_reader(Precision::F32).unwrap();
    let weights = reader.read(&Checkpoint::open(folder.to_str().unwrap(), "", &HubOptions::default())?)?;
    Ok(Adapter::new("same".into(), Box::new(weights)).into())
}

/// The same prompt for the base model, and then for each adapter, which are written under `base`.
pub fn requests(base: &Path, shapes: &Path) -> Vec<RequestSpec> {
    let adapters = (0..).zip(ADAPTERS).map(|(seed, (rank, targets))| {
        let folder = base.join(seed.to_string());
        write_adapter(&folder, shapes, seed, rank, targets).unwrap();
        Some(read(base, &folder).unwrap())
    });
    [None]
        .into_iter()
        .chain(adapters)
        .map(|adapter| RequestSpec { adapter, ..spec(random_tokens(1, 50), 12, greedy()) })
        .collect()
}

pub fn engine(folder: &Path, threads: usize, config: EngineConfig) -> Engine {
    let options = Options { lora: ROOM, ..options(config) };
    start(load_with(folder, options, cpu(threads), (Precision::F32, 900)).unwrap(), config)
}

#[test]
fn an_adapter_gives_what_its_merged_weights_do_on_any_format() {
    let wide = json!({ "hidden_size": 128, "intermediate_size": 256 });
    for (family, changes, exporter) in [
        ("Qwen2", json!({}), None),
        ("Phi3", json!({}), None),
        ("Gemma4", gemma4_e(), None),
        ("Qwen3_5", wide, Some(Exporter::CompressedNvfp4)),
    ] {
        let make = || {
            let (base, twin) = (checkpoint(family, changes.clone()), tempfile::tempdir().unwrap());
            match exporter {
                Some(exporter) => {
                    quantize(base.path(), twin.path(), exporter).map(|()| (base, twin)).unwrap()
                }
                None => (base, checkpoint(family, changes.clone())),
            }
        };
        let (base, twin) = make();
        let requests = Vec::from_iter(
            requests(base.path(), twin.path())
                .into_iter()
                .map(|spec| RequestSpec { prompt_logprobs: Some(0), ..spec }),
        );
        let replies = generate(&engine(base.path(), 2, CONFIG), &requests);
        for (index, reply) in replies.iter().enumerate().skip(1) {
            let (_, merged) = make();
            merge_adapter(&base.path().join((index - 1).to_string()), merged.path()).unwrap();
            let expected = generate(
                &start(load(merged.path(), cpu(1), Precision::F32, 200).unwrap(), CONFIG),
                &requests[..1],
            );
            let distance = |other: &Reply| {
                reply
                    .prompt_scores
                    .iter()
                    .zip(&other.prompt_scores)
                    .map(|(a, b)| (a.logprob - b.logprob).abs())
                    .fold(0.0, f32::max)
            };
            assert!(
                distance(&expected[0]) < 5e-4 && distance(&replies[0]) > 0.05,
                "{family} {index}: {}",
                distance(&expected[0])
            );
        }
    }
}

#[test]
fn more_adapters_than_slots_take_turns_and_share_no_pages() {
    let folder = checkpoint("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }));
    let shapes = checkpoint("Qwen3_5", json!({}));
    let requests = requests(folder.path(), shapes.path());
    let alone =
        exact(&generate(&engine(folder.path(), 1, EngineConfig { max_num_seqs: 1, ..CONFIG }), &requests));
    let plain = start(load(folder.path(), cpu(1), Precision::F32, 200).unwrap(), CONFIG);
    assert_eq!(exact(&generate(&plain, &requests[..1])), alone[..1]);
    for speculation in [None, Some(Speculation { method: Method::Drafter, tokens: 2, costs: None })] {
        let engine = engine(
            folder.path(),
            2,
            EngineConfig {
                prefix_caching: true,
                overlap: true,
                max_num_batched_tokens: 33,
                speculation,
                ..CONFIG
            },
        );
        for cached in [0, 48] {
            let replies = generate(&engine, &requests);
            assert!(exact(&replies) == alone && replies.iter().all(|reply| reply.cached_tokens == cached));
        }
    }
}

#[test]
fn what_would_not_be_applied_is_refused_by_name() {
    let base = checkpoint("Qwen3Moe", json!({}));
    let folder = base.path().join("adapter");
    for (rank, target, settings, phrase) in [
        (25, "q_proj", json!({}), "--max-lora-rank is 24"),
        (4, "lm_head", json!({}), "would not apply: base_model.model.lm_head.lora_A.weight"),
        (4, "up_proj", json!({}), "experts.0.up_proj.lora_A.weight"),
        (4, "q_proj", json!({ "use_dora": true }), "true for use_dora"),
        (4, "q_proj", json!({ "init_lora_weights": "pissa_niter_4" }), "init_lora_weights"),
        (4, "q_proj", json!({ "modules_to_save": ["norm"] }), "modules_to_save"),
        (
            4,
            "q_proj",
            json!({ "rank_pattern": { "1.self_attn.q_proj": 2 } }),
            "layers.1.self_attn.q_proj.lora_B.weight",
        ),
        (4, "nothing", json!({}), "no tensors"),
    ] {
        write_adapter(&folder, base.path(), 1, rank, &[target]).unwrap();
        let mut config = read_json(&folder.join(ADAPTER_CONFIG)).unwrap();
        merge_json(&mut config, settings.as_object().unwrap().clone());
        std::fs::write(folder.join(ADAPTER_CONFIG), Value::from(config).to_string()).unwrap();
        let message = format!("{:#}", read(base.path(), &folder).unwrap_err());
        assert!(message.contains(phrase), "{message}");
    }
}

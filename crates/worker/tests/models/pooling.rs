//! Pooled hidden states are bit-identical however they are run.

use super::*;

pub fn pooled(prompts: Vec<Vec<u32>>, kind: PoolingType, second_segment: Option<usize>) -> RequestSpec {
    let pooling = Some(Pooling { kind, second_segments: vec![second_segment; prompts.len()] });
    RequestSpec { prompts, pooling, ..spec(Vec::new(), 0, Sampling::default()) }
}

#[test]
fn alone_batched_chunked_cached_and_preempted() {
    let prompts = Vec::from_iter([1, 90, 2, 17, 90, 33].into_iter().map(|length| random_tokens(1, length)));
    let kinds = [PoolingType::Cls, PoolingType::Last, PoolingType::Mean, PoolingType::All];
    let requests = kinds.map(|kind| pooled(prompts.clone(), kind, Some(5)));
    for (family, changes, least_step, tight) in [
        ("Bert", json!({}), 90, 26),
        ("Qwen3", json!({ "architectures": ["Qwen3Model"] }), 7, 26),
        ("Llama", json!({ "architectures": ["LlamaModel"], "is_causal": false }), 90, 26),
        ("Qwen3_5", json!({ "architectures": ["Qwen3_5ForSequenceClassification"] }), 7, 2 * 34 + 12),
    ] {
        let folder = checkpoint(family, changes);
        let engine = |threads, blocks, config| {
            start(load(folder.path(), cpu(threads), Precision::F32, blocks).unwrap(), config)
        };
        let alone = generate(&engine(1, 500, EngineConfig { max_num_seqs: 1, ..CONFIG }), &requests);
        let [first, last, mean, all] = [0, 1, 2, 3].map(|kind| &alone[kind].pooled[3]);
        assert!(all.len() == 17 * first.len() && all.starts_with(first) && all.ends_with(last), "{family}");
        assert!((mean[0] - all.iter().step_by(first.len()).sum::<f32>() / 17.0).abs() < 1e-5, "{family}");

        let small = EngineConfig {
            max_num_batched_tokens: least_step,
            overlap: true,
            prefix_caching: true,
            ..CONFIG
        };
        for (blocks, config) in [(500, CONFIG), (500, small), (tight, small)] {
            assert!(
                exact(&generate(&engine(2, blocks, config), &requests)) == exact(&alone),
                "{family} {blocks} {config:?}"
            );
        }
    }
}

#[test]
fn only_a_causal_model_s_last_token_takes_a_cached_prefix() {
    for (family, kind, expected) in
        [("Qwen3", PoolingType::Last, 80), ("Qwen3", PoolingType::Mean, 0), ("Bert", PoolingType::Last, 0)]
    {
        let folder = checkpoint(family, json!({ "architectures": [format!("{family}Model")] }));
        let engine = start(
            load(folder.path(), cpu(1), Precision::F32, 50).unwrap(),
            EngineConfig { prefix_caching: true, ..CONFIG },
        );
        let cached = [(); 2]
            .map(|()| generate(&engine, &[pooled(vec![random_tokens(1, 90)], kind, None)])[0].cached_tokens);
        assert_eq!(cached, [0, expected], "{family} {kind:?}");
    }
}

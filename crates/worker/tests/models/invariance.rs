//! A request's tokens and logprobs are bit-identical however it is run.

use sconce_ops::Bf16Dot;

use super::*;

fn requests() -> Vec<RequestSpec> {
    let logprobs = Some(Logprobs { top: 3, ..Logprobs::default() });
    let greedy = Sampling { temperature: 0.0, logprobs, ..Sampling::default() };
    let seeded =
        Sampling { temperature: 1.3, top_p: 0.9, repetition_penalty: 1.1, seed: Some(5), ..greedy.clone() };
    let forked = [random_tokens(1, 100), random_tokens(2, 9)].concat();
    vec![
        spec(random_tokens(3, 1), 300, greedy.clone()),
        spec(random_tokens(1, 250), 40, greedy.clone()),
        // These three arrive together, so they contend for a tight cache whatever the timing.
        RequestSpec { n: 3, ..spec(forked, 120, seeded.clone()) },
        RequestSpec { prompt_logprobs: Some(2), ..spec(random_tokens(1, 150), 20, seeded) },
        spec(random_tokens(4, 17), 50, greedy),
    ]
}

#[test]
fn alone_batched_chunked_cached_preempted_and_overlapped() {
    let mixed = json!({ "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1 });
    for (family, changes, precision, tight) in [
        ("Llama", json!({}), Precision::Bf16, 25),
        ("Qwen3", mixed, Precision::F32, 32),
        ("Mistral", json!({ "sliding_window": 24 }), Precision::F16, 8),
        ("Gemma3", json!({}), Precision::Bf16, 31),
        ("Qwen3_5", json!({}), Precision::Bf16, 2 * 34 + 12),
        ("Qwen3Moe", json!({}), Precision::Bf16, 25),
        ("Qwen3_5Moe", json!({}), Precision::Bf16, 2 * 34 + 12),
        ("Gemma4", json!({ "enable_moe_block": true }), Precision::Bf16, 36),
        ("Gemma4", gemma4_e(), Precision::Bf16, 60),
        ("GptOss", mxfp4(), Precision::Bf16, 31),
        ("Mistral", json!({ "sliding_window": 40, "head_dim": 32 }), Precision::Bf16, 10),
    ] {
        let (folder, requests) = (checkpoint(family, changes), requests());
        // These take BF16 dot products, with whole contexts, windows and quantized experts.
        let dot = match (family, precision) {
            ("Llama" | "Gemma3" | "GptOss", _) => {
                Some(*Bf16Dot::available().first().unwrap_or(&Bf16Dot::PORTABLE))
            }
            ("Mistral", Precision::Bf16) => Some(Bf16Dot::EMULATED_AMX),
            _ => None,
        };
        let cpu = |threads| match dot {
            Some(dot) => Box::new(Cpu::new(Isa::available()[0], threads).unwrap().with_bf16_dot(dot)),
            None => cpu(threads),
        };
        let engine = |threads, blocks, config| {
            start(load(folder.path(), cpu(threads), precision, blocks).unwrap(), config)
        };
        let alone = exact(&generate(&engine(1, 2000, EngineConfig { max_num_seqs: 1, ..CONFIG }), &requests));
        let check = |how: &str, engine: &Engine| {
            let replies = generate(engine, &requests);
            assert!(exact(&replies) == alone, "{family} differs when {how}");
            replies
        };

        check("batched", &engine(3, 2000, CONFIG));
        check("chunked", &engine(2, 2000, EngineConfig { max_num_batched_tokens: 7, ..CONFIG }));
        check("overlapped", &engine(2, 2000, EngineConfig { overlap: true, ..CONFIG }));
        let caching = engine(2, 2000, EngineConfig { prefix_caching: true, ..CONFIG });
        check("filling the cache", &caching);
        assert_eq!(check("cached", &caching)[1].cached_tokens, 240);
        let config =
            EngineConfig { prefix_caching: true, max_num_batched_tokens: 32, overlap: true, ..CONFIG };
        assert!(
            check("preempted", &engine(2, tight, config)).iter().any(|reply| reply.preemptions > 0),
            "{family}"
        );
    }
}

#[test]
fn prompt_logprobs_equal_those_of_generation() {
    let folder = checkpoint("Qwen2", json!({}));
    let engine = start(load(folder.path(), cpu(2), Precision::Bf16, 50).unwrap(), CONFIG);
    let sampling =
        Sampling { logprobs: Some(Logprobs { top: 2, ..Logprobs::default() }), ..Sampling::default() };
    let output = generate(&engine, &[spec(vec![1], 150, sampling)]).remove(0).choices.remove(0);
    let prompt = [1].into_iter().chain(output.iter().map(|token| token.id)).collect();
    let scored = generate(
        &engine,
        &[RequestSpec { prompt_logprobs: Some(2), ..spec(prompt, 0, Sampling::default()) }],
    );
    assert_eq!(
        scored[0].prompt_scores,
        output.into_iter().map(|token| token.scores.unwrap()).collect::<Vec<_>>()
    );
}

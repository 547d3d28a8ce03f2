//! Whole models on a GPU. Whatever tokens it generates, the CPU has to give them the same logprobs, which also
//! shows that the tokens fed back on the device are the ones that were reported.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use sconce_ops::cuda::{Capacity, Cuda, Gpu, GraphUse};

use super::*;

struct Setup {
    precision: Precision,
    graphs: bool,
    blocks: usize,
    config: EngineConfig,
}

const PLAIN: Setup = Setup {
    precision: Precision::F16,
    graphs: true,
    blocks: 1000,
    config: EngineConfig { overlap: true, ..CONFIG },
};

/// Opening or closing a device waits for the whole context, which would spoil another test's capture. An engine
/// drops its observer after its runner, so this ends when the GPU is free.
struct Turn {
    _held: Sender<()>,
}

impl Observer for Turn {}

fn take_turn() -> Arc<Turn> {
    static LAST: Mutex<Option<Receiver<()>>> = Mutex::new(None);
    let (held, ends) = channel();
    let last = LAST.lock().unwrap().replace(ends);
    last.into_iter().flatten().for_each(drop);
    Arc::new(Turn { _held: held })
}

fn on_gpu(folder: &Path, setup: &Setup) -> (Engine, GraphUse) {
    let turn = take_turn();
    let model = Model::declare(&read_json(&folder.join("config.json")).unwrap(), false).unwrap();
    let capacity = Capacity {
        rows: setup.config.max_num_batched_tokens,
        sequences: setup.config.max_num_seqs,
        length: LIMITS.max_model_len,
        vocabulary: VOCAB_SIZE,
        numbers_per_row: model.numbers_per_row(),
        graphs: setup.graphs,
        quantised_inputs: model.quantised_inputs(),
        paths: Default::default(),
    };
    let cuda = Cuda::new(Gpu::open(0).unwrap(), setup.precision, capacity).unwrap();
    let mut runner = load(folder, Box::new(cuda.clone()), setup.precision, setup.blocks).unwrap();
    runner.rehearse().unwrap();
    (Engine::start(setup.config, LIMITS, Box::new(runner), turn).unwrap(), cuda.graph_use())
}

/// Of several lengths, so that the batch passes through several graphs as they end.
fn requests() -> Vec<RequestSpec> {
    let greedy = Sampling { temperature: 0.0, logprobs: Some(Logprobs::default()), ..Sampling::default() };
    let seeded =
        Sampling { temperature: 1.3, top_p: 0.9, repetition_penalty: 1.1, seed: Some(5), ..greedy.clone() };
    vec![
        spec(random_tokens(1, 1), 40, greedy.clone()),
        spec(random_tokens(2, 290), 12, greedy),
        RequestSpec { n: 8, ..spec(random_tokens(3, 45), 24, seeded.clone()) },
        RequestSpec { prompt_logprobs: Some(0), ..spec(random_tokens(2, 70), 30, seeded) },
    ]
}

fn agrees_with_the_cpu(folder: &Path, setup: Setup) -> Vec<Reply> {
    let ((engine, graph_use), requests) = (on_gpu(folder, &setup), requests());
    let (replies, judge) =
        (generate(&engine, &requests), start(load(folder, cpu(1), Precision::F32, 200).unwrap(), CONFIG));
    // BF16 has 8 times the rounding of F16.
    let limit = if setup.precision == Precision::F16 { 0.03 } else { 0.24 };
    for (request, reply) in requests.iter().zip(&replies) {
        for output in &reply.choices {
            let whole =
                request.prompts[0].iter().copied().chain(output.iter().map(|token| token.id)).collect();
            let scoring = RequestSpec { prompt_logprobs: Some(0), ..spec(whole, 0, Sampling::default()) };
            let expected = generate(&judge, &[scoring]).remove(0).prompt_scores;
            let got: Vec<_> =
                reply.prompt_scores.iter().chain(output.iter().flat_map(|token| &token.scores)).collect();
            assert!(got.len() >= request.stopping.max_tokens);
            for (got, expected) in got.iter().rev().zip(expected.iter().rev()) {
                assert!((got.logprob - expected.logprob).abs() < limit, "{got:?} for {expected:?}");
            }
        }
    }
    assert_eq!(graph_use.take().keys().any(|(_, graph)| graph.is_some()), setup.graphs);
    replies
}

#[test]
fn each_family_with_graphs_and_without() {
    let qwen3 = json!({ "head_dim": 128, "tie_word_embeddings": true, "attention_bias": true });
    for (family, changes) in [
        ("Llama", json!({})),
        ("Qwen2", json!({})),
        ("Qwen3", qwen3),
        ("Gemma3", json!({})),
        ("Qwen3_5", json!({})),
    ] {
        let folder = checkpoint(family, changes);
        agrees_with_the_cpu(folder.path(), PLAIN);
        agrees_with_the_cpu(
            folder.path(),
            Setup { precision: Precision::Bf16, graphs: false, config: CONFIG, ..PLAIN },
        );
    }
}

#[test]
fn windows_chunks_shared_prefixes_and_preemption() {
    let mixed = json!({ "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1 });
    let config = EngineConfig { prefix_caching: true, max_num_batched_tokens: 32, ..PLAIN.config };
    for (family, changes, blocks) in [
        ("Qwen3", mixed, 32),
        ("Mistral", json!({ "sliding_window": 24 }), 8),
        ("Qwen3_5", json!({}), 2 * 34 + 20),
    ] {
        let replies =
            agrees_with_the_cpu(checkpoint(family, changes).path(), Setup { blocks, config, ..PLAIN });
        assert!(replies.iter().any(|reply| reply.preemptions > 0), "{family}");
    }
}

#[test]
fn more_sequences_than_one_batch_of_logits_or_any_graph() {
    let folder = checkpoint("Llama", json!({ "num_hidden_layers": 1 }));
    let setup = Setup { blocks: 300, config: EngineConfig { max_num_seqs: 300, ..PLAIN.config }, ..PLAIN };
    let (engine, graph_use) = on_gpu(folder.path(), &setup);
    let sampling = Sampling { temperature: 0.0, logprobs: Some(Logprobs::default()), ..Sampling::default() };
    let prompts = (0..270).map(|token| vec![token]).collect();
    let request = Arc::new(
        Request::new(
            RequestSpec { prompts, ..spec(vec![], 1, sampling) },
            &Limits { max_choices: 270, ..LIMITS },
        )
        .unwrap(),
    );
    let best = |engine: &Engine| {
        let (mut events, mut best) = (engine.submit(request.clone()), vec![f32::NAN; 270]);
        while let Some(event) = events.wait() {
            if let EventKind::Advanced { token: Some(token), .. } = event.kind {
                best[event.choice] = token.scores.unwrap().logprob;
            }
        }
        best
    };
    let expected = best(&start(load(folder.path(), cpu(1), Precision::F32, 300).unwrap(), CONFIG));
    assert!(best(&engine).iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 0.03));
    assert_eq!(graph_use.take(), [((270, None), 1)].into());
}

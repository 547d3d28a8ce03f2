//! Whole models on a GPU. Whatever tokens it generates, the CPU has to give them the same logprobs, which also
//! shows that the tokens fed back on the device are the ones that were reported.

mod rounds;

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use sconce_ops::cuda::{Capacity, Cuda, Gpu, GraphUse, Paths};

use super::drafters::open_with_drafter;
use super::drafts::{Tally, accepted, drafting};
use super::*;

struct Setup {
    precision: Precision,
    graphs: bool,
    paths: fn() -> Paths,
    blocks: usize,
    lora: Option<LoraRoom>,
    /// With drafts, the model is also its own draft model.
    drafts_for_itself: bool,
    config: EngineConfig,
}

const PLAIN: Setup = Setup {
    precision: Precision::F16,
    graphs: true,
    paths: Paths::default,
    blocks: 1000,
    lora: None,
    drafts_for_itself: false,
    config: EngineConfig { overlap: true, ..CONFIG },
};

/// Opening or closing a device waits for the whole context, which would spoil another test's capture. An engine
/// drops its observer after its runner, so this ends when the GPU is free.
struct Turn {
    _held: Sender<()>,
    tally: Arc<Tally>,
}

impl Observer for Turn {
    fn drafts(&self, made: usize, accepted: usize) {
        self.tally.drafts(made, accepted);
    }
}

fn take_turn() -> Arc<Turn> {
    static LAST: Mutex<Option<Receiver<()>>> = Mutex::new(None);
    let (held, ends) = channel();
    let last = LAST.lock().unwrap().replace(ends);
    last.into_iter().flatten().for_each(drop);
    Arc::new(Turn { _held: held, tally: Arc::default() })
}

fn on_gpu(folder: &Path, setup: &Setup) -> (Engine, GraphUse, Arc<Tally>) {
    let turn = take_turn();
    let (mut model, shards) = match setup.drafts_for_itself && setup.config.speculation.is_some() {
        true => open_with_drafter(folder, (DrafterKind::Model, folder)),
        false => open(folder, Options { lora: setup.lora, ..options(setup.config) }),
    }
    .unwrap();
    model.inspect(&shards).unwrap();
    let capacity = Capacity {
        rows: setup.config.max_num_batched_tokens + model.extra_rows(),
        sequences: setup.config.max_num_seqs,
        drafts: setup.config.speculation.map_or(0, |drafts| drafts.tokens),
        length: LIMITS.max_model_len,
        vocabulary: VOCAB_SIZE,
        row_bytes: model.row_bytes(),
        graphs: setup.graphs,
        quantized_inputs: model.quantized_inputs(),
        partial_logits: model.partial_logits(),
        paths: (setup.paths)(),
    };
    let graph_use = GraphUse::default();
    let cuda =
        Cuda::serving(Gpu::open(0).unwrap(), setup.precision, capacity, graph_use.clone(), None).unwrap();
    let mut runner = Runner::load(model, &shards, Box::new(cuda), setup.precision, setup.blocks).unwrap();
    runner.warm_up().unwrap();
    (
        Engine::start(setup.config, LIMITS, Box::new(runner), turn.clone()).unwrap(),
        graph_use,
        turn.tally.clone(),
    )
}

/// A mask that bans nothing, and so leaves the logprobs as they are.
#[derive(Debug)]
struct Anything;

impl Grammar for Anything {
    fn start(&self) -> Box<dyn Constraint> {
        Box::new(Self)
    }
}

impl Constraint for Anything {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        Ok(Some(vec![u32::MAX; VOCAB_SIZE.div_ceil(32)]))
    }

    fn advance(&mut self, _token: u32) -> Result<(), String> {
        Ok(())
    }

    fn roll_back(&mut self, _tokens: usize) -> Result<(), String> {
        Ok(())
    }
}

/// Of several lengths, so that the batch passes through several graphs as they end.
fn requests() -> Vec<RequestSpec> {
    let seeded =
        Sampling { temperature: 1.3, top_p: 0.9, repetition_penalty: 1.1, seed: Some(5), ..greedy() };
    vec![
        spec(random_tokens(1, 1), 40, greedy()),
        spec(random_tokens(2, 290), 12, greedy()),
        // It is sampled after the graph, and the others in it.
        RequestSpec { grammar: Some(Arc::new(Anything)), ..spec(random_tokens(4, 5), 20, seeded.clone()) },
        RequestSpec { n: 8, ..spec(random_tokens(3, 45), 24, seeded.clone()) },
        RequestSpec { prompt_logprobs: Some(0), ..spec(random_tokens(2, 70), 30, seeded) },
    ]
}

fn agrees_with_the_cpu(folder: &Path, setup: Setup) -> Vec<Reply> {
    same_logprobs_as_the_cpu(folder, setup, &requests())
}

fn same_logprobs_as_the_cpu(folder: &Path, setup: Setup, requests: &[RequestSpec]) -> Vec<Reply> {
    let (engine, graph_use, tally) = on_gpu(folder, &setup);
    let (replies, judge) =
        (generate(&engine, requests), start(load(folder, cpu(1), Precision::F32, 200).unwrap(), CONFIG));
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
                assert!(
                    (got.logprob - expected.logprob).abs() < limit,
                    "{got:?} for {expected:?} in {:?}",
                    read_json(&folder.join("config.json")).unwrap()["architectures"]
                );
            }
        }
    }
    assert_eq!(graph_use.take().keys().any(|(_, graph)| graph.is_some()), setup.graphs);
    assert_eq!(accepted(&tally.take(&engine)) > 10, setup.config.speculation.is_some());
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
fn every_family_gives_the_logprobs_of_transformers() {
    crate::golden::check(0.03, Some(crate::golden::NEAR_TIE), |folder| {
        on_gpu(folder, &Setup { graphs: false, ..PLAIN }).0
    });
}

#[test]
fn layers_with_two_head_sizes_or_three_value_heads_beside_narrow_keys() {
    let three = json!({ "linear_num_key_heads": 1, "linear_num_value_heads": 3, "head_dim": 32 });
    for (family, changes) in [("Gemma4", json!({})), ("Gemma4", gemma4_e()), ("Qwen3_5", three)] {
        agrees_with_the_cpu(checkpoint(family, changes).path(), PLAIN);
    }
}

/// Every token takes every expert, since rounding would change some choices between near ties.
#[test]
fn experts_in_graphs_and_with_drafts() {
    let mut all =
        json!({ "num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 3, "num_hidden_layers": 1 });
    // Through a second layer, rounding alone would take these two to the limit.
    agrees_with_the_cpu(checkpoint("Mixtral", all.clone()).path(), PLAIN);
    all["quantization_config"] = mxfp4()["quantization_config"].take();
    agrees_with_the_cpu(checkpoint("GptOss", all.clone()).path(), PLAIN);
    all.as_object_mut().unwrap().remove("quantization_config");
    (all["num_hidden_layers"], all["mtp_num_hidden_layers"]) = (2.into(), 1.into());
    agrees_with_the_cpu(
        checkpoint("Qwen3_5Moe", all).path(),
        Setup { config: drafting(Method::Drafter, 2), ..PLAIN },
    );
}

#[test]
fn adapters_and_the_base_model_share_graphs() {
    for family in ["Qwen2", "Qwen3_5"] {
        let folder = checkpoint(family, json!({}));
        let requests = crate::adapters::requests(folder.path(), folder.path());
        let (engine, graph_use, _) = on_gpu(folder.path(), &Setup { lora: crate::adapters::ROOM, ..PLAIN });
        let (replies, judge) =
            (generate(&engine, &requests), crate::adapters::engine(folder.path(), 1, CONFIG));
        for (request, reply) in requests.into_iter().zip(replies) {
            let whole = request.prompts[0]
                .iter()
                .copied()
                .chain(reply.choices[0].iter().map(|token| token.id))
                .collect();
            let expected = generate(
                &judge,
                &[RequestSpec { prompts: vec![whole], prompt_logprobs: Some(0), ..request }],
            )
            .remove(0);
            for (got, expected) in reply.choices[0].iter().rev().zip(expected.prompt_scores.iter().rev()) {
                assert!(
                    (got.scores.as_ref().unwrap().logprob - expected.logprob).abs() < 0.03,
                    "{family}: {got:?} for {expected:?}"
                );
            }
        }
        assert!(graph_use.take().keys().any(|&(rows, graph)| rows == 3 && graph.is_some()));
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
fn batch_invariance_holds_batched_chunked_cached_eager_and_with_drafts() {
    let sliding = json!({ "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1 });
    let lookup = Method::Ngram { shortest: 1, longest: 4 };
    for (family, changes, method) in [
        ("Qwen3", sliding, lookup),
        ("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }), Method::Drafter),
        ("Qwen3Moe", json!({}), lookup),
    ] {
        let (folder, mut requests) = (checkpoint(family, changes), requests());
        requests[1].prompts[0].truncate(150);
        requests[3].n = 3;
        let engine = |graphs, config| {
            on_gpu(
                folder.path(),
                &Setup { precision: Precision::Bf16, paths: Paths::batch_invariant, graphs, config, ..PLAIN },
            )
            .0
        };
        let alone = exact(&generate(&engine(true, EngineConfig { max_num_seqs: 1, ..CONFIG }), &requests));
        let check = |how: &str, engine: &Engine| {
            let replies = generate(engine, &requests);
            assert!(exact(&replies) == alone, "{family} differs when {how}");
            replies
        };
        check("chunked", &engine(false, EngineConfig { max_num_batched_tokens: 23, ..PLAIN.config }));
        check("drafting", &engine(true, drafting(method, 3)));
        let caching = engine(true, EngineConfig { prefix_caching: true, ..PLAIN.config });
        check("batched", &caching);
        assert_eq!(check("cached", &caching)[1].cached_tokens, 144);
    }
}

#[test]
fn more_sequences_than_one_batch_of_logits_or_any_graph() {
    let folder = checkpoint("Llama", json!({ "num_hidden_layers": 1 }));
    let setup = Setup { blocks: 300, config: EngineConfig { max_num_seqs: 300, ..PLAIN.config }, ..PLAIN };
    let (engine, graph_use, _) = on_gpu(folder.path(), &setup);
    let prompts = (0..270).map(|token| vec![token]).collect();
    let request = Arc::new(
        Request::new(
            RequestSpec { prompts, ..spec(vec![], 1, greedy()) },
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

//! Whole models on tiny random checkpoints.

mod adapters;
mod drafters;
mod drafts;
mod experts;
mod golden;
#[cfg(feature = "cuda")]
mod gpu;
mod images;
mod integers;
mod invariance;
mod listings;
mod loading;
mod logits;
mod oracle;
mod pooling;
mod stored;
mod worker;

use std::path::Path;
use std::sync::Arc;

use sconce_engine::*;
use sconce_models::testing::{VOCAB_SIZE, write_checkpoint};
use sconce_models::*;
use sconce_ops::{Backend, Cpu, DummyWeights, Isa, Precision};
use sconce_worker::Runner;
use serde_json::{Value, json};
use tempfile::TempDir;

const LIMITS: Limits = Limits {
    vocab_size: VOCAB_SIZE,
    max_model_len: 400,
    max_logprobs: VOCAB_SIZE,
    max_choices: 8,
    max_image_tokens: 64,
};

const IMAGES: ImageRoom = ImageRoom { tokens: LIMITS.max_image_tokens, cache_bytes: 0 };

const CONFIG: EngineConfig = EngineConfig {
    max_num_seqs: 16,
    max_num_batched_tokens: 512,
    prefix_caching: false,
    priorities: false,
    overlap: false,
    seed: 0,
    speculation: None,
};

fn checkpoint(family: &str, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_checkpoint(folder.path(), family, changes).unwrap();
    folder
}

/// Changes that give Gemma 4 inputs for each layer, and layers that read the keys and values of earlier ones.
fn gemma4_e() -> Value {
    json!({
        "hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": true, "attention_k_eq_v": false,
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    })
}

fn mxfp4() -> Value {
    json!({ "quantization_config": { "quant_method": "mxfp4" } })
}

fn cpu(threads: usize) -> Box<dyn Backend> {
    Box::new(Cpu::new(Isa::available()[0], threads).unwrap())
}

fn options(config: EngineConfig) -> Options {
    Options {
        mtp: config.speculation.is_some_and(|drafts| drafts.method == Method::Drafter),
        images: Some(IMAGES),
        to_fp8: false,
        max_model_len: Some(LIMITS.max_model_len),
        ..Options::default()
    }
}

fn open(folder: &Path, options: Options) -> anyhow::Result<(Model, Shards)> {
    let checkpoint = Checkpoint::open(folder.to_str().unwrap(), "config.json", &HubOptions::default())?;
    let config = read_json(&checkpoint.required("config.json")?)?;
    let head = if options.head == Head::Language { own_head(&config) } else { options.head };
    let model = Model::declare(&config, Options { head, ..options })?;
    model.open_shards(&checkpoint).map(|shards| (model, shards))
}

fn load(folder: &Path, backend: Box<dyn Backend>, cache: Precision, blocks: usize) -> anyhow::Result<Runner> {
    load_with(folder, Options::default(), backend, (cache, blocks))
}

fn load_with(
    folder: &Path,
    options: Options,
    backend: Box<dyn Backend>,
    (cache, blocks): (Precision, usize),
) -> anyhow::Result<Runner> {
    let (mut model, shards) = open(folder, options)?;
    model.inspect(&shards)?;
    Runner::load(model, &shards, backend, cache, blocks)
}

fn start(runner: Runner, config: EngineConfig) -> Engine {
    Engine::start(config, LIMITS, Box::new(runner), Arc::new(())).unwrap()
}

fn random_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect()
}

/// It reports the logprob of each token.
fn greedy() -> Sampling {
    Sampling { temperature: 0.0, logprobs: Some(Logprobs::default()), ..Sampling::default() }
}

fn spec(prompt: Vec<u32>, max_tokens: usize, sampling: Sampling) -> RequestSpec {
    let stopping = Stopping { max_tokens, ..Stopping::default() };
    RequestSpec { prompts: vec![prompt], n: 1, sampling, stopping, ..RequestSpec::default() }
}

#[derive(Default)]
struct Reply {
    prompt_scores: Vec<TokenLogprobs>,
    choices: Vec<Vec<Token>>,
    /// For each choice.
    pooled: Vec<Vec<f32>>,
    cached_tokens: usize,
    preemptions: usize,
}

/// Rust prints a float with just the digits that tell it from every other.
fn exact(replies: &[Reply]) -> Vec<String> {
    replies
        .iter()
        .map(|reply| format!("{:?} {:?} {:?}", reply.prompt_scores, reply.choices, reply.pooled))
        .collect()
}

/// Submits all the requests at once.
fn generate(engine: &Engine, specs: &[RequestSpec]) -> Vec<Reply> {
    let submit = |spec: &RequestSpec| {
        (
            spec.n * spec.prompts.len(),
            engine.submit(Arc::new(Request::new(spec.clone(), engine.limits()).unwrap())),
        )
    };
    let read = |(n, mut events): (usize, Events)| {
        let mut reply =
            Reply { choices: vec![Vec::new(); n], pooled: vec![Vec::new(); n], ..Reply::default() };
        while let Some(event) = events.wait() {
            match event.kind {
                EventKind::Scheduled { cached_tokens, .. } => reply.cached_tokens += cached_tokens,
                EventKind::Preempted => reply.preemptions += 1,
                EventKind::PromptScores(scores) => reply.prompt_scores.extend(scores),
                EventKind::Advanced { token, .. } => reply.choices[event.choice].extend(token),
                EventKind::Pooled(pooled) => reply.pooled[event.choice] = pooled,
                EventKind::Failed(failure) => panic!("{failure}"),
            }
        }
        assert!(engine.is_alive());
        reply
    };
    specs.iter().map(submit).collect::<Vec<_>>().into_iter().map(read).collect()
}

fn edit_config(folder: &Path, changes: Value) {
    let mut config = read_json(&folder.join("config.json")).unwrap();
    merge_json(&mut config, serde_json::from_value(changes).unwrap());
    std::fs::write(folder.join("config.json"), Value::Object(config).to_string()).unwrap();
}

/// Of a random prompt of this length.
fn prompt_scores(folder: &Path, cache: Precision, length: usize) -> Vec<TokenLogprobs> {
    let engine = start(load(folder, cpu(1), cache, 60).unwrap(), CONFIG);
    let request =
        RequestSpec { prompt_logprobs: Some(0), ..spec(random_tokens(1, length), 0, Sampling::default()) };
    generate(&engine, &[request]).remove(0).prompt_scores
}

fn refusal(folder: &Path) -> String {
    format!("{:#}", load(folder, cpu(1), Precision::F32, 30).err().unwrap())
}

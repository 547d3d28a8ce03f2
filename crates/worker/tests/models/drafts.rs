//! Drafts change no bit of any output, and the head's own drafts do not depend on how a request is run.

use std::sync::Mutex;

use fastrand::Rng;

use super::*;

/// The drafts of each step, and how many of them were accepted.
#[derive(Default)]
pub struct Tally(pub Mutex<Vec<(usize, usize)>>);

impl Observer for Tally {
    fn drafts(&self, made: usize, accepted: usize) {
        self.0.lock().unwrap().push((made, accepted));
    }
}

impl Tally {
    /// Of those since the last call, once the engine has caught up.
    pub fn take(&self, engine: &Engine) -> Vec<(usize, usize)> {
        generate(engine, &[spec(vec![0], 1, Sampling::default())]);
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

pub fn accepted(steps: &[(usize, usize)]) -> usize {
    steps.iter().map(|step| step.1).sum()
}

pub fn drafting(method: Method, tokens: usize) -> EngineConfig {
    EngineConfig { speculation: Some(Speculation { method, tokens, costs: None }), ..CONFIG }
}

fn tallied(
    folder: &Path,
    backend: Box<dyn Backend>,
    blocks: usize,
    config: EngineConfig,
) -> (Engine, Arc<Tally>) {
    let (model, shards) = open(folder, options(config)).unwrap();
    let (runner, tally) =
        (Runner::load(model, &shards, backend, Precision::F32, blocks).unwrap(), Arc::new(Tally::default()));
    (Engine::start(config, LIMITS, Box::new(runner), tally.clone()).unwrap(), tally)
}

/// Bans a third token in a row, and one of the likely tokens in turn.
#[derive(Clone, Debug, Default)]
pub struct Restless(Vec<u32>);

impl Grammar for Restless {
    fn start(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

impl Constraint for Restless {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        let doubled = self.0.last_chunk().filter(|[a, b]| a == b).map_or(0, |[token, _]| 1 << (token % 32));
        Ok(Some(vec![!(doubled | 1 << (self.0.len() % 7)); 9]))
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        self.0.push(token);
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.0.truncate(self.0.len() - tokens);
        Ok(())
    }
}

pub fn random_spec(rng: &mut Rng) -> RequestSpec {
    let mode = LogprobsMode { processed: rng.bool(), logits: false };
    let sampling = Sampling {
        temperature: [0.0, 0.0, 0.4, 1.0][rng.usize(..4)],
        top_p: [1.0, 0.9][rng.usize(..2)],
        min_p: [0.0, 0.05][rng.usize(..2)],
        frequency_penalty: [0.0, 0.03][rng.usize(..2)],
        repetition_penalty: [1.0, 1.2][rng.usize(..2)],
        logit_bias: Vec::from_iter(rng.bool().then(|| (rng.u32(..4), 1.5))),
        bad_words: Vec::from_iter(rng.bool().then(|| vec![rng.u32(..4), rng.u32(..4)])),
        logprobs: Some(Logprobs { top: 2, token_ids: None, mode }),
        seed: Some(rng.u64(..)),
        ..Sampling::default()
    };
    let prompt =
        [random_tokens(rng.u64(..2), rng.usize(1..100)), random_tokens(rng.u64(..), rng.usize(..9))].concat();
    let mut spec = RequestSpec {
        n: rng.usize(1..3),
        grammar: (rng.u8(..3) == 0).then(|| Arc::new(Restless::default()) as _),
        prompt_logprobs: (rng.u8(..4) == 0).then_some(1),
        ..spec(prompt, rng.usize(30..110), sampling)
    };
    (spec.stopping.min_tokens, spec.stopping.stop_token_ids) = (25, vec![rng.u32(..12)]);
    spec
}

#[test]
fn outputs_are_bit_identical_with_drafts_and_without() {
    let lookup = Method::Ngram { shortest: 1, longest: 4 };
    for (family, method, tight) in [
        ("Qwen3_5", Method::Drafter, 50),
        ("Qwen3_5", lookup, 82),
        ("Llama", lookup, 25),
        ("Gemma3", lookup, 31),
    ] {
        let folder = checkpoint(family, json!({ "mtp_num_hidden_layers": 1, "tie_word_embeddings": false }));
        let (mut steps, mut preemptions, mut cached) = (Vec::new(), 0, 0);
        for seed in 0..8 {
            let rng = &mut Rng::with_seed(seed);
            let requests: Vec<RequestSpec> = (0..6).map(|_| random_spec(rng)).collect();
            let plain = exact(&generate(&tallied(folder.path(), cpu(1), 2000, CONFIG).0, &requests));
            let config = EngineConfig {
                max_num_batched_tokens: [9, 32][rng.usize(..2)],
                prefix_caching: seed > 1,
                overlap: rng.bool(),
                ..drafting(method, [3, 1, 7, MAX_DRAFTS][seed as usize / 2])
            };
            let (engine, tally) =
                tallied(folder.path(), cpu(2), if seed % 2 == 0 { tight } else { 4000 }, config);
            let replies = generate(&engine, &requests);
            assert!(exact(&replies) == plain, "{family} differs with {config:?}");
            steps.extend(tally.take(&engine));
            preemptions += replies.iter().map(|reply| reply.preemptions).sum::<usize>();
            cached += replies.iter().map(|reply| reply.cached_tokens).sum::<usize>();
        }
        let partly = steps.iter().filter(|(made, accepted)| (1..*made).contains(accepted)).count();
        assert!(partly > 20 && preemptions > 0 && cached > 0, "{family}: {partly}, {preemptions}, {cached}");
    }
}

#[test]
fn the_head_drafts_alike_whole_chunked_cached_and_on_the_reference() {
    let folder = checkpoint("Qwen3_5", json!({ "mtp_num_hidden_layers": 1 }));
    let request = [spec(random_tokens(1, 49), 90, greedy())];
    let steps = |(engine, tally): &(Engine, Arc<Tally>)| {
        (generate(engine, &request)[0].cached_tokens, tally.take(engine))
    };
    let config = EngineConfig { prefix_caching: true, ..drafting(Method::Drafter, 3) };
    let caching = tallied(folder.path(), cpu(2), 2000, config);
    let whole = steps(&caching);
    assert!(accepted(&whole.1) > 10);
    assert_eq!(steps(&caching), (48, whole.1.clone()));
    assert_eq!(
        steps(&tallied(folder.path(), cpu(1), 2000, EngineConfig { max_num_batched_tokens: 5, ..config })),
        whole
    );
    assert_eq!(steps(&tallied(folder.path(), Box::new(sconce_ops::Reference), 2000, config)), whole);
}

#[test]
fn a_head_that_is_not_there_is_refused() {
    let mtp = Options { mtp: true, ..Options::default() };
    for (family, changes, phrase) in [
        ("Llama", json!({}), "has no MTP head"),
        ("Qwen3_5", json!({ "mtp_num_hidden_layers": 0 }), "has no MTP head"),
        ("Qwen3_5", json!({}), "has no tensor mtp."),
    ] {
        let loaded = open(checkpoint(family, changes).path(), mtp)
            .and_then(|(mut model, shards)| model.inspect(&shards));
        assert!(loaded.unwrap_err().to_string().contains(phrase), "{family}");
    }
}

#[test]
#[ignore = "needs SCONCE_ORACLE, the folder of the tiny checkpoints"]
fn each_step_accepts_just_the_drafts_of_the_reference_head() {
    for name in ["qwen3.5", "qwen3.5-fp8", "qwen3.5-nvfp4"] {
        let folder = Path::new(&std::env::var("SCONCE_ORACLE").unwrap()).join(name);
        let (mut model, shards) = open(&folder, Options { mtp: true, ..Options::default() }).unwrap();
        let limits = Limits { vocab_size: model.vocab_size(), max_model_len: 1024, ..LIMITS };
        model.drop_draft_copy();
        let (runner, tally) =
            (Runner::load(model, &shards, cpu(2), Precision::F32, 900).unwrap(), Arc::new(Tally::default()));
        let engine =
            Engine::start(drafting(Method::Drafter, 3), limits, Box::new(runner), tally.clone()).unwrap();
        let cases = read_json(&folder.join("expected.json")).unwrap()["cases"].take();
        for case in cases.as_array().unwrap().iter().filter(|case| case.get("vision").is_none()) {
            let (count, mut expected, mut last) = (case["greedy"].as_array().unwrap().len(), Vec::new(), 0);
            while last + 2 < count {
                let made = 3.min(count - last - 2);
                let right =
                    |&draft: &usize| case["mtp"][last][draft][0][0] == case["greedy"][last + 1 + draft][0][0];
                expected.push((made, (0..made).take_while(right).count()));
                last += 1 + expected[expected.len() - 1].1;
            }
            let prompt = serde_json::from_value(case["prompt_token_ids"].clone()).unwrap();
            generate(&engine, &[spec(prompt, count, greedy())]);
            assert!(accepted(&expected) > 0);
            assert_eq!(tally.take(&engine), expected, "{name}");
        }
    }
}

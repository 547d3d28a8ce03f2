//! Drafters with a checkpoint of their own. `scripts/eagle3.py` makes `eagle3.json`.

use std::sync::mpsc::{Sender, channel};

use sconce_models::testing::{EagleLayout, write_eagle3};

use super::drafts::{Tally, accepted, drafting, random_spec};
use super::*;

const LAYOUTS: [EagleLayout; 2] = [EagleLayout::Original, EagleLayout::Speculators];

pub fn open_with_drafter(
    folder: &Path,
    (kind, drafter): (DrafterKind, &Path),
) -> anyhow::Result<(Model, Shards)> {
    let [config, own] = [folder, drafter].map(|folder| read_json(&folder.join("config.json")).unwrap());
    let [checkpoint, of_drafter] = [folder, drafter]
        .map(|folder| Checkpoint::open(folder.to_str().unwrap(), "", &HubOptions::default()).unwrap());
    let mut model =
        Model::declare_with_drafter(&config, options(CONFIG), Some(SeparateDrafter::new(kind, own, false)))?;
    model.open_drafter(&of_drafter)?;
    let shards = model.open_shards(&checkpoint)?;
    Ok((model, shards))
}

fn with_drafter(folder: &Path, drafter: (DrafterKind, &Path), blocks: usize) -> anyhow::Result<Runner> {
    let (mut model, shards) = open_with_drafter(folder, drafter)?;
    model.inspect(&shards)?;
    model.drop_draft_copy();
    Runner::load(model, &shards, cpu(2), Precision::F32, blocks)
}

/// Deep enough for the default layers. Its head is in the subfolder `head`.
fn with_eagle(layout: EagleLayout) -> TempDir {
    let folder = checkpoint("Llama", json!({ "num_hidden_layers": 8 }));
    write_eagle3(&folder.path().join("head"), folder.path(), layout).unwrap();
    folder
}

fn request() -> RequestSpec {
    spec(random_tokens(5, 37), 24, greedy())
}

/// Tells the drafts of each step, after the position of the token that they follow.
struct Spy(Runner, usize, Sender<(usize, Vec<u32>)>);

impl Executor for Spy {
    fn cache_layout(&self) -> &CacheLayout {
        self.0.cache_layout()
    }

    fn model_traits(&self) -> ModelTraits {
        self.0.model_traits()
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.1 = spans[0].start;
        self.0.forward(spans)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.0
            .drafts()
            .inspect(|drafts| self.2.send((self.1, drafts.iter().map(|draft| draft.1).collect())).unwrap())
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.0.sample(requests)
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        self.0.collect()
    }
}

#[test]
fn an_eagle3_head_gives_the_drafts_of_pytorch_whole_chunked_and_cached() {
    let golden: Value = include_str!("eagle3.json").parse().unwrap();
    for (layout, max_num_batched_tokens) in
        LAYOUTS.into_iter().flat_map(|layout| [(layout, 512), (layout, 5)])
    {
        let (folder, (sender, rounds), expected) =
            (with_eagle(layout), channel(), &golden[format!("{layout:?}")]);
        let runner =
            with_drafter(folder.path(), (DrafterKind::Eagle3, &folder.path().join("head")), 2000).unwrap();
        let config =
            EngineConfig { max_num_batched_tokens, prefix_caching: true, ..drafting(Method::Drafter, 3) };
        let engine = Engine::start(config, LIMITS, Box::new(Spy(runner, 0, sender)), Arc::new(())).unwrap();
        for cached_tokens in [0, 32] {
            let reply = generate(&engine, &[request()]).remove(0);
            assert_eq!(reply.cached_tokens, cached_tokens);
            assert_eq!(Value::from_iter(reply.choices[0].iter().map(|token| token.id)), expected["output"]);
            let rounds = Vec::from_iter(rounds.try_iter().filter(|(_, drafts)| drafts.len() == 3));
            assert!(rounds.len() > 15);
            for (position, drafts) in rounds {
                assert_eq!(json!(drafts), expected["drafts"][position - 37], "{layout:?} at {position}");
            }
        }
    }
}

#[test]
#[ignore = "only scripts/eagle3.py needs it"]
fn write_cases() {
    let Some(target) = std::env::var_os("SCONCE_GOLDEN_CASES") else { return };
    for layout in LAYOUTS {
        let (folder, request) = (with_eagle(layout), request());
        let input = json!({ "tokens": request.prompts[0], "max_tokens": request.stopping.max_tokens });
        std::fs::write(folder.path().join("input.json"), input.to_string()).unwrap();
        std::fs::rename(folder.keep(), Path::new(&target).join(format!("{layout:?}"))).unwrap();
    }
}

#[test]
fn a_model_of_any_family_that_drafts_for_itself_is_always_right() {
    for family in ["Llama", "Gemma3", "Qwen3Moe", "Qwen3_5"] {
        let (folder, tally) = (checkpoint(family, json!({})), Arc::new(Tally::default()));
        let runner = with_drafter(folder.path(), (DrafterKind::Model, folder.path()), 2000).unwrap();
        let config =
            EngineConfig { max_num_batched_tokens: 9, prefix_caching: true, ..drafting(Method::Drafter, 4) };
        let engine = Engine::start(config, LIMITS, Box::new(runner), tally.clone()).unwrap();
        generate(&engine, &[request(), request()]);
        let steps = tally.take(&engine);
        assert!(
            accepted(&steps) > 30 && steps.iter().all(|(made, accepted)| made == accepted),
            "{family}: {steps:?}"
        );
    }
}

#[test]
fn no_drafter_changes_a_bit_of_any_output() {
    let skewed = |family, layers| {
        checkpoint(family, json!({ "mtp_num_hidden_layers": 1, "num_hidden_layers": layers }))
    };
    for (family, drafter) in [
        ("Llama", Some("Llama")),
        ("Llama", Some("Qwen3_5")),
        ("Qwen3_5", Some("Qwen3_5")),
        ("Llama", None),
        ("Qwen3_5", None),
    ] {
        let (folder, own) = (skewed(family, 3), skewed(drafter.unwrap_or("Llama"), 2));
        let head = own.path().join("head");
        write_eagle3(&head, folder.path(), EagleLayout::Speculators).unwrap();
        let source =
            if drafter.is_some() { (DrafterKind::Model, own.path()) } else { (DrafterKind::Eagle3, &*head) };
        let (rng, tally) = (&mut fastrand::Rng::with_seed(1), Arc::new(Tally::default()));
        let requests = Vec::from_iter((0..6).map(|_| random_spec(rng)));
        let plain = exact(&generate(
            &start(load(folder.path(), cpu(1), Precision::F32, 2000).unwrap(), CONFIG),
            &requests,
        ));
        let config = EngineConfig {
            max_num_batched_tokens: 32,
            prefix_caching: true,
            overlap: true,
            ..drafting(Method::Drafter, 3)
        };
        let runner = with_drafter(folder.path(), source, 2000)
            .unwrap_or_else(|error| panic!("{drafter:?} for {family}: {error:#}"));
        let engine = Engine::start(config, LIMITS, Box::new(runner), tally.clone()).unwrap();
        assert!(exact(&generate(&engine, &requests)) == plain, "{drafter:?} for {family}");
        assert!(accepted(&tally.take(&engine)) > 0, "{drafter:?} for {family}");
    }
}

#[test]
fn a_drafter_that_does_not_fit_is_refused() {
    let (model, eagle) = (checkpoint("Llama", json!({})), with_eagle(EagleLayout::Original));
    let refusal =
        |model: &TempDir, drafter| format!("{:#}", with_drafter(model.path(), drafter, 50).err().unwrap());
    let (other, head) =
        (checkpoint("Llama", json!({ "vocab_size": 320, "hidden_size": 192 })), eagle.path().join("head"));
    assert!(
        refusal(&model, (DrafterKind::Model, other.path()))
            .contains("vocab_size is 320, and the model's is 300")
    );
    assert!(
        refusal(&other, (DrafterKind::Eagle3, &head))
            .contains("hidden_size of 96, and the model has 320 and 192")
    );
    assert!(refusal(&model, (DrafterKind::Eagle3, &head)).contains("and the model has 2"));
}

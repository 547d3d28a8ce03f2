//! The scheduler and cache, stepped by hand over a scripted model.

mod behaviour;
mod control;
mod drafts;
mod fairness;
mod grammars;
mod handle;
mod images;
mod mirror;
mod offload;
mod property;
mod replicas;
mod scripted;
mod snapshots;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use self::mirror::Mirror;
use self::scripted::{Scripted, VOCABULARY};
use crate::scheduler::Key;
use crate::step_loop::{Command, StepLoop};
use crate::*;

const LIMITS: Limits = Limits {
    vocab_size: VOCABULARY as usize,
    max_model_len: 160,
    max_logprobs: 5,
    max_choices: 64,
    max_image_tokens: 40,
};

const CONFIG: EngineConfig = EngineConfig {
    max_num_seqs: 8,
    max_num_batched_tokens: 256,
    prefix_caching: true,
    priorities: true,
    overlap: false,
    seed: 0,
    speculation: None,
};

const HYBRID: [CacheGroup; 2] = [CacheGroup::Full, CacheGroup::State(3)];

fn spec(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> RequestSpec {
    RequestSpec {
        prompts: vec![prompt.into_iter().map(|token| token % VOCABULARY).collect()],
        n: 1,
        stopping: Stopping { max_tokens, ..Stopping::default() },
        ..RequestSpec::default()
    }
}

#[derive(Default)]
struct Record {
    loads: Vec<Load>,
    steps: Vec<StepStats>,
    drafted: usize,
    accepted: usize,
    /// Unlike the rest, this lasts as long as the cache does.
    mirror: Mirror,
}

impl Observer for Mutex<Record> {
    fn load(&self, load: Load) {
        self.lock().unwrap().loads.push(load);
    }

    fn step(&self, step: &StepStats) {
        self.lock().unwrap().steps.push(step.clone());
    }

    fn drafts(&self, made: usize, accepted: usize) {
        let record = &mut *self.lock().unwrap();
        (record.drafted, record.accepted) = (record.drafted + made, record.accepted + accepted);
    }

    fn wants_cache_events(&self) -> bool {
        true
    }

    fn cache_events(&self, events: Vec<CacheEvent>) {
        events.into_iter().for_each(|event| self.lock().unwrap().mirror.follow(event));
    }
}

struct Client {
    key: Key,
    request: Arc<Request>,
    events: UnboundedReceiver<Event>,
}

impl Client {
    /// The events so far, by choice.
    fn drain(&mut self) -> Vec<Vec<EventKind>> {
        let mut choices = vec![Vec::new(); self.request.choices()];
        while let Ok(event) = self.events.try_recv() {
            choices[event.choice].push(event.kind);
        }
        choices
    }
}

struct Bench {
    engine: StepLoop,
    record: Arc<Mutex<Record>>,
    requests: u64,
    overlapped_rounds: Arc<AtomicUsize>,
}

impl Bench {
    fn new(config: EngineConfig, groups: &[CacheGroup], blocks: usize) -> Self {
        Self::with_host_blocks(config, groups, [blocks, 0])
    }

    fn with_host_blocks(
        config: EngineConfig,
        groups: &[CacheGroup],
        [blocks, host_blocks]: [usize; 2],
    ) -> Self {
        let model = Scripted::new(CacheLayout { groups: groups.to_vec(), blocks }, config)
            .with_host_blocks(host_blocks);
        let (record, overlapped_rounds) =
            (Arc::new(Mutex::new(Record::default())), model.overlapped_rounds.clone());
        let mut engine = StepLoop::new(config, Box::new(model), record.clone(), None);
        // No test depends on how long a mask takes.
        let limits = &mut engine.masker.limits;
        [limits.patience, limits.patience_alone, limits.timeout] = [Duration::from_secs(300); 3];
        Self { engine, record, requests: 0, overlapped_rounds }
    }

    fn submit(&mut self, spec: RequestSpec) -> Client {
        self.add(Request::new(spec, &LIMITS).unwrap())
    }

    fn add(&mut self, request: Request) -> Client {
        self.requests += 1;
        let key = Key { priority: request.priority, request: self.requests, choice: 0 };
        let (request, (sender, events)) = (Arc::new(request), unbounded_channel());
        self.engine.obey(Command::Add(key, request.clone(), sender, Default::default())).unwrap();
        Client { key, request, events }
    }

    fn step(&mut self) -> bool {
        self.engine.step().unwrap()
    }

    /// Runs until idle, checks that nothing is held, and returns what was observed since the last call.
    fn finish(&mut self) -> Record {
        assert!((0..100_000).any(|_| !self.step()), "the requests never end");
        let kept = &mut *self.record.lock().unwrap();
        let mut record = std::mem::take(kept);
        std::mem::swap(&mut record.mirror, &mut kept.mirror);
        assert_eq!(record.loads.last(), Some(&Load::default()));
        record
    }
}

/// A choice's tokens, and how it has ended.
fn output(events: &[EventKind]) -> (Vec<u32>, Option<Finish>) {
    let (mut tokens, mut end) = (Vec::new(), None);
    for event in events {
        if let EventKind::Advanced { token, finish } = event {
            tokens.extend(token.as_ref().map(|token| token.id));
            end = *finish;
        }
    }
    (tokens, end)
}

/// For each choice, the tokens that it has found in the cache.
fn scheduled(client: &mut Client) -> Vec<usize> {
    let cached = |events: &Vec<EventKind>| match events[0] {
        EventKind::Scheduled { cached_tokens, .. } => cached_tokens,
        ref other => panic!("{other:?} came first"),
    };
    client.drain().iter().map(cached).collect()
}

/// Runs a request to its end, and returns what its first choice has found in the cache.
fn cached_tokens(bench: &mut Bench, spec: RequestSpec) -> usize {
    let mut client = bench.submit(spec);
    bench.finish();
    scheduled(&mut client)[0]
}

fn peak_blocks(record: &Record, blocks: usize) -> usize {
    record.loads.iter().map(|load| (load.cache_usage * blocks as f64).round() as usize).max().unwrap()
}

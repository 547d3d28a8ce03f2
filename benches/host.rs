//! What the host alone can do, with a model that costs nothing: `cargo bench --bench host`.

#[path = "../tests/in_process/mod.rs"]
mod in_process;

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use sconce_engine::*;
use sconce_models::testing::VOCAB_SIZE;
use serde_json::json;

const SEQUENCES: usize = 256;
const STEPS: usize = 2000;
const ROUNDS: usize = 5;
const CONFIG: EngineConfig = EngineConfig {
    max_num_seqs: SEQUENCES,
    max_num_batched_tokens: 1 << 24,
    prefix_caching: true,
    priorities: false,
    overlap: true,
    seed: 0,
    speculation: None,
};
const LIMITS: Limits = Limits {
    vocab_size: VOCAB_SIZE,
    max_model_len: 1 << 16,
    max_logprobs: 0,
    max_choices: 1,
    max_image_tokens: 0,
};

/// A model that costs nothing, and whose every token is the same letter.
struct Free {
    layout: CacheLayout,
    /// The spans of each step's draws.
    drawn: VecDeque<Vec<usize>>,
    /// Told when a step begins in which all sequences decode.
    full_steps: Sender<Instant>,
    /// Holds up the first step, so that no sequence ends before the last has come.
    gate: Option<Receiver<()>>,
}

impl Free {
    fn new(full_steps: Sender<Instant>, gate: Option<Receiver<()>>) -> Box<Self> {
        let layout = CacheLayout { blocks: 1 << 20, groups: vec![CacheGroup::Full] };
        Box::new(Self { layout, drawn: VecDeque::new(), full_steps, gate })
    }
}

impl Executor for Free {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.gate.take().map(|gate| gate.recv()).transpose()?;
        if spans.len() == SEQUENCES && spans.iter().all(|span| span.rows() == 1) {
            let _unwatched = self.full_steps.send(Instant::now());
        }
        Ok(())
    }

    fn forward_and_sample(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.forward(spans).and_then(|()| self.sample(requests)).map(|()| true)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        Ok(Vec::new())
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.drawn.push_back(requests.iter().map(|request| request.span).collect());
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        let tokens = self
            .drawn
            .pop_front()
            .into_iter()
            .flatten()
            .map(|span| (span, Ok(Token { id: b'a'.into(), scores: None })));
        Ok(Outcome { tokens: tokens.collect(), ..Outcome::default() })
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// A step's mean time in microseconds, from the plan to the events.
fn step_time(context: usize) -> f64 {
    let ((sender, full_steps), (gate, opened)) = (channel(), channel());
    let engine = Engine::start(CONFIG, LIMITS, Free::new(sender, Some(opened)), Arc::new(())).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let request = |_| {
        let prompts = vec![(0..context).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect()];
        let stopping = Stopping { max_tokens: 2 * STEPS, ..Stopping::default() };
        Arc::new(
            Request::new(RequestSpec { prompts, n: 1, stopping, ..RequestSpec::default() }, &LIMITS).unwrap(),
        )
    };
    let requests: Vec<_> = (0..SEQUENCES).map(request).collect();
    let _running: Vec<Events> = requests.into_iter().map(|request| engine.submit(request)).collect();
    gate.send(()).unwrap();
    let steps: Vec<Instant> = full_steps.iter().take(1 + STEPS).collect();
    (steps[STEPS] - steps[0]).as_secs_f64() * 1e6 / STEPS as f64
}

/// Tokens a second, each in an event of its own. The clients share the cores.
fn stream_rate(address: &str, path: &str) -> f64 {
    let body = json!({
        "prompt": "a", "messages": [{ "role": "user", "content": "a" }], "max_tokens": STEPS, "stream": true,
    })
    .to_string();
    let head =
        format!("POST {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-type: application/json");
    let client = || {
        let (mut connection, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        connection
            .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
        connection.read_to_string(&mut reply).unwrap();
        assert_eq!(reply.matches(r#":"a""#).count(), STEPS, "{reply:.500}");
    };
    let began = Instant::now();
    std::thread::scope(|scope| (0..SEQUENCES).for_each(|_| _ = scope.spawn(client)));
    (SEQUENCES * STEPS) as f64 / began.elapsed().as_secs_f64()
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    println!("Medians of {ROUNDS} rounds, with {SEQUENCES} sequences");
    let contexts = [1000, 32_000];
    let rounds = [(); ROUNDS].map(|()| contexts.map(step_time));
    for (index, context) in contexts.into_iter().enumerate() {
        println!(
            "A step after {context} tokens each: {:.0} µs",
            median(rounds.map(|round| round[index]).into())
        );
    }

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let engine = Engine::start(CONFIG, LIMITS, Free::new(channel().0, None), Arc::new(())).unwrap();
    let (url, _server) =
        runtime.block_on(in_process::serve(in_process::frontend(engine), Duration::from_secs(60)));
    for path in ["/v1/completions", "/v1/chat/completions"] {
        let rates = [(); ROUNDS].map(|()| stream_rate(url.trim_start_matches("http://"), path));
        println!("Streams of {path}: {:.0} tokens a second", median(rates.into()));
    }
}

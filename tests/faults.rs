//! The whole server in this process, over a model that can be made to fail.

mod in_process;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use sconce_chat::{Frontend, Pace, Prompt, Recorder, TextRequest};
use sconce_engine::*;
use sconce_models::testing::{VOCAB_SIZE, write_checkpoint};
use sconce_models::{Checkpoint, Model, read_json};
use sconce_ops::{Cpu, Isa, Precision};
use sconce_worker::Runner;
use serde_json::json;

use self::in_process::{client, health, serve};

/// Prompts that set off each fault.
const DEVICE_ERROR: [u32; 2] = [1, 1];
const PANIC: [u32; 2] = [2, 2];
const STALL: [u32; 2] = [3, 3];
const SLOW: [u32; 2] = [4, 4];

const STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// Keeps the watchdog out of a test, so that it neither stands in for the fault nor fires on a busy machine.
const NO_STEP_TIMEOUT: Duration = Duration::from_secs(3600);

struct Faulty {
    runner: Runner,
    /// A stalled step waits on this, and nothing is ever sent.
    never: Receiver<()>,
    /// Whether its heartbeat goes on during a long step.
    lively: bool,
}

/// A device is slow to free its memory, and `/health` must not wait for that.
impl Drop for Faulty {
    fn drop(&mut self) {
        std::thread::sleep(Duration::from_millis(500));
    }
}

impl Executor for Faulty {
    fn cache_layout(&self) -> &CacheLayout {
        self.runner.cache_layout()
    }

    fn heartbeat(&self) -> Heartbeat {
        let (began, lively) = (Instant::now(), self.lively);
        Box::new(move || if lively { began.elapsed().as_micros() as u64 } else { 0 })
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        match spans.iter().find_map(|span| span.tokens.try_into().ok()) {
            Some(DEVICE_ERROR) => return Err("an illegal memory access".into()),
            Some(PANIC) => panic!("a planted bug"),
            Some(STALL) => self.never.recv()?,
            Some(SLOW) => std::thread::sleep(2 * STEP_TIMEOUT),
            _ => {}
        }
        self.runner.forward(spans)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.runner.drafts()
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.runner.sample(requests)
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        self.runner.collect()
    }
}

fn frontend(never: Receiver<()>, lively: bool) -> Frontend {
    let folder = tempfile::tempdir().unwrap();
    write_checkpoint(folder.path(), "Llama", json!({})).unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), "", &Default::default()).unwrap();
    let model =
        Model::declare(&read_json(&folder.path().join("config.json")).unwrap(), Default::default()).unwrap();
    let (shards, cpu) = (model.open_shards(&checkpoint).unwrap(), Cpu::new(Isa::available()[0], 1).unwrap());
    let runner = Runner::load(model, &shards, Box::new(cpu), Precision::F32, 200).unwrap();
    let config = EngineConfig {
        max_num_seqs: 2,
        max_num_batched_tokens: 64,
        prefix_caching: false,
        priorities: true,
        overlap: false,
        seed: 0,
        speculation: None,
    };
    let limits = Limits {
        vocab_size: VOCAB_SIZE,
        max_model_len: 512,
        max_logprobs: 0,
        max_choices: 9999,
        max_image_tokens: 0,
    };
    let engine =
        Engine::start(config, limits, Box::new(Faulty { runner, never, lively }), Arc::new(())).unwrap();
    in_process::frontend(engine)
}

async fn complete(url: &str, body: serde_json::Value) -> reqwest::Response {
    client().post(format!("{url}/v1/completions")).json(&body).send().await.unwrap()
}

/// The server answers for only two seconds after a fault. So each fault has a test, and a thread, of its own.
async fn assert_fails_all_requests_and_the_server(prompt: [u32; 2], step_timeout: Duration) {
    let (_sender, never) = channel();
    let (url, server) = serve(frontend(never, false), step_timeout).await;
    let bystander =
        complete(&url, json!({ "prompt": [9], "n": 9000, "max_tokens": 50, "stream": true })).await;
    assert_eq!(complete(&url, json!({ "prompt": prompt, "priority": -1 })).await.status(), 500);
    assert_eq!(health(&url).await, Some(503));
    assert_eq!(complete(&url, json!({ "prompt": [9] })).await.status(), 500);
    let stream = bystander.text().await.unwrap();
    assert!(stream.ends_with("\"code\":500}}\n\ndata: [DONE]\n\n"), "{}", &stream[stream.len() - 200..]);
    assert!(!server.await.unwrap());
}

#[tokio::test]
async fn a_step_that_fails_fails_all_requests_and_the_server() {
    assert_fails_all_requests_and_the_server(DEVICE_ERROR, NO_STEP_TIMEOUT).await;
}

#[tokio::test]
async fn a_step_that_panics_fails_all_requests_and_the_server() {
    assert_fails_all_requests_and_the_server(PANIC, NO_STEP_TIMEOUT).await;
}

#[tokio::test]
async fn a_step_that_stalls_fails_all_requests_and_the_server() {
    assert_fails_all_requests_and_the_server(STALL, STEP_TIMEOUT).await;
}

#[tokio::test]
async fn a_long_step_that_gets_on_and_an_idle_engine_are_no_stall() {
    let (slow, _) = serve(frontend(channel().1, true), STEP_TIMEOUT).await;
    let (idle, _) = serve(frontend(channel().1, false), STEP_TIMEOUT).await;
    assert_eq!(complete(&slow, json!({ "prompt": SLOW })).await.status(), 200);
    assert_eq!([health(&slow).await, health(&idle).await], [Some(200); 2]);
}

#[tokio::test]
async fn a_panic_in_one_request_s_output_fails_that_request() {
    struct Panics;

    impl Recorder for Panics {
        fn token(&self, first: bool, _wait: Duration) {
            assert!(first, "a planted bug");
        }
    }

    let frontend = frontend(channel().1, false);
    let start = async |recorder: Arc<dyn Recorder>| {
        let request = TextRequest::plain(vec![Prompt::Tokens(vec![9])], 20, Sampling::default());
        frontend
            .generate(
                frontend.prepare(request, &[], &Charge::default()).unwrap(),
                None,
                Pace::Whole,
                (None, |_| recorder),
                Instant::now(),
            )
            .await
            .unwrap()
    };
    let (mut faulty, mut other) = (start(Arc::new(Panics)).await, start(Arc::new(())).await);
    assert_eq!(faulty.next().await, Err(Failure::Panicked));
    assert_eq!(
        (other.next().await.unwrap().unwrap().token_ids.len(), frontend.engines().is_alive()),
        (20, true)
    );
}

//! The engine on its own thread, as a server holds it.

use super::*;
use crate::CacheGroup::Full;

/// Waits for leave to run each forward pass, and faults once there can be no more.
struct Gated(Scripted, std::sync::mpsc::Receiver<()>);

impl Executor for Gated {
    fn cache_layout(&self) -> &CacheLayout {
        self.0.cache_layout()
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.1.recv()?;
        self.0.forward(spans)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.0.drafts()
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.0.sample(requests)
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        self.0.collect()
    }
}

#[test]
fn dropping_the_events_aborts_and_a_fault_ends_every_stream() {
    let config = EngineConfig { max_num_seqs: 1, ..CONFIG };
    let (gate, leave) = std::sync::mpsc::channel();
    let model = Gated(Scripted::new(CacheLayout { groups: vec![Full], blocks: 10 }, config), leave);
    let engine = Engine::start(config, LIMITS, Box::new(model), Arc::new(())).unwrap();
    let submit = || engine.submit(Arc::new(Request::new(spec(0..4, 100), &LIMITS).unwrap()));

    let (mut first, mut second) = (submit(), submit());
    assert!(first.wait().is_some());
    drop(first);
    gate.send(()).unwrap();
    assert_eq!(second.wait().unwrap().kind, EventKind::Scheduled { cached_tokens: 0, restored_tokens: 0 });

    drop(gate);
    assert!(second.wait().is_none());
    assert!(submit().wait().is_none() && !engine.is_alive());
}

#[test]
fn a_cache_too_small_for_one_sequence_is_refused() {
    let layout = CacheLayout { groups: vec![Full], blocks: 9 };
    assert_eq!(layout.longest_sequence(1000, 256), 144);
    assert!(Engine::start(CONFIG, LIMITS, Box::new(Scripted::new(layout, CONFIG)), Arc::new(())).is_err());
}

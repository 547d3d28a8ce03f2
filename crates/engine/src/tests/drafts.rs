//! What drafts save and what they cost, which outputs do not show.

use super::*;

const COSTS: Costs = Costs { arithmetic: 0.25, row: 0.02, pass: 0.15 };

fn drafting(method: Method, costs: Option<Costs>) -> EngineConfig {
    EngineConfig { speculation: Some(Speculation { method, tokens: 3, costs }), overlap: true, ..CONFIG }
}

fn steps(record: &Record) -> usize {
    record.steps.iter().filter(|step| step.tokens > 0).count()
}

/// Allows only the token that is as far along its list as the output is long.
#[derive(Clone, Debug)]
struct Dictation(Vec<u32>, usize);

impl Grammar for Dictation {
    fn start(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

impl Constraint for Dictation {
    fn mask(&mut self) -> Result<Option<Mask>, String> {
        let bit = 1u64 << self.0[self.1];
        Ok(Some(vec![bit as u32, (bit >> 32) as u32]))
    }

    fn advance(&mut self, _token: u32) -> Result<(), String> {
        self.1 += 1;
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.1 -= tokens;
        Ok(())
    }
}

fn dictated(prompt: impl IntoIterator<Item = u32>, output: impl IntoIterator<Item = u32>) -> RequestSpec {
    let output: Vec<u32> = output.into_iter().map(|token| token % VOCABULARY).collect();
    let length = output.len();
    RequestSpec { grammar: Some(Arc::new(Dictation(output, 0))), ..spec(prompt, length) }
}

#[test]
fn drafts_that_hold_save_their_steps() {
    for method in [Method::Drafter, Method::Ngram { shortest: 2, longest: 2 }] {
        let mut bench = Bench::new(EngineConfig { overlap: false, ..drafting(method, None) }, &HYBRID, 100);
        let _client = bench.submit(dictated(0..55, 55..55 + 81));
        let record = bench.finish();
        assert_eq!((steps(&record), record.drafted, record.accepted), (21, 60, 60));
    }
}

#[test]
fn drafts_that_fail_soon_cost_little_and_return_when_they_would_hold() {
    let mut rng = fastrand::Rng::with_seed(1);
    for method in [Method::Drafter, Method::Ngram { shortest: 1, longest: 1 }] {
        let mut bench = Bench::new(drafting(method, Some(COSTS)), &HYBRID, 100);
        let mut run = |spec| {
            let _client = bench.submit(spec);
            bench.finish()
        };
        let records: Vec<Record> =
            (0..12).map(|_| run(dictated(0..50, [0; 100].map(|_| rng.u32(..VOCABULARY))))).collect();
        let drafted: usize = records[2..].iter().map(|record| record.drafted).sum();
        // At the costs of a first draft.
        assert!(drafted as f32 * 0.26 < 0.05 * 1000.0, "{method:?} made {drafted} drafts");
        let last = [0; 2].map(|_| run(dictated(0..50, 0..100)));
        assert!(steps(&last[1]) < 40, "{method:?} took {} steps", steps(&last[1]));
    }
}

#[test]
fn a_large_batch_has_no_drafts() {
    let config = EngineConfig { max_num_seqs: 64, ..drafting(Method::Drafter, Some(COSTS)) };
    let mut bench = Bench::new(config, &HYBRID, 2000);
    let _client = bench.submit(RequestSpec { n: 64, ..spec(0..3, 20) });
    assert_eq!(bench.finish().drafted, 0);
}

#[test]
fn drafts_never_take_a_sequence_s_memory() {
    let mut bench = Bench::new(drafting(Method::Drafter, None), &HYBRID, 2 * (10 + 3));
    let _clients = [0, 1].map(|first| bench.submit(spec(first..40, 120)));
    let record = bench.finish();
    assert!(record.accepted > 0 && record.steps.iter().all(|step| step.preemptions == 0));
}

#[test]
fn a_reply_keeps_its_snapshot_when_drafts_pass_the_next_boundary_in_vain() {
    for length in 45..52 {
        let mut bench = Bench::new(drafting(Method::Drafter, None), &HYBRID, 100);
        let stopping = Stopping { max_tokens: 100, eos_token_ids: vec![9], ..Stopping::default() };
        let reply = vec![7; length - 6].into_iter().chain([9]);
        cached_tokens(&mut bench, RequestSpec { stopping, ..dictated(0..5, reply.clone()) });
        assert_eq!(
            cached_tokens(&mut bench, spec((0..5).chain(reply).chain(0..20), 1)),
            (length - 1) / 16 * 16
        );
    }
}

#[test]
fn rounds_overlap_across_pages_and_snapshots_while_others_wait_and_the_reply_keeps_its_snapshot() {
    for length in 100..120 {
        let mut bench =
            Bench::new(EngineConfig { max_num_seqs: 1, ..drafting(Method::Drafter, None) }, &HYBRID, 100);
        let mut clients = [length, 1].map(|length| bench.submit(spec(0..5, length)));
        let rounds = steps(&bench.finish());
        // The scripted model refuses some, and those near the reply's end wait.
        assert!(2 * bench.overlapped_rounds.load(Ordering::Relaxed) > rounds, "{length}");
        let (reply, _) = output(&clients[0].drain()[0]);
        assert_eq!(
            cached_tokens(&mut bench, spec((0..5).chain(reply).chain(0..20), 1)),
            (length + 4) / 16 * 16
        );
    }
}

#[test]
fn rounds_overlap_while_a_request_waits_for_memory() {
    let mut bench = Bench::new(drafting(Method::Drafter, None), &[CacheGroup::Full], 10);
    let running = bench.submit(spec(0..5, 100));
    bench.step();
    let mut waiting = bench.submit(spec((0..150).map(|at| at * at % 50), 1));
    let rounds = (1..).find(|_| bench.step() && running.events.is_closed()).unwrap();
    assert!(2 * bench.overlapped_rounds.load(Ordering::Relaxed) > rounds);
    bench.finish();
    assert_eq!(output(&waiting.drain()[0]).0.len(), 1);
}

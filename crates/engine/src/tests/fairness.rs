//! A request with many choices or prompts, beside others.

use super::*;
use crate::CacheGroup::Full;

/// The steps until the client's first choice has ended.
fn steps_until_done(bench: &mut Bench, client: &mut Client) -> usize {
    (1..1000).find(|_| bench.step() && output(&client.drain()[0]).1.is_some()).unwrap()
}

#[test]
fn a_short_request_does_not_wait_for_a_large_one_that_fills_the_batch_or_the_cache() {
    let prompts = RequestSpec {
        prompts: (0..60).map(|token| vec![token % VOCABULARY; 20]).collect(),
        ..spec(0..1, 100)
    };
    for many in [RequestSpec { n: 60, ..spec(0..4, 100) }, RequestSpec { n: 8, ..spec(0..4, 100) }, prompts] {
        for (max_num_seqs, blocks) in [(8, 100), (8, 12)] {
            let mut bench = Bench::new(EngineConfig { max_num_seqs, ..CONFIG }, &[Full], blocks);
            let mut large = bench.submit(many.clone());
            bench.step();
            let mut short = bench.submit(spec(5..9, 2));
            assert!(steps_until_done(&mut bench, &mut short) <= 3);
            bench.finish();
            assert!(large.drain().iter().all(|events| output(events).0.len() == 100));
        }
    }
}

#[test]
fn requests_take_turns_where_one_sequence_runs_at_a_time() {
    let mut bench = Bench::new(EngineConfig { max_num_seqs: 1, ..CONFIG }, &[Full], 100);
    let mut clients = [3, 1, 3].map(|n| bench.submit(RequestSpec { n, ..spec(0..4, 1) }));
    let turns = [0; 7].map(|_| {
        bench.step();
        clients.iter_mut().position(|client| !client.drain().concat().is_empty()).unwrap()
    });
    assert_eq!(turns, [0, 1, 2, 0, 2, 0, 2]);
}

#[test]
fn choices_within_a_share_start_together_and_are_not_displaced() {
    let mut bench = Bench::new(CONFIG, &[Full], 100);
    let mut clients = [0; 3].map(|_| bench.submit(RequestSpec { n: 4, ..spec(0..4, 9) }));
    bench.step();
    let started = |client: &mut Client| client.drain().iter().filter(|events| !events.is_empty()).count();
    assert_eq!(clients.each_mut().map(started), [4, 4, 0]);
    assert!(bench.finish().steps.iter().all(|step| step.preemptions == 0));
}

#[test]
fn an_older_request_s_prompts_leave_a_token_for_a_newer_stream() {
    let mut bench = Bench::new(EngineConfig { max_num_batched_tokens: 16, ..CONFIG }, &[Full], 100);
    let prompts = (0..40).map(|token| vec![token; 50]).collect();
    let _large = bench.submit(RequestSpec { prompts, ..spec(0..1, 1) });
    let mut stream = bench.submit(spec(0..2, 60));
    assert!((0..30).any(|_| bench.step() && !output(&stream.drain()[0]).0.is_empty()));
    for _ in 0..50 {
        bench.step();
        assert_eq!(output(&stream.drain()[0]).0.len(), 1);
    }
}

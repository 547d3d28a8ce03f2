//! What the scheduler does with memory and order, which outputs alone do not show.

use super::*;
use crate::CacheGroup::{Full, State, Window};

#[test]
fn a_long_prompt_is_chunked_around_running_decodes() {
    let mut bench = Bench::new(EngineConfig { max_num_batched_tokens: 32, ..CONFIG }, &[Full], 100);
    let mut short = bench.submit(spec(0..3, 5));
    bench.step();
    let _long = bench.submit(spec(5..85, 1));
    (0..3).for_each(|_| assert!(bench.step()));
    assert_eq!(short.drain()[0].len(), 1 + 4);
    let sizes: Vec<_> = bench.finish().steps.iter().map(|step| step.tokens).collect();
    assert_eq!(sizes, [3, 32, 32, 19, 1, 0]);
}

#[test]
fn prefixes_are_reused_by_whole_pages_and_under_the_same_salt() {
    for groups in [&[Full][..], &[Window(20), Full], &[Window(20)]] {
        let mut bench = Bench::new(CONFIG, groups, 100);
        let salted = RequestSpec { cache_salt: Some("a".into()), ..spec(0..64, 1) };
        let scored = RequestSpec { prompt_logprobs: Some(0), ..spec(0..64, 1) };
        let specs = [
            spec(0..64, 1),
            spec(0..64, 1),
            spec(0..70, 1),
            spec((0..40).chain(0..30), 1),
            salted.clone(),
            salted,
            scored,
        ];
        assert_eq!(
            specs.map(|spec| cached_tokens(&mut bench, spec)),
            [0, 48, 64, 32, 0, 48, 0],
            "{groups:?}"
        );
    }
}

#[test]
fn nothing_is_reused_with_caching_off() {
    for groups in [&[Full][..], &[Full, State(2)]] {
        let mut bench = Bench::new(EngineConfig { prefix_caching: false, ..CONFIG }, groups, 100);
        assert_eq!([0; 2].map(|_| cached_tokens(&mut bench, RequestSpec { n: 2, ..spec(0..64, 1) })), [0, 0]);
    }
}

#[test]
fn eviction_takes_the_ends_of_old_sequences_first() {
    let mut bench = Bench::new(CONFIG, &[Full], 10);
    let specs = [spec(0..96, 1), spec(1..97, 1), spec(0..96, 1)];
    assert_eq!(specs.map(|spec| cached_tokens(&mut bench, spec)), [0, 0, 64]);
}

#[test]
fn choices_share_the_pages_of_their_prompt_even_with_caching_off() {
    for prefix_caching in [true, false] {
        let mut bench = Bench::new(EngineConfig { prefix_caching, ..CONFIG }, &[Full], 100);
        let _client = bench.submit(RequestSpec { n: 5, ..spec(0..100, 4) });
        let record = bench.finish();
        assert_eq!((peak_blocks(&record, 100), record.steps[0].tokens), (6 + 5, 96 + 5 * 4));
    }
}

#[test]
fn a_window_frees_the_pages_behind_it() {
    let mut bench = Bench::new(EngineConfig { max_num_batched_tokens: 8, ..CONFIG }, &[Window(20)], 100);
    let _client = bench.submit(spec(0..80, 80));
    assert_eq!(peak_blocks(&bench.finish(), 100), 3);
}

#[test]
fn the_lowest_priority_and_then_the_newest_is_preempted() {
    for (priorities, victim) in [([0, 0], 1), ([5, -5], 0)] {
        let mut bench = Bench::new(CONFIG, &[Full], 10);
        let mut clients = [0, 1].map(|at| {
            let client = bench.submit(RequestSpec { priority: priorities[at], ..spec(at as u32..60, 60) });
            bench.step();
            client
        });
        bench.finish();
        let preempted = clients.each_mut().map(|client| client.drain()[0].contains(&EventKind::Preempted));
        assert_eq!(preempted, [victim == 0, victim == 1]);
    }
}

#[test]
fn a_lower_priority_number_leaves_the_queue_first() {
    let mut bench = Bench::new(EngineConfig { max_num_seqs: 1, ..CONFIG }, &[Full], 10);
    let mut clients = [3, -1, 0].map(|priority| bench.submit(RequestSpec { priority, ..spec(0..4, 1) }));
    for next in [1, 2, 0] {
        bench.step();
        assert_eq!(
            clients.each_mut().map(|client| !client.drain()[0].is_empty()),
            [0, 1, 2].map(|at| at == next)
        );
    }
}

#[test]
fn output_that_is_not_read_ends_at_the_memory_budget() {
    let (mut bench, budget) = (Bench::new(CONFIG, &[Full], 100), MemoryBudget::new(80));
    let request = Request::new(spec(0..4, 100), &LIMITS).unwrap().charged(budget.charge(), 10);
    let mut client = bench.add(request);
    bench.finish();
    let events = client.drain().remove(0);
    let failure = Failure::Memory(OverBudget::TooLarge { needed: 80, max: 70 });
    assert_eq!((output(&events).0.len(), events.last()), (7, Some(&EventKind::Failed(failure))));
    drop(client);
    assert_eq!(budget.used(), 0);
}

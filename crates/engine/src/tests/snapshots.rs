//! Where a model with a recurrent state resumes, and what that costs.

use super::*;
use crate::CacheGroup::{Full, State};

/// 70 tokens that all share, and 40 of its own.
fn forked(own: u32) -> RequestSpec {
    spec((0..70).chain([own; 40]), 1)
}

#[test]
fn a_shared_beginning_is_reused_from_the_third_request_whether_they_come_in_turn_or_at_once() {
    for max_num_batched_tokens in [7, 256] {
        let config = EngineConfig { max_num_batched_tokens, ..CONFIG };
        let mut bench = Bench::new(config, &HYBRID, 100);
        assert_eq!([1, 2, 3, 1].map(|own| cached_tokens(&mut bench, forked(own))), [0, 0, 64, 96]);

        let mut bench = Bench::new(config, &HYBRID, 100);
        let mut clients = [1, 2, 3, 4].map(|own| bench.submit(forked(own)));
        bench.finish();
        assert_eq!(clients.each_mut().map(|client| scheduled(client)[0]), [0, 0, 64, 64]);
    }
}

#[test]
fn a_shared_beginning_outlasts_a_cache_that_is_always_full() {
    let request =
        |own| RequestSpec { stopping: Stopping { max_tokens: 45, ..Stopping::default() }, ..forked(own) };
    // One sequence at a time, and as many as fit.
    for (blocks, max_num_seqs) in [(10 + 3 * 8, 1), (70, 8)] {
        let mut bench = Bench::new(EngineConfig { max_num_seqs, ..CONFIG }, &[Full, State(8)], blocks);
        let mut clients: Vec<Client> = (1..30).map(|own| bench.submit(request(own))).collect();
        bench.finish();
        let cached: Vec<usize> = clients.iter_mut().map(|client| scheduled(client)[0]).collect();
        assert_eq!(cached[2..], [64; 27], "{blocks} blocks");
    }
}

#[test]
fn the_next_turn_resumes_where_the_template_stops_keeping_the_prompt() {
    for (stable_prefixes, cached) in [([None; 2], 0), ([Some(108), Some(50)], 48)] {
        let mut bench = Bench::new(CONFIG, &HYBRID, 100);
        cached_tokens(&mut bench, RequestSpec { stable_prefixes, ..forked(1) });
        assert_eq!(cached_tokens(&mut bench, spec((0..50).chain([9; 30]), 1)), cached);
    }
}

#[test]
fn a_reply_leaves_one_snapshot_near_its_end() {
    for overlap in [false, true] {
        // Room for the pages, the state and two snapshots: a third would evict the prompt's.
        let mut bench = Bench::new(EngineConfig { overlap, ..CONFIG }, &HYBRID, 8 + 3 * 3);
        let mut client = bench.submit(spec(0..20, 100));
        bench.finish();
        let whole: Vec<u32> = (0..20).chain(output(&client.drain()[0]).0).collect();
        assert_eq!(
            [20, 120].map(|length| cached_tokens(&mut bench, spec(whole[..length].to_vec(), 1))),
            [16, 112]
        );
    }
}

#[test]
fn choices_compute_their_prompt_once_even_with_caching_off() {
    for prefix_caching in [true, false] {
        let mut bench = Bench::new(EngineConfig { prefix_caching, ..CONFIG }, &HYBRID, 100);
        let mut client = bench.submit(RequestSpec { n: 4, ..spec(0..100, 1) });
        let computed: usize = bench.finish().steps.iter().map(|step| step.tokens).sum();
        assert_eq!((computed, scheduled(&mut client)), (100 + 3 * 4, vec![0, 96, 96, 96]));
    }
}

#[test]
fn snapshots_never_take_a_sequence_s_memory() {
    let mut bench = Bench::new(CONFIG, &HYBRID, 2 * (10 + 3));
    let _clients = [0, 1].map(|first| bench.submit(spec(first..40, 120)));
    assert!(bench.finish().steps.iter().all(|step| step.preemptions == 0));

    // There is a snapshot to resume from, but no room for it beside the longest sequence.
    let mut bench = Bench::new(CONFIG, &HYBRID, 10 + 3);
    assert_eq!([40, 40, 159].map(|length| cached_tokens(&mut bench, spec(0..length, 1))), [0, 32, 0]);
}

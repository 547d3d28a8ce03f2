//! The cache's tier in host memory.

use super::*;

const FULL: [CacheGroup; 1] = [CacheGroup::Full];

fn conversation(index: u32, tokens: u32) -> RequestSpec {
    spec((0..tokens).map(|at| index + at * (index + 1)), 1)
}

/// With room for about one conversation on the device, and with four of them behind it.
fn after_four_conversations(groups: &[CacheGroup]) -> Bench {
    let mut bench = Bench::with_host_blocks(CONFIG, groups, [20, 200]);
    (0..4).for_each(|index| assert_eq!(cached_tokens(&mut bench, conversation(index, 130)), 0));
    bench
}

#[test]
fn evicted_pages_and_snapshots_come_back() {
    for groups in [&FULL[..], &HYBRID, &[CacheGroup::Window(33), CacheGroup::Full]] {
        let mut bench = after_four_conversations(groups);
        let mut client = bench.submit(conversation(0, 150));
        let steps = bench.finish().steps;
        assert_eq!(
            client.drain()[0][0],
            EventKind::Scheduled { cached_tokens: 128, restored_tokens: 128 },
            "{groups:?}"
        );
        let sum = |count: fn(&StepStats) -> usize| steps.iter().map(count).sum::<usize>();
        assert_eq!((sum(|step| step.tokens), sum(|step| step.restored_tokens)), (22, 128));
    }
}

#[test]
fn another_salt_or_a_reset_finds_nothing_there() {
    let mut bench = after_four_conversations(&FULL);
    assert_eq!(
        cached_tokens(&mut bench, RequestSpec { cache_salt: Some("salt".into()), ..conversation(0, 150) }),
        0
    );
    let _reply = bench.control(Control::DropPrefixCache { preempt: false });
    bench.finish();
    assert!(bench.record.lock().unwrap().mirror.pages.is_empty());
    assert_eq!(cached_tokens(&mut bench, conversation(1, 150)), 0);
}

#[test]
fn a_preempted_sequence_resumes_from_there() {
    let computed = |host_blocks| {
        let mut bench = Bench::with_host_blocks(CONFIG, &FULL, [13, host_blocks]);
        let long = |index| RequestSpec {
            stopping: Stopping { max_tokens: 70, ..Stopping::default() },
            ..conversation(index, 90)
        };
        let _clients = [0, 1].map(|index| bench.submit(long(index)));
        let steps = bench.finish().steps;
        assert_eq!(steps.iter().map(|step| step.preemptions).sum::<usize>(), 1);
        steps.iter().map(|step| step.tokens).sum::<usize>() - 2 * 159
    };
    assert!(
        computed(0) >= 3 * PAGE_TOKENS && computed(100) < PAGE_TOKENS,
        "{} {}",
        computed(0),
        computed(100)
    );
}

#[test]
fn decoding_goes_on_while_another_sequence_is_restored() {
    let mut bench = Bench::with_host_blocks(CONFIG, &FULL, [24, 200]);
    (0..4).for_each(|index| _ = cached_tokens(&mut bench, conversation(index, 130)));
    let mut decoding = bench.submit(spec([1], 30));
    bench.step();
    let mut returning = bench.submit(conversation(0, 150));
    for _ in 1..30 {
        assert_eq!(output(&decoding.drain()[0]).0.len(), 1);
        bench.step();
    }
    assert_eq!(scheduled(&mut returning), [128]);
}

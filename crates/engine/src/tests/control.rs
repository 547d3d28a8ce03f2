//! Pausing, aborting and dropping the cache, at every moment of a request.

use tokio::sync::oneshot;

use super::*;

const GROUPS: [CacheGroup; 2] = [CacheGroup::Full, CacheGroup::State(2)];

impl Bench {
    pub(super) fn control(&mut self, control: Control) -> oneshot::Receiver<Result<usize, String>> {
        let (reply, result) = oneshot::channel();
        self.engine.obey(Command::Control(control, reply)).unwrap();
        result
    }

    fn run(&mut self) {
        while self.step() {}
    }
}

fn seeded() -> RequestSpec {
    RequestSpec { sampling: Sampling { seed: Some(1), ..Sampling::default() }, ..spec(0..50, 12) }
}

#[test]
fn each_mode_deals_with_what_runs_and_holds_what_arrives() {
    for (overlap, steps) in
        [false, true].into_iter().flat_map(|overlap| (0..9).map(move |steps| (overlap, steps)))
    {
        let mut bench =
            Bench::new(EngineConfig { overlap, max_num_batched_tokens: 16, ..CONFIG }, &GROUPS, 40);
        let mut plain = bench.submit(seeded());
        bench.finish();
        let whole = output(&plain.drain()[0]);
        bench.control(Control::DropPrefixCache { preempt: false });
        for (mode, finish) in [
            (PauseMode::Keep, None),
            (PauseMode::Abort, Some(Finish::Abort)),
            (PauseMode::Wait, Some(Finish::Length)),
        ] {
            let mut early = bench.submit(seeded());
            (0..steps).for_each(|_| _ = bench.step());
            let mut paused = bench.control(Control::Pause { mode, clear_cache: true });
            assert_eq!(paused.try_recv().is_ok(), mode != PauseMode::Wait);
            let mut late = bench.submit(seeded());
            bench.run();
            let mut events = early.drain().remove(0);
            assert_eq!(output(&events).1, finish);
            assert!(late.drain()[0].is_empty() && bench.engine.engine_state().borrow().paused);

            bench.control(Control::Resume);
            bench.finish();
            events.extend(early.drain().remove(0));
            assert!(mode == PauseMode::Abort || output(&events) == whole, "{mode:?} after {steps}");
            assert_eq!(output(&late.drain()[0]), whole);
        }
    }
}

#[test]
fn a_pause_amid_overlapped_rounds_changes_no_output() {
    let speculation = Some(Speculation { method: Method::Drafter, tokens: 3, costs: None });
    let long = || RequestSpec { stopping: Stopping { max_tokens: 100, ..Stopping::default() }, ..seeded() };
    for (steps, clear_cache) in (0..16).flat_map(|steps| [(steps, false), (steps, true)]) {
        let mut bench = Bench::new(EngineConfig { overlap: true, speculation, ..CONFIG }, &GROUPS, 40);
        let mut plain = bench.submit(long());
        bench.finish();
        assert!(bench.overlapped_rounds.load(Ordering::Relaxed) > 0);

        let mut paused = bench.submit(long());
        (0..steps).for_each(|_| _ = bench.step());
        bench.control(Control::Pause { mode: PauseMode::Keep, clear_cache });
        bench.run();
        bench.control(Control::Resume);
        bench.finish();
        assert_eq!(output(&paused.drain()[0]), output(&plain.drain()[0]), "after {steps} steps");
    }
}

#[test]
fn the_cache_is_dropped_under_a_request_only_if_that_may_be_preempted() {
    let mut bench = Bench::new(CONFIG, &GROUPS, 40);
    assert_eq!([0; 2].map(|_| cached_tokens(&mut bench, spec(0..50, 1))), [0, 48]);
    let _client = bench.submit(spec(7..30, 9));
    bench.step();
    let results = [false, true]
        .map(|preempt| bench.control(Control::DropPrefixCache { preempt }).try_recv().unwrap().is_ok());
    assert_eq!((results, cached_tokens(&mut bench, spec(0..50, 1))), ([false, true], 0));
}

#[test]
fn an_abort_reaches_a_request_or_one_of_its_prompts_even_while_it_is_held() {
    let mut bench = Bench::new(CONFIG, &GROUPS, 40);
    bench.control(Control::Sleep { mode: PauseMode::Keep, level: 0 });
    let named = |name: &str| RequestSpec {
        name: name.into(),
        prompts: vec![vec![1], vec![2]],
        n: 2,
        ..spec(0..1, 2)
    };
    let mut clients = ["a", "b", "c"].map(|name| bench.submit(named(name)));
    assert_eq!(
        bench.control(Control::Abort(Some(vec!["a".into(), "b-1".into(), "d".into()]))).try_recv(),
        Ok(Ok(2))
    );
    bench.control(Control::Wake { weights: true, cache: true });
    bench.finish();
    let aborted = |client: &mut Client| {
        Vec::from_iter(client.drain().iter().map(|events| output(events).1 == Some(Finish::Abort)))
    };
    assert_eq!(clients.each_mut().map(aborted), [[true; 4], [false, false, true, true], [false; 4]]);
}

#[test]
fn a_search_shares_its_pages_and_is_aborted_within_a_step_or_between_two() {
    let mut bench = Bench::new(EngineConfig { prefix_caching: false, ..CONFIG }, &[CacheGroup::Full], 40);
    let request = RequestSpec { name: "a".into(), prompts: vec![vec![1; 40]; 3], ..spec(0..1, 9) };
    let search = Search::new(Request::new(request, &LIMITS).unwrap().into());
    let step = |bench: &mut Bench, prompt| {
        bench.add(search.step(prompt, [&[2][..], &[3]].into_iter(), 1, &LIMITS).unwrap())
    };
    let finishes =
        |mut client: Client| Vec::from_iter(client.drain().iter().map(|events| output(events).1.unwrap()));
    let abort = |bench: &mut Bench, name: &str| {
        bench.control(Control::Abort(Some(vec![name.into()]))).try_recv().unwrap()
    };
    for cached in [[0, 32], [32, 32]] {
        let mut client = step(&mut bench, 0);
        bench.finish();
        assert_eq!(scheduled(&mut client), cached);
    }
    assert_eq!([abort(&mut bench, "b"), abort(&mut bench, "a-0")], [Ok(0), Ok(1)]);
    let clients = [0, 1].map(|prompt| step(&mut bench, prompt));
    bench.finish();
    assert_eq!(clients.map(finishes), [[Finish::Abort; 2], [Finish::Length; 2]]);
    let running = step(&mut bench, 1);
    assert_eq!(abort(&mut bench, "a"), Ok(1));
    assert_eq!([running, step(&mut bench, 2)].map(finishes), [[Finish::Abort; 2]; 2]);
}

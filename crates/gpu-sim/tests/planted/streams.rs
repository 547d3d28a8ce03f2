//! Deferred work, and the rules of capture.

use sconce_gpu_sim::{Device, Handle, Place, Result, Status};

use crate::harness::{Bench, POISON, assert_fault, inputs, shape};

const INCREMENT: &str = "ld.global.u32 %r0, [%in]; add.u32 %r0, %r0, 1; st.global.u32 [%in], %r0;";

fn pinned(device: &mut Device) -> (usize, Place) {
    let host = device.allocate_pinned(4).unwrap().as_ptr().addr();
    (host, device.pinned_place(host).unwrap())
}

#[test]
fn a_missing_wait_between_streams_shows_as_stale_data() {
    for (waits, expected) in [(true, 101), (false, POISON)] {
        let mut bench = Bench::new();
        let (function, event) = (bench.function("", INCREMENT).unwrap(), bench.device.create_event());
        bench.launch(function, shape(1, 1)).unwrap();
        bench.device.record(event, bench.stream).unwrap();
        // The event does not cover this launch.
        bench.launch(function, shape(1, 1)).unwrap();
        bench.stream = bench.device.create_stream();
        if waits {
            bench.device.wait_for_event(bench.stream, event).unwrap();
        }
        assert_eq!(bench.results(1), Ok(vec![expected]));
    }
}

#[test]
fn an_event_is_not_ready_until_something_has_waited() {
    let Bench { mut device, stream, .. } = Bench::new();
    let [start, end] = [(); 2].map(|()| device.create_event());
    assert_fault(device.milliseconds_between(start, end), "never recorded");
    device.record(start, stream).and(device.record(end, stream)).unwrap();
    assert_eq!(device.milliseconds_between(start, end), Err(Status::NotReady.into()));
    assert_eq!(
        [device.query_event(start), device.query_event(start)],
        [Err(Status::NotReady.into()), Ok(())]
    );
    std::thread::sleep(std::time::Duration::from_millis(5));
    device.synchronize_event(end).unwrap();
    assert!(device.milliseconds_between(start, end).unwrap() >= 5.0);
    device.destroy_event(end).unwrap();
    assert_fault(device.record(end, stream), "is not a live event");
}

#[test]
fn freeing_pinned_memory_waits_for_its_copies() {
    let mut bench = Bench::new();
    let (host, place) = pinned(&mut bench.device);
    bench.device.copy(place, Place::Device(bench.input), 4, bench.stream).unwrap();
    bench.device.copy(Place::Device(bench.output), place, 4, bench.stream).unwrap();
    bench.device.free_pinned(host).unwrap();
    assert_eq!(bench.results(1), Ok(inputs(1)));
}

fn capture(bench: &mut Bench, work: impl FnOnce(&mut Bench) -> Result<()>) -> Result<Handle> {
    bench.device.begin_capture(bench.stream)?;
    work(bench)?;
    let graph = bench.device.end_capture(bench.stream)?;
    let executable = bench.device.instantiate(graph)?;
    bench.device.destroy_graph(graph).map(|()| executable)
}

#[test]
fn a_graph_runs_at_each_launch_and_not_at_capture() {
    let mut bench = Bench::new();
    let function = bench.function("", INCREMENT).unwrap();
    let graph = capture(&mut bench, |bench| bench.launch(function, shape(1, 1))).unwrap();
    assert_eq!(bench.results(1), Ok(vec![POISON]));
    (0..3).for_each(|_| bench.device.launch_graph(graph, bench.stream).unwrap());
    assert_eq!(bench.results(1), Ok(vec![103]));
}

#[test]
fn another_stream_can_wait_for_part_of_a_graph_at_each_launch() {
    let mut bench = Bench::new();
    let (function, event) = (bench.function("", INCREMENT).unwrap(), bench.device.create_event());
    assert_fault(bench.device.record_external(event, bench.stream), "only be recorded during capture");
    let graph = capture(&mut bench, |bench| {
        bench.launch(function, shape(1, 1))?;
        bench.device.record_external(event, bench.stream)?;
        bench.launch(function, shape(1, 1))
    });
    let main = bench.stream;
    bench.stream = bench.device.create_stream();
    for expected in [101, 103] {
        bench.device.launch_graph(*graph.as_ref().unwrap(), main).unwrap();
        bench.device.wait_for_event(bench.stream, event).unwrap();
        assert_eq!(bench.results(1), Ok(vec![expected]));
    }
}

#[test]
fn a_graph_does_not_keep_its_memory_alive() {
    let mut bench = Bench::new();
    let (host, place) = pinned(&mut bench.device);
    let graph = capture(&mut bench, |bench| {
        bench.device.copy(place, Place::Device(bench.input), 4, bench.stream)?;
        bench.device.copy(Place::Device(bench.output), place, 4, bench.stream)
    });
    let replay = |bench: &mut Bench| {
        bench.device.launch_graph(*graph.as_ref().unwrap(), bench.stream).and(bench.results(1))
    };
    assert_eq!(replay(&mut bench), Ok(inputs(1)));
    bench.device.free_pinned(host).unwrap();
    assert_fault(replay(&mut bench), "is not a live pinned buffer");
}

#[test]
fn calls_that_are_illegal_during_capture_are_legal_outside_it() {
    type Call = fn(&mut Bench, Handle) -> Result<()>;
    let calls: [(Call, &str); 10] = [
        (
            |bench, _| bench.device.synchronize(bench.stream),
            "waiting for the stream is illegal during capture",
        ),
        (|bench, _| bench.device.synchronize_context(), "waiting for the context is illegal during capture"),
        (|bench, _| bench.device.allocate(4, Some(bench.stream)).map(drop), "allocating is illegal"),
        (|bench, _| bench.device.free(bench.input, Some(bench.stream)), "freeing is illegal"),
        (
            |bench, _| bench.device.upload(bench.input, &[0], bench.stream),
            "a copy from pageable memory is illegal",
        ),
        (|bench, _| bench.results(1).map(drop), "a copy to pageable memory is illegal"),
        (|bench, _| bench.device.begin_capture(bench.stream), "beginning a capture is illegal"),
        (|bench, older| bench.device.wait_for_event(bench.stream, older), "an event from outside the graph"),
        (
            |bench, event| {
                bench.device.record(event, bench.stream).and(bench.device.synchronize_event(event))
            },
            "an event recorded during capture",
        ),
        (
            |bench, event| {
                bench.device.record(event, bench.stream)?;
                bench.device.query_event(event).or_else(|_| bench.device.query_event(event))
            },
            "an event recorded during capture",
        ),
    ];
    let prepare = || {
        let mut bench = Bench::new();
        let event = bench.device.create_event();
        bench.device.record(event, bench.stream).unwrap();
        (bench, event)
    };
    for (call, cause) in calls {
        let (mut bench, event) = prepare();
        assert_eq!(call(&mut bench, event), Ok(()), "{cause}");
        let (mut bench, event) = prepare();
        assert_fault(capture(&mut bench, |bench| call(bench, event)), cause);
    }
}

#[test]
fn capture_leaves_other_streams_alone() {
    let mut bench = Bench::new();
    let (function, captured) = (bench.function("", INCREMENT).unwrap(), bench.stream);
    bench.device.begin_capture(captured).unwrap();
    bench.stream = bench.device.create_stream();
    bench.output = bench.device.allocate(4, Some(bench.stream)).unwrap();
    let graph = capture(&mut bench, |bench| bench.launch(function, shape(1, 1))).unwrap();
    assert_fault(bench.device.launch_graph(graph, captured), "launching a graph is illegal");
    bench.device.launch_graph(graph, bench.stream).unwrap();
    assert_eq!(bench.results(1), Ok(vec![101]));
}

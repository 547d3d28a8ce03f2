//! Bounds, alignment, lifetimes and poison.

use sconce_gpu_sim::{Card, Device, Place, Status};

use crate::harness::{Bench, POISON, assert_fault, each, inputs, run, shape};

#[test]
fn a_global_overrun_names_its_kernel_block_thread_and_line() {
    let read = |offset: i32| run(64, &format!("ld.global.u32 %r0, [%in+{offset}];"));
    assert_eq!(read(0), Ok(inputs(64)));
    assert_fault(
        read(4),
        "planted, block [0, 0, 0], thread 63, PTX line 9 `ld.global.u32 %r0, [%in+4];`: \
         out of bounds: 4 bytes at offset 256 of an allocation of 256",
    );
    assert_fault(read(-4), "out of bounds: 4 bytes at offset -4");
    assert_fault(run(64, "st.global.u32 [%out+4], 1;"), "out of bounds: 4 bytes at offset 256");
    assert_fault(run(1, "mov.u64 %d0, 0; ld.u32 %r0, [%d0];"), "0x0 is not a device address");
}

#[test]
fn a_lane_that_is_guarded_off_touches_nothing() {
    let body = "setp.lt.u32 %p0, %t, 63; @%p0 ld.global.u32 %r0, [%in+4];";
    assert_eq!(run(64, body), each(64, |t| if t < 63 { 101 + t } else { 0 }));
}

#[test]
fn a_shared_overrun_does_not_reach_the_next_variable() {
    let write = |threads, offset: i32| {
        let beside = ".shared .u32 beside; st.shared.u32 [beside], 7;";
        run(threads, &format!("{beside} st.shared.u32 [%cell+{offset}], %t; ld.shared.u32 %r0, [%cell];"))
    };
    assert_eq!(write(64, 0), each(64, |t| t));
    assert_fault(write(64, 4), "out of bounds: 4 bytes at offset 256 of a shared variable of 256");
    assert_fault(write(1, -4), "out of bounds: 4 bytes at offset -4 of a shared variable");
}

#[test]
fn dynamic_shared_memory_ends_where_the_launch_says() {
    let with = |dynamic_shared| {
        let mut bench = Bench::new();
        let function =
            bench.function("", "st.shared.u32 [dynamic+60], 5; ld.shared.u32 %r0, [dynamic+60];")?;
        bench.launch(function, sconce_gpu_sim::Shape { dynamic_shared, ..shape(1, 1) })?;
        bench.results(1)
    };
    assert_eq!(with(64), Ok(vec![5]));
    assert_fault(with(60), "at offset 60 of a shared variable of 60");
}

#[test]
fn local_memory_and_parameters_have_bounds() {
    let local =
        |at| run(2, &format!(".local .u32 own[2]; st.local.u32 [own+{at}], %t; ld.local.u32 %r0, [own+4];"));
    assert_eq!(local(4), Ok(vec![0, 1]));
    assert_eq!(local(0), Ok(vec![POISON; 2]));
    assert_fault(local(8), "out of bounds: 4 bytes at offset 8 of local memory");
    assert_fault(run(1, "ld.param.u32 %r0, [buffers+16];"), "at offset 16 of the parameters");
}

#[test]
fn generic_addresses_reach_shared_memory() {
    let body =
        "cvt.u64.u32 %d0, %cell; cvta.shared.u64 %d0, %d0; st.u32 [%d0], %t; ld.shared.u32 %r0, [%cell];";
    assert_eq!(run(64, body), each(64, |t| t));
}

#[test]
fn accesses_must_be_aligned_to_their_whole_size() {
    let vector = |offset| run(1, &format!("ld.global.v4.u32 {{%r1, %r2, %r3, %r0}}, [%in+{offset}];"));
    assert_eq!(vector(16), Ok(vec![107]));
    assert_fault(vector(8), "misaligned: 16 bytes");
    assert_fault(run(1, "st.shared.u32 [tile+2], 0;"), "misaligned: 4 bytes");
    assert_fault(
        run(32, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+8];"),
        "misaligned: 16 bytes",
    );
    assert_fault(run(1, "cp.async.cg.shared.global [tile], [%in+4], 16;"), "misaligned: 16 bytes");
    assert_fault(run(1, "cp.async.cg.shared.global [tile+4], [%in], 16;"), "misaligned: 16 bytes");
}

#[test]
fn a_shared_variable_is_no_better_aligned_than_declared() {
    let with = |alignment| {
        let declared = format!(".shared .align {alignment} .b8 pair[8];");
        run(1, &format!("{declared} st.shared.v2.u32 [pair], {{3, 4}}; ld.shared.u32 %r0, [pair+4];"))
    };
    assert_eq!(with(8), Ok(vec![4]));
    assert_fault(with(4), "misaligned: 8 bytes");
}

#[test]
fn fresh_memory_is_poisoned() {
    let mut bench = Bench::new();
    assert_eq!(bench.results(2), Ok(vec![POISON; 2]));
    bench.device.fill(bench.output, 1, 4, bench.stream).unwrap();
    assert_eq!(bench.results(2), Ok(vec![0x0101_0101, POISON]));
    assert_eq!(bench.device.allocate_pinned(3).unwrap(), [0xFF; 3]);
    // The second block must not find what the first left.
    assert_eq!(
        Bench::new().run(2, 1, "ld.shared.u32 %r0, [tile]; st.shared.u32 [tile], 1;"),
        Ok(vec![POISON])
    );
}

#[test]
fn freed_memory_lasts_only_for_work_that_was_queued_before() {
    let mut bench = Bench::new();
    let function = bench.function("", "ld.global.u32 %r0, [%in];").unwrap();
    bench.launch(function, shape(1, 2)).unwrap();
    bench.device.free(bench.input, Some(bench.stream)).unwrap();
    assert_eq!(bench.results(2), Ok(inputs(2)));
    bench.launch(function, shape(1, 2)).unwrap();
    assert_fault(bench.results(2), "use after free");
    assert_fault(bench.device.free(bench.input, None), "freed twice");
    assert_fault(bench.device.free(bench.output + 4, None), "not the start of an allocation");
}

#[test]
fn copies_are_checked_when_they_are_asked_for() {
    let Bench { mut device, stream, input, output } = Bench::new();
    assert_fault(device.upload(output + 1, &[0; 256], stream), "out of bounds: 256 bytes at offset 1");
    assert_fault(device.fill(output, 0, 257, stream), "out of bounds: 257 bytes");
    assert_fault(device.copy(Place::Device(input + 4), Place::Device(input), 8, stream), "overlap");
    let host = device.allocate_pinned(16).unwrap().as_ptr().addr();
    let pinned = device.pinned_place(host + 8).unwrap();
    assert_fault(device.copy(pinned, Place::Device(input), 9, stream), "of a pinned buffer of 16");
    assert_eq!(device.copy(pinned, Place::Device(input), 8, stream), Ok(()));
}

#[test]
fn a_huge_allocation_costs_nothing_until_the_card_is_full() {
    const GIB: usize = 1 << 30;
    let mut device = Device::new(Card { taken_bytes: 5 * GIB, ..Card::named("sm_90").unwrap() });
    let (cache, mut last) = (device.allocate(70 * GIB, None).unwrap(), [0]);
    device.download(&mut last, cache + 70 * GIB as u64 - 1, Device::DEFAULT_STREAM).unwrap();
    assert_eq!((last, device.available_memory()), ([0xFF], 5 * GIB));
    assert_eq!(device.allocate(5 * GIB + 1, None), Err(Status::OutOfMemory.into()));
    device.free(cache, None).unwrap();
    assert_eq!(device.available_memory(), 75 * GIB);
}

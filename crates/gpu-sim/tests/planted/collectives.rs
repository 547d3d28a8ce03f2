//! Two devices, and NCCL's rules.
#![allow(unsafe_code)]

use std::process::Output;

use crate::boundary::{assert_aborts, assert_passes, cuMemcpyDtoHAsync_v2, in_child};

// SAFETY: these are the simulator's signatures, which take only numbers and references.
unsafe extern "C" {
    safe fn cuInit(flags: u32) -> i32;
    safe fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> i32;
    safe fn cuCtxSetCurrent(context: usize) -> i32;
    safe fn cuMemAlloc_v2(address: &mut u64, size: usize) -> i32;
    safe fn cuMemsetD8Async(to: u64, byte: u8, size: usize, stream: usize) -> i32;
    safe fn cuStreamCreate(stream: &mut usize, flags: u32) -> i32;
    safe fn cuStreamBeginCapture_v2(stream: usize, mode: i32) -> i32;
    safe fn cuStreamEndCapture(stream: usize, graph: &mut usize) -> i32;
    fn ncclCommInitAll(communicators: &mut [usize; 2], count: i32, devices: &[i32; 2]) -> i32;
    safe fn ncclCommDestroy(communicator: usize) -> i32;
    safe fn ncclAllReduce(
        send: u64,
        receive: u64,
        count: usize,
        dtype: i32,
        op: i32,
        communicator: usize,
        stream: usize,
    ) -> i32;
    safe fn ncclAllGather(
        send: u64,
        receive: u64,
        count: usize,
        dtype: i32,
        communicator: usize,
        stream: usize,
    ) -> i32;
}

const F32: i32 = 7;

#[derive(Clone, Copy, Default)]
struct Rank {
    context: usize,
    stream: usize,
    communicator: usize,
    /// Four words, whose bytes are all the rank's index plus 1.
    buffer: u64,
}

impl Rank {
    fn sum(self) {
        assert_eq!(ncclAllReduce(self.buffer, self.buffer, 1, F32, 0, self.communicator, self.stream), 0);
    }

    fn gather(self) {
        assert_eq!(
            ncclAllGather(self.buffer + 4, self.buffer + 8, 1, F32, self.communicator, self.stream),
            0
        );
    }

    fn read(self) -> [u32; 4] {
        let mut words = [0; 4];
        // SAFETY: there is room for them.
        assert_eq!(unsafe { cuMemcpyDtoHAsync_v2(words.as_mut_ptr(), self.buffer, 16, self.stream) }, 0);
        words
    }

    fn enter(self) -> Self {
        assert_eq!(cuCtxSetCurrent(self.context), 0);
        self
    }
}

/// The second one's context is current.
fn ranks() -> [Rank; 2] {
    let mut communicators = [0; 2];
    // SAFETY: both lists have two entries.
    assert_eq!([cuInit(0), unsafe { ncclCommInitAll(&mut communicators, 2, &[0, 1]) }], [0; 2]);
    [0, 1].map(|index| {
        let mut rank = Rank { communicator: communicators[index], ..Rank::default() };
        cuDevicePrimaryCtxRetain(&mut rank.context, index as i32);
        rank.enter();
        assert_eq!([cuStreamCreate(&mut rank.stream, 1), cuMemAlloc_v2(&mut rank.buffer, 16)], [0; 2]);
        cuMemsetD8Async(rank.buffer, index as u8 + 1, 16, rank.stream);
        rank
    })
}

fn on_two_cards(work: fn()) -> Output {
    in_child(
        &[("GPU_SIM_CARD", "sm_90"), ("GPU_SIM_DEVICES", "2"), ("TMPDIR", env!("CARGO_TARGET_TMPDIR"))],
        work,
    )
}

/// The first rank only queues its collectives, so the second one's wait has to run them.
fn second_s_result(first_s_order: [fn(Rank); 2]) -> [u32; 4] {
    let [first, second] = ranks();
    std::thread::spawn(move || first_s_order.map(|collective| collective(first.enter()))).join().unwrap();
    second.sum();
    second.gather();
    second.read()
}

#[test]
fn collectives_in_one_order_sum_and_gather() {
    assert_passes(on_two_cards(|| {
        let [one, two] = [0x0101_0101, 0x0202_0202];
        let sum = (f32::from_bits(one) + f32::from_bits(two)).to_bits();
        assert_eq!(second_s_result([Rank::sum, Rank::gather]), [sum, two, one, two]);
    }));
}

#[test]
fn collectives_in_different_orders() {
    assert_aborts(
        on_two_cards(|| _ = second_s_result([Rank::gather, Rank::sum])),
        "gpu-sim: collectives are in different orders",
    );
}

#[test]
fn a_pointer_of_another_device() {
    let child = on_two_cards(|| {
        let [first, second] = ranks();
        Rank { buffer: first.buffer, ..second }.sum();
    });
    assert_aborts(child, "gpu-sim: 0x1008000000000 is an address of device 0, not of device 1");
}

#[test]
fn the_wrong_current_context() {
    assert_aborts(
        on_two_cards(|| ranks()[0].sum()),
        "gpu-sim: the communicator 0x900000001 is device 0's, and the call is on device 1",
    );
}

#[test]
fn one_thread_for_two_ranks() {
    assert_aborts(
        on_two_cards(|| ranks().into_iter().for_each(|rank| rank.enter().sum())),
        "gpu-sim: one thread may call for several ranks only inside a group",
    );
}

#[test]
fn destroying_a_communicator_before_its_graph() {
    let child = on_two_cards(|| {
        let [_, rank] = ranks();
        cuStreamBeginCapture_v2(rank.stream, 2);
        rank.sum();
        cuStreamEndCapture(rank.stream, &mut 0);
        ncclCommDestroy(rank.communicator);
    });
    assert_aborts(
        child,
        "gpu-sim: destroying a communicator waits for ever while a graph has its collectives",
    );
}

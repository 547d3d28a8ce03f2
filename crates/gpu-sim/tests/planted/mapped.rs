//! Host memory that the device reaches in place, and the cap on pinning.

use sconce_gpu_sim::{Place, Status};

use crate::harness::{Bench, POISON, assert_fault};

const LOAD: &str = "ld.global.nc.u32 %r0, [%in];";

#[test]
fn kernels_read_what_the_host_wrote_and_no_further() {
    let copy = "cp.async.ca.shared.global [%cell], [%in], 4; cp.async.wait_all; ld.shared.u32 %r0, [%cell];";
    for body in [LOAD, copy] {
        let mut bench = Bench::new();
        let bytes = bench.device.allocate_mapped(12).unwrap();
        bytes[..8].copy_from_slice(&[1, 2, 0, 0, 3, 0, 0, 0]);
        let host = bytes.as_ptr().addr();
        bench.input = bench.device.mapped_address(host).unwrap();
        assert_eq!(bench.device.mapped_address(host + 4), Ok(bench.input + 4));
        assert_eq!(bench.run(1, 3, body), Ok(vec![0x201, 3, POISON]));
        assert_fault(bench.run(1, 4, body), "4 bytes at offset 12 of an allocation of 12");
    }
}

#[test]
fn both_addresses_name_the_same_bytes() {
    let mut bench = Bench::new();
    let host = bench.device.allocate_mapped(8).unwrap().as_ptr().addr();
    bench.input = bench.device.mapped_address(host).unwrap();
    bench.device.fill(bench.input, 5, 8, bench.stream).unwrap();
    bench.run(1, 1, "st.global.u32 [%in], 7;").unwrap();
    let from = bench.device.pinned_place(host).unwrap();
    bench.device.copy(Place::Device(bench.output), from, 8, bench.stream).unwrap();
    assert_eq!(bench.results(2), Ok(vec![7, 0x0505_0505]));
}

#[test]
fn only_a_live_mapped_buffer_has_a_device_address() {
    let mut bench = Bench::new();
    let unmapped = bench.device.allocate_pinned(4).unwrap().as_ptr().addr();
    for host in [unmapped, LOAD.as_ptr().addr()] {
        assert_eq!(bench.device.mapped_address(host), Err(Status::InvalidValue.into()));
    }
    let host = bench.device.allocate_mapped(4).unwrap().as_ptr().addr();
    bench.input = host as u64;
    assert_fault(bench.run(1, 1, LOAD), "is not a device address");
    bench.input = bench.device.mapped_address(host).unwrap();
    assert_fault(bench.device.free(bench.input, None), "is mapped host memory");
    bench.device.free_pinned(host).unwrap();
    assert_fault(bench.run(1, 1, LOAD), "use after free");
}

#[test]
fn pinning_has_one_cap_and_takes_none_of_the_card() {
    const MIB: usize = 1 << 20;
    let mut device = Bench::new().device;
    let available = device.available_memory();
    device.card.pinnable_bytes = 3 * MIB;
    let host = device.allocate_mapped(2 * MIB).unwrap().as_ptr().addr();
    device.allocate_pinned(MIB).unwrap();
    assert_eq!(device.available_memory(), available);
    assert_eq!(device.allocate_pinned(1).map(drop), Err(Status::OutOfMemory.into()));
    device.free_pinned(host).unwrap();
    assert_eq!(device.allocate_mapped(2 * MIB + 1).map(drop), Err(Status::OutOfMemory.into()));
    assert_eq!(device.allocate_mapped(2 * MIB).map(drop), Ok(()));
}

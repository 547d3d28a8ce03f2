//! The C functions. They read the environment and may abort, so each case runs in a process of its own.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use std::{env, fs, thread};

use crate::harness::ptx;

// SAFETY: these are the simulator's signatures. Those marked safe take only numbers and references.
unsafe extern "C" {
    safe fn cuInit(flags: u32) -> i32;
    safe fn cuDeviceGet(device: &mut i32, ordinal: i32) -> i32;
    fn cuDeviceGetName(name: &mut [u8; 64], room: i32, device: i32) -> i32;
    safe fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> i32;
    safe fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> i32;
    safe fn cuCtxSetCurrent(context: usize) -> i32;
    safe fn cuCtxSynchronize() -> i32;
    safe fn cuMemGetInfo_v2(available: &mut usize, total: &mut usize) -> i32;
    safe fn cuMemAlloc_v2(address: &mut u64, size: usize) -> i32;
    pub safe fn cuMemHostAlloc(host: &mut *mut u32, size: usize, flags: u32) -> i32;
    safe fn cuModuleLoad() -> i32;
    safe fn cuDriverGetVersion(version: &mut i32) -> i32;
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u32, size: usize, stream: usize) -> i32;
    pub fn cuMemcpyDtoHAsync_v2(to: *mut u32, from: u64, size: usize, stream: usize) -> i32;
    fn cuModuleLoadData(module: &mut usize, image: *const c_char) -> i32;
    fn cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) -> i32;
    fn cuLaunchKernel(
        function: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared: u32,
        stream: usize,
        arguments: &[&[u64; 2]; 1],
        extra: usize,
    ) -> i32;
}

const CARD: (&str, &str) = ("GPU_SIM_CARD", "sm_120");
const ABORT: i32 = 6;

/// Runs the current test again in a child, where this function does `work` and exits.
pub fn in_child(environment: &[(&str, &str)], work: fn()) -> Output {
    if env::var_os("PLANTED_CHILD").is_some() {
        work();
        std::process::exit(0);
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    child.env_clear().env("PLANTED_CHILD", "").envs(environment.iter().copied()).output().unwrap()
}

#[track_caller]
pub fn assert_passes(child: Output) {
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
    assert!(String::from_utf8_lossy(&child.stdout).contains("running 1 test"));
}

/// The trace of a child that does `work` on this card, and passes.
pub fn trace_of(card: (&str, &str), work: fn()) -> String {
    let test = thread::current().name().unwrap().replace(':', "-");
    let path = format!("{}/{test}-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    assert_passes(in_child(&[card, ("GPU_SIM_TRACE", &path)], work));
    let trace = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    trace
}

#[track_caller]
pub fn assert_aborts(child: Output, message: &str) {
    let printed = String::from_utf8_lossy(&child.stderr);
    assert!(
        child.status.signal() == Some(ABORT) && printed.starts_with(message),
        "{}: {printed}",
        child.status
    );
}

pub fn open() {
    let mut context = 0;
    assert_eq!([cuInit(0), cuDevicePrimaryCtxRetain(&mut context, 0), cuCtxSetCurrent(context)], [0; 3]);
}

pub fn allocate(size: usize) -> u64 {
    let mut address = 0;
    assert_eq!(cuMemAlloc_v2(&mut address, size), 0);
    address
}

/// Each thread stores a word to a buffer that has room for one.
fn launch(threads: u32) {
    open();
    let (text, mut module, mut function) = (CString::new(ptx("", "")).unwrap(), 0, 0);
    // SAFETY: the strings are terminated, and the kernel takes two addresses.
    unsafe {
        assert_eq!(cuModuleLoadData(&mut module, text.as_ptr()), 0);
        assert_eq!(cuModuleGetFunction(&mut function, module, c"planted".as_ptr()), 0);
        assert_eq!(cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, 0, &[&[0, allocate(4)]], 0), 0);
    }
    assert_eq!(cuCtxSynchronize(), 0);
}

#[test]
fn a_fault_ends_the_process() {
    assert_aborts(
        in_child(&[CARD], || launch(2)),
        "gpu-sim: planted, block [0, 0, 0], thread 1, PTX line 10",
    );
}

#[test]
fn a_function_that_is_only_linked_faults_by_name() {
    let child = in_child(&[CARD], || _ = cuModuleLoad());
    assert_aborts(child, "gpu-sim: cuModuleLoad is not modelled");
}

#[test]
fn the_trace_has_a_line_for_each_call() {
    let trace = trace_of(CARD, || launch(1));
    let load = format!("cuModuleLoadData {} bytes, compiled from PTX", ptx("", "").len());
    let launch = "cuLaunchKernel planted grid [1, 1, 1] block [1, 1, 1]";
    assert_eq!(
        Vec::from_iter(trace.lines()),
        [&load, "cuMemAlloc_v2 4 bytes", launch, "cuCtxSynchronize all streams"]
    );
}

#[test]
fn there_is_no_device_unless_a_card_is_chosen_and_visible() {
    for environment in [&[][..], &[CARD, ("CUDA_VISIBLE_DEVICES", "")]] {
        assert_passes(in_child(environment, || assert_eq!([cuInit(0), cuDeviceGet(&mut 0, 0)], [100, 3])));
    }
}

#[test]
fn the_environment_shapes_the_card() {
    let settings = [CARD, ("GPU_SIM_MEMORY_MIB", "64"), ("GPU_SIM_TAKEN_MIB", "24"), ("GPU_SIM_SMS", "3")];
    assert_passes(in_child(&settings, || {
        open();
        let (mut name, mut major, mut multiprocessors, mut available, mut total) = ([1; 64], 0, 0, 0, 0);
        // SAFETY: the array has that much room.
        unsafe { cuDeviceGetName(&mut name, 64, 0) };
        cuDeviceGetAttribute(&mut major, 75, 0);
        cuDeviceGetAttribute(&mut multiprocessors, 16, 0);
        cuMemGetInfo_v2(&mut available, &mut total);
        assert_eq!(CStr::from_bytes_until_nul(&name).unwrap(), c"simulated RTX 5090 (sm_120)");
        assert_eq!((major, multiprocessors, available, total), (12, 3, 40 << 20, 64 << 20));
    }));
}

#[test]
fn a_broken_kernel_leaves_out_its_first_block_and_a_driver_can_be_old() {
    assert_passes(in_child(
        &[CARD, ("GPU_SIM_BROKEN", "other,plant"), ("GPU_SIM_DRIVER_VERSION", "12040")],
        || {
            // Its only block would store out of bounds.
            launch(2);
            let mut version = 0;
            assert_eq!([cuDriverGetVersion(&mut version), version], [0, 12040]);
        },
    ));
}

#[test]
fn ordinary_failures_are_error_codes() {
    assert_passes(in_child(&[CARD], || {
        open();
        let without_context = thread::spawn(|| cuMemAlloc_v2(&mut 0, 4)).join().unwrap();
        assert_eq!([cuDeviceGet(&mut 0, 1), cuMemAlloc_v2(&mut 0, 33 << 30), without_context], [101, 2, 201]);
    }));
}

#[test]
fn the_environment_caps_pinned_memory() {
    assert_passes(in_child(&[CARD, ("GPU_SIM_PINNED_MIB", "2")], || {
        open();
        let pin = |(mib, flags): (usize, u32)| cuMemHostAlloc(&mut std::ptr::null_mut(), mib << 20, flags);
        assert_eq!([(1, 0), (2, 2), (1, 2), (1, 0)].map(pin), [0, 2, 0, 2]);
    }));
}

#[test]
fn pinned_copies_happen_at_the_wait_and_pageable_ones_at_the_call() {
    assert_passes(in_child(&[CARD], || {
        open();
        let (device, mut pinned, mut pageable) = (allocate(8), std::ptr::null_mut(), [1, 0]);
        assert_eq!(cuMemHostAlloc(&mut pinned, 4, 0), 0);
        // SAFETY: each buffer has the words that are copied, and the pinned one is never freed.
        unsafe {
            *pinned = 2;
            cuMemcpyHtoDAsync_v2(device, pageable.as_ptr(), 4, 0);
            cuMemcpyHtoDAsync_v2(device + 4, pinned, 4, 0);
            (pageable[0], *pinned) = (10, 20);
            cuMemcpyDtoHAsync_v2(pageable.as_mut_ptr(), device, 8, 0);
            assert_eq!(pageable, [1, 20]);

            cuMemcpyDtoHAsync_v2(pinned, device, 4, 0);
            assert_eq!(*pinned, 20);
            cuCtxSynchronize();
            assert_eq!(*pinned, 1);
        }
    }));
}

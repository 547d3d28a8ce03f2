//! What cuBLAS's handles ask of contexts and of capture.
#![allow(unsafe_code)]

use crate::boundary::{allocate, assert_aborts, assert_passes, in_child, open};

// SAFETY: these are the simulator's signatures, and they take only numbers and references.
unsafe extern "C" {
    safe fn cuStreamCreate(stream: &mut usize, flags: u32) -> i32;
    safe fn cuStreamBeginCapture_v2(stream: usize, mode: i32) -> i32;
    safe fn cublasCreate_v2(handle: &mut usize) -> i32;
    safe fn cublasDestroy_v2(handle: usize) -> i32;
    safe fn cublasSetStream_v2(handle: usize, stream: usize) -> i32;
    safe fn cublasSetWorkspace_v2(handle: usize, address: u64, size: usize) -> i32;
    safe fn cublasGemmEx(
        handle: usize,
        a_operation: i32,
        b_operation: i32,
        m: i32,
        n: i32,
        k: i32,
        alpha: &f32,
        a: u64,
        a_type: i32,
        a_leading: i32,
        b: u64,
        b_type: i32,
        b_leading: i32,
        beta: &f32,
        c: u64,
        c_type: i32,
        c_leading: i32,
        compute_type: i32,
        algorithm: i32,
    ) -> i32;
}

const CARD: (&str, &str) = ("GPU_SIM_CARD", "sm_90");

/// Captures a GEMM of one number, and returns its handle.
fn capture(sets_stream_last: bool) -> usize {
    open();
    let (mut stream, mut handle, [x, out, workspace]) = (0, 0, [256; 3].map(allocate));
    assert_eq!([cuStreamCreate(&mut stream, 1), cublasCreate_v2(&mut handle)], [0; 2]);
    assert_eq!([cublasSetStream_v2(handle, stream), cublasSetWorkspace_v2(handle, workspace, 256)], [0; 2]);
    if sets_stream_last {
        cublasSetStream_v2(handle, stream);
    }
    assert_eq!(cuStreamBeginCapture_v2(stream, 2), 0);
    assert_eq!(cublasGemmEx(handle, 1, 0, 1, 1, 1, &1.0, x, 2, 1, x, 2, 1, &0.0, out, 2, 1, 68, -1), 0);
    handle
}

#[test]
fn a_handle_with_a_workspace_can_be_captured() {
    assert_passes(in_child(&[CARD], || _ = capture(false)));
}

#[test]
fn setting_the_stream_drops_the_workspace() {
    assert_aborts(
        in_child(&[CARD], || _ = capture(true)),
        "gpu-sim: allocating cuBLAS's default workspace is illegal",
    );
}

#[test]
fn destroying_a_handle_waits_for_the_device() {
    let child = in_child(&[CARD], || _ = cublasDestroy_v2(capture(false)));
    assert_aborts(child, "gpu-sim: waiting for the context is illegal during capture");
}

#[test]
fn a_handle_needs_a_current_context() {
    let child = in_child(&[CARD], || {
        open();
        _ = std::thread::spawn(|| cublasCreate_v2(&mut 0)).join();
    });
    assert_aborts(child, "gpu-sim: the thread has no current context");
}

//! cuBLASLt's C functions, on weights in mapped memory.
#![allow(unsafe_code)]

use crate::boundary::{
    allocate, assert_aborts, assert_passes, cuMemHostAlloc, cuMemcpyDtoHAsync_v2, in_child, open, trace_of,
};

// SAFETY: these are the simulator's signatures. Those marked safe take only numbers and references.
unsafe extern "C" {
    safe fn cuMemHostGetDevicePointer_v2(address: &mut u64, host: usize, flags: u32) -> i32;
    safe fn cublasLtCreate(handle: &mut usize) -> i32;
    safe fn cublasLtDestroy(handle: usize) -> i32;
    safe fn cublasLtMatmulDescCreate(description: &mut usize, compute_type: i32, scale_type: i32) -> i32;
    fn cublasLtMatmulDescSetAttribute(
        description: usize,
        attribute: i32,
        value: *const u8,
        size: usize,
    ) -> i32;
    safe fn cublasLtMatmulDescDestroy(description: usize) -> i32;
    safe fn cublasLtMatrixLayoutCreate(
        layout: &mut usize,
        kind: i32,
        rows: u64,
        columns: u64,
        leading: i64,
    ) -> i32;
    safe fn cublasLtMatrixLayoutDestroy(layout: usize) -> i32;
    safe fn cublasLtMatmul(
        handle: usize,
        description: usize,
        alpha: &f32,
        a: u64,
        a_layout: usize,
        b: u64,
        b_layout: usize,
        beta: &f32,
        c: u64,
        c_layout: usize,
        d: u64,
        d_layout: usize,
        algorithm: usize,
        workspace: u64,
        workspace_size: usize,
        stream: usize,
    ) -> i32;
}

const CARD: (&str, &str) = ("GPU_SIM_CARD", "sm_90");
const EVERY_HOST_FLAG: u32 = 7;
const COMPUTE_32F: i32 = 68;
const COMPUTE_16F: i32 = 64;
const E4M3: i32 = 28;
const F32: i32 = 0;
const OUTER_VECTOR: i32 = 3;
const NOT_SUPPORTED: i32 = 15;

fn mapped(bytes: &[u8]) -> u64 {
    let (mut host, mut address) = (std::ptr::null_mut(), 0);
    assert_eq!(cuMemHostAlloc(&mut host, bytes.len(), EVERY_HOST_FLAG), 0);
    // SAFETY: the buffer has that many bytes.
    unsafe { host.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    assert_eq!(cuMemHostGetDevicePointer_v2(&mut address, host.addr(), 0), 0);
    address
}

fn layout(kind: i32, rows: u64, columns: u64) -> usize {
    let mut layout = 0;
    assert_eq!(cublasLtMatrixLayoutCreate(&mut layout, kind, rows, columns, rows as i64), 0);
    layout
}

fn set(description: usize, attribute: i32, value: &[u8]) {
    // SAFETY: the slice has that many bytes.
    let status =
        unsafe { cublasLtMatmulDescSetAttribute(description, attribute, value.as_ptr(), value.len()) };
    assert_eq!(status, 0);
}

/// Four rows of 16 ones, scaled by 1 to 4, times a column of twos scaled by 5, and halved.
fn multiply(
    compute_type: i32,
    plant: fn(description: usize, layouts: &mut [usize; 3]),
) -> Result<[f32; 4], i32> {
    open();
    let (mut handle, mut description) = (0, 0);
    assert_eq!(
        [cublasLtCreate(&mut handle), cublasLtMatmulDescCreate(&mut description, compute_type, F32)],
        [0; 2]
    );
    set(description, 3, &1_i32.to_ne_bytes());
    for (pointer, mode, scales) in [(17, 31, &[1_f32, 2.0, 3.0, 4.0][..]), (18, 32, &[5.0])] {
        let bytes = Vec::from_iter(scales.iter().flat_map(|scale| scale.to_le_bytes()));
        set(description, pointer, &mapped(&bytes).to_ne_bytes());
        set(description, mode, &OUTER_VECTOR.to_ne_bytes());
    }
    let mut layouts = [layout(E4M3, 16, 4), layout(E4M3, 16, 1), layout(F32, 4, 1)];
    plant(description, &mut layouts);
    let ([a, b, d], [of_a, of_b, of_d]) = ([mapped(&[0x38; 64]), mapped(&[0x40; 16]), allocate(16)], layouts);
    let status = cublasLtMatmul(
        handle,
        description,
        &0.5,
        a,
        of_a,
        b,
        of_b,
        &0.0,
        d,
        of_d,
        d,
        of_d,
        0,
        allocate(256),
        256,
        0,
    );
    // The product has not run yet, and must not need these.
    assert_eq!(layouts.map(|layout| cublasLtMatrixLayoutDestroy(layout)), [0; 3]);
    assert_eq!([cublasLtMatmulDescDestroy(description), cublasLtDestroy(handle)], [0; 2]);
    let mut words = [0; 4];
    // SAFETY: the array has that much room.
    unsafe { cuMemcpyDtoHAsync_v2(words.as_mut_ptr(), d, 16, 0) };
    if status == 0 { Ok(words.map(f32::from_bits)) } else { Err(status) }
}

#[test]
fn a_product_is_right_and_traced_and_needs_single_precision() {
    let trace = trace_of(CARD, || {
        assert_eq!(multiply(COMPUTE_32F, |_, _| ()), Ok([80.0, 160.0, 240.0, 320.0]));
        assert_eq!(multiply(COMPUTE_16F, |_, _| ()), Err(NOT_SUPPORTED));
    });
    for line in
        ["cuMemHostAlloc 64 bytes mapped", "cublasLtMatmul m 4 n 1 k 16 E4m3 OuterVector by OuterVector"]
    {
        assert!(trace.lines().any(|traced| traced == line), "{trace}");
    }
}

#[test]
fn the_library_can_be_made_to_refuse() {
    assert_passes(in_child(&[CARD, ("GPU_SIM_CUBLASLT", "refuses")], || {
        assert_eq!(multiply(COMPUTE_32F, |_, _| ()), Err(NOT_SUPPORTED));
    }));
}

#[test]
fn the_library_can_be_made_to_miscompute() {
    assert_passes(in_child(&[CARD, ("GPU_SIM_CUBLASLT", "miscomputes")], || {
        assert_eq!(multiply(COMPUTE_32F, |_, _| ()), Ok([80.0; 4]));
    }));
}

#[test]
fn a_misspelt_behaviour_is_a_fault() {
    assert_aborts(
        in_child(&[CARD, ("GPU_SIM_CUBLASLT", "refuse")], open),
        "gpu-sim: GPU_SIM_CUBLASLT is `refuse`",
    );
}

#[test]
fn an_attribute_of_the_wrong_size_is_a_fault() {
    let child =
        in_child(&[CARD], || _ = multiply(COMPUTE_32F, |description, _| set(description, 31, &[0; 8])));
    assert_aborts(child, "gpu-sim: attribute 31 takes 4 bytes, not 8");
}

#[test]
fn a_layout_describes_its_matrix_before_the_transposing() {
    let child =
        in_child(&[CARD], || _ = multiply(COMPUTE_32F, |_, layouts| layouts[0] = layout(E4M3, 4, 16)));
    assert_aborts(child, "gpu-sim: 16 by 4 times 16 by 1 does not make 4 by 1");
}

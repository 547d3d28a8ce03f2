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
    safe fn cublasLtMatmulPreferenceCreate(preference: &mut usize) -> i32;
    fn cublasLtMatmulPreferenceSetAttribute(
        preference: usize,
        attribute: i32,
        value: *const u8,
        size: usize,
    ) -> i32;
    safe fn cublasLtMatmulAlgoGetHeuristic(
        handle: usize,
        description: usize,
        a_layout: usize,
        b_layout: usize,
        c_layout: usize,
        d_layout: usize,
        preference: usize,
        wanted: i32,
        result: &mut [u64; 12],
        count: &mut i32,
    ) -> i32;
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
        algorithm: Option<&[u64; 12]>,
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

/// How a call departs from the plainest.
#[derive(Default)]
struct Call<'a> {
    /// If there are any preferences, the heuristic chooses the algorithm.
    preferences: &'a [(i32, &'a [u8])],
    /// The result's offset from an aligned address.
    offset: u64,
    own_layout_for_c: bool,
}

fn multiply(
    compute_type: i32,
    plant: fn(description: usize, layouts: &mut [usize; 3]),
) -> Result<[f32; 4], i32> {
    multiply_as(Call::default(), compute_type, plant)
}

/// Four rows of 16 ones, scaled by 1 to 4, times a column of twos scaled by 5, and halved.
fn multiply_as(call: Call, compute_type: i32, plant: fn(usize, &mut [usize; 3])) -> Result<[f32; 4], i32> {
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
    let ([a, b, d], [of_a, of_b, of_d]) =
        ([mapped(&[0x38; 64]), mapped(&[0x40; 16]), allocate(32) + call.offset], layouts);
    let of_c = if call.own_layout_for_c { layout(F32, 4, 1) } else { of_d };
    let (mut preference, mut result, mut count) = (0, [0; 12], 0);
    if !call.preferences.is_empty() {
        assert_eq!(cublasLtMatmulPreferenceCreate(&mut preference), 0);
        for (attribute, value) in call.preferences {
            // SAFETY: the slice has that many bytes.
            unsafe {
                cublasLtMatmulPreferenceSetAttribute(preference, *attribute, value.as_ptr(), value.len())
            };
        }
        cublasLtMatmulAlgoGetHeuristic(
            handle,
            description,
            of_a,
            of_b,
            of_c,
            of_d,
            preference,
            1,
            &mut result,
            &mut count,
        );
        if count == 0 {
            return Err(NOT_SUPPORTED);
        }
    }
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
        of_c,
        d,
        of_d,
        (count > 0).then_some(&result),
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

#[test]
fn a_result_is_taken_to_be_aligned_to_256_bytes() {
    let child =
        in_child(&[CARD], || _ = multiply_as(Call { offset: 16, ..Call::default() }, COMPUTE_32F, |_, _| ()));
    assert_aborts(child, "gpu-sim: matrix C, for its algorithm");
}

#[test]
fn the_heuristic_can_be_told_of_an_alignment_down_to_16_bytes() {
    assert_passes(in_child(&[CARD], || {
        for (alignment, expected) in [(16_u32, Ok([80.0, 160.0, 240.0, 320.0])), (8, Err(NOT_SUPPORTED))] {
            let value = &alignment.to_ne_bytes()[..];
            let call =
                Call { preferences: &[(7, value), (8, value)], offset: alignment.into(), ..Call::default() };
            assert_eq!(multiply_as(call, COMPUTE_32F, |_, _| ()), expected);
        }
    }));
}

#[test]
fn an_algorithm_needs_the_workspace_that_it_was_promised() {
    let child = in_child(&[CARD], || {
        let call = Call { preferences: &[(1, &512_u64.to_ne_bytes())], ..Call::default() };
        _ = multiply_as(call, COMPUTE_32F, |_, _| ());
    });
    assert_aborts(child, "gpu-sim: the algorithm is for [4, 1, 16] and a workspace of 512 bytes");
}

#[test]
fn a_result_in_place_has_one_layout() {
    let child = in_child(&[CARD], || {
        _ = multiply_as(Call { own_layout_for_c: true, ..Call::default() }, COMPUTE_32F, |_, _| ());
    });
    assert_aborts(child, "gpu-sim: C may be D only if");
}

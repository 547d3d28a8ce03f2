//! cuBLASLt, for FP8 and FP4 products.

use super::Out;
use super::blas::{COMPUTE_32F, WORKSPACE_ALIGNMENT, device, element, is_transposed, wait_for_device};
use crate::driver::{Element, Gemm, Handle, Matrix, ScaleMode, Scales, Table, owner_of};
use crate::error::{Error, Result, Status, fault};
use crate::machine::aligned;

const TRANSA: i32 = 3;
const TRANSB: i32 = 4;
const A_SCALE_POINTER: i32 = 17;
const B_SCALE_POINTER: i32 = 18;
const A_SCALE_MODE: i32 = 31;
const B_SCALE_MODE: i32 = 32;
const MAX_WORKSPACE_BYTES: i32 = 1;
const REDUCTION_SCHEME_MASK: i32 = 3;
/// The attributes for B, C and D are the next three.
const MIN_ALIGNMENT_A_BYTES: i32 = 5;

pub struct Objects {
    handles: Table<()>,
    descriptions: Table<Description>,
    layouts: Table<Layout>,
    preferences: Table<Algorithm>,
}

impl Objects {
    pub fn new(ordinal: usize) -> Self {
        Self {
            handles: Table::new("cuBLASLt handle", 10, ordinal),
            descriptions: Table::new("matmul description", 11, ordinal),
            layouts: Table::new("matrix layout", 12, ordinal),
            preferences: Table::new("matmul preference", 13, ordinal),
        }
    }

    /// The GEMM that these describe, with A, B and D at these addresses.
    fn problem(
        &mut self,
        description: Handle,
        layouts: [Handle; 4],
        [a, b, d]: [u64; 3],
    ) -> Result<(Gemm, [Scales; 2])> {
        let Description { is_single, transposed, scales } = *self.descriptions.get(description)?;
        if !is_single {
            return Err(Status::NotSupported.into());
        }
        let [a_layout, b_layout, c_layout, d_layout] =
            layouts.map(|layout| self.layouts.get(layout).copied());
        let output = d_layout?;
        if c_layout? != output {
            fault!("a layout of C that differs from D's is not modelled");
        }
        let ((a, [m, k]), (b, [depth, n])) = (a_layout?.at(a, transposed[0]), b_layout?.at(b, transposed[1]));
        let (c, extents) = output.at(d, false);
        if depth != k || extents != [m, n] {
            fault!("{m} by {k} times {depth} by {n} does not make {} by {}", extents[0], extents[1]);
        }
        Ok((Gemm { m, n, k, a, b, c, alpha: 1.0, beta: 0.0 }, scales))
    }
}

/// `cublasLtMatmulAlgo_t`. It demands all the alignment and workspace that its preference has allowed.
#[repr(C)]
#[derive(Clone, Copy)]
struct Algorithm {
    /// The alignments of A, B, C and D.
    alignments: [usize; 4],
    workspace_bytes: usize,
    /// The M, N and K that it was chosen for.
    sizes: [usize; 3],
}

const DEFAULT_PREFERENCE: Algorithm = Algorithm { alignments: [256; 4], workspace_bytes: 0, sizes: [0; 3] };

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
struct Heuristic {
    algorithm: Algorithm,
    workspace_bytes: usize,
    state_waves_and_reserved: [u32; 6],
}

impl Algorithm {
    fn prefer(&mut self, attribute: i32, value: &[u8]) -> Result<()> {
        match attribute {
            MAX_WORKSPACE_BYTES => self.workspace_bytes = usize::from_ne_bytes(sized(attribute, value)?),
            REDUCTION_SCHEME_MASK => drop(sized::<4>(attribute, value)?),
            MIN_ALIGNMENT_A_BYTES..=8 => {
                self.alignments[(attribute - MIN_ALIGNMENT_A_BYTES) as usize] =
                    u32::from_ne_bytes(sized(attribute, value)?) as usize
            }
            _ => fault!("preference {attribute} is not modelled"),
        }
        Ok(())
    }
}

/// # Safety
/// `value` is null or has `size` bytes, which outlive the result.
unsafe fn bytes<'a>(attribute: i32, value: *const u8, size: usize) -> Result<&'a [u8]> {
    if value.is_null() {
        fault!("the value of attribute {attribute} is null");
    }
    // SAFETY: by the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(value, size) })
}

/// `cublasLtMatmulDesc_t`. Each pair has A's value and B's.
#[derive(Clone, Copy, Default)]
struct Description {
    /// Whether both the sums, and alpha and beta, are single-precision.
    is_single: bool,
    transposed: [bool; 2],
    scales: [Scales; 2],
}

#[derive(Clone, Copy, PartialEq)]
struct Layout {
    element: Element,
    rows: usize,
    columns: usize,
    leading: usize,
}

impl Layout {
    /// The matrix at an address, with its rows and columns once any transposing is done.
    fn at(self, address: u64, transposed: bool) -> (Matrix, [usize; 2]) {
        let Self { element, rows, columns, leading } = self;
        let extents = if transposed { [columns, rows] } else { [rows, columns] };
        (Matrix { address, element, leading, transposed }, extents)
    }
}

fn scale_mode(mode: i32) -> Result<ScaleMode> {
    Ok(match mode {
        0 => ScaleMode::Scalar,
        1 => ScaleMode::Vector16,
        3 => ScaleMode::OuterVector,
        4 => ScaleMode::Vector128,
        5 => ScaleMode::Block128x128,
        _ => fault!("scale mode {mode} is not modelled"),
    })
}

fn sized<const N: usize>(attribute: i32, value: &[u8]) -> Result<[u8; N]> {
    value.try_into().or_else(|_| fault!("attribute {attribute} takes {N} bytes, not {}", value.len()))
}

impl Description {
    fn set(&mut self, attribute: i32, value: &[u8]) -> Result<()> {
        let input = usize::from([TRANSB, B_SCALE_POINTER, B_SCALE_MODE].contains(&attribute));
        let number = || sized(attribute, value).map(i32::from_ne_bytes);
        match attribute {
            TRANSA | TRANSB => self.transposed[input] = is_transposed(number()?)?,
            A_SCALE_MODE | B_SCALE_MODE => self.scales[input].mode = scale_mode(number()?)?,
            A_SCALE_POINTER | B_SCALE_POINTER => {
                self.scales[input].address = u64::from_ne_bytes(sized(attribute, value)?)
            }
            _ => fault!("matmul attribute {attribute} is not modelled"),
        }
        Ok(())
    }
}

export! { driver;
    fn cublasLtCreate(handle: Out<Handle>) {
        device(driver)?;
        handle.set(driver.blas_lt.handles.add(()))
    }

    #[on(owner_of(handle))]
    fn cublasLtDestroy(handle: Handle) {
        wait_for_device(driver).and_then(|()| driver.blas_lt.handles.remove(handle))
    }

    fn cublasLtMatmulDescCreate(description: Out<Handle>, compute_type: i32, scale_type: i32) {
        let is_single = compute_type == COMPUTE_32F && element(scale_type)? == Element::F32;
        description.set(driver.blas_lt.descriptions.add(Description { is_single, ..Description::default() }))
    }

    #[on(owner_of(description))]
    fn cublasLtMatmulDescSetAttribute(description: Handle, attribute: i32, value: *const u8, size: usize) {
        // SAFETY: the caller has `size` bytes there.
        driver.blas_lt.descriptions.get(description)?.set(attribute, unsafe { bytes(attribute, value, size) }?)
    }

    #[on(owner_of(description))]
    fn cublasLtMatmulDescDestroy(description: Handle) {
        driver.blas_lt.descriptions.remove(description)
    }

    fn cublasLtMatrixLayoutCreate(layout: Out<Handle>, data_type: i32, rows: usize, columns: usize, leading: i64) {
        let Ok(leading) = usize::try_from(leading) else { fault!("the leading dimension {leading} is negative") };
        layout.set(driver.blas_lt.layouts.add(Layout { element: element(data_type)?, rows, columns, leading }))
    }

    #[on(owner_of(layout))]
    fn cublasLtMatrixLayoutDestroy(layout: Handle) {
        driver.blas_lt.layouts.remove(layout)
    }

    fn cublasLtMatmulPreferenceCreate(preference: Out<Handle>) {
        preference.set(driver.blas_lt.preferences.add(DEFAULT_PREFERENCE))
    }

    #[on(owner_of(preference))]
    fn cublasLtMatmulPreferenceSetAttribute(preference: Handle, attribute: i32, value: *const u8, size: usize) {
        // SAFETY: the caller has `size` bytes there.
        driver.blas_lt.preferences.get(preference)?.prefer(attribute, unsafe { bytes(attribute, value, size) }?)
    }

    #[on(owner_of(preference))]
    fn cublasLtMatmulPreferenceDestroy(preference: Handle) {
        driver.blas_lt.preferences.remove(preference)
    }

    fn cublasLtMatmulAlgoGetHeuristic(
        handle: Handle,
        description: Handle,
        a_layout: Handle, b_layout: Handle, c_layout: Handle, d_layout: Handle,
        preference: Handle,
        wanted: i32, results: Out<Heuristic>, count: Out<i32>,
    ) {
        driver.blas_lt.handles.get(handle)?;
        if wanted < 1 {
            fault!("{wanted} algorithms are asked for");
        }
        let preferred = *driver.blas_lt.preferences.get(preference)?;
        let [a, b, _, d] = preferred.alignments.map(|alignment| alignment as u64);
        let (gemm, scales) = driver.blas_lt.problem(description, [a_layout, b_layout, c_layout, d_layout], [a, b, d])?;
        let found = device(driver)?.has_algorithm(gemm, scales)?;
        if found {
            let algorithm = Algorithm { sizes: [gemm.m, gemm.n, gemm.k], ..preferred };
            results.set(Heuristic { algorithm, workspace_bytes: preferred.workspace_bytes, state_waves_and_reserved: [0; 6] })?;
        }
        count.set(found.into())
    }

    fn cublasLtMatmul(
        handle: Handle,
        description: Handle,
        alpha: Option<&f32>,
        a: u64, a_layout: Handle,
        b: u64, b_layout: Handle,
        beta: Option<&f32>,
        c: u64, c_layout: Handle,
        d: u64, d_layout: Handle,
        algorithm: Option<&Algorithm>,
        workspace: u64, workspace_size: usize,
        stream: Handle,
    ) {
        driver.blas_lt.handles.get(handle)?;
        let layouts = [a_layout, b_layout, c_layout, d_layout];
        let (gemm @ Gemm { m, n, k, .. }, scales) = driver.blas_lt.problem(description, layouts, [a, b, d])?;
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else { fault!("alpha or beta is null") };
        if beta != 0.0 && c != d {
            fault!("a matrix C that differs from D is not modelled");
        }
        if c == d && c_layout != d_layout {
            fault!("C may be D only if they have one layout descriptor");
        }
        // Without an algorithm, the heuristic is asked with the default preference.
        let algorithm = algorithm.copied().unwrap_or(Algorithm { sizes: [m, n, k], ..DEFAULT_PREFERENCE });
        if algorithm.sizes != [m, n, k] || algorithm.workspace_bytes > workspace_size {
            fault!("the algorithm is for {:?} and a workspace of {} bytes", algorithm.sizes, algorithm.workspace_bytes);
        }
        for (name, (address, alignment)) in ('A'..).zip([a, b, c, d].into_iter().zip(algorithm.alignments)) {
            aligned(address, alignment).map_err(|cause| format!("matrix {name}, for its algorithm: {cause}"))?;
        }
        if workspace_size > 0 {
            let checked = device(driver)?.check_range(workspace, workspace_size);
            match checked.and_then(|()| Ok(aligned(workspace, WORKSPACE_ALIGNMENT)?)) {
                Err(Error::Fault(cause)) => fault!("the workspace: {cause}"),
                other => other?,
            }
        }
        driver.fault_if_planted("cublasLtMatmul")?;
        let queued = device(driver)?.scaled_gemm(Gemm { alpha, beta, ..gemm }, scales, stream);
        let ([a_mode, b_mode], refused) = (scales.map(|scales| scales.mode), if queued.is_ok() { "" } else { " refused" });
        driver.traced(format_args!("m {m} n {n} k {k} {:?} {a_mode:?} by {b_mode:?}{refused}", gemm.a.element));
        queued
    }
}

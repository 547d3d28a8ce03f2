//! cuBLASLt, for FP8 and FP4 products.

use super::Out;
use super::libraries::{COMPUTE_32F, WORKSPACE_ALIGNMENT, device, element, is_transposed};
use crate::driver::{Element, Gemm, Handle, Matrix, ScaleMode, Scales, Table};
use crate::error::{Error, Result, Status, fault};
use crate::machine::aligned;

const TRANSA: i32 = 3;
const TRANSB: i32 = 4;
const A_SCALE_POINTER: i32 = 17;
const B_SCALE_POINTER: i32 = 18;
const A_SCALE_MODE: i32 = 31;
const B_SCALE_MODE: i32 = 32;

pub struct Objects {
    handles: Table<()>,
    descriptions: Table<Description>,
    layouts: Table<Layout>,
}

impl Objects {
    pub fn new() -> Self {
        Self {
            handles: Table::new("cuBLASLt handle", 10),
            descriptions: Table::new("matmul description", 11),
            layouts: Table::new("matrix layout", 12),
        }
    }
}

/// Each pair is of A and B.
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

    fn cublasLtDestroy(handle: Handle) {
        driver.blas_lt.handles.remove(handle)
    }

    fn cublasLtMatmulDescCreate(description: Out<Handle>, compute_type: i32, scale_type: i32) {
        let is_single = compute_type == COMPUTE_32F && element(scale_type)? == Element::F32;
        description.set(driver.blas_lt.descriptions.add(Description { is_single, ..Description::default() }))
    }

    fn cublasLtMatmulDescSetAttribute(description: Handle, attribute: i32, value: *const u8, size: usize) {
        if value.is_null() {
            fault!("the value of attribute {attribute} is null");
        }
        // SAFETY: the caller has `size` bytes there.
        let value = unsafe { std::slice::from_raw_parts(value, size) };
        driver.blas_lt.descriptions.get(description)?.set(attribute, value)
    }

    fn cublasLtMatmulDescDestroy(description: Handle) {
        driver.blas_lt.descriptions.remove(description)
    }

    fn cublasLtMatrixLayoutCreate(layout: Out<Handle>, data_type: i32, rows: usize, columns: usize, leading: i64) {
        let Ok(leading) = usize::try_from(leading) else { fault!("the leading dimension {leading} is negative") };
        layout.set(driver.blas_lt.layouts.add(Layout { element: element(data_type)?, rows, columns, leading }))
    }

    fn cublasLtMatrixLayoutDestroy(layout: Handle) {
        driver.blas_lt.layouts.remove(layout)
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
        algorithm: usize,
        workspace: u64, workspace_size: usize,
        stream: Handle,
    ) {
        let Objects { handles, descriptions, layouts } = &mut driver.blas_lt;
        handles.get(handle)?;
        let Description { is_single, transposed, scales } = *descriptions.get(description)?;
        if !is_single {
            return Err(Status::NotSupported.into());
        }
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else { fault!("alpha or beta is null") };
        if algorithm != 0 {
            fault!("choosing an algorithm is not modelled");
        }
        let output = *layouts.get(d_layout)?;
        if *layouts.get(c_layout)? != output || beta != 0.0 && c != d {
            fault!("a matrix C that differs from D is not modelled");
        }
        let (a, [m, k]) = layouts.get(a_layout)?.at(a, transposed[0]);
        let (b, [depth, n]) = layouts.get(b_layout)?.at(b, transposed[1]);
        let (c, extents) = output.at(d, false);
        if depth != k || extents != [m, n] {
            fault!("{m} by {k} times {depth} by {n} does not make {} by {}", extents[0], extents[1]);
        }
        if workspace_size > 0 {
            let checked = device(driver)?.check_range(workspace, workspace_size);
            match checked.and_then(|()| Ok(aligned(workspace, WORKSPACE_ALIGNMENT)?)) {
                Err(Error::Fault(cause)) => fault!("the workspace: {cause}"),
                other => other?,
            }
        }
        let queued = device(driver)?.scaled_gemm(Gemm { m, n, k, a, b, c, alpha, beta }, scales, stream);
        let ([a_mode, b_mode], refused) = (scales.map(|scales| scales.mode), if queued.is_ok() { "" } else { " refused" });
        driver.traced(format_args!("m {m} n {n} k {k} {:?} {a_mode:?} by {b_mode:?}{refused}", a.element));
        queued
    }
}

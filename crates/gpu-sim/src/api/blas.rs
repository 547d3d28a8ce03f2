//! cuBLAS, and what cuBLASLt shares with it.

use super::{Driver, Out};
use crate::card::setting;
use crate::driver::{Device, Element, Gemm, Handle, Matrix, owner_of};
use crate::error::{Result, fault};
use crate::machine::aligned;

const VERSION: usize = 130100;
/// The default, alone or without reduced precision in split sums.
const MATH_MODES: [i32; 2] = [0, 16];
pub const COMPUTE_32F: i32 = 68;
pub const WORKSPACE_ALIGNMENT: usize = 256;

/// What a cuBLAS handle holds.
pub struct Context {
    stream: Handle,
    has_workspace: bool,
}

/// A handle is tied to a device, which has to be the current one. These libraries have error codes of their own, so
/// none of the driver's may come out of them.
pub fn device(driver: &mut Driver) -> Result<&mut Device> {
    driver.context().or_else(|_| fault!("the thread has no current context"))
}

/// Destroying a handle waits for the whole device.
pub fn wait_for_device(driver: &mut Driver) -> Result<()> {
    driver.device()?.synchronize_context()
}

/// The major version, the minor one or the patch level.
fn version_part(property: usize) -> Result<i32> {
    let version = setting("GPU_SIM_CUBLAS_VERSION")?.unwrap_or(VERSION) as i32;
    let parts = [version / 10000, version / 100 % 100, version % 100];
    Ok(*parts.get(property).ok_or_else(|| format!("property {property} does not exist"))?)
}

fn count(value: i32) -> Result<usize> {
    usize::try_from(value).or_else(|_| fault!("the size {value} is negative"))
}

pub fn element(data_type: i32) -> Result<Element> {
    Ok(match data_type {
        0 => Element::F32,
        2 => Element::F16,
        14 => Element::Bf16,
        28 => Element::E4m3,
        33 => Element::E2m1,
        _ => fault!("data type {data_type} is not modelled"),
    })
}

pub fn is_transposed(operation: i32) -> Result<bool> {
    let (0 | 1) = operation else { fault!("operation {operation} is not modelled") };
    Ok(operation == 1)
}

fn matrix(address: u64, data_type: i32, leading: i32, operation: i32) -> Result<Matrix> {
    let (element, transposed) = (element(data_type)?, is_transposed(operation)?);
    Ok(Matrix { address, element, leading: count(leading)?, transposed })
}

export! { driver;
    fn cublasCreate_v2(handle: Out<Handle>) {
        device(driver)?;
        handle.set(driver.blas.add(Context { stream: Device::DEFAULT_STREAM, has_workspace: false }))
    }

    #[on(owner_of(handle))]
    fn cublasDestroy_v2(handle: Handle) {
        wait_for_device(driver).and_then(|()| driver.blas.remove(handle))
    }

    fn cublasSetStream_v2(handle: Handle, stream: Handle) {
        device(driver)?.is_capturing(stream)?;
        // It always goes back to the default workspace.
        driver.blas.get(handle).map(|own| *own = Context { stream, has_workspace: false })
    }

    fn cublasSetMathMode(handle: Handle, mode: i32) {
        if !MATH_MODES.contains(&mode) {
            fault!("math mode {mode} is not modelled");
        }
        driver.blas.get(handle).map(drop)
    }

    fn cublasSetWorkspace_v2(handle: Handle, address: u64, size: usize) {
        driver.blas.get(handle)?.has_workspace = true;
        aligned(address, WORKSPACE_ALIGNMENT)?;
        if size == 0 { Ok(()) } else { device(driver)?.check_range(address, size) }
    }

    fn cublasGemmEx(
        handle: Handle,
        a_operation: i32, b_operation: i32,
        m: i32, n: i32, k: i32,
        alpha: *const f32,
        a: u64, a_type: i32, a_leading: i32,
        b: u64, b_type: i32, b_leading: i32,
        beta: *const f32,
        c: u64, c_type: i32, c_leading: i32,
        compute_type: i32,
        _algorithm: i32,
    ) {
        if compute_type != COMPUTE_32F {
            fault!("compute type {compute_type} is not modelled");
        }
        // SAFETY: with that compute type, and the only pointer mode that there is here, both are host floats.
        let (alpha, beta) = unsafe { (*alpha, *beta) };
        let (a, b) = (matrix(a, a_type, a_leading, a_operation)?, matrix(b, b_type, b_leading, b_operation)?);
        let c = matrix(c, c_type, c_leading, 0)?;
        let gemm = Gemm { m: count(m)?, n: count(n)?, k: count(k)?, a, b, c, alpha, beta };
        let Context { stream, has_workspace } = *driver.blas.get(handle)?;
        if !has_workspace {
            device(driver)?.forbid_in_capture(stream, "allocating cuBLAS's default workspace")?;
        }
        device(driver.traced(format_args!("m {m} n {n} k {k}")))?.gemm(gemm, stream)
    }
}

export! { _driver;
    fn cublasGetProperty(property: u32, value: Out<i32>) {
        value.set(version_part(property as usize)?)
    }

    fn cublasLtGetProperty(property: u32, value: Out<i32>) {
        value.set(version_part(property as usize)?)
    }
}

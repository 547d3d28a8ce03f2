//! cuBLAS, and as much of cuRAND as it takes to open a device in candle.

use super::{Driver, Out};
use crate::driver::{Device, Element, Gemm, Handle, Matrix};
use crate::error::{Result, fault};
use crate::machine::aligned;

const BLAS_VERSION: i32 = 130100;
pub const COMPUTE_32F: i32 = 68;
pub const WORKSPACE_ALIGNMENT: usize = 256;

/// These libraries have error codes of their own, so none of the driver's may come out of them.
pub fn device(driver: &mut Driver) -> Result<&mut Device> {
    driver.device().or_else(|_| fault!("cuInit has not succeeded"))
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
        handle.set(driver.blas.add(Device::DEFAULT_STREAM))
    }

    fn cublasDestroy_v2(handle: Handle) {
        driver.blas.remove(handle)
    }

    fn cublasGetVersion_v2(handle: Handle, version: Out<i32>) {
        driver.blas.get(handle)?;
        version.set(BLAS_VERSION)
    }

    fn cublasSetStream_v2(handle: Handle, stream: Handle) {
        device(driver)?.is_capturing(stream)?;
        driver.blas.get(handle).map(|own| *own = stream)
    }

    fn cublasSetMathMode(handle: Handle, _mode: i32) {
        driver.blas.get(handle).map(drop)
    }

    fn cublasSetWorkspace_v2(handle: Handle, address: u64, size: usize) {
        driver.blas.get(handle)?;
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
        let stream = *driver.blas.get(handle)?;
        device(driver.traced(format_args!("m {m} n {n} k {k}")))?.gemm(gemm, stream)
    }

    fn curandCreateGenerator(generator: Out<Handle>, _kind: i32) {
        generator.set(driver.generators.add(()))
    }

    fn curandDestroyGenerator(generator: Handle) {
        driver.generators.remove(generator)
    }

    fn curandSetStream(generator: Handle, stream: Handle) {
        device(driver)?.is_capturing(stream)?;
        driver.generators.get(generator).map(drop)
    }

    fn curandSetPseudoRandomGeneratorSeed(generator: Handle, _seed: u64) {
        driver.generators.get(generator).map(drop)
    }
}

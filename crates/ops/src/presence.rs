//! Whether the machine has an NVIDIA GPU, for a build that does not link its driver.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

/// Asks the driver, which alone knows of containers, WSL and `CUDA_VISIBLE_DEVICES`.
pub fn machine_has_gpu() -> bool {
    // SAFETY: this is the driver's documented name, and the signature of its `cuInit`. The library is never
    // unloaded, since that call starts threads.
    unsafe {
        libloading::Library::new("libcuda.so.1").map(std::mem::ManuallyDrop::new).is_ok_and(|driver| {
            driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").is_ok_and(|init| init(0) == 0)
        })
    }
}

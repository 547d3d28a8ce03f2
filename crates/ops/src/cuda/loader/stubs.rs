//! Import stubs: the binary's own definitions of the NVIDIA functions that cudarc links to.
//!
//! Each jumps through a slot that [`bind`] fills, so the binary starts without the libraries. A function that is
//! missing here is an undefined symbol at link time.
#![allow(non_snake_case)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

type Imports = [(&'static str, &'static AtomicPtr<c_void>)];

/// `CUDA_ERROR_NOT_INITIALIZED`. All the libraries return an `int`, and only zero is success.
extern "C" fn unbound() -> c_int {
    3
}

macro_rules! imports {
    ($table:ident: $($name:ident)*) => {
        pub static $table: &Imports = &[$({
            static SLOT: AtomicPtr<c_void> = AtomicPtr::new(unbound as *mut c_void);

            // SAFETY: nothing else in the binary has this name, and the jump leaves arguments and stack as they are.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                // Hidden, or the libraries' calls to each other could come here.
                std::arch::naked_asm!(
                    concat!(".hidden ", stringify!($name)),
                    #[cfg(target_arch = "x86_64")]
                    "jmp qword ptr [rip + {slot}]",
                    #[cfg(target_arch = "aarch64")]
                    "adrp x16, {slot}\n ldr x16, [x16, :lo12:{slot}]\n br x16",
                    slot = sym SLOT,
                )
            }
            (stringify!($name), &SLOT)
        }),*];
    };
}

imports! { DRIVER:
    cuInit cuDriverGetVersion cuGetErrorString
    cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount cuDeviceGetName
    cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain
    cuCtxDestroy_v2 cuCtxGetCurrent cuCtxSetCurrent cuCtxSynchronize
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuStreamBeginCapture_v2 cuStreamEndCapture cuStreamIsCapturing
    cuEventCreate cuEventDestroy_v2 cuEventQuery cuEventRecord cuEventRecordWithFlags cuEventSynchronize
    cuGraphDestroy cuGraphExecDestroy cuGraphInstantiateWithFlags cuGraphLaunch cuGraphUpload
    cuModuleGetFunction cuModuleLoad cuModuleLoadData cuModuleUnload cuFuncSetAttribute cuLaunchKernel
    cuLaunchKernelEx
    cuMemAlloc_v2 cuMemAllocAsync cuMemFree_v2 cuMemFreeAsync cuMemGetInfo_v2
    cuMemFreeHost cuMemHostAlloc cuMemHostGetDevicePointer_v2
    cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuMemcpyPeerAsync cuMemsetD8Async
}

imports! { CUBLAS:
    cublasCreate_v2 cublasDestroy_v2 cublasSetMathMode cublasSetStream_v2 cublasSetWorkspace_v2
    cublasGemmEx cublasGemmStridedBatchedEx cublasDgemmStridedBatched cublasSgemmStridedBatched
}

imports! { CUBLAS_LT:
    cublasLtCreate cublasLtDestroy cublasLtMatmul cublasLtMatmulAlgoGetHeuristic
    cublasLtMatmulDescCreate cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute
    cublasLtMatrixLayoutCreate cublasLtMatrixLayoutDestroy
}

imports! { NCCL:
    ncclGetVersion ncclGetErrorString ncclCommInitAll ncclCommInitRank ncclCommAbort ncclCommDestroy
    ncclAllGather ncclAllReduce ncclBroadcast
}

/// Points the stubs at a library that stays loaded, and returns a name that it lacks, if any.
pub fn bind(library: Library, imports: &Imports) -> Option<&'static str> {
    let (library, mut lacking) = (Box::leak(Box::new(library)), None);
    for &(name, slot) in imports {
        // SAFETY: only the address is taken, and cudarc calls it with NVIDIA's signature for that name.
        match unsafe { library.get::<*mut c_void>(name) } {
            Ok(function) => slot.store(*function, Ordering::Release),
            Err(_) => lacking = Some(name),
        }
    }
    lacking
}

/// candle makes a cuRAND generator for each device, from which sconce draws nothing. These spare users the library.
macro_rules! without_curand {
    ($status:literal: $($name:ident)*) => {$(
        // SAFETY: nothing else in the binary has this name, and a C function may ignore its arguments.
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            $status
        }
    )*};
}

without_curand!(0: curandDestroyGenerator curandSetPseudoRandomGeneratorSeed curandSetStream);
// `CURAND_STATUS_NOT_INITIALIZED`
without_curand!(101: curandGenerateNormal curandGenerateNormalDouble curandGenerateUniform curandGenerateUniformDouble);

// SAFETY: nothing else in the binary has this name.
#[unsafe(no_mangle)]
extern "C" fn curandCreateGenerator(generator: &mut std::mem::MaybeUninit<usize>) -> c_int {
    generator.write(0);
    0
}

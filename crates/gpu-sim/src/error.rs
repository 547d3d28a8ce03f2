//! The ways in which a call can fail.

use std::ffi::CStr;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, PartialEq)]
pub enum Error {
    /// A condition that a correct program can meet, and gets back as an error code.
    Status(Status),
    /// A bug in the program, or something that the simulator does not model. It ends the process.
    Fault(String),
    /// A stream has come to a collective that another rank has not.
    Blocked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    /// `CUBLAS_STATUS_EXECUTION_FAILED`
    ExecutionFailed = 13,
    /// `CUBLAS_STATUS_NOT_SUPPORTED`, which only cuBLASLt returns.
    NotSupported = 15,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    NoBinaryForGpu = 209,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
}

impl Status {
    /// The name and the description of a `CUresult`.
    pub(crate) fn describe(code: i32) -> Option<(&'static CStr, &'static CStr)> {
        Some(match code {
            0 => (c"CUDA_SUCCESS", c"no error"),
            1 => (c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"),
            2 => (c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"),
            3 => (c"CUDA_ERROR_NOT_INITIALIZED", c"cuInit has not succeeded"),
            100 => (c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected"),
            101 => (c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal"),
            201 => (c"CUDA_ERROR_INVALID_CONTEXT", c"the thread has no current context"),
            209 => (c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"the module has no code for this device"),
            500 => (c"CUDA_ERROR_NOT_FOUND", c"named symbol not found"),
            600 => (c"CUDA_ERROR_NOT_READY", c"device not ready"),
            700 => (c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered"),
            _ => return None,
        })
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<String> for Error {
    fn from(cause: String) -> Self {
        Self::Fault(cause)
    }
}

/// Returns a fault with a formatted cause.
macro_rules! fault {
    ($($cause:tt)*) => {
        return Err(format!($($cause)*).into())
    };
}
pub(crate) use fault;

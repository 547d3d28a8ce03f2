//! The C functions of libcuda, cuBLAS and cuBLASLt. Each is as unsafe as NVIDIA's, and on the same terms.
#![allow(unsafe_code, non_snake_case)]

/// Exports functions whose bodies return `Result<()>` and see the locked `Driver` under the name given first.
macro_rules! export {
    ($driver:ident; $(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        // SAFETY: in a process that loads the simulator, nothing else defines NVIDIA's names.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            super::call(stringify!($name), |$driver| $body)
        }
    )*};
}

mod blas;
mod blas_lt;
mod context;
mod kernels;
mod memory;
mod streams;
mod unmodelled;

use std::cell::Cell;
use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use crate::driver::{Device, Table};
use crate::error::{Error, Result, Status, fault};

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
    let (blas, blas_lt) = (Table::new("cuBLAS handle", 8), blas_lt::Objects::new());
    Mutex::new(Driver { device: None, retained: 0, blas, blas_lt, trace: None, call: "", lost: false })
});

thread_local! {
    /// Whether the primary context, which is the only one, is current.
    static BOUND: Cell<bool> = const { Cell::new(false) };
}

struct Driver {
    device: Option<Device>,
    /// References to the primary context.
    retained: usize,
    blas: Table<blas::Context>,
    blas_lt: blas_lt::Objects,
    trace: Option<File>,
    /// The function that is running.
    call: &'static str,
    /// Whether an illegal address has ended the context.
    lost: bool,
}

impl Driver {
    fn device(&mut self) -> Result<&mut Device> {
        Ok(self.device.as_mut().ok_or(Status::NotInitialized)?)
    }

    /// The device, for a call that needs a current context.
    fn context(&mut self) -> Result<&mut Device> {
        let current = BOUND.get() && self.retained > 0;
        self.device().and_then(|device| if current { Ok(device) } else { Err(Status::InvalidContext.into()) })
    }

    /// Ends the context if this kernel or call is the one that is to.
    fn fault_if_planted(&mut self, name: &str) -> Result<()> {
        self.lost = self.device()?.card.faulting.as_ref().is_some_and(|start| name.starts_with(start));
        Ok(())
    }

    /// Adds the call to the trace.
    fn traced(&mut self, details: Arguments) -> &mut Self {
        if let Some(file) = &mut self.trace {
            // One write, so that lines from several processes do not mix.
            let written = file.write_all(format!("{} {details}\n", self.call).as_bytes());
            written.unwrap_or_else(|error| abort(format_args!("cannot write to GPU_SIM_TRACE: {error}")));
        }
        self
    }
}

fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result<()>) -> i32 {
    let mut driver = DRIVER.lock().expect("a panic aborts at the C boundary");
    driver.call = name;
    if driver.lost && !name.starts_with("cuGetError") {
        return if name.starts_with("cublas") { Status::ExecutionFailed } else { Status::IllegalAddress }
            as i32;
    }
    match body(&mut driver) {
        Ok(()) => 0,
        Err(Error::Status(status)) => status as i32,
        Err(Error::Fault(cause)) => abort(format_args!("{cause} (in {name})")),
    }
}

/// An error code could be dropped, as it is in destructors, so a fault ends the process.
fn abort(message: Arguments) -> ! {
    // Not `eprintln!`, which a test harness may capture.
    let _ = std::io::stderr().write_all(format!("gpu-sim: {message}\n").as_bytes());
    std::process::abort()
}

/// Where the caller wants a result. Only C callers make these, and they vouch for any that is not null.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Result<()> {
        if self.0.is_null() {
            fault!("the pointer for a result is null");
        }
        // SAFETY: the caller passed it as a place for a `T`.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

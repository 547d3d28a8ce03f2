//! The C functions of libcuda, cuBLAS, cuBLASLt and NCCL. Each is as unsafe as NVIDIA's, and on the same terms.
#![allow(unsafe_code, non_snake_case)]

/// Exports functions whose bodies return `Result<()>` and see a locked `Driver` under the name given first. It is that
/// of the thread's current context, or of the device after `on`.
macro_rules! export {
    ($driver:ident; $($(#[on($ordinal:expr)])? fn $name:ident($($argument:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        // SAFETY: in a process that loads the simulator, nothing else defines NVIDIA's names.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let named = None$(.or(Option::<usize>::from($ordinal)))?;
            super::call(stringify!($name), named, |$driver| $body)
        }
    )*};
}

mod blas;
mod blas_lt;
mod context;
mod kernels;
mod memory;
mod nccl;
mod streams;
mod unmodelled;

use std::cell::Cell;
use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use crate::card::Card;
use crate::driver::{Device, Table};
use crate::error::{Error, Result, Status, fault};

/// The pause between two looks at a collective that lacks a rank.
const POLL: Duration = Duration::from_micros(200);
/// After so many polls, the missing rank's thread is taken to be busy on the host, and its queued work is run for it.
const POLLS_BEFORE_HELPING: usize = 10;

/// One for each device, so that they run side by side.
static DRIVERS: LazyLock<Vec<Mutex<Driver>>> = LazyLock::new(|| {
    let count = Card::count().unwrap_or_else(|error| abort(format_args!("{error:?}")));
    (0..count).map(|ordinal| Mutex::new(Driver::new(ordinal))).collect()
});

thread_local! {
    /// The device whose primary context, which is its only one, is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Driver {
    ordinal: usize,
    device: Option<Device>,
    /// References to the primary context.
    retained: usize,
    blas: Table<blas::Context>,
    blas_lt: blas_lt::Objects,
    trace: Option<File>,
    /// The function that is running.
    call: &'static str,
    /// Whether that function has had to wait for other ranks, and has been begun again.
    is_repeated: bool,
    /// Whether an illegal address has ended the context.
    lost: bool,
}

impl Driver {
    fn new(ordinal: usize) -> Self {
        let (blas, blas_lt) = (Table::new("cuBLAS handle", 8, ordinal), blas_lt::Objects::new(ordinal));
        Self {
            ordinal,
            device: None,
            retained: 0,
            blas,
            blas_lt,
            trace: None,
            call: "",
            is_repeated: false,
            lost: false,
        }
    }

    fn device(&mut self) -> Result<&mut Device> {
        Ok(self.device.as_mut().ok_or(Status::NotInitialized)?)
    }

    /// The device, for a call that needs a current context.
    fn context(&mut self) -> Result<&mut Device> {
        let current = CURRENT.get() == Some(self.ordinal) && self.retained > 0;
        self.device().and_then(|device| if current { Ok(device) } else { Err(Status::InvalidContext.into()) })
    }

    /// Ends the context or hangs the device, if `GPU_SIM_FAULTING` or `GPU_SIM_HANGING` names this kernel or call.
    fn fault_if_planted(&mut self, name: &str) -> Result<()> {
        let device = self.device()?;
        if device.card.switch.as_ref().is_some_and(|file| !file.exists()) {
            return Ok(());
        }
        let [faults, hangs] = [&device.card.faulting, &device.card.hanging]
            .map(|start| start.as_ref().is_some_and(|start| name.starts_with(start)));
        device.hangs |= hangs;
        self.lost = faults;
        Ok(())
    }

    /// Adds the call to the trace.
    fn traced(&mut self, details: Arguments) -> &mut Self {
        if let Some(file) = self.trace.as_mut().filter(|_| !self.is_repeated) {
            // One write, so that lines from several processes do not mix.
            let written = file.write_all(format!("{} {details}\n", self.call).as_bytes());
            written.unwrap_or_else(|error| abort(format_args!("cannot write to GPU_SIM_TRACE: {error}")));
        }
        self
    }
}

/// A body that is [`Error::Blocked`] is run again, so it must wait before it changes anything.
fn call(name: &'static str, named: Option<usize>, body: impl Fn(&mut Driver) -> Result<()>) -> i32 {
    let Some(own) = DRIVERS.get(named.or(CURRENT.get()).unwrap_or(0)) else {
        return Status::InvalidDevice as i32;
    };
    let mut polls = 0;
    loop {
        let mut driver = own.lock().expect("a panic aborts at the C boundary");
        (driver.call, driver.is_repeated) = (name, polls > 0);
        if driver.lost && !name.starts_with("cuGetError") && name != "ncclCommAbort" {
            return match name {
                _ if name.starts_with("cublas") => Status::ExecutionFailed as i32,
                _ if name.starts_with("nccl") => nccl::UNHANDLED_CUDA_ERROR,
                _ => Status::IllegalAddress as i32,
            };
        }
        match body(&mut driver) {
            Ok(()) => return 0,
            Err(Error::Status(status)) => return status as i32,
            Err(Error::Fault(cause)) => abort(format_args!("{cause} (in {name})")),
            Err(Error::Blocked) => drop(driver),
        }
        std::thread::sleep(POLL);
        polls += 1;
        if polls > POLLS_BEFORE_HELPING {
            help_other_ranks();
        }
    }
}

/// Work runs only when it is waited for, but a card would get to its collectives without that.
fn help_other_ranks() {
    for mut driver in DRIVERS.iter().filter_map(|driver| driver.try_lock().ok()).filter(|driver| !driver.lost)
    {
        if let Err(Error::Fault(cause)) = driver.device().and_then(Device::run_to_collectives) {
            abort(format_args!("{cause} (on device {})", driver.ordinal));
        }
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
    fn set(&self, value: T) -> Result<()> {
        if self.0.is_null() {
            fault!("the pointer for a result is null");
        }
        // SAFETY: the caller passed it as a place for a `T`.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

//! Start-up, the devices and their primary contexts.

use std::ffi::c_char;
use std::fs::File;

use super::{CURRENT, DRIVERS, Driver, Out};
use crate::card::{Card, setting};
use crate::driver::{Device, Handle};
use crate::error::{Result, Status, fault};

const VERSION: usize = 13000;
/// The first device's context. A later device's has its ordinal added.
const PRIMARY_CONTEXT: Handle = 0xC0;

fn card(driver: &mut Driver) -> Result<&Card> {
    Ok(&driver.device()?.card)
}

/// Opens the log that a variable names, if it is set. A later device's log has its ordinal after a dot.
fn log_named_by(variable: &str, ordinal: usize) -> Result<Option<File>> {
    let open = |path| {
        File::options().create(true).append(true).open(if ordinal == 0 {
            path
        } else {
            format!("{path}.{ordinal}")
        })
    };
    let file = std::env::var(variable).ok().map(open).transpose();
    Ok(file.map_err(|error| format!("cannot open {variable}: {error}"))?)
}

fn initialize(driver: &mut Driver) -> Result<()> {
    if driver.device.is_none() {
        let device = driver.device.insert(Device::new(Card::from_environment(driver.ordinal)?));
        device.census = log_named_by("GPU_SIM_CENSUS", driver.ordinal)?.map(|file| Box::new(file) as _);
        driver.trace = log_named_by("GPU_SIM_TRACE", driver.ordinal)?;
    }
    Ok(())
}

// SAFETY: in a process that loads the simulator, nothing else defines NVIDIA's names.
#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> i32 {
    if flags != 0 {
        return Status::InvalidValue as i32;
    }
    (0..DRIVERS.len()).map(|ordinal| super::call("cuInit", Some(ordinal), initialize)).max().unwrap_or(0)
}

export! { driver;
    fn cuDeviceGetCount(count: Out<i32>) {
        driver.device()?;
        count.set(DRIVERS.len() as i32)
    }

    #[on(ordinal as usize)]
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        card(driver)?;
        device.set(ordinal)
    }

    #[on(device as usize)]
    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        let length = usize::try_from(room - 1).or(Err(Status::InvalidValue))?;
        let text: Vec<u8> = card(driver)?.name.bytes().take(length).chain([0]).collect();
        // SAFETY: the caller has `room` bytes there, and the text is no longer.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    }

    #[on(device as usize)]
    fn cuDeviceGetAttribute(value: Out<i32>, attribute: i32, device: i32) {
        value.set(card(driver)?.attribute(attribute)? as i32)
    }

    #[on(device as usize)]
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        bytes.set(card(driver)?.memory_bytes)
    }

    #[on(device as usize)]
    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        card(driver)?;
        driver.retained += 1;
        context.set(PRIMARY_CONTEXT + driver.ordinal)
    }

    #[on(device as usize)]
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        card(driver)?;
        let Some(retained) = driver.retained.checked_sub(1) else { fault!("the context is not retained") };
        driver.retained = retained;
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        driver.device()?;
        context.set(CURRENT.get().map_or(0, |ordinal| PRIMARY_CONTEXT + ordinal))
    }

    #[on(context.checked_sub(PRIMARY_CONTEXT).filter(|&ordinal| ordinal < DRIVERS.len()))]
    fn cuCtxSetCurrent(context: Handle) {
        driver.device()?;
        if ![0, PRIMARY_CONTEXT + driver.ordinal].contains(&context) {
            fault!("{context:#x} is not a context");
        }
        CURRENT.set(context.checked_sub(PRIMARY_CONTEXT));
        Ok(())
    }

    fn cuCtxSynchronize() {
        driver.traced(format_args!("all streams")).context()?.synchronize_context()
    }
}

export! { _driver;
    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(setting("GPU_SIM_DRIVER_VERSION")?.unwrap_or(VERSION) as i32)
    }

    fn cuGetErrorName(code: i32, name: Out<*const c_char>) {
        name.set(Status::describe(code).ok_or(Status::InvalidValue)?.0.as_ptr())
    }

    fn cuGetErrorString(code: i32, description: Out<*const c_char>) {
        description.set(Status::describe(code).ok_or(Status::InvalidValue)?.1.as_ptr())
    }
}

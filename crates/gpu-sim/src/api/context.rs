//! Start-up, the device and its primary context.

use std::ffi::c_char;
use std::fs::File;

use super::{BOUND, Driver, Out};
use crate::card::{Card, setting};
use crate::driver::{Device, Handle};
use crate::error::{Result, Status, fault};

const VERSION: usize = 13000;
const PRIMARY_CONTEXT: Handle = 0xC0;

fn card(driver: &mut Driver, ordinal: i32) -> Result<&Card> {
    driver
        .device()
        .and_then(|device| if ordinal == 0 { Ok(&device.card) } else { Err(Status::InvalidDevice.into()) })
}

fn log_named_by(variable: &str) -> Result<Option<File>> {
    let open = |path| File::options().create(true).append(true).open(path);
    let file = std::env::var_os(variable).map(open).transpose();
    Ok(file.map_err(|error| format!("cannot open {variable}: {error}"))?)
}

export! { driver;
    fn cuInit(flags: u32) {
        if flags != 0 {
            return Err(Status::InvalidValue.into());
        }
        if driver.device.is_none() {
            let device = driver.device.insert(Device::new(Card::from_environment()?));
            device.census = log_named_by("GPU_SIM_CENSUS")?.map(|file| Box::new(file) as _);
            driver.trace = log_named_by("GPU_SIM_TRACE")?;
        }
        Ok(())
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        driver.device()?;
        count.set(1)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        card(driver, ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        let length = usize::try_from(room - 1).or(Err(Status::InvalidValue))?;
        let text: Vec<u8> = card(driver, device)?.name.bytes().take(length).chain([0]).collect();
        // SAFETY: the caller has `room` bytes there, and the text is no longer.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: i32, device: i32) {
        value.set(card(driver, device)?.attribute(attribute)? as i32)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        bytes.set(card(driver, device)?.memory_bytes)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        card(driver, device)?;
        driver.retained += 1;
        context.set(PRIMARY_CONTEXT)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        card(driver, device)?;
        let Some(retained) = driver.retained.checked_sub(1) else { fault!("the context is not retained") };
        driver.retained = retained;
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        driver.device()?;
        context.set(if BOUND.get() { PRIMARY_CONTEXT } else { 0 })
    }

    fn cuCtxSetCurrent(context: Handle) {
        driver.device()?;
        if ![0, PRIMARY_CONTEXT].contains(&context) {
            fault!("{context:#x} is not a context");
        }
        BOUND.set(context != 0);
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

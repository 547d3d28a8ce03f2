//! Allocation and copies.

use std::slice;

use super::{Driver, Out};
use crate::driver::{Device, Handle, Place, owner_of};
use crate::error::{Result, Status, fault};

const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;
const WRITE_COMBINED: u32 = 4;

/// Stream-ordered allocation takes its context from the stream, unless that is the default one.
fn owner(driver: &mut Driver, stream: Handle) -> Result<&mut Device> {
    if stream == Device::DEFAULT_STREAM { driver.context() } else { driver.device() }
}

fn kind(pinned: Option<Place>) -> &'static str {
    if pinned.is_some() { "pinned" } else { "pageable" }
}

export! { driver;
    fn cuMemGetInfo_v2(available: Out<usize>, total: Out<usize>) {
        let device = driver.context()?;
        available.set(device.available_memory())?;
        total.set(device.card.memory_bytes)
    }

    fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        address.set(driver.traced(format_args!("{size} bytes")).context()?.allocate(size, None)?)
    }

    #[on(owner_of(stream))]
    fn cuMemAllocAsync(address: Out<u64>, size: usize, stream: Handle) {
        address.set(owner(driver.traced(format_args!("{size} bytes")), stream)?.allocate(size, Some(stream))?)
    }

    fn cuMemFree_v2(address: u64) {
        driver.traced(format_args!("{address:#x}")).context()?.free(address, None)
    }

    #[on(owner_of(stream))]
    fn cuMemFreeAsync(address: u64, stream: Handle) {
        owner(driver.traced(format_args!("{address:#x}")), stream)?.free(address, Some(stream))
    }

    fn cuMemHostAlloc(host: Out<*mut u8>, size: usize, flags: u32) {
        if flags & !(PORTABLE | DEVICE_MAP | WRITE_COMBINED) != 0 {
            fault!("the flags {flags:#x} are not modelled");
        }
        let bytes = match flags & DEVICE_MAP {
            0 => driver.traced(format_args!("{size} bytes")).context()?.allocate_pinned(size)?,
            _ => driver.traced(format_args!("{size} bytes mapped")).context()?.allocate_mapped(size)?,
        };
        host.set(bytes.as_mut_ptr())
    }

    fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: usize, flags: u32) {
        if flags != 0 {
            return Err(Status::InvalidValue.into());
        }
        address.set(driver.context()?.mapped_address(host)?)
    }

    fn cuMemFreeHost(host: usize) {
        driver.traced(format_args!("{host:#x}")).context()?.free_pinned(host)
    }

    fn cuMemsetD8Async(to: u64, byte: u8, size: usize, stream: Handle) {
        let device = driver.traced(format_args!("{size} bytes")).context()?;
        if size == 0 { Ok(()) } else { device.fill(to, byte, size, stream) }
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: Handle) {
        let device = driver.traced(format_args!("{size} bytes")).context()?;
        if size == 0 { Ok(()) } else { device.copy(Place::Device(to), Place::Device(from), size, stream) }
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, size: usize, stream: Handle) {
        let pinned = driver.context()?.pinned_place(from.addr());
        let device = driver.traced(format_args!("{size} bytes {}", kind(pinned))).context()?;
        match pinned {
            _ if size == 0 => Ok(()),
            Some(from) => device.copy(Place::Device(to), from, size, stream),
            // SAFETY: the caller has `size` bytes there.
            None => device.upload(to, unsafe { slice::from_raw_parts(from, size) }, stream),
        }
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: Handle) {
        let pinned = driver.context()?.pinned_place(to.addr());
        let device = driver.traced(format_args!("{size} bytes {}", kind(pinned))).context()?;
        match pinned {
            _ if size == 0 => Ok(()),
            Some(to) => device.copy(to, Place::Device(from), size, stream),
            // SAFETY: the caller has room for `size` bytes there, which are only written.
            None => device.download(unsafe { slice::from_raw_parts_mut(to, size) }, from, stream),
        }
    }
}

//! Modules and launches.

use std::ffi::{CStr, c_char};
use std::slice;

use super::{Driver, Out};
use crate::driver::{Handle, Shape, owner_of};
use crate::error::{Result, fault};
use crate::machine::aligned;
use crate::ptx::fatbin;

const MAX_DYNAMIC_SHARED_SIZE: i32 = 8;
const PREFERRED_CARVE_OUT: i32 = 9;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

#[repr(C)]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared: u32,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

export! { driver;
    fn cuModuleLoadData(module: Out<Handle>, image: *const u8) {
        // SAFETY: the image is a terminated string or a fat binary, whose header gives its length. The comparison
        // stops at the first byte that differs, so it cannot pass a terminator.
        let image = unsafe {
            if fatbin::MAGIC.iter().enumerate().all(|(index, &byte)| *image.add(index) == byte) {
                // Its header has 64-bit fields, and nvcc aligns those that it embeds for them.
                aligned(image.addr() as u64, 8).map_err(|cause| format!("the fat binary: {cause}"))?;
                slice::from_raw_parts(image, fatbin::length(slice::from_raw_parts(image, fatbin::HEADER_BYTES))?)
            } else {
                CStr::from_ptr(image.cast()).to_bytes()
            }
        };
        let loaded = driver.context()?.load_module(image)?;
        let form = if driver.context()?.has_machine_code(loaded)? { "machine code" } else { "compiled from PTX" };
        driver.traced(format_args!("{} bytes, {form}", image.len()));
        module.set(loaded)
    }

    fn cuModuleUnload(module: Handle) {
        driver.traced(format_args!("{module:#x}")).context()?.unload_module(module)
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the name is a terminated string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        function.set(driver.context()?.function(module, &name)?)
    }

    #[on(owner_of(function))]
    fn cuFuncSetAttribute(function: Handle, attribute: i32, value: i32) {
        // A function knows its context.
        let device = driver.device()?;
        match (attribute, value) {
            (MAX_DYNAMIC_SHARED_SIZE, 0..) => device.allow_dynamic_shared(function, value as usize),
            (PREFERRED_CARVE_OUT, -1..=100) => device.name_of(function).map(drop),
            _ => fault!("function attribute {attribute} cannot be set to {value}"),
        }
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared: u32,
        stream: Handle,
        arguments: *const *const u8,
        extra: usize,
    ) {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let shape = Shape { grid, block, dynamic_shared: dynamic_shared as usize, overlaps: false };
        // SAFETY: by the caller's promise.
        unsafe { launch(driver, function, (shape, stream), arguments, extra) }
    }

    fn cuLaunchKernelEx(config: &LaunchConfig, function: Handle, arguments: *const *const u8, extra: usize) {
        let LaunchConfig { grid, block, dynamic_shared, stream, attributes, attribute_count } = *config;
        let mut shape = Shape { grid, block, dynamic_shared: dynamic_shared as usize, overlaps: false };
        for index in 0..attribute_count as usize {
            // SAFETY: the caller gives that many attributes.
            match unsafe { &*attributes.add(index) } {
                LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value, .. } => shape.overlaps = value[0] != 0,
                other => fault!("launch attribute {} is not modelled", other.id),
            }
        }
        // SAFETY: by the caller's promise.
        unsafe { launch(driver, function, (shape, stream), arguments, extra) }
    }
}

/// # Safety
/// `arguments` has a pointer for each of the kernel's parameters, to a value of its size.
unsafe fn launch(
    driver: &mut Driver,
    function: Handle,
    (shape, stream): (Shape, Handle),
    arguments: *const *const u8,
    extra: usize,
) -> Result<()> {
    let (places, mut parameters) = (driver.context()?.parameters(function)?, Vec::new());
    if extra != 0 || arguments.is_null() && !places.is_empty() {
        fault!("arguments must be given as an array of pointers");
    }
    for (index, place) in places.into_iter().enumerate() {
        parameters.resize(place.start, 0);
        // SAFETY: by the caller's promise.
        parameters.extend(unsafe { slice::from_raw_parts(*arguments.add(index), place.len()) });
    }
    let name = driver.context()?.name_of(function)?.to_owned();
    driver.fault_if_planted(&name)?;
    let (Shape { grid, block, .. }, overlap) = (shape, if shape.overlaps { " overlapping" } else { "" });
    let device = driver.traced(format_args!("{name} grid {grid:?} block {block:?}{overlap}")).context()?;
    device.launch(function, shape, parameters, stream)
}

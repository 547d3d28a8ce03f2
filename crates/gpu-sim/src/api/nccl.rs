//! NCCL.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::blas::device;
use super::{Driver, Out};
use crate::card::setting;
use crate::driver::{Collective, Element, Handle, Operation, owner_of};
use crate::error::{Result, fault};

const VERSION: usize = 22_800;
pub const UNHANDLED_CUDA_ERROR: i32 = 1;
const INVALID_ARGUMENT: i32 = 4;
const SUM: i32 = 0;

/// A path, with zeros after it.
#[repr(C)]
struct UniqueId([u8; 128]);

fn new_id() -> PathBuf {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    std::env::temp_dir().join(format!(
        "gpu-sim-nccl-{}-{time}-{}",
        std::process::id(),
        MADE.fetch_add(1, Ordering::Relaxed)
    ))
}

/// The bytes of so many elements of an `ncclDataType_t`.
fn bytes(count: usize, data_type: i32) -> Result<usize> {
    let size = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1].get(data_type as usize);
    Ok(count * size.ok_or_else(|| format!("data type {data_type} does not exist"))?)
}

fn launch(driver: &mut Driver, communicator: Handle, collective: Collective, stream: Handle) -> Result<()> {
    device(driver.traced(format_args!("{} bytes", collective.bytes)))?.collective(
        communicator,
        collective,
        stream,
    )
}

// SAFETY: in a process that loads the simulator, nothing else defines NVIDIA's names.
#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    if code == UNHANDLED_CUDA_ERROR { c"unhandled cuda error" } else { c"invalid argument" }.as_ptr()
}

// SAFETY: as above.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(communicators: *mut Handle, count: i32, ordinals: *const i32) -> i32 {
    // SAFETY: the caller has so many there.
    let (ordinals, id) = (unsafe { std::slice::from_raw_parts(ordinals, count as usize) }, new_id());
    let join = |(rank, &ordinal): (usize, &i32)| {
        super::call("ncclCommInitAll", Some(ordinal as usize), |driver| {
            if ordinals[..rank].contains(&ordinal) {
                fault!("device {ordinal} has two ranks of one communicator");
            }
            Out(communicators.wrapping_add(rank)).set(driver.device()?.join_communicator(
                &id,
                rank,
                ordinals.len(),
            )?)
        })
    };
    if ordinals.iter().enumerate().map(join).all(|status| status == 0) { 0 } else { INVALID_ARGUMENT }
}

export! { driver;
    fn ncclCommInitRank(communicator: Out<Handle>, ranks: i32, id: UniqueId, rank: i32) {
        let path = CStr::from_bytes_until_nul(&id.0).ok().and_then(|path| path.to_str().ok());
        let Some(path) = path.filter(|path| path.contains("gpu-sim-nccl")) else { fault!("the id is not from ncclGetUniqueId") };
        communicator.set(device(driver)?.join_communicator(path.as_ref(), rank as usize, ranks as usize)?)
    }

    #[on(owner_of(communicator))]
    fn ncclCommAbort(communicator: Handle) {
        driver.device()?.abort_communicator(communicator)
    }

    #[on(owner_of(communicator))]
    fn ncclCommDestroy(communicator: Handle) {
        driver.device()?.destroy_communicator(communicator)
    }

    fn ncclAllReduce(send: u64, receive: u64, count: usize, data_type: i32, reduction: i32, communicator: Handle, stream: Handle) {
        let element = match (data_type, reduction) {
            (6, SUM) => Element::F16,
            (7, SUM) => Element::F32,
            (9, SUM) => Element::Bf16,
            _ => fault!("reduction {reduction} of data type {data_type} is not modelled"),
        };
        let (operation, bytes) = (Operation::AllReduce(element), bytes(count, data_type)?);
        launch(driver, communicator, Collective { operation, send, receive, bytes }, stream)
    }

    fn ncclAllGather(send: u64, receive: u64, count: usize, data_type: i32, communicator: Handle, stream: Handle) {
        let (operation, bytes) = (Operation::AllGather, bytes(count, data_type)?);
        launch(driver, communicator, Collective { operation, send, receive, bytes }, stream)
    }

    fn ncclBroadcast(send: u64, receive: u64, count: usize, data_type: i32, root: i32, communicator: Handle, stream: Handle) {
        let (operation, bytes) = (Operation::Broadcast { root: root as usize }, bytes(count, data_type)?);
        launch(driver, communicator, Collective { operation, send, receive, bytes }, stream)
    }
}

export! { _driver;
    fn ncclGetVersion(version: Out<i32>) {
        version.set(setting("GPU_SIM_NCCL_VERSION")?.unwrap_or(VERSION) as i32)
    }

    fn ncclGetUniqueId(id: Out<UniqueId>) {
        let (path, mut bytes) = (new_id().into_os_string().into_encoded_bytes(), [0; 128]);
        bytes[..127].get_mut(..path.len()).ok_or_else(|| "TMPDIR is too long".to_owned())?.copy_from_slice(&path);
        id.set(UniqueId(bytes))
    }
}

//! Streams weights to where they stay, through a few pinned buffers, so that host memory does not grow with a model.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::{DType, Error, Result, bail};

use super::memory::Buffer;
use super::pinned::Pinned;
use super::{Gpu, lock};

/// One thread reads a few GB a second from the page cache, and a PCIe link takes several times that.
const READERS: usize = 8;
const SLICE_BYTES: usize = 8 << 20;

/// Memory that kernels can read: the device's, or the host's across the bus.
pub struct Resident {
    pub address: u64,
    _owner: Box<dyn Send + Sync>,
}

/// The address, or 0 if there is no memory.
pub fn address_of(resident: &Option<Resident>) -> u64 {
    resident.as_ref().map_or(0, |resident| resident.address)
}

/// Rows to upload.
#[derive(Clone, Copy)]
pub struct Load {
    pub rows: usize,
    /// A multiple of 4.
    pub row_bytes: usize,
    pub on_host: bool,
}

#[derive(Default)]
pub struct Uploader {
    spare: Mutex<Vec<Pinned>>,
}

impl Uploader {
    /// `fill` is given ranges of the rows, and their bytes to write, on several threads.
    pub fn upload(
        &self,
        gpu: &Gpu,
        load: Load,
        fill: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Resident> {
        let Load { rows, row_bytes, on_host } = load;
        let step = SLICE_BYTES / row_bytes;
        if step == 0 {
            bail!("rows of {row_bytes} bytes are too long");
        }
        let slices = (0..rows).step_by(step).map(|first| first..rows.min(first + step));
        if on_host {
            let mut pinned = Pinned::mapped(gpu, rows * row_bytes / 4).map_err(|error| {
                Error::msg(format!(
                    "{error}. WSL2 pins only part of the memory that it is given: raise `memory` in .wslconfig, or \
                     lower --cpu-offload-gb"
                ))
            })?;
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(pinned.settled()?);
            share_out(slices.zip(bytes.chunks_mut(step * row_bytes)).collect(), |(rows, bytes)| {
                fill(rows, bytes)
            })?;
            return Ok(Resident { address: pinned.device_address()?, _owner: Box::new(Mutex::new(pinned)) });
        }
        let buffer = Buffer::new(&gpu.device, DType::U8, rows * row_bytes)?;
        share_out(slices.collect(), |rows| {
            // The one that has waited longest is the likeliest to be free.
            let spare =
                Some(lock(&self.spare)).filter(|spare| !spare.is_empty()).map(|mut spare| spare.remove(0));
            let mut pinned = spare.map_or_else(|| Pinned::new(gpu, SLICE_BYTES / 4), Ok)?;
            let (words, target) = (rows.len() * row_bytes / 4, buffer.at(rows.start * row_bytes));
            fill(rows, bytemuck::cast_slice_mut(&mut pinned.settled()?[..words]))?;
            // SAFETY: the words were just written, and these rows are part of `buffer`.
            unsafe { pinned.upload(0..words, target) }?;
            lock(&self.spare).push(pinned);
            Ok(())
        })?;
        Ok(Resident { address: buffer.address, _owner: Box::new(buffer) })
    }

    /// Uploads a list that is already whole in host memory. Returns `None` if it is empty.
    pub fn upload_all<T: bytemuck::Pod>(&self, gpu: &Gpu, items: &[T]) -> Result<Option<Resident>> {
        let source: &[u8] = bytemuck::cast_slice(items);
        let load = Load { rows: source.len().div_ceil(16), row_bytes: 16, on_host: false };
        let fill = |rows: Range<usize>, bytes: &mut [u8]| {
            let own = &source[16 * rows.start..source.len().min(16 * rows.end)];
            bytes[..own.len()].copy_from_slice(own);
            Ok(())
        };
        (!source.is_empty()).then(|| self.upload(gpu, load, fill)).transpose()
    }

    pub fn release(&self) {
        lock(&self.spare).clear();
    }
}

fn share_out<T: Send>(tasks: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let (threads, tasks) = (READERS.min(tasks.len()), Mutex::new(tasks.into_iter()));
    let read = || std::iter::from_fn(|| lock(&tasks).next()).try_for_each(&work);
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(read)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(Error::msg("a reader panicked"))))
    })
}

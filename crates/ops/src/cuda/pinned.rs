//! Pinned host memory that is copied to and from the device in the stream's order.

use std::ops::Range;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, result, sys};
use candle_core::{DType, Result, bail};

use super::Gpu;
use super::memory::Buffer;

/// Host memory that the device copies by itself, some time after it is asked to.
pub struct Pinned {
    gpu: Gpu,
    words: *mut u32,
    len: usize,
    /// Follows the latest copy.
    copied: CudaEvent,
}

// SAFETY: the memory belongs to this value, not to a thread.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::with_flags(gpu, len, 0)
    }

    /// Memory that kernels can reach in place, across the bus.
    pub fn mapped(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::with_flags(gpu, len, sys::CU_MEMHOSTALLOC_DEVICEMAP)
    }

    pub fn device_address(&self) -> Result<u64> {
        let mut address = 0;
        self.gpu.bound()?;
        // SAFETY: it writes one address, and fails if the memory is not mapped.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, self.words.cast(), 0) }.result().w()?;
        Ok(address)
    }

    fn with_flags(gpu: &Gpu, len: usize, flags: u32) -> Result<Self> {
        let copied = gpu.stream.context().new_event(None).w()?;
        // SAFETY: the new memory has `len` words, and is zeroed before any slice of it is made.
        let words = unsafe {
            let words = result::malloc_host(4 * len, flags).map_err(|error| {
                candle_core::Error::msg(format!(
                    "cannot pin {} MiB of host memory: {error}",
                    len.div_ceil(1 << 18)
                ))
            })?;
            words.write_bytes(0, 4 * len);
            words.cast()
        };
        Ok(Self { gpu: gpu.clone(), words, len, copied })
    }

    /// Waits until no copy is under way.
    pub fn settled(&mut self) -> Result<&mut [u32]> {
        self.copied.synchronize().w()?;
        // SAFETY: the memory is live, and the next copy needs this borrow to end.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.words, self.len) })
    }

    /// Starts copying `words` to the same place in `target`, by way of that place here.
    ///
    /// # Safety
    /// No copy of that place may be under way.
    pub unsafe fn send(&mut self, start: usize, words: &[u32], target: &Buffer) -> Result<()> {
        let range = self.inside(start..start + words.len(), target)?;
        // SAFETY: the range is inside both buffers, and the caller vouches that the device is not reading it.
        unsafe {
            self.words.add(start).copy_from_nonoverlapping(words.as_ptr(), words.len());
            self.upload(range, target.at(start))
        }
    }

    /// Starts copying these words to the device.
    ///
    /// # Safety
    /// The range must be inside this buffer, and `target` must have room for it.
    pub unsafe fn upload(&mut self, range: Range<usize>, target: u64) -> Result<()> {
        // SAFETY: as above; and the memory is neither lent nor freed before the event.
        unsafe {
            let words = std::slice::from_raw_parts(self.words.add(range.start), range.len());
            result::memcpy_htod_async(target, words, self.gpu.bound()?).w()?;
        }
        self.copied.record(&self.gpu.stream).w()
    }

    /// Starts copying these words of `source` to the same place here.
    pub fn fetch(&mut self, range: Range<usize>, source: &Buffer) -> Result<()> {
        self.fetch_on(&self.gpu.stream.clone(), range, source)
    }

    /// The same on any stream.
    pub fn fetch_on(&mut self, stream: &CudaStream, range: Range<usize>, source: &Buffer) -> Result<()> {
        let range = self.inside(range, source)?;
        self.gpu.bound()?;
        // SAFETY: the range is inside both buffers, and the memory is neither lent nor freed before the event.
        unsafe {
            let words = std::slice::from_raw_parts_mut(self.words.add(range.start), range.len());
            result::memcpy_dtoh_async(words, source.at(range.start), stream.cu_stream()).w()?;
        }
        self.copied.record(stream).w()
    }

    fn inside(&self, range: Range<usize>, twin: &Buffer) -> Result<Range<usize>> {
        if range.end > self.len.min(twin.tensor.elem_count()) || twin.tensor.dtype() != DType::U32 {
            bail!("a copy of words {range:?} does not fit a buffer of {}", self.len);
        }
        Ok(range)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // After a fault of the device the memory may still be in use, and is better leaked.
        if self.copied.record(&self.gpu.stream).and_then(|()| self.copied.synchronize()).is_ok() {
            // SAFETY: it came from `malloc_host`, and all work that may use it is done.
            self.gpu.stream.context().record_err(unsafe { result::free_host(self.words.cast()) });
        }
    }
}

//! Memory that the pool's threads write side by side.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::{MmapOptions, MmapRaw};

use super::prefetch::prefetch_for_writing;

const HUGE_PAGE: usize = 2 << 20;
const SLAB: usize = 128 << 20;
pub const CACHE_LINE: usize = 64;

/// Zeroed address space. The system backs a page when it is first written.
pub struct Region {
    map: Arc<MmapRaw>,
    bytes: Range<usize>,
}

impl Region {
    /// Asks for huge pages, with which streaming misses the TLB far less.
    pub fn reserve(bytes: usize) -> io::Result<Self> {
        let map = MmapRaw::from(
            MmapOptions::new().len(bytes.saturating_add(HUGE_PAGE)).no_reserve_swap().map_anon()?,
        );
        #[cfg(target_os = "linux")]
        let _only_advice = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map: Arc::new(map), bytes: start..start + bytes })
    }

    pub fn start<T>(&self) -> *mut T {
        self.map.as_mut_ptr().wrapping_add(self.bytes.start).cast()
    }

    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped, and this region's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes.len()) }
    }

    pub fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        // SAFETY: the range is mapped, aligned to a cache line and this region's alone, and any bits are a `T`.
        // Whoever writes through `start` holds the region exclusively.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes.len() / size_of::<T>()) }
    }
}

/// Cuts regions from large ones, since most weights are smaller than a huge page.
#[derive(Default)]
pub struct Slabs {
    rest: Mutex<Option<Region>>,
}

impl Slabs {
    pub fn take(&self, bytes: usize) -> io::Result<Region> {
        let bytes = bytes.next_multiple_of(CACHE_LINE);
        let mut rest = self.rest.lock().unwrap_or_else(PoisonError::into_inner);
        let slab = match rest.take() {
            Some(slab) if slab.bytes.len() >= bytes => slab,
            _ => Region::reserve(bytes.max(SLAB))?,
        };
        let cut = slab.bytes.start + bytes;
        *rest = Some(Region { map: slab.map.clone(), bytes: cut..slab.bytes.end });
        Ok(Region { map: slab.map, bytes: slab.bytes.start..cut })
    }
}

/// A result whose parts are written by different tasks. It starts uninitialised, since clearing it first would
/// be a pass over memory on one thread.
pub struct Output {
    buffer: Vec<f32>,
    start: *mut f32,
    len: usize,
}

// SAFETY: shared access goes through `part` and `write`, whose callers keep to disjoint ranges.
unsafe impl Sync for Output {}

impl Output {
    pub fn new(len: usize) -> Self {
        let mut buffer = Vec::with_capacity(len);
        Self { start: buffer.as_mut_ptr(), buffer, len }
    }

    /// Asks to own a range, which another core may have read last. It need not lie within the result.
    #[inline(always)]
    pub fn prefetch(&self, at: usize, len: usize) {
        prefetch_for_writing(self.start.wrapping_add(at), len);
    }

    /// The range, zeroed.
    ///
    /// # Safety
    /// No other live part overlaps it.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, at: usize, len: usize) -> &mut [f32] {
        assert!(at + len <= self.len);
        // SAFETY: in bounds as just checked, exclusive by the caller's promise, and initialised here.
        unsafe {
            self.start.add(at).write_bytes(0, len);
            std::slice::from_raw_parts_mut(self.start.add(at), len)
        }
    }

    /// # Safety
    /// Nothing else uses this range meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, at: usize, values: &[f32]) {
        assert!(at + values.len() <= self.len);
        // SAFETY: in bounds as just checked, and exclusive by the caller's promise.
        unsafe { self.start.add(at).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    }

    /// # Safety
    /// Its first `len` numbers have been written.
    pub unsafe fn written(&mut self, len: usize) -> &[f32] {
        assert!(len <= self.len);
        // SAFETY: in bounds as just checked, initialised by the caller's promise, and borrowed exclusively.
        unsafe { std::slice::from_raw_parts(self.start, len) }
    }

    /// # Safety
    /// The ranges taken or written cover the whole.
    pub unsafe fn finish(mut self) -> Vec<f32> {
        // SAFETY: every element is initialised, by the caller's promise.
        unsafe { self.buffer.set_len(self.len) };
        self.buffer
    }
}

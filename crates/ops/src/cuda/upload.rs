//! Streams weights to the device through a few pinned buffers, so that host memory does not grow with a model.

use std::ops::Range;
use std::sync::Mutex;

use candle_core::{Error, Result, bail};

use super::memory::{Buffer, Pinned};
use super::{Cuda, lock};
use crate::{Precision, RowSource};

/// One thread reads a few GB a second from the page cache, and a PCIe link takes several times that.
const READERS: usize = 8;
const SLICE_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Uploader {
    spare: Mutex<Vec<Pinned>>,
}

struct Slice<'a> {
    part: &'a dyn RowSource,
    rows: Range<usize>,
    target: u64,
}

impl Uploader {
    /// Stacks `parts`, whose rows have `width` numbers, in the back end's precision.
    pub fn upload(&self, cuda: &Cuda, parts: &[&dyn RowSource], width: usize) -> Result<Buffer> {
        let (rows_per_slice, total) =
            (SLICE_BYTES / (2 * width), parts.iter().map(|part| part.shape().0).sum::<usize>());
        if rows_per_slice == 0 || parts.iter().any(|part| part.shape().1 != width) {
            bail!("rows of {width} numbers are too long, or not what every part has");
        }
        let buffer = Buffer::new(&cuda.gpu.device, cuda.precision.dtype(), total * width)?;
        let (mut slices, mut done) = (Vec::new(), 0);
        for &part in parts {
            let count = part.shape().0;
            slices.extend((0..count).step_by(rows_per_slice).map(|first| Slice {
                part,
                rows: first..count.min(first + rows_per_slice),
                target: buffer.at((done + first) * width),
            }));
            done += count;
        }

        let (readers, slices) = (READERS.min(slices.len()), Mutex::new(slices.into_iter()));
        let read = || {
            let spare = lock(&self.spare).pop();
            let mut pinned = spare.map_or_else(|| Pinned::new(&cuda.gpu, SLICE_BYTES / 4), Ok)?;
            for slice in std::iter::from_fn(|| lock(&slices).next()) {
                let words = slice.rows.len() * width / 2;
                fill(&slice, cuda.precision, bytemuck::cast_slice_mut(&mut pinned.settled()?[..words]))?;
                // SAFETY: the words were just written, and the slice is part of `buffer`.
                unsafe { pinned.upload(0..words, slice.target) }?;
            }
            lock(&self.spare).push(pinned);
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..readers).map(|_| scope.spawn(read)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(Error::msg("a reader panicked"))))
        })?;
        Ok(buffer)
    }

    pub fn release(&self) {
        lock(&self.spare).clear();
    }
}

fn fill(slice: &Slice, precision: Precision, bytes: &mut [u8]) -> Result<()> {
    if slice.part.precision() == precision {
        return Ok(slice.part.read(slice.rows.clone(), bytes)?);
    }
    precision.encode(slice.part.widened(slice.rows.clone())?.flatten_all()?.to_vec1()?, bytes);
    Ok(())
}

//! Allocation and copies.

use memmap2::MmapMut;

use super::{Device, Handle, Work};
use crate::error::{Result, Status, fault};
use crate::memory::POISON;

pub type Pinned = MmapMut;

/// One end of a copy.
#[derive(Clone, Copy)]
pub enum Place {
    Device(u64),
    /// By handle, since another buffer may get the address of a freed one.
    Pinned {
        buffer: Handle,
        offset: usize,
    },
}

impl Device {
    pub fn available_memory(&self) -> usize {
        self.memory.available()
    }

    /// Allocates in a stream's order, or with `None` at once.
    pub fn allocate(&mut self, size: usize, stream: Option<Handle>) -> Result<u64> {
        if let Some(stream) = stream {
            self.forbid_in_capture(stream, "allocating")?;
        }
        match (size, stream) {
            (0, None) => Err(Status::InvalidValue.into()),
            (0, Some(_)) => Ok(0),
            _ => Ok(self.memory.allocate(size)?),
        }
    }

    pub fn free(&mut self, address: u64, stream: Option<Handle>) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        self.memory.refund(address)?;
        let Some(stream) = stream else {
            return self.finish_everything().map(|()| self.memory.discard(address));
        };
        self.forbid_in_capture(stream, "freeing")?;
        self.enqueue(stream, Work::Free(address))
    }

    pub fn allocate_pinned(&mut self, size: usize) -> Result<&mut [u8]> {
        let mut bytes = MmapMut::map_anon(size).or(Err(Status::OutOfMemory))?;
        bytes.fill(POISON);
        let buffer = self.pinned.add(bytes);
        Ok(self.pinned.get(buffer)?)
    }

    pub fn free_pinned(&mut self, host: usize) -> Result<()> {
        let Some(Place::Pinned { buffer, offset: 0 }) = self.pinned_place(host) else {
            fault!("{host:#x} is not the start of a pinned buffer")
        };
        self.finish_everything()?;
        self.pinned.remove(buffer)
    }

    /// Where a host address lies, unless it is pageable.
    pub fn pinned_place(&self, host: usize) -> Option<Place> {
        self.pinned.items.iter().find_map(|(&buffer, bytes)| {
            let offset = host.wrapping_sub(bytes.as_ptr().addr());
            (offset < bytes.len().max(1)).then_some(Place::Pinned { buffer, offset })
        })
    }

    pub(crate) fn check_range(&mut self, address: u64, size: usize) -> Result<()> {
        Ok(self.memory.inverted(address, size).map(drop)?)
    }

    pub fn fill(&mut self, to: u64, byte: u8, size: usize, stream: Handle) -> Result<()> {
        self.check_range(to, size)?;
        self.enqueue(stream, Work::Fill { to, byte, size })
    }

    /// Copies from pageable memory, which the caller is free to change afterwards.
    pub fn upload(&mut self, to: u64, bytes: &[u8], stream: Handle) -> Result<()> {
        self.forbid_in_capture(stream, "a copy from pageable memory")?;
        self.check_range(to, bytes.len())?;
        self.enqueue(stream, Work::Upload { to, bytes: bytes.to_vec() })
    }

    /// Copies to pageable memory, which waits for the stream.
    pub fn download(&mut self, out: &mut [u8], from: u64, stream: Handle) -> Result<()> {
        self.forbid_in_capture(stream, "a copy to pageable memory")?;
        self.synchronize(stream)?;
        Ok(self.memory.read(from, out)?)
    }

    pub fn copy(&mut self, to: Place, from: Place, size: usize, stream: Handle) -> Result<()> {
        for place in [to, from] {
            match place {
                Place::Device(address) => self.check_range(address, size)?,
                Place::Pinned { buffer, offset } => drop(part(self.pinned.get(buffer)?, offset, size)?),
            }
        }
        if matches!((to, from), (Place::Device(to), Place::Device(from)) if to.abs_diff(from) < size as u64) {
            fault!("the source and the destination overlap");
        }
        self.enqueue(stream, Work::Copy { to, from, size })
    }

    pub(super) fn transfer(&mut self, to: Place, from: Place, size: usize) -> Result<()> {
        let mut bytes = vec![0; size];
        match from {
            Place::Device(address) => self.memory.read(address, &mut bytes)?,
            Place::Pinned { buffer, offset } => {
                bytes.copy_from_slice(part(self.pinned.get(buffer)?, offset, size)?)
            }
        }
        match to {
            Place::Device(address) => self.memory.write(address, &bytes)?,
            Place::Pinned { buffer, offset } => {
                part(self.pinned.get(buffer)?, offset, size)?.copy_from_slice(&bytes)
            }
        }
        Ok(())
    }
}

fn part(buffer: &mut Pinned, offset: usize, size: usize) -> Result<&mut [u8]> {
    let length = buffer.len();
    let Some(part) = buffer[offset..].get_mut(..size) else {
        fault!("out of bounds: {size} bytes at offset {offset} of a pinned buffer of {length}")
    };
    Ok(part)
}

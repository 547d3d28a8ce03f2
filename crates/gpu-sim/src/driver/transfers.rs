//! Allocation and copies.

use super::{Device, Handle, Work};
use crate::error::{Result, Status, fault};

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
        let Some(stream) = stream else {
            self.finish_everything()?;
            return Ok(self.memory.refund(address).map(|()| self.memory.discard(address))?);
        };
        self.memory.refund(address)?;
        self.forbid_in_capture(stream, "freeing")?;
        self.enqueue(stream, Work::Free(address))
    }

    pub(crate) fn check_range(&mut self, address: u64, size: usize) -> Result<()> {
        Ok(self.memory.stored(address, size).map(drop)?)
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
        if self.locate(to, size)?.abs_diff(self.locate(from, size)?) < size as u64 {
            fault!("the source and the destination overlap");
        }
        self.enqueue(stream, Work::Copy { to, from, size })
    }

    pub(super) fn transfer(&mut self, to: Place, from: Place, size: usize) -> Result<()> {
        let (to, from, mut bytes) = (self.locate(to, size)?, self.locate(from, size)?, vec![0; size]);
        self.memory.read(from, &mut bytes)?;
        Ok(self.memory.write(to, &bytes)?)
    }

    /// The address of a place, which must have room for `size` bytes.
    fn locate(&mut self, place: Place, size: usize) -> Result<u64> {
        match place {
            Place::Device(address) => self.check_range(address, size).map(|()| address),
            Place::Pinned { buffer, offset } => self.pinned_address(buffer, offset, size),
        }
    }
}

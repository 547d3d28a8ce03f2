//! Pinned host memory, which kernels can reach too if it is mapped.

use super::{Device, Handle, Place};
use crate::error::{Result, Status, fault};

const PAGE: usize = 4096;

pub struct Pinned {
    host: usize,
    /// The device's address for it, which is given out only if the buffer is mapped.
    address: u64,
    size: usize,
    mapped: bool,
}

impl Device {
    pub fn allocate_pinned(&mut self, size: usize) -> Result<&mut [u8]> {
        self.pin(size, false)
    }

    pub fn allocate_mapped(&mut self, size: usize) -> Result<&mut [u8]> {
        self.pin(size, true)
    }

    fn pin(&mut self, size: usize, mapped: bool) -> Result<&mut [u8]> {
        let pages: usize = self.pinned.items.values().map(|buffer| buffer.size.div_ceil(PAGE)).sum();
        if pages + size.div_ceil(PAGE) > self.card.pinnable_bytes / PAGE {
            return Err(Status::OutOfMemory.into());
        }
        let address = self.memory.allocate_on_host(size)?;
        let (bytes, _) = self.memory.stored(address, size)?;
        self.pinned.add(Pinned { host: bytes.as_ptr().addr(), address, size, mapped });
        Ok(bytes)
    }

    pub fn free_pinned(&mut self, host: usize) -> Result<()> {
        let Some(Place::Pinned { buffer, offset: 0 }) = self.pinned_place(host) else {
            fault!("{host:#x} is not the start of a pinned buffer")
        };
        self.finish_everything()?;
        self.memory.discard(self.pinned.get(buffer)?.address);
        self.pinned.remove(buffer)
    }

    /// Where a host address lies, unless it is pageable.
    pub fn pinned_place(&self, host: usize) -> Option<Place> {
        self.pinned.items.iter().find_map(|(&buffer, pinned)| {
            let offset = host.wrapping_sub(pinned.host);
            (offset < pinned.size.max(1)).then_some(Place::Pinned { buffer, offset })
        })
    }

    /// The device's address for a host address in a mapped buffer.
    pub fn mapped_address(&mut self, host: usize) -> Result<u64> {
        match self.pinned_place(host) {
            Some(Place::Pinned { buffer, offset }) if self.pinned.get(buffer)?.mapped => {
                self.pinned_address(buffer, offset, 0)
            }
            _ => Err(Status::InvalidValue.into()),
        }
    }

    pub(super) fn pinned_address(&mut self, buffer: Handle, offset: usize, size: usize) -> Result<u64> {
        let &mut Pinned { address, size: length, .. } = self.pinned.get(buffer)?;
        if size > length - offset {
            fault!("out of bounds: {size} bytes at offset {offset} of a pinned buffer of {length}");
        }
        Ok(address + offset as u64)
    }
}

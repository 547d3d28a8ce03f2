//! Device memory. An address names its allocation, so a stray one cannot land in another or in the host's memory.

use memmap2::{MmapMut, MmapOptions};

use crate::error::Status;

/// What unwritten memory holds: a NaN in every float type, and a huge index.
pub const POISON: u8 = 0xFF;

const OFFSET_BITS: u32 = 40;
/// Allocations start in the middle of their range of addresses, so that a negative offset is reported as one.
const MIDDLE: u64 = 1 << (OFFSET_BITS - 1);
/// Above every address that the host can dereference.
const FIRST_RANGE: u64 = 256;
const GRANULE: usize = 512;

struct Allocation {
    /// Inverted, so that pages which were never touched cost nothing and read as poison.
    bytes: Option<MmapMut>,
    /// The bytes that count against the card's memory, until the call that frees them.
    charged: usize,
}

pub struct Memory {
    allocations: Vec<Allocation>,
    available: usize,
}

impl Memory {
    pub fn new(available: usize) -> Self {
        Self { allocations: Vec::new(), available }
    }

    pub fn available(&self) -> usize {
        self.available
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64, Status> {
        let charged = size.checked_next_multiple_of(GRANULE).filter(|&charged| charged <= self.available);
        let charged = charged.ok_or(Status::OutOfMemory)?;
        let bytes = MmapOptions::new().len(size).no_reserve_swap().map_anon().or(Err(Status::OutOfMemory))?;
        self.available -= charged;
        self.allocations.push(Allocation { bytes: Some(bytes), charged });
        Ok((FIRST_RANGE + self.allocations.len() as u64 - 1) << OFFSET_BITS | MIDDLE)
    }

    /// Makes an allocation's size available again. Its contents last until `discard`, for work that is queued.
    pub fn refund(&mut self, address: u64) -> Result<(), String> {
        let (index, offset) = split(address);
        match self.allocations.get_mut(index) {
            Some(allocation) if offset == 0 && allocation.charged > 0 => {
                self.available += std::mem::take(&mut allocation.charged);
                Ok(())
            }
            Some(_) if offset == 0 => Err(format!("{address:#x} is freed twice")),
            _ => Err(format!("{address:#x} is not the start of an allocation")),
        }
    }

    pub fn discard(&mut self, address: u64) {
        self.allocations[split(address).0].bytes = None;
    }

    /// The bytes at an address as they are stored, which is inverted.
    #[inline(always)]
    pub fn inverted(&mut self, address: u64, size: usize) -> Result<&mut [u8], String> {
        let (index, offset) = split(address);
        match self.allocations.get_mut(index).map(|allocation| allocation.bytes.as_deref_mut()) {
            Some(Some(bytes)) if offset <= bytes.len() && size <= bytes.len() - offset => {
                Ok(&mut bytes[offset..][..size])
            }
            found => Err(refusal(address, size, found.map(|bytes| bytes.map(|bytes| bytes.len())))),
        }
    }

    pub fn read(&mut self, address: u64, out: &mut [u8]) -> Result<(), String> {
        let stored = self.inverted(address, out.len())?;
        out.iter_mut().zip(stored).for_each(|(out, stored)| *out = !*stored);
        Ok(())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), String> {
        let stored = self.inverted(address, bytes.len())?;
        stored.iter_mut().zip(bytes).for_each(|(stored, byte)| *stored = !byte);
        Ok(())
    }
}

/// The index of an address's allocation and the offset in it. Either wraps around if it is negative.
fn split(address: u64) -> (usize, usize) {
    let index = (address >> OFFSET_BITS).wrapping_sub(FIRST_RANGE);
    (index as usize, (address % (2 * MIDDLE)).wrapping_sub(MIDDLE) as usize)
}

#[cold]
fn refusal(address: u64, size: usize, allocated: Option<Option<usize>>) -> String {
    let offset = split(address).1 as isize;
    match allocated {
        None => format!("out of bounds: {address:#x} is not a device address"),
        Some(None) => format!("use after free: {size} bytes at {address:#x}"),
        Some(Some(length)) => {
            format!("out of bounds: {size} bytes at offset {offset} of an allocation of {length}")
        }
    }
}

//! The memory that a device can reach. An address names its allocation, so a stray one cannot land in another.

use memmap2::{MmapMut, MmapOptions};

use crate::card::Card;
use crate::error::Status;

/// What unwritten memory holds: a NaN in every float type, and a huge index.
pub const POISON: u8 = 0xFF;

const OFFSET_BITS: u32 = 40;
/// Allocations start in the middle of their range of addresses, so that a negative offset is reported as one.
const MIDDLE: u64 = 1 << (OFFSET_BITS - 1);
/// Above every address that the host can dereference.
const FIRST_RANGE: u64 = 256;
/// The numbers of each device's allocations begin at a multiple of this.
const RANGES_PER_DEVICE: usize = 1 << 20;
const GRANULE: usize = 512;

struct Allocation {
    bytes: Option<MmapMut>,
    /// Each byte is stored XORed with this. The card's memory is inverted, so that pages which were never touched
    /// cost nothing and read as poison. Pinned memory is not, since the host uses it too.
    mask: u8,
    /// The bytes that count against the card's memory, until the call that frees them.
    charged: usize,
}

pub struct Memory {
    allocations: Vec<Allocation>,
    available: usize,
    /// The number of its first allocation, among those of all devices.
    first: usize,
}

impl Memory {
    pub fn new(available: usize, ordinal: usize) -> Self {
        Self { allocations: Vec::new(), available, first: ordinal * RANGES_PER_DEVICE }
    }

    pub fn available(&self) -> usize {
        self.available
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64, Status> {
        let charged = size.checked_next_multiple_of(GRANULE).filter(|&charged| charged <= self.available);
        let charged = charged.ok_or(Status::OutOfMemory)?;
        let bytes = MmapOptions::new().len(size).no_reserve_swap().map_anon().or(Err(Status::OutOfMemory))?;
        self.available -= charged;
        Ok(self.add(Allocation { bytes: Some(bytes), mask: POISON, charged }))
    }

    /// Allocates pinned memory, which takes none of the card's.
    pub fn allocate_on_host(&mut self, size: usize) -> Result<u64, Status> {
        let mut bytes = MmapMut::map_anon(size).or(Err(Status::OutOfMemory))?;
        bytes.fill(POISON);
        Ok(self.add(Allocation { bytes: Some(bytes), mask: 0, charged: 0 }))
    }

    fn add(&mut self, allocation: Allocation) -> u64 {
        self.allocations.push(allocation);
        (FIRST_RANGE + (self.first + self.allocations.len()) as u64 - 1) << OFFSET_BITS | MIDDLE
    }

    /// Makes an allocation's size available again. Its contents last until `discard`, for work that is queued.
    pub fn refund(&mut self, address: u64) -> Result<(), String> {
        let (index, offset) = split(address);
        match self.allocations.get_mut(index.wrapping_sub(self.first)) {
            Some(allocation) if offset == 0 && allocation.charged > 0 => {
                self.available += std::mem::take(&mut allocation.charged);
                Ok(())
            }
            Some(Allocation { mask: 0, .. }) => Err(format!("{address:#x} is mapped host memory")),
            Some(_) if offset == 0 => Err(format!("{address:#x} is freed twice")),
            _ => Err(format!("{address:#x} is not the start of an allocation")),
        }
    }

    pub fn discard(&mut self, address: u64) {
        self.allocations[split(address).0 - self.first].bytes = None;
    }

    /// The bytes at an address as they are stored, and the mask to XOR each of them with.
    #[inline(always)]
    pub fn stored(&mut self, address: u64, size: usize) -> Result<(&mut [u8], u8), String> {
        let (index, offset) = split(address);
        match self
            .allocations
            .get_mut(index.wrapping_sub(self.first))
            .map(|found| (found.bytes.as_deref_mut(), found.mask))
        {
            Some((Some(bytes), mask)) if offset <= bytes.len() && size <= bytes.len() - offset => {
                Ok((&mut bytes[offset..][..size], mask))
            }
            found => Err(refusal(
                (address, self.first),
                size,
                found.map(|(bytes, _)| bytes.map(|bytes| bytes.len())),
            )),
        }
    }

    pub fn read(&mut self, address: u64, out: &mut [u8]) -> Result<(), String> {
        let (stored, mask) = self.stored(address, out.len())?;
        out.iter_mut().zip(stored).for_each(|(out, stored)| *out = *stored ^ mask);
        Ok(())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), String> {
        let (stored, mask) = self.stored(address, bytes.len())?;
        stored.iter_mut().zip(bytes).for_each(|(stored, byte)| *stored = byte ^ mask);
        Ok(())
    }

    pub fn fill(&mut self, address: u64, byte: u8, size: usize) -> Result<(), String> {
        self.stored(address, size).map(|(stored, mask)| stored.fill(byte ^ mask))
    }
}

pub fn allocation_of(address: u64) -> usize {
    split(address).0
}

/// The index of an address's allocation and the offset in it. Either wraps around if it is negative.
fn split(address: u64) -> (usize, usize) {
    let index = (address >> OFFSET_BITS).wrapping_sub(FIRST_RANGE);
    (index as usize, (address % (2 * MIDDLE)).wrapping_sub(MIDDLE) as usize)
}

#[cold]
fn refusal((address, first): (u64, usize), size: usize, allocated: Option<Option<usize>>) -> String {
    let offset = split(address).1 as isize;
    let [owner, own] = [split(address).0, first].map(|number| number / RANGES_PER_DEVICE);
    match allocated {
        None if owner != own && owner < Card::MOST => {
            format!("{address:#x} is an address of device {owner}, not of device {own}")
        }
        None => format!("out of bounds: {address:#x} is not a device address"),
        Some(None) => format!("use after free: {size} bytes at {address:#x}"),
        Some(Some(length)) => {
            format!("out of bounds: {size} bytes at offset {offset} of an allocation of {length}")
        }
    }
}

//! The state spaces, and the addresses in them.

use crate::error::fault;

/// Generic addresses from here up are in the spaces other than global memory, 2^32 addresses to each.
const WINDOWS: u64 = 0xFFFF_FF00 << 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Shared,
    Local,
    Parameter,
    Global,
    Generic,
}

impl Space {
    /// The generic address of the space's start.
    pub fn window(self) -> u64 {
        match self {
            Self::Global | Self::Generic => 0,
            _ => WINDOWS | (self as u64) << 32,
        }
    }

    /// The space that an access really goes to.
    #[inline(always)]
    pub(super) fn resolve(self, address: u64, size: usize) -> Result<Self, String> {
        aligned(address, size)?;
        if self != Self::Generic {
            return Ok(self);
        }
        let window = address.wrapping_sub(WINDOWS) >> 32;
        Ok(*[Self::Shared, Self::Local, Self::Parameter].get(window as usize).unwrap_or(&Self::Global))
    }
}

#[inline(always)]
pub fn aligned(address: u64, size: usize) -> Result<(), String> {
    if address.is_multiple_of(size as u64) {
        Ok(())
    } else {
        fault!("misaligned: {size} bytes at {address:#x}")
    }
}

/// The first `N` bytes.
#[inline(always)]
pub fn copied<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the size was checked")
}

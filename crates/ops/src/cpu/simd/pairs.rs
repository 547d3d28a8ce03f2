//! Pairs of BF16 numbers, each in the place of an F32, and the ways to make vectors of them.
#![allow(unsafe_op_in_unsafe_fn)]

use half::bf16;

use super::{HALF, Kernel, Simd};
use crate::quant::fp8_as_f16;

/// The first number is in the low half.
#[inline(always)]
pub fn unpack(pair: f32) -> [f32; 2] {
    [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits)
}

/// Rounds each to the nearest BF16, or the even one of two.
#[inline(always)]
pub fn pack(numbers: [f32; 2]) -> f32 {
    let round = |number: f32| match number.to_bits() {
        _ if number.is_nan() => bf16::NAN.to_bits().into(),
        bits => (bits + 0x7fff + (bits >> 16 & 1)) >> 16,
    };
    f32::from_bits(round(numbers[0]) | round(numbers[1]) << 16)
}

/// Where the two bytes of a lane stand, among those that are interleaved into two vectors. Each 16 bytes have four pairs of
/// the first vector and then four of the second, which is the order of x86's instructions.
#[inline(always)]
pub fn pair_place(lane: usize, side: usize) -> usize {
    lane / 4 * 16 + side * 8 + lane % 4 * 2
}

/// The bits of 32 BF16 numbers, as their low bytes and their high ones.
pub type Table = [[u8; 32]; 2];

/// Each number has to be one that BF16 holds.
pub const fn table<const N: usize>(numbers: [f32; N]) -> [[u8; N]; 2] {
    let (mut table, mut at) = ([[0; N]; 2], 0);
    while at < N {
        [_, _, table[0][at], table[1][at]] = numbers[at].to_le_bytes();
        at += 1;
    }
    table
}

/// # Safety
/// For every method: the processor has this set's BF16 dot product, and pointers are valid for what the lanes take.
pub trait PairOps: Simd {
    /// `2 · LANES` numbers rounded to BF16, each paired with its neighbour.
    #[inline(always)]
    unsafe fn load_rounded(from: *const f32) -> Self::Vector {
        from_lanes::<Self>(|lane| pack(from.add(2 * lane).cast::<[f32; 2]>().read()).to_bits())
    }

    /// Pairs each lane of `first` with that of `second`. Both are finite, and are rounded with ties away from zero.
    #[inline(always)]
    unsafe fn round_together(first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let (first, second) = (lanes::<Self>(first), lanes::<Self>(second));
        from_lanes::<Self>(|at| {
            first[at].wrapping_add(0x8000) >> 16 | second[at].wrapping_add(0x8000) & 0xffff_0000
        })
    }

    /// From two vectors of pairs, the pairs of their first numbers and those of their second ones.
    #[inline(always)]
    unsafe fn transpose(a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        let (a, b) = (lanes::<Self>(a), lanes::<Self>(b));
        [
            from_lanes::<Self>(|at| a[at] & 0xffff | b[at] << 16),
            from_lanes::<Self>(|at| a[at] >> 16 | b[at] & 0xffff_0000),
        ]
    }

    /// Two vectors from FP8 numbers, 256 times too small. They are in the order of [`pair_place`].
    #[inline(always)]
    unsafe fn widen_fp8(from: *const u8) -> [Self::Vector; 2] {
        let bits = |at: usize| fp8_as_f16(*from.add(at)).to_f32().to_bits();
        let pair = |lane: usize, side: usize| {
            let at = pair_place(lane, side);
            bits(at) >> 16 | bits(at + 1)
        };
        [from_lanes::<Self>(|lane| pair(lane, 0)), from_lanes::<Self>(|lane| pair(lane, 1))]
    }

    /// Two vectors from the low bytes of their numbers, in the order of [`pair_place`]. The high bytes are in the table,
    /// at the low nibbles of as many bytes, or else at their `upper` ones.
    #[inline(always)]
    unsafe fn decompress(
        low: *const u8,
        nibbles: *const u8,
        upper: bool,
        table: &[u8; 16],
    ) -> [Self::Vector; 2] {
        let high = |at: usize| table[usize::from(*nibbles.add(at) >> (4 * u8::from(upper)) & 15)];
        let pair = |lane: usize, side: usize| {
            let at = pair_place(lane, side);
            u32::from_le_bytes([*low.add(at), high(at), *low.add(at + 1), high(at + 1)])
        };
        [from_lanes::<Self>(|lane| pair(lane, 0)), from_lanes::<Self>(|lane| pair(lane, 1))]
    }

    /// A byte for each lane, as the integer in both places of its pair.
    #[inline(always)]
    unsafe fn load_zero_points(from: *const u8) -> Self::Vector {
        from_lanes::<Self>(|lane| u32::from(*from.add(lane)) * 0x1_0001)
    }

    /// Two bytes for each lane. Their low nibbles make the first vector, and their high ones the second. A nibble less its
    /// zero point, modulo 32, is its place in the table.
    #[inline(always)]
    unsafe fn widen_nibbles(
        from: *const u8,
        zero_points: [Self::Vector; 2],
        table: &Table,
    ) -> [Self::Vector; 2] {
        let zero_points = [lanes::<Self>(zero_points[0]), lanes::<Self>(zero_points[1])];
        let number = |at: usize, side: usize| {
            let place = usize::from(
                (*from.add(at) >> (4 * side) & 15).wrapping_sub(zero_points[side][at / 2] as u8) % 32,
            );
            u32::from_le_bytes([table[0][place], table[1][place], 0, 0])
        };
        let pair = |lane: usize, side: usize| number(2 * lane, side) | number(2 * lane + 1, side) << 16;
        [from_lanes::<Self>(|lane| pair(lane, 0)), from_lanes::<Self>(|lane| pair(lane, 1))]
    }
}

#[inline(always)]
unsafe fn lanes<S: Simd>(vector: S::Vector) -> [u32; HALF] {
    let mut bits = [0; HALF];
    S::store(bits.as_mut_ptr().cast(), vector);
    bits
}

#[inline(always)]
unsafe fn from_lanes<S: Simd>(lane: impl Fn(usize) -> u32) -> S::Vector {
    let mut bits = [0; HALF];
    bits[..S::LANES].iter_mut().enumerate().for_each(|(at, bits)| *bits = lane(at));
    S::load_f32(bits.as_ptr().cast())
}

/// Rounds `numbers` to BF16, and makes a pair of each two.
pub struct Round<'a> {
    pub numbers: &'a [f32],
    pub pairs: &'a mut [f32],
}

impl Kernel for Round<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let (whole, rest) = self.numbers.split_at(self.numbers.len() / (2 * S::LANES) * (2 * S::LANES));
        let (vectors, last) = self.pairs.split_at_mut(whole.len() / 2);
        for (pairs, numbers) in vectors.chunks_exact_mut(S::LANES).zip(whole.chunks_exact(2 * S::LANES)) {
            S::store(pairs.as_mut_ptr(), S::Base::load_rounded(numbers.as_ptr()));
        }
        last.iter_mut().zip(rest.as_chunks().0).for_each(|(pair, &numbers)| *pair = pack(numbers));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_is_rounded_as_bf16_is() {
        // Every BF16 number, every tie, and their neighbours.
        for bits in (0..=u32::from(u16::MAX))
            .flat_map(|top| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| top << 16 | low))
        {
            let number = f32::from_bits(bits);
            let ([low, high], expected) = (unpack(pack([number, -number])), bf16::from_f32(number).to_f32());
            assert!(
                (low, high) == (expected, -expected) || (number.is_nan() && low.is_nan() && high.is_nan()),
                "{number}"
            );
        }
    }
}

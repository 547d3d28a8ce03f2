//! Tensor-core instructions. A register holds an 8x8 matrix of 16-bit numbers: lane `4 * row + pair` has columns
//! `2 * pair` and `2 * pair + 1` of that row. With 8-bit numbers, the matrix has 16 columns and the lane four.

use half::f16;

use super::float::{from_single, single};
use super::{Decoded, Decoder, boxed, exactly, for_lanes};
use crate::machine::{Access, Action, Mask, Members, Run, Slot, Space, aligned, per_lane};
use crate::minifloat::from_e4m3;

pub fn load(it: &mut Decoder) -> Decoded {
    let (results, at, transposed) = (it.destinations()?, it.address()?, it.flag("trans"));
    it.require(&["sync", "aligned", "m8n8", "b16", &format!("x{}", results.len().min(4))])?;
    it.one_of(&["shared", "shared::cta"])?;
    let run = boxed(move |warp, block, _| {
        // Each lane gives the address of one row, eight lanes to a matrix.
        let (mut rows, giving) = ([[0; 16]; 32], Mask::MAX >> (32 - 8 * results.len()));
        block.count((Space::Shared, Access::Read, 16), warp.addresses(at), giving);
        for_lanes(giving, |lane| {
            let address = warp.address(at, lane);
            aligned(address, 16)?;
            rows[lane] = *block.shared.read(address as u32, warp.first_thread + lane, true)?;
            Ok(())
        })?;
        for (matrix, &result) in rows.as_chunks::<8>().0.iter().zip(&results) {
            let element =
                |row: usize, column: usize| u64::from(u16::from_le_bytes(matrix[row].as_chunks().0[column]));
            warp.registers[result] = if transposed {
                per_lane(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16)
            } else {
                per_lane(|lane| u32::from_le_bytes(matrix.as_flattened().as_chunks().0[lane]).into())
            };
        }
        Ok(())
    });
    Ok(Action::Together(Members::All, run))
}

pub fn multiply(it: &mut Decoder) -> Decoded {
    // The order of these modifiers matters, so they are matched whole.
    let ["sync", "aligned", shape, "row", "col", "f32", input, second, "f32"] = it.modifiers[..] else {
        return it.unknown();
    };
    match (shape, input) {
        ("m16n8k16", "bf16" | "f16") if second == input => {}
        ("m16n8k32", "e4m3") if second == input => it.require_fp8()?,
        _ => return it.unknown(),
    }
    it.modifiers.clear();
    let (d, a) = (exactly(it.destinations()?)?, exactly(it.sources()?)?);
    let (b, c) = (exactly(it.sources()?)?, exactly(it.sources()?)?);
    let run = match input {
        "bf16" => product::<16>(d, a, b, c, |bits| single(bits << 16)),
        "f16" => product::<16>(d, a, b, c, |bits| f16::from_bits(bits as u16).to_f32()),
        _ => product::<32>(d, a, b, c, |bits| from_e4m3(bits as u8)),
    };
    Ok(Action::Together(Members::All, run))
}

fn product<const K: usize>(
    d: [Slot; 4],
    a: [Slot; 4],
    b: [Slot; 2],
    c: [Slot; 4],
    widen: impl Fn(u64) -> f32 + Send + 'static,
) -> Run {
    boxed(move |warp, _, _| {
        let (packed, width) = (K / 8, 256 / K);
        let (mut left, mut right) = ([[0.0; K]; 16], [[0.0; 8]; K]);
        // A's registers are its top left, bottom left, top right and bottom right.
        for (quarter, slot) in a.into_iter().enumerate() {
            for (row, words) in warp.registers[slot].as_chunks::<4>().0.iter().enumerate() {
                for column in 0..K / 2 {
                    let bits = words[column / packed] >> (column % packed * width);
                    left[quarter % 2 * 8 + row][quarter / 2 * (K / 2) + column] = widen(bits);
                }
            }
        }
        // B's are its top and bottom, each transposed.
        for (half, slot) in b.into_iter().enumerate() {
            for (lane, &word) in warp.registers[slot].iter().enumerate() {
                for index in 0..packed {
                    right[half * (K / 2) + lane % 4 * packed + index][lane / 4] =
                        widen(word >> (index * width));
                }
            }
        }
        // C's and D's are the even and the odd columns of the top, then of the bottom.
        let products = plain_product(&left, &right);
        let products = products.as_flattened().as_chunks::<2>().0.as_chunks::<32>().0;
        let mut sums = [[0; 32]; 4];
        for (index, slot) in c.into_iter().enumerate() {
            let addends = &warp.registers[slot];
            sums[index] =
                per_lane(|lane| from_single(single(addends[lane]) + products[index / 2][lane][index % 2]));
        }
        for (slot, sums) in d.into_iter().zip(&sums) {
            warp.registers[slot] = *sums;
        }
        Ok(())
    })
}

/// Kept apart from the shuffling around it, so that it compiles to plain vector code.
#[inline(never)]
fn plain_product<const K: usize>(left: &[[f32; K]; 16], right: &[[f32; 8]; K]) -> [[f32; 8]; 16] {
    let mut products = [[0.0; 8]; 16];
    for (sums, row) in products.iter_mut().zip(left) {
        for (weight, factors) in row.iter().zip(right) {
            for (sum, factor) in sums.iter_mut().zip(factors) {
                *sum += weight * factor;
            }
        }
    }
    products
}

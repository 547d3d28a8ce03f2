//! Tensor-core instructions. A register holds an 8x8 matrix of 16-bit numbers: lane `4 * row + pair` has columns
//! `2 * pair` and `2 * pair + 1` of that row.

use std::array::from_fn;

use half::f16;

use super::access::for_lanes;
use super::float::{from_single, single};
use super::{Decoded, Decoder, boxed, exactly};
use crate::machine::{Action, Lanes, Mask, Members, Run, Slot, aligned};

pub fn load(it: &mut Decoder) -> Decoded {
    let (results, (base, offset), transposed) = (it.destinations()?, it.address()?, it.flag("trans"));
    it.require(&["sync", "aligned", "m8n8", "b16", &format!("x{}", results.len().min(4))])?;
    it.one_of(&["shared", "shared::cta"])?;
    let run = boxed(move |warp, block, _| {
        // Each lane gives the address of one row, eight lanes to a matrix.
        let mut rows = [[0; 16]; 32];
        for_lanes(Mask::MAX >> (32 - 8 * results.len()), |lane| {
            let address = warp.registers[base][lane].wrapping_add(offset);
            aligned(address, 16)?;
            rows[lane] = block.shared.read(address as u32, warp.first_thread + lane, true)?;
            Ok(())
        })?;
        for (matrix, &result) in rows.as_chunks::<8>().0.iter().zip(&results) {
            let at =
                |row: usize, column: usize| u64::from(u16::from_le_bytes(matrix[row].as_chunks().0[column]));
            warp.registers[result] = if transposed {
                from_fn(|lane| at(lane % 4 * 2, lane / 4) | at(lane % 4 * 2 + 1, lane / 4) << 16)
            } else {
                from_fn(|lane| u32::from_le_bytes(matrix.as_flattened().as_chunks().0[lane]).into())
            };
        }
        Ok(())
    });
    Ok(Action::Together(Members::All, run))
}

pub fn multiply(it: &mut Decoder) -> Decoded {
    // The order of these modifiers matters, so they are matched whole.
    let ["sync", "aligned", "m16n8k16", "row", "col", "f32", input @ ("bf16" | "f16"), second, "f32"] =
        it.modifiers[..]
    else {
        return it.unknown();
    };
    if second != input {
        return it.unknown();
    }
    it.modifiers.clear();
    let (d, a) = (exactly(it.destinations()?)?, exactly(it.sources()?)?);
    let (b, c) = (exactly(it.sources()?)?, exactly(it.sources()?)?);
    let run = match input {
        "bf16" => product(d, a, b, c, |bits| single(bits << 16)),
        _ => product(d, a, b, c, |bits| f16::from_bits(bits as u16).to_f32()),
    };
    Ok(Action::Together(Members::All, run))
}

fn product(
    d: [Slot; 4],
    a: [Slot; 4],
    b: [Slot; 2],
    c: [Slot; 4],
    widen: impl Fn(u64) -> f32 + Send + 'static,
) -> Run {
    boxed(move |warp, _, _| {
        let halves = |register: &Lanes| [register.map(&widen), register.map(|bits| widen(bits >> 16))];
        // A's registers are its top left, bottom left, top right and bottom right. B's are the left and right of
        // its transpose. C's and D's are the even and odd columns of the top, then of the bottom.
        let (a, b) =
            (a.map(|slot| halves(&warp.registers[slot])), b.map(|slot| halves(&warp.registers[slot])));
        let mut sums = c.map(|slot| warp.registers[slot].map(single));
        for side in 0..2 {
            for parity in 0..2 {
                let (rows, columns) = ([&a[2 * side][parity], &a[2 * side + 1][parity]], &b[side][parity]);
                accumulate::<0>(&mut sums, rows, columns);
                accumulate::<1>(&mut sums, rows, columns);
                accumulate::<2>(&mut sums, rows, columns);
                accumulate::<3>(&mut sums, rows, columns);
            }
        }
        for (slot, sums) in d.into_iter().zip(sums) {
            warp.registers[slot] = sums.map(from_single);
        }
        Ok(())
    })
}

/// Adds the products for one inner index. With `PAIR` a constant, the indexing compiles to vector shuffles.
#[inline(always)]
fn accumulate<const PAIR: usize>(sums: &mut [[f32; 32]; 4], rows: [&[f32; 32]; 2], columns: &[f32; 32]) {
    for (index, sums) in sums.iter_mut().enumerate() {
        for (lane, sum) in sums.iter_mut().enumerate() {
            let (row, column) = (lane / 4, lane % 4 * 2 + index % 2);
            *sum += rows[index / 2][4 * row + PAIR] * columns[4 * column + PAIR];
        }
    }
}

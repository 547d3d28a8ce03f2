//! Moves, logic, shifts and bit fields.

use super::{Decoded, Decoder, each, lanewise};
use crate::machine::per_lane;
use crate::ptx::{Class, Type};

/// Also packs a list of registers into one, or unpacks one.
pub fn mov(it: &mut Decoder) -> Decoded {
    let (ty, results, sources) = (it.next_type()?, it.destinations()?, it.sources()?);
    let width = ty.bits / results.len().max(sources.len()).max(1) as u32;
    let join =
        move |parts: &[u64]| parts.iter().rev().fold(0, |whole, part| whole << width | part & ones(width));
    Ok(match (&results[..], &sources[..]) {
        (&[result], &[a]) => lanewise(result, [a], |[a]| a),
        (&[result], &[a, b]) => lanewise(result, [a, b], move |parts| join(&parts)),
        (&[result], &[a, b, c, d]) => lanewise(result, [a, b, c, d], move |parts| join(&parts)),
        ([_, _] | [_, _, _, _], &[source]) => each(move |warp, _, active| {
            let whole = warp.registers[source];
            for (index, &result) in (0..).zip(&results) {
                warp.write(result, active, &per_lane(|lane| whole[lane] >> (index * width)));
            }
            Ok(())
        }),
        _ => return it.unknown(),
    })
}

pub fn manipulate(it: &mut Decoder) -> Decoded {
    let ty = it.next_type()?;
    let signed = ty.class == Class::Signed;
    match it.name {
        "and" => it.compute(|[a, b]| a & b),
        "or" => it.compute(|[a, b]| a | b),
        "xor" => it.compute(|[a, b]| a ^ b),
        "not" => it.compute(|[a]| !a),
        "shl" => it.compute(|[a, by]| a.unbounded_shl(by as u32)),
        "shr" if signed => it.compute(move |[a, by]| (ty.extend(a) as i64 >> (by as u32).min(63)) as u64),
        "shr" => it.compute(move |[a, by]| ty.extend(a).unbounded_shr(by as u32)),
        "shf" => {
            let (left, wraps) = (it.one_of(&["l", "r"])? == "l", it.one_of(&["wrap", "clamp"])? == "wrap");
            it.compute(move |[low, high, by]| {
                let by = if wraps { by as u32 % 32 } else { (by as u32).min(32) };
                (high << 32 | low & ones(32)) >> if left { 32 - by } else { by }
            })
        }
        "popc" => it.compute(move |[a]| ty.extend(a).count_ones().into()),
        "clz" => it.compute(move |[a]| (ty.extend(a).leading_zeros() + ty.bits - 64).into()),
        "brev" => it.compute(move |[a]| a.reverse_bits() >> (64 - ty.bits)),
        "bfind" if !signed => {
            let from_top = it.flag("shiftamt");
            let count = move |bit| u64::from(if from_top { ty.bits - 1 - bit } else { bit });
            it.compute(move |[a]| ty.extend(a).checked_ilog2().map_or(u64::MAX, count))
        }
        "bfe" => {
            it.compute(move |[a, start, length]| extract(ty, a, start as u8 as u32, length as u8 as u32))
        }
        "bfi" => it.compute(|[field, into, start, length]| {
            let place = ones(length as u8 as u32).unbounded_shl(start as u8 as u32);
            into & !place | field.unbounded_shl(start as u8 as u32) & place
        }),
        // The table has a bit for each value of the three operands' bits, of which the first is the highest.
        "lop3" => it.compute(|[a, b, c, table]| {
            let literal = |operand: u64, is_set: u64| if is_set == 0 { !operand } else { operand };
            let term = |row: u64| literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1);
            (0..8).fold(0, |result, row| result | term(row) & (table >> row & 1).wrapping_neg())
        }),
        "prmt" => it.compute(|[low, high, selectors]| permute(high << 32 | low & ones(32), selectors)),
        _ => it.unknown(),
    }
}

fn ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn extract(ty: Type, register: u64, start: u32, length: u32) -> u64 {
    if ty.class != Class::Signed {
        return ty.extend(register).unbounded_shr(start) & ones(length);
    }
    let field = (ty.extend(register) as i64 >> start.min(63)) as u64 & ones(length);
    let sign = ones(length) ^ ones(length) >> 1;
    (field ^ sign).wrapping_sub(sign)
}

fn permute(bytes: u64, selectors: u64) -> u64 {
    (0..4).fold(0, |result, index| {
        let selector = selectors >> (4 * index);
        let byte = bytes >> (selector % 8 * 8) & 0xFF;
        result | (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xFF }) << (8 * index)
    })
}

//! Integer arithmetic.

use super::{Decoded, Decoder};
use crate::error::fault;

pub fn arithmetic(it: &mut Decoder) -> Decoded {
    if !["add", "sub", "neg", "abs", "min", "max", "mul", "mad", "div", "rem"].contains(&it.name) {
        fault!("unknown instruction `{}`", it.name);
    }
    let ty = it.next_type()?;
    let wide = move |a, b| ty.extend(a).wrapping_mul(ty.extend(b));
    let high = move |a, b| (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits) as u64;
    let signed = move |a| ty.extend(a) as i64;
    let part = if matches!(it.name, "mul" | "mad") { it.one_of(&["lo", "hi", "wide"])? } else { "" };
    match (it.name, part) {
        ("add", _) => it.compute(|[a, b]| a.wrapping_add(b)),
        ("sub", _) => it.compute(|[a, b]| a.wrapping_sub(b)),
        ("neg", _) => it.compute(|[a]| a.wrapping_neg()),
        ("abs", _) => it.compute(move |[a]| (ty.extend(a) as i64).unsigned_abs()),
        ("min", _) => it.compute(move |[a, b]| if ty.rank(a) < ty.rank(b) { a } else { b }),
        ("max", _) => it.compute(move |[a, b]| if ty.rank(a) > ty.rank(b) { a } else { b }),
        ("mul", "hi") => it.compute(move |[a, b]| high(a, b)),
        ("mul", _) => it.compute(move |[a, b]| wide(a, b)),
        ("mad", "hi") => it.compute(move |[a, b, c]| high(a, b).wrapping_add(c)),
        ("mad", _) => it.compute(move |[a, b, c]| wide(a, b).wrapping_add(c)),
        // Dividing by zero gives an unspecified value, for which poison stands.
        ("div", _) if ty.bits < 64 => {
            it.compute(move |[a, b]| signed(a).checked_div(signed(b)).unwrap_or(-1) as u64)
        }
        ("rem", _) if ty.bits < 64 => {
            it.compute(move |[a, b]| signed(a).checked_rem(signed(b)).unwrap_or(-1) as u64)
        }
        ("div", _) => it.compute(move |[a, b]| ty.integer(a).checked_div(ty.integer(b)).unwrap_or(-1) as u64),
        _ => it.compute(move |[a, b]| ty.integer(a).checked_rem(ty.integer(b)).unwrap_or(-1) as u64),
    }
}

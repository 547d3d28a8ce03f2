//! Comparison and selection.

use super::float::{flush, widen};
use super::{Decoded, Decoder};
use crate::ptx::Type;

// A comparison is the set of outcomes for which it holds.
const LESS: u64 = 1;
const EQUAL: u64 = 2;
const GREATER: u64 = 4;
const UNORDERED: u64 = 8;

pub fn select(it: &mut Decoder) -> Decoded {
    it.next_type()?;
    it.compute(|[a, b, predicate]| if predicate & 1 == 1 { a } else { b })
}

pub fn set_predicate(it: &mut Decoder) -> Decoded {
    let ty = it.next_type()?;
    let Some(accepted) = it.modifier(outcomes) else { return it.unknown() };
    let floats = move |ty, a, b| holds(accepted, widen(ty, a), widen(ty, b));
    match ty {
        Type::F32 if it.flag("ftz") => it.compute(move |[a, b]| floats(Type::F32, flush(a), flush(b))),
        Type::F32 => it.compute(move |[a, b]| floats(Type::F32, a, b)),
        _ if ty.paired => it.unknown(),
        _ if ty.is_float() => it.compute(move |[a, b]| floats(ty, a, b)),
        _ => it.compute(move |[a, b]| holds(accepted, ty.rank(a), ty.rank(b))),
    }
}

fn outcomes(name: &str) -> Option<u64> {
    Some(match name {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => outcomes(name.strip_suffix('u')?)? | UNORDERED,
    })
}

#[inline]
fn holds<T: PartialOrd>(accepted: u64, a: T, b: T) -> u64 {
    let outcome = (u64::from(a < b) * LESS) | (u64::from(a == b) * EQUAL) | (u64::from(a > b) * GREATER);
    u64::from(accepted & if outcome == 0 { UNORDERED } else { outcome } != 0)
}

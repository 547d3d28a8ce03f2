//! Conversions between types.

use super::float::{flush, from_single, narrow, narrow_single, single, widen};
use super::{Decoded, Decoder};
use crate::minifloat::{from_e4m3, to_e4m3};
use crate::ptx::Type;

pub fn convert(it: &mut Decoder) -> Decoded {
    if it.modifiers.contains(&"e4m3x2") {
        return fp8_pair(it);
    }
    let (to, from) = (it.next_type()?, it.next_type()?);
    match (from.is_float(), to.is_float()) {
        (false, false) if it.flag("sat") => it.compute(move |[a]| to.saturate(from.integer(a))),
        (false, false) => it.compute(move |[a]| to.extend(from.extend(a))),
        (false, true) => {
            it.require(&["rn"])?;
            match to {
                Type::F32 if from.bits < 64 => {
                    it.compute(move |[a]| from_single(from.extend(a) as i64 as f32))
                }
                Type::F32 => it.compute(move |[a]| from_single(from.integer(a) as f32)),
                _ => it.compute(move |[a]| narrow(to, from.integer(a) as f64)),
            }
        }
        (true, _) => from_float(it, to, from),
    }
}

fn fp8_pair(it: &mut Decoder) -> Decoded {
    it.require_fp8()?;
    // The order of the types matters, so the modifiers are matched whole.
    match std::mem::take(&mut it.modifiers)[..] {
        ["rn", "satfinite", "e4m3x2", "f32"] => {
            it.compute(|[high, low]| u16::from_le_bytes([low, high].map(|a| to_e4m3(single(a)))).into())
        }
        ["rn", "f16x2", "e4m3x2"] => it.compute(|[pair]| {
            let [low, high] = [pair, pair >> 8].map(|code| narrow_single(Type::F16, from_e4m3(code as u8)));
            high << 16 | low
        }),
        ref modifiers => {
            it.modifiers = modifiers.to_vec();
            it.unknown()
        }
    }
}

fn from_float(it: &mut Decoder, to: Type, from: Type) -> Decoded {
    if to.is_float() && to.bits < from.bits {
        it.require(&["rn"])?;
    }
    let whole = it.modifier(|name| match name {
        "rni" => Some(f64::round_ties_even as fn(f64) -> f64),
        "rzi" => Some(f64::trunc),
        "rmi" => Some(f64::floor),
        "rpi" => Some(f64::ceil),
        _ => None,
    });
    let (flushes, saturates) = (from == Type::F32 && it.flag("ftz"), it.flag("sat"));
    let read = move |register| {
        let value = widen(from, if flushes { flush(register) } else { register });
        whole.map_or(value, |whole| whole(value))
    };
    let plain = whole.is_none() && !flushes && !saturates;
    match (to, from) {
        // The commonest pairs have closures of their own, which vectorise.
        (Type::F32, Type::BF16) if plain => it.compute(|[a]| a << 16),
        (Type::BF16, Type::F32) if plain => it.compute(|[a]| narrow_single(Type::BF16, single(a))),
        (_, Type::F32) if to.paired && plain => it.compute(move |[high, low]| {
            narrow_single(to, single(high)) << 16 | narrow_single(to, single(low))
        }),
        _ if to.paired || from.paired => it.unknown(),
        _ if to.is_float() && saturates => {
            it.compute(move |[a]| narrow(to, if read(a) > 0.0 { read(a).min(1.0) } else { 0.0 }))
        }
        _ if to.is_float() => it.compute(move |[a]| narrow(to, read(a))),
        _ if whole.is_some() => it.compute(move |[a]| match read(a) {
            // NaN becomes zero, except where either type has 64 bits.
            value if value.is_nan() && to.bits.max(from.bits) == 64 => 1 << (to.bits - 1),
            value => to.saturate(value as i128),
        }),
        _ => it.unknown(),
    }
}

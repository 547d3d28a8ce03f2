//! Loads, stores, atomics and asynchronous copies.

use super::float::{from_single, single};
use super::{Decoded, Decoder, SINK, each, for_lanes, hopper};
use crate::error::fault;
use crate::machine::{
    Access, Action, Address, Mask, Preset, Slot, Space, Writing, aligned, copied, lanes_of, per_lane, uniform,
};
use crate::ptx::{Operand, Type};

/// Hints to caches, which change no result.
const CACHING: &[&str] = &["ca", "cg", "cs", "lu", "cv", "wb", "wt"];
const EVICTION: &[&str] = &["L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"];
const PREFETCH: &[&str] = &["L2::64B", "L2::128B", "L2::256B"];
const SCOPES: &[&str] = &["cta", "gpu", "gl", "sys"];

/// Calls `function::<SIZE>` for the one of some constant sizes that `size` equals.
macro_rules! with_size {
    ($size:expr, [$($known:literal),*], $function:ident $arguments:tt) => {
        match $size {
            $($known => Ok($function::<$known> $arguments),)*
            size => fault!("unknown size of access: {size} bytes"),
        }
    };
}

fn space(it: &mut Decoder) -> Space {
    let named = |name| match name {
        "global" => Some(Space::Global),
        "shared" | "shared::cta" => Some(Space::Shared),
        "local" => Some(Space::Local),
        "param" => Some(Space::Parameter),
        _ => None,
    };
    it.modifier(named).unwrap_or(Space::Generic)
}

#[inline(always)]
fn to_bits<const N: usize>(bytes: [u8; N]) -> u128 {
    let mut all = [0; 16];
    all[..N].copy_from_slice(&bytes);
    u128::from_le_bytes(all)
}

#[inline(always)]
fn to_bytes<const N: usize>(bits: u128) -> [u8; N] {
    copied(&bits.to_le_bytes())
}

pub fn convert_address(it: &mut Decoder) -> Decoded {
    let (to_space, window) = (it.flag("to"), space(it).window());
    it.require(&["u64"])?;
    let offset = if to_space { window.wrapping_neg() } else { window };
    it.compute(move |[address]| address.wrapping_add(offset))
}

/// Threads take turns here, so memory is always in order.
pub fn fence(it: &mut Decoder) -> Action {
    it.any_of(&["sc", "acq_rel"]);
    it.any_of(SCOPES);
    each(|_, _, _| Ok(()))
}

/// The modifiers that loads and stores share. Returns the type of the elements.
fn elements(it: &mut Decoder, count: usize) -> Decoded<Type> {
    for hints in [CACHING, EVICTION, &["volatile"]] {
        it.any_of(hints);
    }
    if count > 1 {
        it.require(&[&format!("v{count}")])?;
    }
    it.next_type()
}

pub fn load(it: &mut Decoder) -> Decoded {
    let (space, results, address) = (space(it), it.destinations()?, it.address()?);
    let ty = elements(it, results.len())?;
    let is_read_only = it.flag("nc");
    it.any_of(PREFETCH);
    with_size!(
        ty.bytes() * results.len(),
        [1, 2, 4, 8, 16],
        load_bytes((space, is_read_only), ty, results, address)
    )
}

/// A prefetch changes no result, and ignores an address that is not valid.
pub fn prefetch(it: &mut Decoder) -> Decoded {
    it.require(&["global"])?;
    it.one_of(&["L1", "L2"])?;
    it.address()?;
    Ok(each(|_, _, _| Ok(())))
}

fn load_bytes<const N: usize>(
    (space, is_read_only): (Space, bool),
    ty: Type,
    results: Vec<Slot>,
    (base, offset): Address,
) -> Action {
    each(move |warp, block, active| {
        let bases = &warp.registers[base];
        block.count((space, Access::Read, N), (bases, offset), active);
        // Most reads of parameters, and many of global memory, are of one address.
        let is_uniform = matches!(space, Space::Parameter | Space::Global) && uniform(bases).is_some();
        let (first, mut loaded) = (active.trailing_zeros(), [[0; N]; 32]);
        let lanes = (warp.first_thread, if is_uniform { 1 << first } else { active });
        block.load_lanes((space, is_read_only), (bases, offset), lanes, &mut loaded)?;
        if is_uniform {
            let bits = to_bits(loaded[first as usize]);
            for (index, &result) in results.iter().enumerate() {
                warp.write(result, active, &[ty.extend((bits >> (index * ty.bits as usize)) as u64); 32]);
            }
            return Ok(());
        }
        let words = [0, 64].map(|bit| per_lane(|lane| (to_bits(loaded[lane]) >> bit) as u64));
        for (index, &result) in results.iter().enumerate() {
            let bit = index * ty.bits as usize;
            warp.write(result, active, &per_lane(|lane| ty.extend(words[bit / 64][lane] >> (bit % 64))));
        }
        Ok(())
    })
}

pub fn store(it: &mut Decoder) -> Decoded {
    let (space, address, sources) = (space(it), it.address()?, it.sources()?);
    let ty = elements(it, sources.len())?;
    with_size!(ty.bytes() * sources.len(), [1, 2, 4, 8, 16], store_bytes(space, ty, sources, address))
}

fn store_bytes<const N: usize>(space: Space, ty: Type, sources: Vec<Slot>, at: Address) -> Action {
    each(move |warp, block, active| {
        block.count((space, Access::Write, N), warp.addresses(at), active);
        let mut words = [[0; 32]; 2];
        for (index, &source) in sources.iter().enumerate() {
            let bit = index * ty.bits as usize;
            for (word, value) in words[bit / 64].iter_mut().zip(&warp.registers[source]) {
                *word |= (value & ty.mask()) << (bit % 64);
            }
        }
        for_lanes(active, |lane| {
            let bytes = to_bytes::<N>(u128::from(words[1][lane]) << 64 | u128::from(words[0][lane]));
            let address = warp.address(at, lane);
            block.update(space, address, warp.first_thread + lane, Writing::Plain, |_| bytes)
        })
    })
}

/// Makes a new value from the type, the old value and the operands.
type Combine = fn(Type, u64, [u64; 2]) -> u64;

fn combination(name: &str) -> Option<Combine> {
    Some(match name {
        "add" => |_, old, [b, _]| old.wrapping_add(b),
        "min" => |ty, old, [b, _]| if ty.rank(b) < ty.rank(old) { b } else { old },
        "max" => |ty, old, [b, _]| if ty.rank(b) > ty.rank(old) { b } else { old },
        "and" => |_, old, [b, _]| old & b,
        "or" => |_, old, [b, _]| old | b,
        "xor" => |_, old, [b, _]| old ^ b,
        "exch" => |_, _, [b, _]| b,
        "inc" => |ty, old, [b, _]| if old >= ty.extend(b) { 0 } else { old + 1 },
        _ => return None,
    })
}

pub fn atomic(it: &mut Decoder) -> Decoded {
    let (space, ty) = (space(it), it.next_type()?);
    it.any_of(&["relaxed", "acquire", "release", "acq_rel"]);
    it.any_of(SCOPES);
    let result = if it.name == "atom" { it.destination()? } else { SINK };
    let (address, mut operands) = (it.address()?, [it.source()?, SINK]);
    let combine: Combine = match ty {
        Type::F32 if it.flag("add") => |_, old, [b, _]| from_single(single(old) + single(b)),
        _ if ty.is_float() => return it.unknown(),
        _ if it.flag("cas") => {
            operands[1] = it.source()?;
            |ty, old, [expected, new]| if ty.rank(old) == ty.rank(expected) { new } else { old }
        }
        _ => it.modifier(combination).map_or_else(|| it.unknown(), Ok)?,
    };
    let combine = move |old, operands| combine(ty, old, operands);
    with_size!(ty.bytes(), [4, 8], exchange(space, result, address, operands, combine))
}

fn exchange<const N: usize>(
    space: Space,
    result: Slot,
    at: Address,
    operands: [Slot; 2],
    combine: impl Fn(u64, [u64; 2]) -> u64 + Send + 'static,
) -> Action {
    each(move |warp, block, active| {
        block.count((space, Access::Write, N), warp.addresses(at), active);
        for_lanes(active, |lane| {
            let address = warp.address(at, lane);
            let operands = operands.map(|slot| warp.registers[slot][lane]);
            block.update::<N>(space, address, warp.first_thread + lane, Writing::Atomic, |old| {
                warp.registers[result][lane] = to_bits(old) as u64;
                to_bytes(combine(to_bits(old) as u64, operands).into())
            })
        })
    })
}

pub fn copy(it: &mut Decoder) -> Decoded {
    it.require(&["async"])?;
    match it.any_of(&["bulk", "mbarrier"]) {
        Some("bulk") => return hopper::prefetch_bulk(it),
        Some(_) => return hopper::mbarrier(it),
        None => {}
    }
    let newest = match it.one_of(&["ca", "cg", "commit_group", "wait_group", "wait_all"])? {
        "commit_group" => {
            return Ok(each(|warp, _, active| {
                lanes_of(active).for_each(|lane| warp.copies[lane].groups_committed += 1);
                Ok(())
            }));
        }
        "wait_group" => Some(it.number()?),
        "wait_all" => None,
        caching => {
            it.one_of(&["shared", "shared::cta"])?;
            it.require(&["global"])?;
            it.any_of(PREFETCH);
            let (to, from, size) = (it.address()?, it.address()?, it.number()?);
            if caching == "cg" && size != 16 {
                fault!("`.cg` copies 16 bytes, not {size}");
            }
            let filled = match it.operands {
                [] => it.slots.preset(Preset::Number(size)),
                [Operand::Register(register)] if it.slots.is_predicate(*register) => {
                    fault!("unknown form of `cp`")
                }
                _ => it.source()?,
            };
            return with_size!(size, [4, 8, 16], start_copy(to, from, filled));
        }
    };
    Ok(each(move |warp, block, active| {
        warp.land_copies(block.shared, active, newest);
        Ok(())
    }))
}

/// `filled` is how many bytes come from the source. Zeros make up the rest.
fn start_copy<const N: usize>(to: Address, from: Address, filled: Slot) -> Action {
    each(move |warp, block, active| {
        let with_size = |size: usize| {
            let sizes = &warp.registers[filled];
            active
                & (0..32)
                    .fold(0, |lanes, lane| lanes | Mask::from(sizes[lane] as u32 as usize == size) << lane)
        };
        let (reading, whole) = (active & !with_size(0), with_size(N));
        if let Some(census) = &mut block.census {
            census.count((Space::Global, Access::Read, N), warp.addresses(from), reading);
            census.count((Space::Shared, Access::Write, N), warp.addresses(to), active);
        }
        let mut loaded = [[0; N]; 32];
        block.load_lanes(
            (Space::Global, false),
            warp.addresses(from),
            (warp.first_thread, whole),
            &mut loaded,
        )?;
        for_lanes(reading & !whole, |lane| {
            let (from, filled) = (warp.address(from, lane), warp.registers[filled][lane] as u32 as usize);
            if filled > N {
                fault!("the source size {filled} is more than the {N} bytes copied");
            }
            loaded[lane] = [0; N];
            aligned(from, N).and_then(|()| block.memory.read(from, &mut loaded[lane][..filled]))
        })?;
        for_lanes(active, |lane| {
            let (to, thread) = (warp.address(to, lane), warp.first_thread + lane);
            let bytes = if reading >> lane & 1 == 1 { &loaded[lane] } else { &[0; N] };
            aligned(to, N)?;
            let place = block.shared.write(to as u32, thread, Writing::Asynchronous, |_| *bytes)?;
            let copies = &mut warp.copies[lane];
            copies.in_flight.push_back((copies.groups_committed, place));
            Ok(())
        })
    })
}

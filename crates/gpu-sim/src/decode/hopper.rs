//! What sm_90 adds for overlapping work: `mbarrier`s, proxy fences and programmatic dependent launch.

use super::{Decoded, Decoder, SINK, boxed, each, for_lanes};
use crate::error::fault;
use crate::machine::{Action, Address, Slot, Space, Writing, aligned};

pub fn grid_dependency(it: &mut Decoder) -> Decoded {
    it.require_sm_90()?;
    Ok(match it.one_of(&["wait", "launch_dependents"])? {
        "wait" => each(|warp, block, active| {
            warp.waited |= active;
            (block.waited, block.has_waited) = (warp.waited, true);
            Ok(())
        }),
        // The next kernel is taken to start at once in any case.
        _ => each(|_, _, _| Ok(())),
    })
}

pub fn fence_proxy(it: &mut Decoder) -> Decoded {
    it.require_sm_90()?;
    it.require(&["proxy", "async"])?;
    it.flag("shared::cta");
    Ok(each(|warp, block, _| {
        block.shared.fence_proxy(warp.first_thread / 32);
        Ok(())
    }))
}

/// `setmaxnreg` does nothing, since the simulator does not count registers.
pub fn set_registers(it: &mut Decoder) -> Decoded {
    it.require_sm_90a()?;
    it.one_of(&["inc", "dec"])?;
    it.require(&["sync", "aligned", "u32"])?;
    it.number()?;
    Ok(each(|_, _, _| Ok(())))
}

/// `cp.async.bulk.prefetch`, which changes no result but has to stay within an allocation.
pub fn prefetch_bulk(it: &mut Decoder) -> Decoded {
    it.require_sm_90()?;
    it.require(&["prefetch", "L2", "global"])?;
    let (at, size) = (it.address()?, it.source()?);
    Ok(each(move |warp, block, active| {
        for_lanes(active, |lane| {
            let (address, size) = (warp.address(at, lane), warp.registers[size][lane] as u32);
            aligned(address | u64::from(size), 16)?;
            block.memory.stored(address, size as usize).map(drop)
        })
    }))
}

/// Also `cp.async.mbarrier.arrive`. Each operation reads the barrier's word, so that it races with an `init`.
pub fn mbarrier(it: &mut Decoder) -> Decoded {
    it.one_of(&["shared", "shared::cta"])?;
    it.require(&["b64"])?;
    let operation = it.one_of(&["init", "arrive", "try_wait"])?;
    let after_copies = it.name == "cp";
    if after_copies {
        it.require(&["noinc"])?;
    }
    let result = if operation == "init" || after_copies { SINK } else { it.destination()? };
    let at = it.address()?;
    match operation {
        "init" => Ok(init(at, it.source()?)),
        "arrive" if result != SINK => fault!("the state that an arrival returns is not modelled"),
        "arrive" => Ok(arrive(at, after_copies)),
        _ => try_wait(it, result, at),
    }
}

fn init(at: Address, arrivals: Slot) -> Action {
    each(move |warp, block, active| {
        for_lanes(active, |lane| {
            let (address, arrivals) = (warp.address(at, lane), warp.registers[arrivals][lane] as u32);
            if arrivals == 0 {
                fault!("an mbarrier needs at least one arrival");
            }
            block.update(Space::Shared, address, warp.first_thread + lane, Writing::Plain, |_| [0; 8])?;
            block.shared.ordering.init(address as u32, arrivals.into());
            Ok(())
        })
    })
}

fn arrive(at: Address, after_copies: bool) -> Action {
    each(move |warp, block, active| {
        if after_copies {
            warp.land_copies(block.shared, active, None);
        }
        for_lanes(active, |lane| {
            let address = warp.address(at, lane);
            block.load(Space::Shared, address, warp.first_thread + lane, &mut [0; 8])?;
            block.shared.arrive(address as u32, warp.first_thread / 32)
        })
    })
}

fn try_wait(it: &mut Decoder, result: Slot, at: Address) -> Decoded {
    it.require_sm_90()?;
    it.require(&["parity"])?;
    let parity = it.source()?;
    // A limit on the time that it may sleep, which it never does here.
    if !it.operands.is_empty() {
        it.source()?;
    }
    Ok(Action::Poll(
        result,
        boxed(move |warp, block, active| {
            let mut known = None;
            for_lanes(active, |lane| {
                let asked @ (address, parity) = (warp.address(at, lane), warp.registers[parity][lane] & 1);
                let has_ended = match known {
                    Some((same, has_ended)) if same == asked => has_ended,
                    _ => {
                        block.load(Space::Shared, address, warp.first_thread + lane, &mut [0; 8])?;
                        block.shared.ordering.test(address as u32, warp.first_thread / 32, parity)?
                    }
                };
                (known, warp.registers[result][lane]) = (Some((asked, has_ended)), has_ended.into());
                Ok(())
            })
        }),
    ))
}

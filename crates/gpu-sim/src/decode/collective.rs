//! Barriers, and exchanges between the lanes of a warp.

use super::{Decoded, Decoder, SINK, boxed};
use crate::error::fault;
use crate::machine::{Action, Mask, Members, lanes_of, per_lane, uniform};

pub fn barrier(it: &mut Decoder) -> Decoded {
    if it.flag("warp") {
        it.require(&["sync"])?;
        let run = boxed(|warp, block, active| {
            block.shared.warp_barrier(lanes_of(active).map(|lane| warp.first_thread + lane));
            Ok(())
        });
        return Ok(Action::Together(Members::Named(it.source()?), run));
    }
    it.flag("cta");
    it.flag("aligned");
    it.require(&["sync"])?;
    if it.number()? != 0 {
        fault!("named barriers are not modelled");
    }
    Ok(Action::BlockBarrier)
}

pub fn shuffle(it: &mut Decoder) -> Decoded {
    it.require(&["sync", "b32"])?;
    let (result, in_range) = match it.destinations()?[..] {
        [result] => (result, SINK),
        [result, in_range] => (result, in_range),
        _ => return it.unknown(),
    };
    let (source, choice, bounds, members) = (it.source()?, it.source()?, it.source()?, it.source()?);
    let mode = it.one_of(&["up", "down", "bfly", "idx"])?.as_bytes()[0];
    let run = boxed(move |warp, _, active| {
        let [source, choice, bounds, members] =
            [source, choice, bounds, members].map(|slot| &warp.registers[slot]);
        // Nearly all shuffles are of a whole warp, and then every lane has another to read from.
        let is_whole = active == Mask::MAX
            && uniform(members).is_some_and(|mask| mask as Mask == Mask::MAX)
            && uniform(bounds).is_some_and(|bounds| bounds as u32 == 31);
        if is_whole && matches!(mode, b'b' | b'i') {
            let own = if mode == b'b' { 31 } else { 0 };
            warp.registers[result] = per_lane(|lane| source[(lane & own ^ choice[lane] as usize) % 32]);
            warp.registers[in_range] = [1; 32];
            return Ok(());
        }
        let (mut values, mut found) = ([0; 32], [0; 32]);
        for lane in 0..32 {
            let (own, choice, segment) =
                (lane as i64, choice[lane] as i64 & 31, bounds[lane] as i64 >> 8 & 31);
            let limit = own & segment | bounds[lane] as i64 & 31 & !segment;
            let other = match mode {
                b'u' => own - choice,
                b'd' => own + choice,
                b'b' => own ^ choice,
                _ => own & segment | choice & !segment,
            };
            let valid = if mode == b'u' { other >= limit } else { other <= limit };
            let other = if valid { other as usize % 32 } else { lane };
            // What a lane that takes no part would give is undefined, and only wrong if it is used.
            let takes_part = (active & members[lane] as Mask) >> other & 1 == 1;
            (values[lane], found[lane]) = (if takes_part { source[other] } else { u64::MAX }, valid.into());
        }
        warp.write(result, active, &values);
        warp.write(in_range, active, &found);
        Ok(())
    });
    Ok(Action::Together(Members::Named(members), run))
}

pub fn vote(it: &mut Decoder) -> Decoded {
    it.require(&["sync"])?;
    it.next_type()?;
    let verdict: fn(Mask, Mask) -> Mask = match it.one_of(&["all", "any", "ballot"])? {
        "all" => |ayes, voters| (ayes == voters).into(),
        "any" => |ayes, _| (ayes != 0).into(),
        _ => |ayes, _| ayes,
    };
    let (result, predicate, members) = (it.destination()?, it.predicate()?, it.source()?);
    let run = boxed(move |warp, _, active| {
        let (ayes, members) = (warp.truths(predicate), &warp.registers[members]);
        let voters = |lane: usize| members[lane] as Mask & active;
        let verdicts = per_lane(|lane| verdict(ayes & voters(lane), voters(lane)).into());
        warp.write(result, active, &verdicts);
        Ok(())
    });
    Ok(Action::Together(Members::Named(members), run))
}

pub fn reduce(it: &mut Decoder) -> Decoded {
    it.require(&["sync", "u32"])?;
    let join: fn(u32, u32) -> u32 = if it.one_of(&["min", "max"])? == "min" { u32::min } else { u32::max };
    let (result, source, members) = (it.destination()?, it.source()?, it.source()?);
    let run = boxed(move |warp, _, active| {
        let (source, members) = (&warp.registers[source], &warp.registers[members]);
        let results = per_lane(|lane| {
            let values = lanes_of(members[lane] as Mask & active).map(|other| source[other] as u32);
            values.reduce(join).unwrap_or_default().into()
        });
        warp.write(result, active, &results);
        Ok(())
    });
    Ok(Action::Together(Members::Named(members), run))
}

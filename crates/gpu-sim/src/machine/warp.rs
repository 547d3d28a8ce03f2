//! Runs one warp until it ends or has to wait. Of lanes that have diverged, those earliest in the code go first.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};

use super::{Action, Address, Block, InFlight, Lanes, Mask, Members, Operation, Shared, Slot, Trap};

/// A warp that branches this often in one block is taken to be stuck.
const MOST_BRANCHES: u32 = 1 << 24;
/// So is one whose polls fail this often in a row.
const MOST_POLLS: u32 = 1 << 17;

pub enum Stop {
    Ended,
    /// Holds the index of the barrier's operation.
    AtBarrier(usize),
    Polling,
}

/// Aligned so that no vector of the host straddles two cache lines.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Register(pub Lanes);

#[derive(Default)]
pub struct Registers(pub Vec<Register>);

impl Index<Slot> for Registers {
    type Output = Lanes;

    #[inline(always)]
    fn index(&self, slot: Slot) -> &Lanes {
        &self.0[slot].0
    }
}

impl IndexMut<Slot> for Registers {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut Lanes {
        &mut self.0[slot].0
    }
}

#[derive(Default)]
pub struct Warp {
    pub registers: Registers,
    pub first_thread: usize,
    /// The lanes that have not exited.
    alive: Mask,
    pub copies: [Copies; 32],
    /// Groups of lanes that can go on, each with the index of its next operation.
    ready: Vec<(usize, Mask)>,
    /// Groups that wait for other lanes to reach the same operation.
    parked: Vec<(usize, Mask)>,
    branches: u32,
    failed_polls: u32,
    /// The lanes that have run `griddepcontrol.wait`.
    pub waited: Mask,
    pub wgmma: InFlight,
}

/// One thread's asynchronous copies.
#[derive(Default)]
pub struct Copies {
    pub groups_committed: u64,
    /// Each copy's group and its place in shared memory.
    pub in_flight: VecDeque<(u64, Range<usize>)>,
}

/// The indices of a mask's lanes.
pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Like `array::from_fn`, but always inlined, without which the loop does not vectorise.
#[inline(always)]
pub fn per_lane<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; 32] {
    let mut values = [T::default(); 32];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

/// The register's value, if all lanes have the same.
#[inline(always)]
pub fn uniform(register: &Lanes) -> Option<u64> {
    (register.iter().fold(0, |differs, value| differs | value ^ register[0]) == 0).then_some(register[0])
}

impl Warp {
    pub fn start(&mut self, alive: Mask) {
        (self.alive, self.branches, self.failed_polls, self.waited) = (alive, 0, 0, 0);
        self.wgmma = InFlight::default();
        self.ready.push((0, alive));
    }

    #[inline(always)]
    pub fn write(&mut self, slot: Slot, active: Mask, values: &Lanes) {
        if active == Mask::MAX {
            self.registers[slot] = *values;
        } else {
            blend(&mut self.registers[slot], active, values);
        }
    }

    /// Where a memory operand points in one lane.
    #[inline(always)]
    pub fn address(&self, (base, offset): Address, lane: usize) -> u64 {
        self.registers[base][lane].wrapping_add(offset)
    }

    /// The bases of all lanes and their offset, as the census takes them.
    #[inline(always)]
    pub fn addresses(&self, (base, offset): Address) -> (&Lanes, u64) {
        (&self.registers[base], offset)
    }

    /// The lanes in which a predicate holds.
    #[inline]
    pub fn truths(&self, (slot, negated): (Slot, bool)) -> Mask {
        let register = &self.registers[slot];
        let set = (0..32).fold(0, |set, lane| set | (register[lane] as Mask & 1) << lane);
        if negated { !set } else { set }
    }

    /// Completes the lanes' asynchronous copies, except uncommitted ones and those of the `newest` committed groups.
    /// With `None` it completes all.
    pub fn land_copies(&mut self, shared: &mut Shared, lanes: Mask, newest: Option<u64>) {
        for lane in lanes_of(lanes) {
            let Copies { groups_committed, in_flight } = &mut self.copies[lane];
            let due = |copy: &mut (u64, _)| newest.is_none_or(|newest| copy.0 + newest < *groups_committed);
            while let Some((_, place)) = in_flight.pop_front_if(due) {
                shared.land(place, self.first_thread + lane);
            }
        }
    }

    /// An error has the index of the operation that traps.
    pub fn run(&mut self, code: &[Operation], block: &mut Block) -> Result<Stop, (usize, Trap)> {
        while let Some(mut at) = hindmost(&self.ready) {
            let mut lanes = remove(&mut self.ready, at);
            let mut others = hindmost(&self.ready).unwrap_or(usize::MAX);
            while at < others && lanes != 0 {
                let operation = &code[at];
                let active = operation.guard.map_or(lanes, |guard| lanes & self.truths(guard));
                let (here, trap) = (at, move |trap| (at, trap));
                at += 1;
                if active == 0 {
                    continue;
                }
                // By far the commonest, so it skips the jump table.
                if let Action::Each(run) = &operation.action {
                    run(self, block, active).map_err(trap)?;
                    continue;
                }
                if active != lanes {
                    self.ready.push((at, lanes & !active));
                    (lanes, others) = (active, at);
                }
                match &operation.action {
                    Action::Each(_) => {}
                    Action::Poll(result, run) => {
                        run(self, block, active).map_err(trap)?;
                        if self.truths((*result, true)) & active == 0 {
                            self.failed_polls = 0;
                            continue;
                        }
                        self.failed_polls += 1;
                        if self.failed_polls == MOST_POLLS {
                            return Err(trap(Trap::of(
                                lanes,
                                "deadlock: the mbarrier's phase does not end".into(),
                            )));
                        }
                        self.ready.push((at, lanes));
                        return Ok(Stop::Polling);
                    }
                    Action::Branch(target) => {
                        (at, self.branches) = (*target, self.branches + 1);
                        if self.branches == MOST_BRANCHES {
                            return Err(trap(Trap::of(lanes, "deadlock: the loop does not end".into())));
                        }
                    }
                    Action::Exit => {
                        self.alive &= !std::mem::take(&mut lanes);
                        self.ready.append(&mut self.parked);
                    }
                    Action::Together(members, run) => {
                        lanes = self.gather(here, lanes, *members).map_err(trap)?;
                        if lanes != 0 {
                            run(self, block, lanes).map_err(trap)?;
                        }
                    }
                    Action::BlockBarrier => {
                        if self.gather(here, std::mem::take(&mut lanes), Members::Alive).map_err(trap)? != 0 {
                            self.ready.push((at, self.alive));
                            return Ok(Stop::AtBarrier(here));
                        }
                    }
                }
            }
            if lanes != 0 {
                self.ready.push((at, lanes));
            }
        }
        let Some(&(at, lanes)) = self.parked.first() else { return Ok(Stop::Ended) };
        let cause = format!("deadlock: lanes {lanes:#010x} wait here for lanes that wait elsewhere");
        Err((at, Trap::of(lanes, cause)))
    }

    /// The lanes that can do an operation together, or none if those that have arrived must wait for more.
    fn gather(&mut self, at: usize, arriving: Mask, members: Members) -> Result<Mask, Trap> {
        let arrived = if self.parked.is_empty() { arriving } else { arriving | remove(&mut self.parked, at) };
        let needed = match members {
            Members::Alive => self.alive,
            Members::All if self.alive == Mask::MAX => Mask::MAX,
            Members::All => {
                return Err(Trap::of(
                    arrived,
                    format!("needs a whole warp, but only lanes {:#010x} run", self.alive),
                ));
            }
            Members::Named(slot)
                if uniform(&self.registers[slot]).is_some_and(|mask| mask as Mask == Mask::MAX) =>
            {
                self.alive
            }
            Members::Named(slot) => {
                let masks = &self.registers[slot];
                if let Some(lane) = lanes_of(arrived).find(|&lane| masks[lane] >> lane & 1 == 0) {
                    return Err(Trap { lane, cause: "the lane is not in its own member mask".into() });
                }
                lanes_of(arrived).fold(0, |needed, lane| needed | masks[lane] as Mask) & self.alive
            }
        };
        if needed & !arrived == 0 {
            return Ok(arrived);
        }
        self.parked.push((at, arrived));
        Ok(0)
    }
}

/// Kept apart, since inlined it makes the compiler take whole registers apart too.
#[inline(never)]
fn blend(register: &mut Lanes, active: Mask, values: &Lanes) {
    for lane in 0..32 {
        let taken = (u64::from(active) >> lane & 1).wrapping_neg();
        register[lane] = values[lane] & taken | register[lane] & !taken;
    }
}

fn hindmost(groups: &[(usize, Mask)]) -> Option<usize> {
    groups.iter().map(|group| group.0).min()
}

/// Removes and merges the groups that are at one operation.
fn remove(groups: &mut Vec<(usize, Mask)>, at: usize) -> Mask {
    groups.extract_if(.., |group| group.0 == at).fold(0, |lanes, group| lanes | group.1)
}

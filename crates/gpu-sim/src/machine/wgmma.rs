//! A warp's share of its warpgroup's asynchronous GEMMs. Each is computed when it starts, but until its wait the
//! registers hold only tickets for the results, and the rows that it reads count as in use.

use super::warp::Registers;
use super::{Lanes, Shared, Slot};

/// Marks a register as holding a ticket. It lies above the register's 32 bits, where only `mov` keeps it.
const TICKET: u64 = 0x7ac3_e5d1 << 32;

/// One accumulator register's numbers.
pub type Sums = [f32; 32];

#[derive(Default)]
pub struct InFlight {
    groups_committed: u64,
    /// Each result with its group. A ticket is an index, counted from `first_ticket`.
    results: Vec<(u64, Sums)>,
    first_ticket: u32,
    /// The rows of shared memory that each group reads.
    rows: Vec<(u64, usize)>,
    /// The slots that other instructions have written since the last `wgmma.fence`, or `None` before the first.
    unfenced: Option<Vec<bool>>,
}

impl InFlight {
    pub fn is_ticket(register: &Lanes) -> bool {
        register[0] >> 32 == TICKET >> 32
    }

    pub fn fence(&mut self, slots: usize) {
        self.unfenced = Some(vec![false; slots]);
    }

    pub fn is_fenced(&self, slot: Slot) -> bool {
        self.unfenced.as_ref().is_some_and(|unfenced| !unfenced[slot])
    }

    pub fn note_write(&mut self, slot: Slot, needs_fence: bool) {
        if let Some(unfenced) = &mut self.unfenced {
            unfenced[slot] = needs_fence;
        }
    }

    /// What a further `wgmma` adds to.
    pub fn addend(&self, register: &Lanes) -> Sums {
        let pending = self.results.get((register[0] as u32).wrapping_sub(self.first_ticket) as usize);
        match pending.filter(|_| Self::is_ticket(register)) {
            Some((_, sums)) => *sums,
            None => register.map(|bits| f32::from_bits(bits as u32)),
        }
    }

    pub fn start(&mut self, sums: Sums) -> Lanes {
        self.results.push((self.groups_committed, sums));
        [TICKET | u64::from(self.first_ticket.wrapping_add(self.results.len() as u32 - 1)); 32]
    }

    pub fn hold_rows(&mut self, rows: impl Iterator<Item = usize>) {
        self.rows.extend(rows.map(|row| (self.groups_committed, row)));
    }

    pub fn commit(&mut self) {
        self.groups_committed += 1;
    }

    /// Ends all groups but the `newest` committed ones.
    pub fn wait(&mut self, newest: u64, registers: &mut Registers, shared: &mut Shared, warp: usize) {
        let is_due = |group: u64| group + newest < self.groups_committed;
        let due = self.results.partition_point(|&(group, _)| is_due(group));
        for register in registers
            .0
            .iter_mut()
            .map(|register| &mut register.0)
            .filter(|register| Self::is_ticket(register))
        {
            let index = (register[0] as u32).wrapping_sub(self.first_ticket) as usize;
            if let Some((_, sums)) = self.results[..due].get(index) {
                *register = sums.map(|sum| sum.to_bits().into());
            }
        }
        self.results.drain(..due);
        self.first_ticket = self.first_ticket.wrapping_add(due as u32);
        let ended = self.rows.partition_point(|&(group, _)| is_due(group));
        let (ended_rows, held_rows) = self.rows.split_at(ended);
        shared.end_async_reads(
            warp,
            ended_rows.iter().map(|read| read.1),
            held_rows.iter().map(|read| read.1),
        );
        self.rows.drain(..ended);
    }
}

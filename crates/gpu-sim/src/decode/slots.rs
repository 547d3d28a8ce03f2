//! Gives registers, constants and variables their places.

use std::collections::HashMap;
use std::ops::Range;

use crate::error::fault;
use crate::machine::{Preset, Shared, Slot};
use crate::ptx::{Entry, Operand, Variable};

pub struct Slots<'a> {
    entry: &'a Entry<'a>,
    pub of_register: Vec<Slot>,
    pub count: usize,
    pub presets: HashMap<Preset, Slot>,
    /// The address and size of each shared variable that the kernel uses.
    pub shared: Vec<(u32, usize)>,
    /// The names of those variables. All dynamic arrays are one variable, whose name is empty.
    shared_names: Vec<&'a str>,
}

/// The slot that takes the results which nothing reads.
pub const SINK: Slot = 0;

impl<'a> Slots<'a> {
    /// Compilers name thousands of registers, which would not fit the host's caches, so short-lived ones share.
    pub fn assign(entry: &'a Entry<'a>) -> Self {
        let mut lives = lives(entry);
        lives.sort_by_key(|(_, life)| life.start);
        let (mut of_register, mut count) = (vec![SINK; entry.registers], 1);
        let (mut freed_at, mut free) = (vec![Vec::new(); entry.instructions.len() + 1], Vec::new());
        let mut now = 0;
        for (register, life) in lives {
            freed_at[now..=life.start].iter_mut().for_each(|freed| free.append(freed));
            now = life.start;
            of_register[register] = free.pop().unwrap_or(count);
            count = count.max(of_register[register] + 1);
            freed_at[life.end].push(of_register[register]);
        }
        Self {
            entry,
            of_register,
            count,
            presets: HashMap::new(),
            shared: Vec::new(),
            shared_names: Vec::new(),
        }
    }

    pub fn source(&mut self, operand: &Operand) -> Result<Slot, String> {
        let preset = match *operand {
            Operand::Register(register) => return Ok(self.of_register[register]),
            Operand::Number(number) => Preset::Number(number),
            Operand::Name(name) => match special(name) {
                Some(preset) => preset,
                None => Preset::Number(self.address_of(name)?),
            },
            _ => fault!("unknown form of operand"),
        };
        Ok(self.preset(preset))
    }

    pub fn preset(&mut self, preset: Preset) -> Slot {
        *self.presets.entry(preset).or_insert_with(|| {
            self.count += 1;
            self.count - 1
        })
    }

    pub fn destination(&self, operand: &Operand) -> Result<Slot, String> {
        match *operand {
            Operand::Register(register) => Ok(self.of_register[register]),
            Operand::Name("_") => Ok(SINK),
            _ => fault!("the destination is not a declared register"),
        }
    }

    pub fn predicate(&mut self, operand: &Operand) -> Result<(Slot, bool), String> {
        match *operand {
            Operand::Negated(register) => Ok((self.of_register[register], true)),
            _ => Ok((self.source(operand)?, false)),
        }
    }

    pub fn is_predicate(&self, register: usize) -> bool {
        self.entry.predicates.iter().any(|declared| declared.contains(&register))
    }

    /// A variable's address in its own space.
    fn address_of(&mut self, name: &str) -> Result<u64, String> {
        for variables in [&self.entry.parameters, &self.entry.local] {
            if let Some(index) = variables.iter().position(|variable| variable.name == name) {
                return Ok(pack(variables)[index].start as u64);
            }
        }
        let Some(variable) = self.entry.shared.iter().rfind(|variable| variable.name == name) else {
            fault!("unknown name `{name}`")
        };
        let name = if variable.size == 0 { "" } else { &variable.name };
        let index = self.shared_names.iter().position(|&known| known == name).unwrap_or_else(|| {
            self.shared.push((Shared::address(self.shared.len(), variable.alignment), variable.size));
            self.shared_names.push(name);
            self.shared.len() - 1
        });
        Ok(self.shared[index].0.into())
    }
}

/// Lays variables out one after another.
pub fn pack(variables: &[Variable]) -> Vec<Range<usize>> {
    let place = |end: &mut usize, variable: &Variable| {
        let start = end.next_multiple_of(variable.alignment);
        *end = start + variable.size;
        Some(start..*end)
    };
    variables.iter().scan(0, place).collect()
}

fn special(name: &str) -> Option<Preset> {
    if name == "%laneid" {
        return Some(Preset::Lane);
    }
    let (name, axis) = name.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    match name {
        "%tid" => Some(Preset::Thread(axis)),
        "%ntid" => Some(Preset::BlockSize(axis)),
        "%ctaid" => Some(Preset::Block(axis)),
        "%nctaid" => Some(Preset::GridSize(axis)),
        _ => None,
    }
}

/// Each register that is used, with the instructions through which it must keep its slot. That is from its first
/// mention to its last if the first always sets it and no branch enters in between, and otherwise all of them.
fn lives(entry: &Entry) -> Vec<(usize, Range<usize>)> {
    let mut mentions: Vec<Option<(Range<usize>, bool)>> = vec![None; entry.registers];
    let mut branches = Vec::new();
    for (at, instruction) in entry.instructions.iter().enumerate() {
        let guard = instruction.guard.iter().map(|guard| (1, guard));
        // Backwards, so that a register which is both read and written counts as read first.
        for (index, operand) in instruction.operands.iter().enumerate().rev().chain(guard) {
            // `wgmma` also reads its results.
            let sets = index == 0
                && instruction.guard.is_none()
                && !matches!(operand, Operand::Address(..))
                && !instruction.opcode.starts_with("wgmma");
            operand.each_register(&mut |register| {
                mentions[register].get_or_insert((at..at, sets)).0.end = at + 1
            });
        }
        if let [Operand::Label(target)] = instruction.operands[..] {
            branches.push((target, at));
        }
    }
    branches.sort_unstable();
    let life = |(span, set_first): (Range<usize>, bool)| {
        let later = &branches[branches.partition_point(|&(target, _)| target <= span.start)..];
        let entered =
            later.iter().take_while(|(target, _)| *target < span.end).any(|(_, from)| !span.contains(from));
        if set_first && !entered { span } else { 0..entry.instructions.len() }
    };
    mentions.into_iter().enumerate().filter_map(|(register, span)| Some((register, life(span?)))).collect()
}

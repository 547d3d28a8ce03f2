//! Turns instructions into closures. A modifier or an operand that no decoder takes is a fault, never ignored.

mod access;
mod bits;
mod collective;
mod compare;
mod convert;
mod float;
mod hopper;
mod integer;
mod matrix;
mod slots;
mod wgmma;

use slots::{SINK, Slots, pack};

use crate::error::fault;
use crate::machine::{
    Action, Address, Block, Kernel, Mask, Operation, Run, Slot, Trap, Warp, lanes_of, per_lane,
};
use crate::ptx::{Instruction, Module, Operand, Type};

type Decoded<T = Action> = Result<T, String>;

pub fn kernel(module: &Module, name: &str) -> Decoded<Kernel> {
    let entry = module.entry(name)?;
    let mut slots = Slots::assign(&entry);
    let has_wgmma = entry.instructions.iter().any(|instruction| instruction.opcode.starts_with("wgmma"));
    let code = entry.instructions.iter().map(|instruction| {
        operation(module, has_wgmma, instruction, &mut slots).map_err(|cause| {
            format!("PTX line {} `{}`: {cause}", instruction.line, module.line(instruction.line))
        })
    });
    Ok(Kernel {
        code: code.collect::<Decoded<_>>()?,
        slots: slots.count,
        presets: slots.presets.into_iter().map(|(preset, slot)| (slot, preset)).collect(),
        parameters: pack(&entry.parameters),
        shared: slots.shared,
        local_per_thread: pack(&entry.local).last().map_or(0, |last| last.end),
        most_threads: entry.most_threads,
        required_block: entry.required_block,
        warps: Vec::new(),
    })
}

fn operation<'a>(
    module: &Module,
    has_wgmma: bool,
    instruction: &'a Instruction,
    slots: &mut Slots<'a>,
) -> Decoded<Operation> {
    let mut modifiers: Vec<&str> = instruction.opcode.split('.').collect();
    let name = modifiers.remove(0);
    let on_floats = modifiers.last().and_then(|last| Type::named(last)).is_some_and(Type::is_float);
    let guard = instruction.guard.as_ref().map(|guard| slots.predicate(guard)).transpose()?;
    let (target, is_specific) = (module.target, module.is_specific);
    let it = &mut Decoder { target, is_specific, name, modifiers, operands: &instruction.operands, slots };
    let action = match name {
        "bra" => {
            it.flag("uni");
            match it.operand()? {
                Operand::Label(target) => Action::Branch(*target),
                Operand::Name(label) => fault!("unknown label `{label}`"),
                _ => fault!("the target is not a label"),
            }
        }
        "ret" | "exit" => Action::Exit,
        "trap" => each(|_, _, active| Err(Trap::of(active, "the kernel trapped".into()))),
        "mov" => bits::mov(it)?,
        "selp" => compare::select(it)?,
        "setp" => compare::set_predicate(it)?,
        "cvt" => convert::convert(it)?,
        "cvta" => access::convert_address(it)?,
        "ld" => access::load(it)?,
        "st" => access::store(it)?,
        "atom" | "red" => access::atomic(it)?,
        "cp" => access::copy(it)?,
        "prefetch" => access::prefetch(it)?,
        "griddepcontrol" => hopper::grid_dependency(it)?,
        "mbarrier" => hopper::mbarrier(it)?,
        "setmaxnreg" => hopper::set_registers(it)?,
        "wgmma" => wgmma::instruction(it)?,
        "fence" if it.modifiers.contains(&"proxy") => hopper::fence_proxy(it)?,
        "membar" | "fence" => access::fence(it),
        "bar" | "barrier" => collective::barrier(it)?,
        "shfl" => collective::shuffle(it)?,
        "vote" => collective::vote(it)?,
        "redux" => collective::reduce(it)?,
        "ldmatrix" => matrix::load(it)?,
        "mma" => matrix::multiply(it)?,
        "and" | "or" | "xor" | "not" | "shl" | "shr" | "shf" | "popc" | "clz" | "brev" | "bfind" | "bfe"
        | "bfi" | "prmt" | "lop3" => bits::manipulate(it)?,
        _ if on_floats => float::arithmetic(it)?,
        _ => integer::arithmetic(it)?,
    };
    let action = if has_wgmma && name != "wgmma" {
        let (results, sources) = results_and_sources(instruction, it.slots);
        wgmma::guarded(action, name == "mov", results, sources)
    } else {
        action
    };
    match (it.modifiers.first(), it.operands) {
        (None, []) => Ok(Operation { line: instruction.line, guard, action }),
        (None, _) => fault!("too many operands"),
        _ => it.unknown(),
    }
}

/// The slots that an instruction writes, and those that it reads.
fn results_and_sources(instruction: &Instruction, slots: &Slots) -> (Vec<Slot>, Vec<Slot>) {
    let (mut results, mut sources) = (Vec::new(), Vec::new());
    for (index, operand) in instruction.operands.iter().enumerate() {
        let is_result = index == 0 && !matches!(operand, Operand::Address(..));
        let list = if is_result { &mut results } else { &mut sources };
        operand.each_register(&mut |register| list.push(slots.of_register[register]));
    }
    (results, sources)
}

/// What is left to decode of one instruction.
struct Decoder<'a, 'b> {
    /// The module's `.target`.
    target: u32,
    is_specific: bool,
    name: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    slots: &'b mut Slots<'a>,
}

impl<'a> Decoder<'a, '_> {
    fn unknown<T>(&self) -> Decoded<T> {
        match self.modifiers[..] {
            [] => fault!("unknown form of `{}`", self.name),
            _ => fault!("unknown modifier `.{}`", self.modifiers.join(".")),
        }
    }

    /// A card refuses a module whose target is above its own, so the target is all that needs checking.
    fn require_fp8(&self) -> Decoded<()> {
        if self.target < 89 { fault!("FP8 needs `.target sm_89`, not sm_{}", self.target) } else { Ok(()) }
    }

    fn require_sm_90(&self) -> Decoded<()> {
        if self.target < 90 { fault!("it needs `.target sm_90`, not sm_{}", self.target) } else { Ok(()) }
    }

    fn require_sm_90a(&self) -> Decoded<()> {
        if (self.target, self.is_specific) == (90, true) {
            Ok(())
        } else {
            fault!("it needs `.target sm_90a`")
        }
    }

    /// Takes the first modifier that means something to `meaning`.
    fn modifier<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let found = self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, meaning(name)?)));
        let (index, value) = found?;
        self.modifiers.remove(index);
        Some(value)
    }

    fn any_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    fn one_of(&mut self, names: &[&str]) -> Decoded<&'a str> {
        self.any_of(names).map_or_else(|| self.unknown(), Ok)
    }

    fn flag(&mut self, name: &str) -> bool {
        self.any_of(&[name]).is_some()
    }

    fn require(&mut self, names: &[&str]) -> Decoded<()> {
        let missing = names.iter().filter(|name| !self.flag(name)).count();
        if missing == 0 { Ok(()) } else { self.unknown() }
    }

    fn next_type(&mut self) -> Decoded<Type> {
        self.modifier(Type::named).map_or_else(|| self.unknown(), Ok)
    }

    fn operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "too few operands".into())
    }

    /// The items of a list, or a lone operand.
    fn list(&mut self) -> Decoded<&'a [Operand<'a>]> {
        Ok(match self.operand()? {
            Operand::List(items) => items,
            lone => std::slice::from_ref(lone),
        })
    }

    fn source(&mut self) -> Decoded<Slot> {
        let [slot] = exactly(self.sources()?)?;
        Ok(slot)
    }

    fn sources(&mut self) -> Decoded<Vec<Slot>> {
        self.list()?.iter().map(|item| self.slots.source(item)).collect()
    }

    fn destination(&mut self) -> Decoded<Slot> {
        let [slot] = exactly(self.destinations()?)?;
        Ok(slot)
    }

    fn destinations(&mut self) -> Decoded<Vec<Slot>> {
        self.list()?.iter().map(|item| self.slots.destination(item)).collect()
    }

    fn predicate(&mut self) -> Decoded<(Slot, bool)> {
        self.operand().and_then(|operand| self.slots.predicate(operand))
    }

    fn number(&mut self) -> Decoded<u64> {
        let &Operand::Number(number) = self.operand()? else { fault!("expected a number") };
        Ok(number)
    }

    fn address(&mut self) -> Decoded<Address> {
        let Operand::Address(base, offset) = self.operand()? else { fault!("expected an address") };
        Ok((self.slots.source(base)?, *offset))
    }

    /// Decodes a destination and `N` sources, of which each lane computes a function.
    fn compute<const N: usize>(&mut self, function: impl Fn([u64; N]) -> u64 + Send + 'static) -> Decoded {
        let (result, mut sources) = (self.destination()?, [SINK; N]);
        for source in &mut sources {
            *source = self.source()?;
        }
        Ok(lanewise(result, sources, function))
    }
}

fn exactly<const N: usize>(slots: Vec<Slot>) -> Decoded<[Slot; N]> {
    slots.try_into().map_err(|slots: Vec<Slot>| format!("expected {N} registers but found {}", slots.len()))
}

fn boxed(run: impl Fn(&mut Warp, &mut Block, Mask) -> Result<(), Trap> + Send + 'static) -> Run {
    Box::new(run)
}

fn each(run: impl Fn(&mut Warp, &mut Block, Mask) -> Result<(), Trap> + Send + 'static) -> Action {
    Action::Each(boxed(run))
}

/// Idle lanes compute too, which lets the loop vectorise, so `function` must accept any bits.
fn lanewise<const N: usize>(
    result: Slot,
    sources: [Slot; N],
    function: impl Fn([u64; N]) -> u64 + Send + 'static,
) -> Action {
    each(move |warp, _, active| {
        let inputs = sources.map(|slot| &warp.registers[slot]);
        let values = per_lane(|lane| function(std::array::from_fn(|index| inputs[index][lane])));
        warp.write(result, active, &values);
        Ok(())
    })
}

/// Does something for each active lane, and blames that lane if it fails.
#[inline(always)]
fn for_lanes(active: Mask, mut access: impl FnMut(usize) -> Result<(), String>) -> Result<(), Trap> {
    for lane in lanes_of(active) {
        access(lane).map_err(|cause| Trap { lane, cause })?;
    }
    Ok(())
}

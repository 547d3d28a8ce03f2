//! Parses one kernel into declarations and instructions, without asking what the instructions mean.

use std::collections::HashMap;
use std::ops::Range;

use super::Variable;
use super::lexer::Lexer;
use crate::error::fault;

#[derive(Default)]
pub struct Entry<'a> {
    pub parameters: Vec<Variable>,
    pub shared: Vec<Variable>,
    pub local: Vec<Variable>,
    /// From `.maxntid`.
    pub most_threads: Option<u32>,
    /// From `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    pub registers: usize,
    /// Which of the registers are predicates.
    pub predicates: Vec<Range<usize>>,
    pub instructions: Vec<Instruction<'a>>,
}

pub struct Instruction<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    /// The instruction's name with its modifiers.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Register(usize),
    Negated(usize),
    Number(u64),
    /// The index of the instruction that follows the label.
    Label(usize),
    /// A variable, a special register or the sink `_`.
    Name(&'a str),
    /// `{a, b}`, or the pair of results `a|b`.
    List(Vec<Operand<'a>>),
    Address(Box<Operand<'a>>, u64),
}

impl Operand<'_> {
    pub fn each_register(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Self::Register(register) | Self::Negated(register) => visit(*register),
            Self::List(items) => items.iter().for_each(|item| item.each_register(visit)),
            Self::Address(base, _) => base.each_register(visit),
            Self::Number(_) | Self::Label(_) | Self::Name(_) => {}
        }
    }
}

/// Registers that one pair of braces declares: `name`, or `name<count>`.
struct Declared<'a> {
    depth: usize,
    name: &'a str,
    count: Option<usize>,
    first: usize,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    entry: Entry<'a>,
    visible: Vec<Declared<'a>>,
    depth: usize,
}

impl<'a> Entry<'a> {
    pub(super) fn parse(lexer: Lexer<'a>, shared: Vec<Variable>) -> Result<Self, String> {
        let mut parser =
            Parser { lexer, entry: Self { shared, ..Self::default() }, visible: Vec::new(), depth: 1 };
        let parsed = parser.header().and_then(|()| parser.body());
        parsed.map_err(|cause| format!("PTX line {}: {cause}", parser.lexer.line))?;
        Ok(parser.entry)
    }
}

impl<'a> Parser<'a> {
    fn header(&mut self) -> Result<(), String> {
        self.lexer.expect("(")?;
        while self.lexer.accept(".param") {
            self.entry.parameters.push(Variable::parse(&mut self.lexer)?);
            self.lexer.accept(",");
        }
        self.lexer.expect(")")?;
        loop {
            match self.lexer.take()? {
                "{" => return Ok(()),
                ".maxntid" => self.entry.most_threads = Some(self.extents()?.iter().product()),
                ".reqntid" => self.entry.required_block = Some(self.extents()?),
                ".minnctapersm" | ".maxnreg" => drop(self.lexer.number()?),
                other => fault!("unknown directive `{other}`"),
            }
        }
    }

    fn extents(&mut self) -> Result<[u32; 3], String> {
        let mut extents = [self.lexer.number()? as u32, 1, 1];
        for extent in &mut extents[1..] {
            if self.lexer.accept(",") {
                *extent = self.lexer.number()? as u32;
            }
        }
        Ok(extents)
    }

    fn body(&mut self) -> Result<(), String> {
        // For each pair of braces that is open: its first instruction, and its labels.
        let mut scopes = vec![(0, HashMap::new())];
        while self.depth > 0 {
            match self.lexer.take()? {
                ";" => {}
                "{" => {
                    self.depth += 1;
                    scopes.push((self.entry.instructions.len(), HashMap::new()));
                }
                "}" => {
                    let (first, labels) = scopes.pop().unwrap_or_default();
                    for instruction in &mut self.entry.instructions[first..] {
                        if let [Operand::Name(name)] = instruction.operands[..]
                            && let Some(&target) = labels.get(name)
                        {
                            instruction.operands[0] = Operand::Label(target);
                        }
                    }
                    self.depth -= 1;
                    self.visible.retain(|declared| declared.depth <= self.depth);
                }
                ".pragma" => self.lexer.skip_declaration()?,
                ".shared" => self.entry.shared.push(Variable::parse(&mut self.lexer)?),
                ".local" => self.entry.local.push(Variable::parse(&mut self.lexer)?),
                ".reg" => self.lexer.take().and_then(|ty| self.declare_registers(ty))?,
                word if word.starts_with(".reg.") => self.declare_registers(&word[".reg".len()..])?,
                word if word.starts_with('.') => fault!("unknown directive `{word}`"),
                "@" => {
                    let (guard, opcode) = (self.operand()?, self.lexer.take()?);
                    self.instruction(Some(guard), opcode)?;
                }
                label if self.lexer.accept(":") => {
                    if scopes[self.depth - 1].1.insert(label, self.entry.instructions.len()).is_some() {
                        fault!("the label `{label}` appears twice");
                    }
                }
                opcode => self.instruction(None, opcode)?,
            }
        }
        let end = Instruction { line: self.lexer.line, guard: None, opcode: "ret", operands: Vec::new() };
        self.entry.instructions.push(end);
        Ok(())
    }

    fn declare_registers(&mut self, ty: &str) -> Result<(), String> {
        loop {
            let (name, mut count) = (self.lexer.take()?, None);
            if self.lexer.accept("<") {
                count = Some(self.lexer.number()? as usize);
                self.lexer.expect(">")?;
            }
            let first = self.entry.registers;
            self.visible.push(Declared { depth: self.depth, name, count, first });
            self.entry.registers += count.unwrap_or(1);
            if ty == ".pred" {
                self.entry.predicates.push(first..self.entry.registers);
            }
            if !self.lexer.accept(",") {
                return self.lexer.expect(";");
            }
        }
    }

    fn register(&self, name: &str) -> Option<usize> {
        self.visible.iter().rev().find_map(|declared| {
            match (name.strip_prefix(declared.name)?, declared.count) {
                ("", None) => Some(declared.first),
                (index, count) => index
                    .parse()
                    .ok()
                    .filter(|&index| Some(index) < count)
                    .map(|index: usize| declared.first + index),
            }
        })
    }

    fn instruction(&mut self, guard: Option<Operand<'a>>, opcode: &'a str) -> Result<(), String> {
        let line = self.lexer.line;
        let operands = self.operands(";")?;
        self.entry.instructions.push(Instruction { line, guard, opcode, operands });
        Ok(())
    }

    fn operands(&mut self, end: &str) -> Result<Vec<Operand<'a>>, String> {
        let mut operands = Vec::new();
        while !self.lexer.accept(end) {
            if !operands.is_empty() {
                self.lexer.expect(",")?;
            }
            let first = self.operand()?;
            operands.push(if self.lexer.accept("|") {
                Operand::List(vec![first, self.operand()?])
            } else {
                first
            });
        }
        Ok(operands)
    }

    fn operand(&mut self) -> Result<Operand<'a>, String> {
        if self.lexer.peek().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
            return self.lexer.number().map(Operand::Number);
        }
        Ok(match self.lexer.take()? {
            "{" => Operand::List(self.operands("}")?),
            "[" => {
                let base = Box::new(self.operand()?);
                let offset = if self.lexer.accept("+") { self.lexer.number()? } else { 0 };
                self.lexer.expect("]")?;
                Operand::Address(base, offset)
            }
            "!" => match self.operand()? {
                Operand::Register(register) => Operand::Negated(register),
                _ => fault!("only a register can be negated"),
            },
            name => self.register(name).map_or(Operand::Name(name), Operand::Register),
        })
    }
}

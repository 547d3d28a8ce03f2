//! The syntax of PTX. Loading a module only finds its kernels; each is parsed when it is first launched.

mod entry;
pub mod fatbin;
mod lexer;
mod types;

use std::collections::HashMap;

pub use entry::{Entry, Instruction, Operand};
use lexer::Lexer;
pub use types::{Class, Type};

use crate::error::fault;

pub struct Module {
    text: String,
    /// The oldest architecture that can run it.
    pub target: u32,
    /// Whether the target ends in `a`, like `sm_90a`, so that no later architecture can run it.
    pub is_specific: bool,
    /// Where each kernel's parameters begin, as an offset and a line.
    entries: HashMap<String, (usize, u32)>,
    /// The shared variables that are declared outside any kernel.
    shared: Vec<Variable>,
}

#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub alignment: usize,
    /// Zero for an array whose size is set at the launch.
    pub size: usize,
}

impl Module {
    pub fn scan(text: String) -> Result<Self, String> {
        let mut module = Self {
            text: String::new(),
            target: 0,
            is_specific: false,
            entries: HashMap::new(),
            shared: Vec::new(),
        };
        let mut lexer = Lexer { rest: &text, line: 1 };
        while !lexer.peek().is_empty() {
            module
                .declare(&mut lexer, text.len())
                .map_err(|cause| format!("PTX line {}: {cause}", lexer.line))?;
        }
        Ok(Self { text, ..module })
    }

    fn declare(&mut self, lexer: &mut Lexer, length: usize) -> Result<(), String> {
        match lexer.take()? {
            ".visible" | ".extern" | ".weak" | ";" => {}
            ".version" => drop(lexer.take()?),
            ".address_size" => lexer.expect("64")?,
            ".target" => {
                let name = lexer.take()?;
                let Ok(target) = name.trim_start_matches("sm_").trim_end_matches('a').parse() else {
                    fault!("unknown target `{name}`")
                };
                (self.target, self.is_specific) = (target, name.ends_with('a'));
            }
            ".shared" => self.shared.push(Variable::parse(lexer)?),
            ".entry" => {
                self.entries.insert(lexer.take()?.to_owned(), (length - lexer.rest.len(), lexer.line));
                lexer.skip_declaration()?;
            }
            // A kernel that uses one of these faults on its name.
            ".global" | ".const" | ".func" | ".section" => lexer.skip_declaration()?,
            other => fault!("unknown directive `{other}`"),
        }
        Ok(())
    }

    pub fn has_kernel(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn entry(&self, name: &str) -> Result<Entry<'_>, String> {
        let (offset, line) = self.entries[name];
        Entry::parse(Lexer { rest: &self.text[offset..], line }, self.shared.clone())
    }

    pub fn line(&self, number: u32) -> String {
        let line = self.text.lines().nth(number as usize - 1).unwrap_or_default();
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Variable {
    /// Parses what follows the state space.
    fn parse(lexer: &mut Lexer) -> Result<Self, String> {
        let alignment = if lexer.accept(".align") { lexer.number()? as usize } else { 1 };
        let name = lexer.take()?;
        let Some(element) = Type::named(name.trim_start_matches('.')) else {
            fault!("unknown type `{name}`")
        };
        // These describe what a pointer points to, for the assembler's benefit.
        if lexer.accept(".ptr") {
            lexer.accept(".global");
            lexer.expect(".align")?;
            lexer.number()?;
        }
        let (name, mut size) = (lexer.take()?.to_owned(), element.bytes());
        if lexer.accept("[") {
            size *= if lexer.peek() == "]" { 0 } else { lexer.number()? as usize };
            lexer.expect("]")?;
        }
        Ok(Self { name, alignment: alignment.max(element.bytes()), size })
    }
}

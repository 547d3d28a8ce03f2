//! The minimal deterministic automaton of a pattern with assertions. A state is a set of threads, as in a Pike VM,
//! and each thread carries along the look-aheads that it has passed and that are still undecided.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::syntax::{Ahead, look_ahead, unicode_class};
use crate::schema::Fuel;

const TOO_COMPLEX: &str = "its look-aheads or anchors are too complex";
const MAX_NODES: usize = 20_000;
/// The node at which a pattern has matched, whatever follows.
const MATCHED: usize = 0;

/// State 0 is the start.
pub struct Automaton {
    /// Sets of characters that no state tells apart.
    pub alphabet: Vec<ClassUnicode>,
    /// For each state, the next state for each set of the alphabet.
    pub transitions: Vec<Vec<usize>>,
    pub accepting: Vec<bool>,
}

/// A node of the nondeterministic automaton. A variant's last number is the node that follows it.
enum Node {
    Matched,
    Class(usize, usize),
    Split(Vec<usize>),
    Look(Look, usize),
    Ahead { negated: bool, start: usize, then: usize },
}

type Threads = BTreeSet<Thread>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Thread {
    node: usize,
    /// The undecided look-aheads: whether each is negated, and its own threads.
    undecided: BTreeSet<(bool, Threads)>,
}

impl Thread {
    fn at(node: usize) -> Self {
        Self { node, undecided: BTreeSet::new() }
    }

    /// The thread, on condition of this look-ahead. `None` if the look-ahead has failed.
    fn provided(mut self, negated: bool, ahead: Threads) -> Option<Self> {
        let has_matched = ahead.contains(&Self::at(MATCHED));
        if has_matched || ahead.is_empty() {
            return (has_matched != negated).then_some(self);
        }
        self.undecided.insert((negated, ahead));
        Some(self)
    }
}

struct Program<'a> {
    nodes: Vec<Node>,
    classes: Vec<ClassUnicode>,
    fuel: &'a Fuel,
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(start, end)| ClassUnicodeRange::new(start, end)))
}

fn contains(class: &ClassUnicode, symbol: char) -> bool {
    let ranges = class.ranges();
    ranges
        .get(ranges.partition_point(|range| range.end() < symbol))
        .is_some_and(|range| range.start() <= symbol)
}

fn is_word(symbol: Option<char>) -> bool {
    symbol.is_some_and(|symbol| symbol.is_ascii_alphanumeric() || symbol == '_')
}

impl Program<'_> {
    fn push(&mut self, node: Node) -> Result<usize> {
        ensure!(self.nodes.len() < MAX_NODES, TOO_COMPLEX);
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    fn class(&mut self, class: ClassUnicode) -> Result<usize> {
        self.fuel.spend((self.classes.len() + class.ranges().len()) / 16)?;
        Ok(self.classes.iter().position(|known| *known == class).unwrap_or_else(|| {
            self.classes.push(class);
            self.classes.len() - 1
        }))
    }

    fn consume(&mut self, class: ClassUnicode, then: usize) -> Result<usize> {
        let class = self.class(class)?;
        self.push(Node::Class(class, then))
    }

    /// The first node of `part`, which `then` follows.
    fn compile(&mut self, part: &Hir, then: usize) -> Result<usize> {
        self.fuel.spend(1)?;
        match part.kind() {
            HirKind::Empty => Ok(then),
            HirKind::Literal(literal) => str::from_utf8(&literal.0)?
                .chars()
                .try_rfold(then, |then, symbol| self.consume(class_of(&[(symbol, symbol)]), then)),
            HirKind::Class(class) => self.consume(unicode_class(class).context("it matches bytes")?, then),
            HirKind::Look(look) => {
                match look {
                    Look::Start | Look::End => {}
                    Look::StartLF | Look::EndLF => _ = self.class(class_of(&[('\n', '\n')]))?,
                    Look::WordAscii | Look::WordAsciiNegate => {
                        self.class(class_of(&[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')]))?;
                    }
                    other => bail!("the assertion {other:?} is not supported"),
                }
                self.push(Node::Look(*look, then))
            }
            HirKind::Capture(_) => {
                let Ahead { negated, inner } = look_ahead(part).context("a group has no name")?;
                let start = self.compile(inner, MATCHED)?;
                self.push(Node::Ahead { negated, start, then })
            }
            HirKind::Concat(parts) => parts.iter().try_rfold(then, |then, part| self.compile(part, then)),
            HirKind::Alternation(branches) => {
                let starts =
                    branches.iter().map(|branch| self.compile(branch, then)).collect::<Result<_>>()?;
                self.push(Node::Split(starts))
            }
            HirKind::Repetition(repeat) => {
                let optional = match repeat.max {
                    Some(most) => (repeat.min..most).try_fold(then, |rest, _| {
                        let once = self.compile(&repeat.sub, rest)?;
                        self.push(Node::Split(vec![once, then]))
                    })?,
                    None => self.any_number(|program, again| program.compile(&repeat.sub, again), then)?,
                };
                (0..repeat.min).try_fold(optional, |then, _| self.compile(&repeat.sub, then))
            }
        }
    }

    fn any_number(
        &mut self,
        once: impl FnOnce(&mut Self, usize) -> Result<usize>,
        then: usize,
    ) -> Result<usize> {
        let again = self.push(Node::Split(Vec::new()))?;
        self.nodes[again] = Node::Split(vec![once(self, again)?, then]);
        Ok(again)
    }

    /// The threads once they have read `next`. At the end of the text, those that have matched.
    fn step(
        &self,
        threads: &Threads,
        around @ (before, next): (Option<char>, Option<char>),
    ) -> Result<Threads> {
        let (mut pending, mut seen, mut stepped) = (Vec::new(), Threads::new(), Threads::new());
        for thread in threads {
            let mut kept = Some(Thread::at(thread.node));
            for (negated, ahead) in &thread.undecided {
                let ahead = self.step(ahead, around)?;
                kept = kept.and_then(|thread| thread.provided(*negated, ahead));
            }
            pending.extend(kept);
        }
        while let Some(thread) = pending.pop() {
            self.fuel.spend(1 + thread.undecided.iter().map(|(_, ahead)| ahead.len()).sum::<usize>())?;
            if !seen.insert(thread.clone()) {
                continue;
            }
            let at = |node| Thread { node, ..thread.clone() };
            match self.nodes[thread.node] {
                Node::Matched if thread.undecided.is_empty() => return Ok([thread].into()),
                Node::Matched => _ = stepped.insert(thread),
                Node::Class(class, then) => {
                    stepped
                        .extend(next.filter(|&next| contains(&self.classes[class], next)).map(|_| at(then)));
                }
                Node::Split(ref nodes) => pending.extend(nodes.iter().copied().map(at)),
                Node::Look(look, then) => {
                    let holds = match look {
                        Look::Start => before.is_none(),
                        Look::End => next.is_none(),
                        Look::StartLF => before.is_none_or(|before| before == '\n'),
                        Look::EndLF => next.is_none_or(|next| next == '\n'),
                        _ => (is_word(before) != is_word(next)) == (look == Look::WordAscii),
                    };
                    pending.extend(holds.then(|| at(then)));
                }
                Node::Ahead { negated, start, then } => {
                    pending
                        .extend(at(then).provided(negated, self.step(&[Thread::at(start)].into(), around)?));
                }
            }
        }
        Ok(stepped)
    }

    fn alphabet(&self) -> Result<Vec<ClassUnicode>> {
        let ranges = self.classes.iter().flat_map(ClassUnicode::iter);
        let edges = ranges.flat_map(|range| [u32::from(range.start()), u32::from(range.end()) + 1]);
        // The surrogates are no characters.
        let edges = Vec::from_iter(edges.chain([0, 0xd800, 0xe000, 0x11_0000]).collect::<BTreeSet<_>>());
        self.fuel.spend(edges.len() * self.classes.len() / 8)?;
        let mut alike: BTreeMap<Vec<bool>, Vec<(char, char)>> = BTreeMap::new();
        for (start, end) in
            edges.windows(2).filter_map(|pair| char::from_u32(pair[0]).zip(char::from_u32(pair[1] - 1)))
        {
            alike
                .entry(self.classes.iter().map(|class| contains(class, start)).collect())
                .or_default()
                .push((start, end));
        }
        Ok(alike.values().map(|ranges| class_of(ranges)).collect())
    }
}

impl Automaton {
    /// The automaton of the texts that hold a match of each pattern.
    pub fn searching(patterns: &[Hir], most_states: usize, fuel: &Fuel) -> Result<Self> {
        let (mut program, mut start) =
            (Program { nodes: vec![Node::Matched], classes: Vec::new(), fuel }, MATCHED);
        for pattern in patterns {
            let mut first = program.compile(pattern, MATCHED)?;
            if !pattern.properties().look_set_prefix().contains(Look::Start) {
                first = program.any_number(
                    |program, again| program.consume(class_of(&[('\0', char::MAX)]), again),
                    first,
                )?;
            }
            start = program.push(Node::Ahead { negated: false, start: first, then: start })?;
        }
        let looks_back = program
            .nodes
            .iter()
            .any(|node| matches!(node, Node::Look(look, _) if !matches!(look, Look::Start | Look::End)));
        // A state remembers the last character only as one of the kinds that assertions tell apart.
        let remembered = |symbol: char| match symbol {
            '\n' if looks_back => '\n',
            _ if looks_back && is_word(Some(symbol)) => 'a',
            _ => ' ',
        };

        let mut automaton =
            Self { alphabet: program.alphabet()?, transitions: Vec::new(), accepting: Vec::new() };
        let mut states = vec![(Threads::from([Thread::at(start)]), None)];
        let mut numbers = BTreeMap::from([(states[0].clone(), 0)]);
        while let Some((threads, before)) = states.get(automaton.accepting.len()).cloned() {
            ensure!(states.len() <= most_states, TOO_COMPLEX);
            let mut row = Vec::new();
            for symbol in automaton.alphabet.iter().map(|class| class.ranges()[0].start()) {
                let state = (program.step(&threads, (before, Some(symbol)))?, Some(remembered(symbol)));
                row.push(*numbers.entry(state.clone()).or_insert_with(|| {
                    states.push(state);
                    states.len() - 1
                }));
            }
            automaton.transitions.push(row);
            automaton.accepting.push(!program.step(&threads, (before, None))?.is_empty());
        }
        automaton.minimised(fuel)
    }

    /// Moore's algorithm: splits groups of states until all in a group lead to the same groups.
    fn minimised(self, fuel: &Fuel) -> Result<Self> {
        let (mut groups, mut count) = (vec![0; self.accepting.len()], 0);
        loop {
            fuel.spend(groups.len() * self.alphabet.len() / 16)?;
            let mut numbers = HashMap::new();
            let split = self.transitions.iter().zip(&self.accepting).map(|(row, &accepts)| {
                let fresh = numbers.len();
                *numbers
                    .entry((accepts, Vec::from_iter(row.iter().map(|&next| groups[next]))))
                    .or_insert(fresh)
            });
            groups = split.collect();
            if numbers.len() == count {
                break;
            }
            count = numbers.len();
        }
        let (mut transitions, mut accepting) = (vec![Vec::new(); count], vec![false; count]);
        for (state, &group) in groups.iter().enumerate() {
            transitions[group] = self.transitions[state].iter().map(|&next| groups[next]).collect();
            accepting[group] = self.accepting[state];
        }
        Ok(Self { transitions, accepting, ..self })
    }
}

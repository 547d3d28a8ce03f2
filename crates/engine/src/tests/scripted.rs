//! A model without tensors that checks every use of the cache.
//!
//! A slot holds a digest of all the tokens up to its own. Each row reads back all that it may see, so a page
//! that is shared wrongly, freed early or overwritten fails at once.

use std::collections::HashSet;

use crate::params::mix;
use crate::*;

pub const VOCABULARY: u32 = 50;

pub fn digest(tokens: &[u32]) -> u64 {
    tokens.iter().fold(0, |digest, &token| mix(digest, token.into()))
}

/// The token that the model draws after a sequence with this digest.
pub fn next_token(digest: u64, uniform: f64) -> u32 {
    (mix(digest, uniform.to_bits()) % u64::from(VOCABULARY)) as u32
}

pub fn scores(digest: u64, token: u32) -> Scores {
    Scores { logprob: digest as f32, rank: token, alternatives: Vec::new() }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Slot {
    group: usize,
    position: usize,
    before: u64,
    digest: u64,
}

pub struct Scripted {
    layout: CacheLayout,
    config: EngineConfig,
    arena: Vec<[Slot; PAGE_TOKENS]>,
    /// Of the latest forward pass: each span's last digest, and the scores.
    forwarded: (Vec<u64>, Outcome),
    drawn: Vec<u32>,
    sampled: Option<Outcome>,
}

impl Scripted {
    pub fn new(layout: CacheLayout, config: EngineConfig) -> Self {
        let arena = vec![[Slot::default(); PAGE_TOKENS]; layout.blocks];
        Self { layout, config, arena, forwarded: Default::default(), drawn: Vec::new(), sampled: None }
    }

    /// A device runs the spans' recurrences side by side, so none may write a block that anything else uses.
    fn check_states_are_apart(&self, spans: &[Span]) {
        let (mut written, mut others) = (HashSet::new(), HashSet::<&u32>::new());
        for span in spans {
            assert!(span.snapshots.is_sorted_by(|a, b| a.at < b.at));
            for snapshot in span.snapshots {
                assert!((span.start + 1..=span.start + span.rows()).contains(&snapshot.at));
                assert!(snapshot.blocks.iter().all(|block| written.insert(block)));
            }
            for (group, table) in self.layout.groups.iter().zip(span.tables) {
                match group {
                    CacheGroup::State(_) => assert!(table.iter().all(|block| written.insert(block))),
                    _ => others.extend(table),
                }
            }
            others.extend(span.source.into_iter().flatten());
        }
        assert!(written.is_disjoint(&others));
    }

    /// The digest of all that comes before the span, as this group has it.
    fn read_back(&self, group: usize, table: &[u32], start: usize) -> u64 {
        let slot = |at: usize| self.arena[table[at / PAGE_TOKENS] as usize][at % PAGE_TOKENS];
        let (slots, first): (Vec<Slot>, usize) = match self.layout.groups[group] {
            _ if start == 0 => return 0,
            CacheGroup::Full => ((0..start).map(slot).collect(), 0),
            CacheGroup::Window(window) => {
                let first = (start + 1).saturating_sub(window);
                ((first..start).map(slot).collect(), first)
            }
            CacheGroup::State(blocks) => {
                let parts: Vec<_> = table.iter().map(|&block| self.arena[block as usize][0]).collect();
                assert_eq!(parts, vec![parts[0]; blocks]);
                (vec![parts[0]], start - 1)
            }
        };
        assert!(slots.iter().zip(first..).all(|(slot, at)| (slot.group, slot.position) == (group, at)));
        assert!(slots.windows(2).all(|pair| pair[0].digest == pair[1].before));
        slots[slots.len() - 1].digest
    }
}

impl Executor for Scripted {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        assert!(spans.iter().map(Span::rows).sum::<usize>() <= self.config.max_num_batched_tokens);
        assert!(spans.len() <= self.config.max_num_seqs);
        self.forwarded = Default::default();
        let (mut written, mut read) = (HashSet::new(), HashSet::<u32>::new());
        self.check_states_are_apart(spans);
        for (index, span) in spans.iter().enumerate() {
            let befores: HashSet<u64> = span
                .tables
                .iter()
                .enumerate()
                .map(|(group, table)| {
                    let source =
                        span.source.filter(|_| matches!(self.layout.groups[group], CacheGroup::State(_)));
                    self.read_back(group, source.unwrap_or(table), span.start)
                })
                .collect();
            assert_eq!(befores.len(), 1, "the groups disagree");
            let mut digests = Vec::from_iter(befores);
            let tokens = span.tokens.iter().chain(span.drawn.map(|draw| &self.drawn[draw]));
            for (position, &token) in (span.start..).zip(tokens) {
                let before = digests[digests.len() - 1];
                let digest = mix(before, token.into());
                for (group, table) in span.tables.iter().enumerate() {
                    let slot = Slot { group, position, before, digest };
                    if let CacheGroup::State(_) = self.layout.groups[group] {
                        let kept = span.snapshots.iter().filter(|snapshot| snapshot.at == position + 1);
                        for &block in kept.flat_map(|snapshot| &snapshot.blocks).chain(table) {
                            self.arena[block as usize] = [slot; PAGE_TOKENS];
                        }
                    } else {
                        let block = table[position / PAGE_TOKENS];
                        assert!(written.insert((block, position % PAGE_TOKENS)), "two rows write one slot");
                        assert!(!read.contains(&block), "a row writes a page that an earlier span holds");
                        self.arena[block as usize][position % PAGE_TOKENS] = slot;
                    }
                }
                digests.push(digest);
            }
            read.extend(span.tables.iter().flatten());
            if let Some(scoring) = span.scoring {
                let rows = digests[1 + scoring.first_row..].iter().zip(scoring.tokens);
                self.forwarded
                    .1
                    .prompt_scores
                    .push((index, rows.map(|(&digest, &token)| scores(digest, token)).collect()));
            }
            self.forwarded.0.push(digests[span.rows()]);
        }
        Ok(())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), Fault> {
        let (digests, mut outcome) = std::mem::take(&mut self.forwarded);
        self.drawn.clear();
        for draw in draws {
            assert_eq!(digests[draw.span], digest(&[draw.prompt, draw.output].concat()));
            let id = next_token(digests[draw.span], draw.uniform);
            self.drawn.push(id);
            let token = if draw.banned.contains(&id) {
                Err(Failure::AllTokensBanned)
            } else {
                Ok(Token { id, scores: None })
            };
            outcome.tokens.push((draw.span, token));
        }
        assert!(self.sampled.replace(outcome).is_none(), "a step was never collected");
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        Ok(self.sampled.take().expect("nothing to collect"))
    }
}

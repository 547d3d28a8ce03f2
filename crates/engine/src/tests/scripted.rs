//! A model without tensors that checks every use of the cache.
//!
//! A slot holds a digest of all the tokens up to its own. Each row reads back all that it may see, so a page
//! that is shared wrongly, freed early or overwritten fails at once.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::constraint::allows;
use crate::params::mix;
use crate::*;

pub const VOCABULARY: u32 = 50;
pub const SLICES: usize = 6;

pub fn digest(tokens: &[u32]) -> u64 {
    tokens.iter().fold(0, |digest, &token| mix(digest, token.into()))
}

/// The token that the model samples after a sequence with this digest. Mostly it counts on from the `last`, so that
/// drafts are often right.
pub fn next_token(digest: u64, last: u32, uniform: f64, mask: Option<&[u32]>) -> u32 {
    let random = mix(digest, uniform.to_bits());
    let first = if random >> 62 == 0 { random as u32 % VOCABULARY } else { last + 1 };
    (first..).map(|id| id % VOCABULARY).find(|&id| mask.is_none_or(|mask| allows(mask, id))).unwrap()
}

pub fn scores(digest: u64, token: u32) -> TokenLogprobs {
    TokenLogprobs { logprob: digest as f32, rank: token, alternatives: Vec::new() }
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
    host: Vec<[Slot; PAGE_TOKENS]>,
    /// Each is made at a random time before it is waited for.
    copies: VecDeque<BlockCopy>,
    rng: fastrand::Rng,
    /// What the latest forward pass has left: the digests of each span's rows that sample, and the scores.
    forwarded: (Vec<Vec<u64>>, Outcome),
    /// The drafts of each step, until they are asked for.
    drafts: VecDeque<Vec<(usize, u32)>>,
    /// The draft that each sample of the latest step is checked against.
    checked_drafts: Vec<Option<u32>>,
    sampled_id: Vec<u32>,
    is_partly_sampled: bool,
    sampled: VecDeque<Outcome>,
    steps: usize,
    pub overlapped_rounds: Arc<AtomicUsize>,
    /// The only image that it keeps, and how many of its [`SLICES`] are done.
    image: ([u8; 32], usize),
}

impl Scripted {
    pub fn new(layout: CacheLayout, config: EngineConfig) -> Self {
        let arena = vec![[Slot::default(); PAGE_TOKENS]; layout.blocks];
        Self {
            layout,
            config,
            arena,
            host: Vec::new(),
            copies: VecDeque::new(),
            rng: fastrand::Rng::with_seed(config.seed),
            forwarded: Default::default(),
            drafts: VecDeque::new(),
            checked_drafts: Vec::new(),
            sampled_id: Vec::new(),
            is_partly_sampled: false,
            sampled: VecDeque::new(),
            steps: 0,
            overlapped_rounds: Arc::default(),
            image: Default::default(),
        }
    }

    pub fn with_host_blocks(self, blocks: usize) -> Self {
        Self { host: vec![[Slot::default(); PAGE_TOKENS]; blocks], ..self }
    }

    /// A device copies the pairs side by side.
    fn make_copy(&mut self) {
        let Some(BlockCopy { to_host, pairs, .. }) = self.copies.pop_front() else { return };
        assert_eq!(
            HashSet::<u32>::from_iter(pairs.iter().map(|pair| pair[usize::from(to_host)])).len(),
            pairs.len()
        );
        for [device, host] in pairs {
            let (device, host) = (&mut self.arena[device as usize], &mut self.host[host as usize]);
            if to_host { *host = *device } else { *device = *host }
        }
    }

    fn make_some_copies(&mut self) {
        while self.rng.u8(..4) == 0 {
            self.make_copy();
        }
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
            assert!(span.draft_states.iter().flatten().all(|block| written.insert(block)));
            for (group, table) in self.layout.groups.iter().zip(span.tables) {
                match group {
                    CacheGroup::State(_) => assert!(table.iter().all(|block| written.insert(block))),
                    _ => others.extend(table),
                }
            }
            let is_own = |source: &&[u32]| span.draft_states.iter().any(|state| state == source);
            others.extend(span.source.filter(|source| !is_own(source)).into_iter().flatten());
        }
        assert!(written.is_disjoint(&others));
    }

    /// Samples the latest forward pass with the tokens that the engine has not seen. Each span follows so many
    /// `accepted` drafts.
    fn sample_unseen(
        &mut self,
        spans: &[Span],
        requests: &[SampleRequest],
        accepted: &[usize],
    ) -> Result<(), Fault> {
        let has_drafted = spans.iter().any(|span| matches!(span.drafts, Drafts::Drafter(1..)));
        let made = self.drafts.back().filter(|_| has_drafted).cloned().unwrap_or_default();
        let drafts = |span: usize| made.iter().filter(move |draft| draft.0 == span).map(|draft| draft.1);
        let output = |&SampleRequest { span, output, drafts: before, .. }: &SampleRequest| {
            let sampled =
                spans[span].sampled_id.map_or(&[][..], |at| &self.sampled_id[at - accepted[span]..=at]);
            Vec::from_iter(output.iter().chain(sampled).copied().chain(drafts(span).take(before)))
        };
        let outputs = Vec::from_iter(requests.iter().map(output));
        let digests = self.forwarded.0.clone();
        self.sample(&Vec::from_iter(
            requests.iter().zip(&outputs).map(|(request, output)| SampleRequest {
                output,
                banned: request.banned.clone(),
                uniform: accepted[request.span]
                    .checked_sub(1)
                    .map_or(request.uniform, |at| request.later_uniforms[at]),
                later_uniforms: Vec::new(),
                next_draft: drafts(request.span).nth(request.drafts),
                ..*request
            }),
        ))?;
        (self.forwarded.0, self.is_partly_sampled) = (digests, true);
        Ok(())
    }

    fn compute(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.is_partly_sampled = false;
        for span in spans {
            let is_reached = |image: &&MediaItem| {
                image.start < span.start + span.rows() && span.start < image.tokens().end
            };
            assert!(span.images.iter().filter(is_reached).all(|image| self.knows(image)));
        }
        assert!(spans.iter().map(Span::rows).sum::<usize>() <= self.config.max_num_batched_tokens);
        assert!(spans.len() <= self.config.max_num_seqs);
        self.forwarded = Default::default();
        let (mut written, mut read) = (HashSet::new(), HashSet::<u32>::new());
        self.check_states_are_apart(spans);
        let mut made = Vec::new();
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
            let drafts = match span.drafts {
                Drafts::Given(drafts) => drafts.to_vec(),
                Drafts::Drafter(count) => {
                    assert!(count == 0 || span.rows() == 1 + count);
                    let first = span.sampled_id.map_or_else(|| span.tokens[0], |at| self.sampled_id[at]);
                    let drafts = (1..=count as u32).map(|ahead| (first + ahead) % VOCABULARY);
                    made.extend(drafts.clone().map(|draft| (index, draft)));
                    drafts.collect()
                }
            };
            assert_eq!(span.pending_drafts, 0);
            let certain = span.start + span.rows() - drafts.len();
            let tokens = span
                .tokens
                .iter()
                .chain(span.sampled_id.map(|request| &self.sampled_id[request]))
                .chain(&drafts);
            for (position, &token) in (span.start..).zip(tokens) {
                let before = digests[digests.len() - 1];
                let digest = mix(before, token.into());
                for (group, table) in span.tables.iter().enumerate() {
                    let slot = Slot { group, position, before, digest };
                    if let CacheGroup::State(_) = self.layout.groups[group] {
                        let kept = span.snapshots.iter().filter(|snapshot| snapshot.at == position + 1);
                        let fallback =
                            (position + 1).checked_sub(certain).filter(|&draft| draft < drafts.len());
                        let fallback = fallback.into_iter().flat_map(|draft| &span.draft_states[draft]);
                        for &block in kept.flat_map(|snapshot| &snapshot.blocks).chain(table).chain(fallback)
                        {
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
            self.forwarded.0.push(digests.split_off(span.rows() - drafts.len()));
        }
        self.drafts.extend((!made.is_empty()).then_some(made));
        Ok(())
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
    fn knows(&self, image: &MediaItem) -> bool {
        self.image == (*image.hash(), SLICES)
    }

    fn encode(&mut self, image: &MediaItem, _step_tokens: usize) -> Result<(), Fault> {
        self.image = (*image.hash(), if self.image.0 == *image.hash() { self.image.1 + 1 } else { 1 });
        Ok(())
    }

    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn model_traits(&self) -> ModelTraits {
        ModelTraits { host_blocks: self.host.len(), ..ModelTraits::default() }
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<(), Fault> {
        self.copies.extend(copies.iter().cloned());
        self.make_some_copies();
        Ok(())
    }

    fn await_copies(&mut self, ticket: u64) -> Result<(), Fault> {
        while self.copies.front().is_some_and(|copy| copy.ticket <= ticket) {
            self.make_copy();
        }
        Ok(())
    }

    fn unfinished_copy(&mut self) -> Result<Option<u64>, Fault> {
        self.make_some_copies();
        Ok(self.copies.front().map(|copy| copy.ticket))
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        // Only `start_next_round` may overlap drafts, or draft from a token and a state that the host has not seen.
        for span in spans.iter().filter(|span| span.drafts.count() > 0) {
            assert!(self.sampled.is_empty(), "drafts overlap another step");
            if let Drafts::Drafter(_) = span.drafts {
                assert!(span.tokens.len() == 1 && span.source.is_none());
            }
        }
        self.compute(spans)
    }

    /// Samples two steps in three, so that each kind of step follows each.
    fn forward_and_sample(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.forward(spans)?;
        self.steps += 1;
        let takes = !self.steps.is_multiple_of(3);
        if takes {
            self.sample_unseen(spans, requests, &vec![0; spans.len()])?;
        }
        Ok(takes)
    }

    /// Refuses one round in eight.
    fn start_next_round(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        if self.rng.u8(..8) == 0 {
            return Ok(false);
        }
        let accepted = Vec::from_iter(spans.iter().map(|span| {
            let samples = span.sampled_id.into_iter().flat_map(|first| first..first + span.pending_drafts);
            samples.take_while(|&at| self.checked_drafts[at] == Some(self.sampled_id[at])).count()
        }));
        let spans = Vec::from_iter(spans.iter().zip(&accepted).map(|(span, &accepted)| span.after(accepted)));
        self.compute(&spans)?;
        self.sample_unseen(&spans, requests, &accepted)?;
        self.overlapped_rounds.fetch_add(1, Ordering::Relaxed);
        Ok(true)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        Ok(self.drafts.pop_front().expect("no step has made drafts"))
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        let (digests, mut outcome) = std::mem::take(&mut self.forwarded);
        if std::mem::take(&mut self.is_partly_sampled) {
            outcome = self.sampled.pop_back().expect("the step has been collected");
        } else {
            self.sampled_id.clear();
            self.checked_drafts.clear();
        }
        for request in requests {
            let tokens = [request.prompt, request.output].concat();
            assert_eq!(digests[request.span][request.drafts], digest(&tokens));
            let id = next_token(digest(&tokens), tokens[tokens.len() - 1], request.uniform, request.mask);
            self.sampled_id.push(id);
            self.checked_drafts.push(request.next_draft);
            let token = if request.banned.contains(&id) {
                Err(Failure::AllTokensBanned)
            } else {
                Ok(Token { id, scores: None })
            };
            outcome.tokens.push((request.span, token));
        }
        assert!(self.sampled.len() < 2, "a step was never collected");
        self.sampled.push_back(outcome);
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        Ok(self.sampled.pop_front().expect("nothing to collect"))
    }
}

//! Decides what each step computes.
//!
//! There is no prefill phase and no decode phase. A sequence has a gap between the tokens that it has and those
//! that are computed, and each step spends a budget of tokens closing gaps, running sequences first. Chunked
//! prefill, prefix hits and recomputing after a preemption all follow from that.

mod adapters;
mod control;
mod drafts;
mod masks;
mod next_round;
mod waiting;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, Weak};
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

pub(crate) use self::masks::MaskJob;
use self::waiting::Waiting;
use crate::cache::{BlockTables, Cache, CacheScope, Copies, image_hashes};
use crate::params::mix;
use crate::queue::QueuePermit;
use crate::sequence::{Origin, Sequence, Work};
use crate::speculation::Speculator;
use crate::{
    CacheLayout, Event, EventKind, Failure, Finish, Load, MediaItem, ModelTraits, Observer, Outcome, Request,
    SampleRequest, Search, Span, Speculation, StepStats,
};

/// A request's choices share its prompt, so this many of them are kept together however many others wait.
const LARGEST_SHARE: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct EngineConfig {
    pub max_num_seqs: usize,
    pub max_num_batched_tokens: usize,
    pub prefix_caching: bool,
    /// Order requests by their priority, and only then by arrival.
    pub priorities: bool,
    /// Launch each step before collecting the one before it.
    pub overlap: bool,
    /// With a request's number, this makes the seed of a request that brings none.
    pub seed: u64,
    pub speculation: Option<Speculation>,
}

/// Names a sequence.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub priority: i64,
    pub request: u64,
    pub choice: usize,
}

impl Key {
    /// The keys of all choices of the same request.
    fn of_request(self) -> RangeInclusive<Self> {
        Self { choice: 0, ..self }..=Self { choice: usize::MAX, ..self }
    }
}

/// Whether an image is encoded, as [`crate::Executor::knows`] tells.
type IsEncoded<'a> = &'a dyn Fn(&MediaItem) -> bool;

type Sequences = BTreeMap<Key, Box<Sequence>>;

/// What one step computes, and what has to happen around it.
#[derive(Default)]
pub(crate) struct Plan {
    work: Vec<(Key, Work)>,
    /// Tokens of the budget that are kept for decodes that are still to be planned.
    reserved: usize,
    /// Tokens beyond the budget, with which a chunk reaches the end of an image.
    overrun: usize,
    pub stats: StepStats,
    pub has_drafts: bool,
    /// Whether the drafts are placeholders, which the executor's drafter is still to make.
    pub awaits_drafts: bool,
    /// Whether one call has launched the forward pass together with the samples that need no wait.
    pub is_sampled_in_graph: bool,
    /// The first image that a sequence has to wait for.
    pub encodes: Option<MediaItem>,
    /// The copies to start before the step, if the cache has a tier in host memory.
    pub copies: Option<Copies>,
    /// The earliest ticket of a restore that keeps a sequence out of this step.
    lacked_copy: Option<u64>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.work.is_empty()
    }
}

pub(crate) struct Scheduler {
    config: EngineConfig,
    pub cache: Cache,
    model: ModelTraits,
    speculator: Option<Speculator>,
    /// How many sequences a request may have running before others come first.
    share: usize,
    waiting: Waiting,
    running: Sequences,
    /// Preempted, and not in the queue until they have their masks.
    parked: Sequences,
    /// Whether the latest plan has found no room in the cache for the next sequence.
    lacked_blocks: bool,
    /// Searches by their ids, so that an abort reaches one between its steps too.
    searches: HashMap<u64, Weak<Search>>,
    /// `Some` while the engine is stopped or about to be. Arrivals then go here, and not into the queue.
    held: Option<Sequences>,
}

impl Scheduler {
    pub fn new(config: EngineConfig, layout: CacheLayout, model: ModelTraits) -> Self {
        Self {
            config: EngineConfig { prefix_caching: config.prefix_caching && !model.bidirectional, ..config },
            model,
            cache: Cache::new(layout, model.host_blocks),
            speculator: config.speculation.map(Speculator::new),
            share: (config.max_num_seqs / 2).clamp(1, LARGEST_SHARE),
            waiting: Waiting::default(),
            running: BTreeMap::new(),
            parked: BTreeMap::new(),
            lacked_blocks: false,
            searches: HashMap::new(),
            held: None,
        }
    }

    pub fn step_tokens(&self) -> usize {
        self.config.max_num_batched_tokens
    }

    pub fn load(&self) -> Load {
        let waiting =
            self.waiting.sequences().len() + self.parked.len() + self.held.as_ref().map_or(0, BTreeMap::len);
        Load { running: self.running.len(), waiting, cache_usage: self.cache.usage() }
    }

    /// `first` is the key of the request's choice 0.
    pub fn add(
        &mut self,
        first: Key,
        request: Arc<Request>,
        events: UnboundedSender<Event>,
        mut permit: QueuePermit,
    ) {
        let seed = request.sampling.seed.unwrap_or(mix(mix(0, self.config.seed), first.request));
        let search = request.search().map(|(search, _)| self.note_search(search, first.request));
        let cache_scope = match self.config.prefix_caching {
            true => Some(CacheScope::Salted(&request)),
            false => search.or((request.n > 1).then_some(first.request)).map(CacheScope::Request),
        };
        let images = image_hashes(&request);
        let origin = Arc::new(Origin { request: request.clone(), number: first.request, seed, events });
        for choice in 0..request.choices() {
            let tokens = if choice.is_multiple_of(request.n) { request.prompt_of(choice).len() } else { 0 };
            let sequence = Sequence::new(
                origin.clone(),
                choice,
                BlockTables::new(cache_scope, &images),
                permit.split_off(tokens),
            );
            match &mut self.held {
                _ if request.is_aborted() => sequence.tell_abort(),
                Some(held) => _ = held.insert(Key { choice, ..first }, Box::new(sequence)),
                None => self.waiting.insert(Key { choice, ..first }, Box::new(sequence)),
            }
        }
    }

    /// Ends those of the request's `choices` that have not ended. A step in flight may still write their
    /// blocks, which is harmless: whoever gets them next comes later in the device's order.
    pub fn remove(&mut self, request: Key, choices: Range<usize>) {
        for key in choices.map(|choice| Key { choice, ..request }) {
            if let Some(mut sequence) = self.running.remove(&key) {
                self.vacate(&mut sequence);
            }
            self.waiting.remove(&key);
            self.parked.remove(&key);
            self.held.as_mut().map(|held| held.remove(&key));
        }
    }

    fn remove_choice(&mut self, key: Key) {
        self.remove(key, key.choice..key.choice + 1);
    }

    /// Releases a sequence's blocks, and leaves what it has computed in the prefix cache.
    fn vacate(&mut self, sequence: &mut Sequence) {
        let (settled, block_tables) = sequence.settled();
        self.cache.publish(block_tables, settled);
        self.cache.settle_snapshots(block_tables, settled);
        self.cache.release(block_tables);
    }

    /// Plans the next step. It gets drafts only if `all_known`, which means that no step is in flight.
    pub fn plan(&mut self, all_known: bool, encoded: IsEncoded) -> Plan {
        let (mut plan, now) = (Plan::default(), Instant::now());
        self.cache.begin_step();
        for sequence in self.running.values_mut() {
            let (settled, block_tables) = sequence.settled();
            self.cache.settle_snapshots(block_tables, settled);
        }
        let mut order = self.order();
        if let Some((_, key)) = order.pop_back_if(|last| self.must_yield(*last)) {
            self.preempt(key, &mut plan.stats, now);
        }
        self.lacked_blocks = false;
        let displaced = plan.stats.preemptions;
        plan.reserved = self.running.values().filter(|sequence| sequence.decodes()).count();
        while let Some((_, key)) = order.pop_front() {
            plan.reserved -= usize::from(self.running[&key].decodes());
            while !self.advance(key, &mut plan, encoded) {
                if !self
                    .running
                    .values_mut()
                    .any(|sequence| self.cache.unpin_lone_snapshot(&mut sequence.block_tables))
                {
                    // Victims come from the end of the order, so none of them is in the plan yet.
                    let victim = order.pop_back().map_or(key, |(_, last)| last);
                    plan.reserved -= usize::from(victim != key && self.running[&victim].decodes());
                    self.preempt(victim, &mut plan.stats, now);
                }
            }
        }
        // Admitting while memory is short would only cause the next preemption.
        while plan.stats.preemptions == displaced
            && self.tokens_left(&plan) > 0
            && self.running.len() < self.config.max_num_seqs
            && let Some(key) = self.admit_first(&mut plan, now)
        {
            let advanced = self.advance(key, &mut plan, encoded);
            debug_assert!(advanced, "admission checks for room");
        }
        if all_known {
            self.plan_drafts(&mut plan);
        }
        for sequence in self.running.values_mut() {
            let certain = sequence.gap().start;
            self.cache.grant_snapshots(&mut sequence.block_tables, certain);
        }
        self.take_copies(&mut plan);
        plan
    }

    /// Gives a finished plan its copies between the cache's tiers.
    fn take_copies(&mut self, plan: &mut Plan) {
        plan.copies = self.cache.take_copies(self.is_empty());
        // With nothing else to run, the device may as well wait for a restore.
        if plan.is_empty()
            && let (Some(ticket), Some(copies), Some(host)) =
                (plan.lacked_copy, &mut plan.copies, self.cache.host())
        {
            copies.awaited = copies.awaited.max(host.await_ticket(ticket));
        }
        plan.stats.offload = plan.copies.as_ref().map(|copies| copies.stats);
    }

    /// The running sequences, from the first to be planned to the first to be preempted. Each comes with the index of
    /// its share within its request: every request's first share comes before the second share of any.
    fn order(&self) -> VecDeque<(usize, Key)> {
        let keys = Vec::from_iter(self.running.keys().copied());
        let requests = keys.chunk_by(|a, b| a.request == b.request);
        let mut order = Vec::from_iter(
            requests.flat_map(|keys| keys.iter().enumerate().map(|(index, &key)| (index / self.share, key))),
        );
        order.sort_by_key(|&(share_index, key)| (key.priority, share_index));
        order.into()
    }

    /// Whether a sequence is beyond its request's share, and keeps a request waiting that has less than its own.
    fn must_yield(&self, (share_index, key): (usize, Key)) -> bool {
        let is_owed = |(next, running): (Key, usize)| running < self.share && next.priority <= key.priority;
        share_index > 0
            && (self.lacked_blocks || self.running.len() >= self.config.max_num_seqs)
            && self.next_waiting().is_some_and(is_owed)
    }

    fn tokens_left(&self, plan: &Plan) -> usize {
        self.config.max_num_batched_tokens + plan.overrun - plan.stats.tokens
    }

    /// Plans as much of a running sequence's gap as the budget allows. False if memory is short.
    fn advance(&mut self, key: Key, plan: &mut Plan, encoded: IsEncoded) -> bool {
        let left = self.tokens_left(plan);
        let Some(sequence) = self.running.get_mut(&key).filter(|sequence| !sequence.awaits_masks()) else {
            return true;
        };
        if let Some(ticket) = self.cache.awaited_copy(&sequence.block_tables) {
            plan.lacked_copy = Some(plan.lacked_copy.map_or(ticket, |first| first.min(ticket)));
            return true;
        }
        let gap = sequence.gap();
        let mut count =
            gap.len().min(if sequence.decodes() { left } else { left.saturating_sub(plan.reserved) });
        let images = &sequence.request().images;
        let ahead = &images[images.partition_point(|image| image.tokens().end <= gap.start)..];
        let mut reached = ahead.iter().take_while(|image| count > 0 && image.start < gap.start + count);
        if let Some(image) = reached.find(|image| !encoded(image)) {
            count = image.start.saturating_sub(gap.start);
            plan.encodes.get_or_insert_with(|| image.clone());
        }
        if count == 0 {
            return true;
        }
        let cut = ahead.iter().map(MediaItem::tokens).find(|image| image.end > gap.start + count);
        let overrun = cut
            .filter(|image| self.model.bidirectional_images && image.start < gap.start + count)
            .map_or(0, |image| image.end - gap.start - count);
        count += overrun;
        let (step, reply_end) =
            (gap.start..gap.start + count, sequence.reply_end(0).filter(|_| self.config.prefix_caching));
        if !self.cache.reserve(&mut sequence.block_tables, step.clone()) {
            return false;
        }
        plan.work.push((key, sequence.plan(count)));
        (plan.stats.tokens, plan.overrun) = (plan.stats.tokens + count, plan.overrun + overrun);
        let (settled, block_tables) = sequence.settled();
        self.cache.publish(block_tables, settled);
        self.cache.want_snapshots(block_tables, settled, step, reply_end);
        true
    }

    fn preempt(&mut self, key: Key, stats: &mut StepStats, now: Instant) {
        if let Some(mut sequence) = self.running.remove(&key) {
            self.vacate(&mut sequence);
            sequence.tell(EventKind::Preempted, now);
            match sequence.awaits_masks() {
                true => _ = self.parked.insert(key, sequence),
                false => self.waiting.insert(key, sequence),
            }
            stats.preemptions += 1;
        }
    }

    /// Starts the sequence whose turn it is, if there is room for it.
    fn admit_first(&mut self, plan: &mut Plan, now: Instant) -> Option<Key> {
        let ((key, _), left) = (self.next_waiting()?, self.tokens_left(plan));
        let next = self.waiting.get_mut(&key)?;
        if self.model.bidirectional && next.gap().end > left {
            return None;
        }
        // Images are encoded one at a time, and this sequence may find the pages of the one that waits.
        if plan.encodes.is_some() && !next.request().images.is_empty() {
            return None;
        }
        if self.cache.still_refuses(&next.block_tables) {
            self.lacked_blocks = true;
            return None;
        }
        let images = next.request().images.iter().filter(|_| self.model.bidirectional_images);
        let chunk =
            self.config.max_num_batched_tokens + images.map(|image| image.tokens().len()).max().unwrap_or(0);
        let (arrival, block_tables) = next.materialise();
        let found = self.cache.admit(block_tables, arrival, chunk);
        self.lacked_blocks = found.is_none();
        let (found, mut sequence) = (found?, self.waiting.start(&key, self.share)?);
        if let Some(length) = sequence.resume_at(found, now).filter(|_| self.config.prefix_caching) {
            plan.stats.prefix_lookups.push((length, found.tokens - found.restored));
            plan.stats.restored_tokens += found.restored;
        }
        self.running.insert(key, sequence);
        Some(key)
    }

    /// The plan as the executor takes it. Valid only right after planning, while all its sequences are running.
    pub fn spans<'a>(&'a self, plan: &'a Plan) -> Vec<Span<'a>> {
        plan.work.iter().map(|(key, work)| self.running[key].span(work, plan.awaits_drafts)).collect()
    }

    /// If the plan only decodes: for each span, whether it can be sampled before the step in flight is collected.
    pub fn samples_in_graph(&self, plan: &Plan) -> Option<Vec<bool>> {
        let decodes = plan.work.iter().all(|(_, work)| work.tokens.len() == 1);
        decodes.then(|| plan.work.iter().map(|(key, _)| self.running[key].samples_in_graph()).collect())
    }

    /// What to sample for the `chosen` spans. It leaves out sequences that have ended since the plan was made.
    pub fn sample_requests(&self, plan: &Plan, chosen: impl Fn(usize) -> bool) -> Vec<SampleRequest<'_>> {
        let mut requests = Vec::with_capacity(plan.work.len());
        for (span, (key, work)) in plan.work.iter().enumerate().filter(|(span, _)| chosen(*span)) {
            if let Some(sequence) = self.running.get(key).filter(|sequence| sequence.samples(work)) {
                requests.extend(sequence.sample_requests(span, work, plan.awaits_drafts));
            }
        }
        requests
    }

    /// Tells the sequences of [`Self::sample_requests`] where the next step will find their tokens: from `index` on.
    /// Returns the index after them.
    pub fn note_samples(&mut self, plan: &Plan, chosen: impl Fn(usize) -> bool, mut index: usize) -> usize {
        for (_, (key, work)) in plan.work.iter().enumerate().filter(|(span, _)| chosen(*span)) {
            if let Some(sequence) = self.running.get_mut(key).filter(|sequence| sequence.samples(work)) {
                sequence.latest_sample = index;
                index += sequence.sample_count(work, plan.awaits_drafts);
            }
        }
        index
    }

    /// Hands a step's results to their sequences, which may have been preempted or aborted meanwhile. With
    /// `next_round_started` they keep their draft states, since the round from [`Self::plan_next_round`] uses them.
    pub fn apply(
        &mut self,
        plan: &Plan,
        outcome: Outcome,
        next_round_started: bool,
        observer: &dyn Observer,
    ) {
        let now = Instant::now();
        for (span, scores) in outcome.prompt_scores {
            let spoilt = scores.iter().any(|scores| scores.logprob.is_nan());
            let event =
                if spoilt { EventKind::Failed(Failure::NotFinite) } else { EventKind::PromptScores(scores) };
            self.deliver(plan.work[span].0, now, event);
        }
        for (span, rows) in outcome.hidden_states {
            let (key, work) = &plan.work[span];
            if let Some(event) = self.find(key).and_then(|sequence| sequence.pool(work, &rows)) {
                self.deliver(*key, now, event);
            }
        }
        let mut tokens = outcome.tokens.into_iter().peekable();
        while let Some(&(span, _)) = tokens.peek() {
            let (key, work) = &plan.work[span];
            let mut samples = std::iter::from_fn(|| Some(tokens.next_if(|token| token.0 == span)?.1));
            let sequence = self.running.get_mut(key).or_else(|| self.waiting.get_mut(key));
            if let Some(sequence) = sequence.or_else(|| self.parked.get_mut(key)) {
                let taken = sequence.take_samples(&mut samples, &work.drafts, self.speculator.as_mut(), now);
                if !next_round_started {
                    let first_wrong = (taken.accepted < work.drafts.len()).then_some(taken.accepted);
                    self.cache.settle_drafts(&mut sequence.block_tables, first_wrong);
                }
                if !work.drafts.is_empty() {
                    observer.drafts(work.drafts.len(), taken.accepted);
                }
                if taken.ended {
                    self.remove_choice(*key);
                }
            }
            samples.for_each(drop);
        }
        for (key, work) in &plan.work {
            if work.closes && self.find(key).is_some_and(|sequence| !sequence.samples(work)) {
                self.deliver(*key, now, EventKind::Advanced { token: None, finish: Some(Finish::Length) });
            }
        }
    }

    fn find(&mut self, key: &Key) -> Option<&mut Sequence> {
        self.running
            .get_mut(key)
            .or_else(|| self.waiting.get_mut(key))
            .or_else(|| self.parked.get_mut(key))
            .map(Box::as_mut)
    }

    /// Sends a sequence an event, and removes the sequence if that event ends it.
    fn deliver(&mut self, key: Key, now: Instant, kind: EventKind) {
        let Some(sequence) = self.find(&key) else { return };
        let ends = matches!(kind, EventKind::Advanced { finish: Some(_), .. } | EventKind::Failed(_));
        sequence.tell(kind, now);
        if ends {
            self.remove_choice(key);
        }
    }
}

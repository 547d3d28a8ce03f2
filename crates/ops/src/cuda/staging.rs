//! Packs all that a step's kernels need to know into one run of words, for one upload. Page tables stay on the device.

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

use super::choices::Choices;
use super::resident::{Key, Resident, Update};
use super::state_spans::StateWords;
use super::{Capacity, state_spans};
use crate::abi::{DeviceSampleRow, Patches, StateSpan as DeviceSpan, Tile};
use crate::plan::tiles::Tiler;
use crate::plan::{MAX_PATCHES, MIXED_GRAPH_RUNS, Path, resident_words, staged_words};
use crate::{Batch, CacheShape, InputToken, PAGE_TOKENS, Position, Span, StateSpan};

const PATCHES_WORDS: usize = size_of::<Patches>() / 4;

/// A list in the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section {
    pub at: usize,
    pub count: usize,
}

impl Section {
    /// Each with its place.
    fn items<'a, T: Pod>(self, words: &'a [u32]) -> impl Iterator<Item = (usize, T)> + 'a {
        let size = size_of::<T>() / 4;
        let items: &[T] = bytemuck::cast_slice(&words[self.at..][..self.count * size]);
        (self.at..).step_by(size).zip(items.iter().copied())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupLayout {
    pub slot_mapping: Section,
    /// For decode and for prefill.
    pub tiles: [Section; 2],
    pub merges: [Section; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Whether every span is a token and its drafts, and reads no page that another writes.
    pub only_decodes: bool,
    /// One word: how many rows are not padding.
    pub live_rows: Section,
    pub tokens: Section,
    pub positions: Section,
    pub adapters: Section,
    pub logits_indices: Section,
    pub groups: Vec<GroupLayout>,
    /// Those of a token and its drafts, and the longer ones.
    pub runs: [Section; 2],
    /// Of those runs, where the chunked kernels take them.
    pub delta_tiles: [Section; 2],
    /// Room for a graph's sample rows, all padding until they are filled in.
    pub sample_rows: Section,
    /// The tables and stops of the runs. They come last, so that their length moves nothing else.
    pub states: usize,
}

/// What a batch is padded to, so that a graph can be recorded for it. Padding stores nothing and attends to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Padding {
    /// Whether it has room for spans of any length.
    pub is_mixed: bool,
    pub rows: usize,
}

pub struct Stager {
    tilers: Vec<Tiler>,
    windows: Vec<Option<usize>>,
    blocks: usize,
    state_blocks: usize,
    capacity: Capacity,
    pub words: Vec<u32>,
    /// Of `words`. The resident lists follow.
    max_words: usize,
    pub resident: Resident,
    pub choices: Choices,
}

impl Stager {
    pub fn new(tilers: Vec<Tiler>, shape: &CacheShape, blocks: usize, capacity: Capacity) -> Result<Self> {
        let state_blocks = crate::plan::footprint(shape)?.state_blocks;
        let max_words = staged_words(&capacity, &tilers, shape)?;
        Ok(Self {
            max_words,
            resident: Resident::new(max_words..max_words + resident_words(&capacity, shape)),
            tilers,
            windows: shape.groups.iter().map(|group| group.window).collect(),
            blocks,
            state_blocks,
            capacity,
            words: Vec::new(),
            choices: Choices::default(),
        })
    }

    /// As in [`Layout`].
    pub fn only_decodes(&self, batch: &Batch) -> bool {
        batch.images.is_empty()
            && batch.groups.iter().all(|spans| {
                // A page is shared once it is full, which may be by the end of this step.
                let is_own = |writer: &Span, page: usize| {
                    spans.iter().filter(|span| span.table.get(page) == writer.table.get(page)).count() == 1
                };
                spans.iter().all(|span| {
                    let mut filled = span.start / PAGE_TOKENS..(span.start + span.rows) / PAGE_TOKENS;
                    span.rows <= 1 + self.capacity.drafts && filled.all(|page| is_own(span, page))
                })
            })
    }

    /// Of the device's buffer.
    pub fn device_words(&self) -> usize {
        self.resident.end()
    }

    /// For more words in this step.
    pub fn room(&self) -> usize {
        (self.max_words - 2 * MAX_PATCHES).saturating_sub(self.words.len() + self.choices.words())
    }

    /// The passes of one step, if there is room. A single one always has it. With padding, the layouts depend on that
    /// alone, if the batches fit it.
    pub fn stage(&mut self, passes: &[(&Batch, Option<Padding>)]) -> Result<Option<Vec<Layout>>> {
        passes.iter().try_for_each(|(batch, _)| self.check(batch))?;
        self.resident.begin_step();
        for _ in 0..2 {
            self.words.clear();
            self.words.extend([0; PATCHES_WORDS]);
            self.choices.begin_step(passes.iter().flat_map(|(batch, _)| &batch.pending));
            let mut states = StateWords::default();
            let layouts: Result<Option<Vec<_>>> =
                passes.iter().map(|&(batch, padding)| self.stage_pass(batch, padding, &mut states)).collect();
            if let Some(mut layouts) = layouts? {
                let at = self.push(states.words, None, 0).at;
                layouts.iter_mut().for_each(|layout| layout.states = at);
                return Ok(Some(layouts).filter(|_| self.room() > 0));
            }
            self.resident.forget();
        }
        Ok(None)
    }

    /// Adds the choices and the changes of the resident lists to the words. If the changes are many, it returns them apart, with their place.
    pub fn finish(&mut self) -> (&[u32], Option<(usize, &[u32])>) {
        let mut patches = Patches::zeroed();
        self.choices.append_to(&mut self.words, &mut patches);
        let run = match self.resident.take_update() {
            Update::Patches(changes) => {
                (patches.changes, patches.change_count) = (self.words.len() as u32, changes.len() as u32);
                self.words.extend(changes.as_flattened());
                None
            }
            Update::Run(at, words) => Some((at, words)),
        };
        self.words[..PATCHES_WORDS].copy_from_slice(bytemuck::cast_slice(&[patches]));
        (&self.words, run)
    }

    /// `None` if the resident lists are full.
    fn stage_pass(
        &mut self,
        batch: &Batch,
        padding: Option<Padding>,
        states: &mut StateWords,
    ) -> Result<Option<Layout>> {
        let (padded, mixed) =
            (padding.map(|padding| padding.rows), padding.filter(|padding| padding.is_mixed));
        let tokens = batch.tokens.iter().map(|fed| match *fed {
            InputToken::Known(token) => token,
            InputToken::OnDevice(request) => !(request as u32),
        });
        let live_rows = self.push([batch.tokens.len() as u32], None, 0);
        let tokens = self.push(tokens, padded, 0);
        let positions = self.push(batch.positions(), padded, [0; 3]);
        let adapters = self.push(batch.adapters(), padded, 0);
        let logits_indices = self.push(
            batch.logits_indices.iter().copied(),
            padded.map(|rows| rows.min(self.max_logits_rows())),
            0,
        );

        let (mut groups, mut last_block, mut is_full) = (Vec::new(), None, false);
        for group in 0..self.windows.len() {
            let spans = batch.groups.get(group).map_or(&[][..], Vec::as_slice);
            let slot_mapping =
                spans.iter().flat_map(Span::slots).map(|(block, slot)| [block as i32, slot as i32]);
            let work = self.tilers[group].cut(spans, (self.windows[group], &batch.images), |index, pages| {
                let span = &spans[index];
                let latest_end = span.start + span.rows + batch.pending(index).map_or(0, |span| span.drafts);
                let pages = &span.table[pages.start..latest_end.div_ceil(PAGE_TOKENS)];
                last_block = last_block.max(pages.iter().copied().reduce(u32::max));
                let place = self.resident.put(Key::Table(span.table.as_ptr().addr()), pages);
                is_full |= place.is_none();
                place.unwrap_or(0)
            });
            let max = [(0, padding), (1, mixed)]
                .map(|(form, padding)| Some(self.tilers[group].max(form, padding?.rows)));
            let ([few, many], [few_merges, many_merges]) = (work.tiles, work.merges);
            groups.push(GroupLayout {
                slot_mapping: self.push(slot_mapping, padded, [0, -1]),
                tiles: [(few, max[0]), (many, max[1])]
                    .map(|(tiles, max)| self.push_work(tiles, max.map(|max| max.0))),
                merges: [(few_merges, max[0]), (many_merges, max[1])]
                    .map(|(merges, max)| self.push_work(merges, max.map(|max| max.1))),
            });
        }
        if let Some(block) = last_block.filter(|&block| block as usize >= self.blocks) {
            bail!("a table names block {block} of {}", self.blocks);
        }
        let [decoding, longer] = state_spans::describe(&batch.runs, &self.capacity, states);
        let max_runs = match mixed {
            _ if self.state_blocks == 0 => [None; 2],
            Some(_) => MIXED_GRAPH_RUNS.map(|max| Some(max.min(self.capacity.sequences))),
            None => [padded.map(|rows| rows.min(self.capacity.sequences)), None],
        };
        let paths = self.capacity.paths;
        let kinds = [
            (&decoding, !paths.uses(Path::DeltaStep), 1),
            (&longer, paths.uses(Path::DeltaChunks), PAGE_TOKENS),
        ];
        let delta_tiles = [0, 1].map(|kind| {
            let (runs, is_chunked, rows_between_stops) = kinds[kind];
            let max =
                max_runs[kind].zip(padded).map(|(runs, rows)| rows.min(rows / rows_between_stops + 2 * runs));
            self.push_work(
                if is_chunked { state_spans::tiles(runs, &states.words) } else { Vec::new() },
                max.filter(|_| is_chunked),
            )
        });
        let runs = [self.push_work(decoding, max_runs[0]), self.push_work(longer, max_runs[1])];
        let sample_rows = self.push_work(Vec::<DeviceSampleRow>::new(), padded.filter(|_| mixed.is_none()));
        let layout = Layout {
            only_decodes: mixed.is_none() && self.only_decodes(batch),
            live_rows,
            tokens,
            positions,
            adapters,
            logits_indices,
            groups,
            runs,
            delta_tiles,
            sample_rows,
            states: 0,
        };
        if !batch.pending.is_empty() {
            self.stage_choices(batch, &layout, states);
        }
        Ok(Some(layout).filter(|_| !is_full))
    }

    /// For all that a staged pass has of its pending spans, but for their sample rows.
    fn stage_choices(&mut self, batch: &Batch, layout: &Layout, states: &mut StateWords) {
        let (words, choices) = (&self.words, &mut self.choices);
        let pending_rows = batch.pending_rows();
        for (rows, pending) in &pending_rows {
            if pending.is_fed {
                choices.token(pending, layout.tokens.at + rows.start);
            }
            for (at, position) in layout.positions.items::<Position>(words).skip(rows.start).take(rows.len())
            {
                choices.item(pending, at, |accepted| position.map(|axis| axis + accepted as u32));
            }
            for (group, spans) in layout.groups.iter().zip(&batch.groups) {
                let span = spans[pending.span];
                let slots = Vec::from_iter(Span { rows: span.rows + pending.drafts, ..span }.slots());
                for (index, row) in rows.clone().enumerate() {
                    let slot =
                        |accepted: usize| <[usize; 2]>::from(slots[index + accepted]).map(|word| word as u32);
                    choices.item(pending, group.slot_mapping.at + 2 * row, slot);
                }
            }
        }
        let starting_at = |row: i32| {
            let index = pending_rows.binary_search_by_key(&(row as usize), |(rows, _)| rows.start);
            index.ok().map(|index| pending_rows[index].1)
        };
        for ((group, tiler), &window) in layout.groups.iter().zip(&self.tilers).zip(&self.windows) {
            for (at, tile) in group.tiles[0].items::<Tile>(words).filter(|(_, tile)| tile.queries.count > 0) {
                if let Some(pending) = starting_at(tile.queries.first_row) {
                    choices.item(pending, at, |accepted| tiler.moved(tile, accepted, window));
                }
            }
        }
        for (at, run) in layout.runs[0].items::<DeviceSpan>(words).filter(|(_, run)| run.rows > 0) {
            if let Some(pending) = starting_at(run.first_row) {
                let [later, _] = state_spans::describe(&pending.runs, &self.capacity, states);
                let moved = |accepted: usize| DeviceSpan { first_row: run.first_row, ..later[accepted - 1] };
                choices.item(pending, at, |accepted| if accepted == 0 { run } else { moved(accepted) });
            }
        }
    }

    /// Whether the batch's pending spans, if it has any, take only the kernels whose inputs [`Choices`] can move.
    pub fn can_move(&self, batch: &Batch) -> bool {
        batch.pending.is_empty()
            || self.only_decodes(batch)
                && (self.state_blocks == 0 || self.capacity.paths.uses(Path::DeltaStep))
    }

    /// But for the prompts that are scored.
    fn max_logits_rows(&self) -> usize {
        self.capacity.decoding_rows().max(self.capacity.logit_rows())
    }

    /// Kernels follow these indices blindly.
    fn check(&self, batch: &Batch) -> Result<()> {
        let rows = batch.tokens.len();
        let known = |fed: &InputToken| match *fed {
            InputToken::Known(token) => (token as usize) < self.capacity.vocabulary,
            InputToken::OnDevice(request) => request < self.capacity.rows,
        };
        let covers = |spans: &Vec<Span>| spans.iter().map(|span| span.rows).sum::<usize>() == rows;
        let logits_indices = batch.logits_indices.len() <= rows
            && batch.logits_indices.iter().all(|&row| (row as usize) < rows);
        let placed = [0, rows].contains(&batch.positions.len());
        if !(logits_indices && placed && batch.tokens.iter().all(known) && batch.groups.iter().all(covers)) {
            bail!(
                "a batch of {rows} rows has a token, a position, a span or a wanted row that does not fit it"
            );
        }
        if self.state_blocks > 0 || !batch.runs.is_empty() {
            StateSpan::check(&batch.runs, rows, self.state_blocks, self.blocks)?;
        }
        for (rows, pending) in batch.pending_rows() {
            if pending.drafts >= PAGE_TOKENS || pending.sample + pending.drafts >= self.capacity.rows {
                bail!("a span follows samples that the step before cannot have had");
            }
            if self.state_blocks > 0 {
                StateSpan::check(&pending.runs, pending.drafts * rows.len(), self.state_blocks, self.blocks)?;
            }
        }
        Ok(())
    }

    fn push<T: Pod>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        padded: Option<usize>,
        padding: T,
    ) -> Section {
        let (at, size) = (self.words.len().next_multiple_of(4), size_of::<T>() / 4);
        self.words.resize(at, 0);
        for item in items {
            self.words.extend(bytemuck::cast_slice::<T, u32>(&[item]));
        }
        while self.words.len() < at + padded.unwrap_or(0) * size {
            self.words.extend(bytemuck::cast_slice::<T, u32>(&[padding]));
        }
        Section { at, count: (self.words.len() - at) / size }
    }

    /// Zeros are work with no queries.
    fn push_work<T: Pod>(&mut self, items: Vec<T>, padded: Option<usize>) -> Section {
        self.push(items, padded, T::zeroed())
    }
}

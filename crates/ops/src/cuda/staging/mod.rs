//! Packs all that a step's kernels need to know into one run of words, for one upload. Page tables stay on the device.

mod choices;
mod layout;
mod pending;

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

use self::choices::Choices;
pub use self::layout::{GroupLayout, Layout, Padding, Section};
use super::resident::{Key, ResidentLists, Update};
use super::state_spans::StateWords;
use super::{Capacity, state_spans};
use crate::abi::{DeviceSampleRow, Patches};
use crate::plan::tiles::{DECODE, PREFILL, Tiler};
use crate::plan::{MAX_PATCHES, MIXED_GRAPH_RUNS, Path, resident_words, staged_words};
use crate::{Batch, CacheShape, InputToken, PAGE_TOKENS, Span, StateSpan};

const PATCHES_WORDS: usize = size_of::<Patches>() / 4;

pub struct Stager {
    tilers: Vec<Tiler>,
    windows: Vec<Option<usize>>,
    blocks: usize,
    state_blocks: usize,
    capacity: Capacity,
    pub words: Vec<u32>,
    /// The most that `words` may hold. In the device's buffer the resident lists follow.
    max_words: usize,
    pub resident: ResidentLists,
    choices: Choices,
}

impl Stager {
    pub fn new(tilers: Vec<Tiler>, shape: &CacheShape, blocks: usize, capacity: Capacity) -> Result<Self> {
        let state_blocks = crate::plan::footprint(shape)?.state_blocks;
        let max_words = staged_words(&capacity, &tilers, shape)?;
        Ok(Self {
            max_words,
            resident: ResidentLists::new(max_words..max_words + resident_words(&capacity, shape)),
            tilers,
            windows: shape.groups.iter().map(|group| group.window).collect(),
            blocks,
            state_blocks,
            capacity,
            words: Vec::new(),
            choices: Choices::default(),
        })
    }

    /// Whether every span is a token and its drafts, and reads no page that another writes.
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

    /// The length that the device's buffer needs.
    pub fn device_words(&self) -> usize {
        self.resident.end()
    }

    /// How many more words this step may add.
    pub fn room(&self) -> usize {
        (self.max_words - 2 * MAX_PATCHES).saturating_sub(self.words.len() + self.choices.words())
    }

    /// Packs the passes of one step, or returns `None` if there is no room. A single pass always has room. The layout
    /// of a batch that fits its padding depends on that padding alone.
    pub fn stage(&mut self, passes: &[(&Batch, Option<Padding>)]) -> Result<Option<Vec<Layout>>> {
        passes.iter().try_for_each(|(batch, _)| self.check(batch))?;
        self.resident.begin_step();
        // If the resident lists fill up, the second try starts without those of earlier steps.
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

    /// Returns the words to upload, with the choices and the changes of the resident lists added. If the changes are
    /// many, it returns them apart, with their place.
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

    /// Returns `None` if the resident lists are full.
    fn stage_pass(
        &mut self,
        batch: &Batch,
        padding: Option<Padding>,
        states: &mut StateWords,
    ) -> Result<Option<Layout>> {
        let padded = padding.map(|padding| padding.rows);
        let is_mixed = padding.is_some_and(|padding| padding.is_mixed);
        let tokens = batch.tokens.iter().map(|fed| match *fed {
            InputToken::Known(token) => token,
            // `feed_sampled` knows it by its sign.
            InputToken::OnDevice(sample) => !(sample as u32),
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

        let mut groups = Vec::new();
        for group in 0..self.windows.len() {
            let Some(group) = self.stage_group(batch, group, padding)? else { return Ok(None) };
            groups.push(group);
        }
        let (runs, delta_tiles) = self.stage_runs(batch, padding, states);
        let sample_rows = self.push_work(Vec::<DeviceSampleRow>::new(), padded.filter(|_| !is_mixed));
        let layout = Layout {
            only_decodes: !is_mixed && self.only_decodes(batch),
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
            self.stage_pending_spans(batch, &layout, states);
        }
        Ok(Some(layout))
    }

    /// Stages one group's slots, page tables and attention tiles. Returns `None` if the resident lists are full.
    fn stage_group(
        &mut self,
        batch: &Batch,
        group: usize,
        padding: Option<Padding>,
    ) -> Result<Option<GroupLayout>> {
        let spans = batch.groups.get(group).map_or(&[][..], Vec::as_slice);
        let (mut last_block, mut is_full) = (None::<u32>, false);
        let work = self.tilers[group].cut(spans, (self.windows[group], &batch.images), |index, pages| {
            let span = &spans[index];
            let latest_end = span.start + span.rows + batch.pending(index).map_or(0, |span| span.drafts);
            let pages = &span.table[pages.start..latest_end.div_ceil(PAGE_TOKENS)];
            last_block = last_block.max(pages.iter().copied().reduce(u32::max));
            let place = self.resident.put(Key::Table(span.table.as_ptr().addr()), pages);
            is_full |= place.is_none();
            place.unwrap_or(0)
        });
        if let Some(block) = last_block.filter(|&block| block as usize >= self.blocks) {
            bail!("a table names block {block} of {}", self.blocks);
        }
        if is_full {
            return Ok(None);
        }
        let slot_mapping =
            spans.iter().flat_map(Span::slots).map(|(block, slot)| [block as i32, slot as i32]);
        // Only a mixed batch's graph has room for prefill tiles.
        let mixed = padding.filter(|padding| padding.is_mixed);
        let max_decode = padding.map(|padding| self.tilers[group].max(DECODE, padding.rows));
        let max_prefill = mixed.map(|padding| self.tilers[group].max(PREFILL, padding.rows));
        let ([decode_tiles, prefill_tiles], [decode_merges, prefill_merges]) = (work.tiles, work.merges);
        Ok(Some(GroupLayout {
            slot_mapping: self.push(slot_mapping, padding.map(|padding| padding.rows), [0, -1]),
            tiles: [
                self.push_work(decode_tiles, max_decode.map(|(tiles, _)| tiles)),
                self.push_work(prefill_tiles, max_prefill.map(|(tiles, _)| tiles)),
            ],
            merges: [
                self.push_work(decode_merges, max_decode.map(|(_, merges)| merges)),
                self.push_work(prefill_merges, max_prefill.map(|(_, merges)| merges)),
            ],
        }))
    }

    /// Stages the runs over recurrent states, and returns a layout's `runs` and `delta_tiles`.
    fn stage_runs(
        &mut self,
        batch: &Batch,
        padding: Option<Padding>,
        states: &mut StateWords,
    ) -> ([Section; 2], [Section; 2]) {
        let padded = padding.map(|padding| padding.rows);
        let [decoding, longer] = state_spans::describe(&batch.runs, &self.capacity, states);
        let max_runs = match padding.filter(|padding| padding.is_mixed) {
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
        (runs, delta_tiles)
    }

    /// The most rows that need logits in a step that scores no prompt.
    fn max_logits_rows(&self) -> usize {
        self.capacity.decoding_rows().max(self.capacity.logit_rows())
    }

    /// Kernels do not check the batch's indices, so this does.
    fn check(&self, batch: &Batch) -> Result<()> {
        let rows = batch.tokens.len();
        let known = |fed: &InputToken| match *fed {
            InputToken::Known(token) => (token as usize) < self.capacity.vocabulary,
            InputToken::OnDevice(sample) => sample < self.capacity.rows,
        };
        let covers = |spans: &Vec<Span>| spans.iter().map(|span| span.rows).sum::<usize>() == rows;
        let logits_fit = batch.logits_indices.len() <= rows
            && batch.logits_indices.iter().all(|&row| (row as usize) < rows);
        let positions_fit = [0, rows].contains(&batch.positions.len());
        if !(logits_fit && positions_fit && batch.tokens.iter().all(known) && batch.groups.iter().all(covers))
        {
            bail!(
                "a batch of {rows} rows has a token, a position, a span or a wanted row that does not fit it"
            );
        }
        if self.state_blocks > 0 || !batch.runs.is_empty() {
            StateSpan::check(&batch.runs, rows, self.state_blocks, self.blocks)?;
        }
        self.check_pending(batch)
    }

    /// Appends a list at a multiple of 16 bytes, and fills it with `padding` up to `padded` items.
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

    /// Pads with zeros, which kernels take as work with no queries.
    fn push_work<T: Pod>(&mut self, items: Vec<T>, padded: Option<usize>) -> Section {
        self.push(items, padded, T::zeroed())
    }
}

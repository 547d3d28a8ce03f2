//! Packs all that a step's kernels need to know into one run of words, for one upload.

use bytemuck::Pod;
use candle_core::{Result, bail};

use super::{Capacity, delta};
use crate::abi::DeviceSampleRow;
use crate::plan::tiles::Tiler;
use crate::{Batch, CacheShape, InputToken, Span, StateSpan};

/// A list in the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section {
    pub at: usize,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupLayout {
    pub slot_mapping: Section,
    pub tiles: [Section; 2],
    pub merges: Section,
    /// The most queries in any merge.
    pub merged_queries: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tokens: Section,
    pub positions: Section,
    pub logits_indices: Section,
    pub groups: Vec<GroupLayout>,
    /// Those of a token and its drafts, and the longer ones.
    pub runs: [Section; 2],
    /// Room for a graph's sample rows, all padding until they are filled in.
    pub sample_rows: Section,
    /// They come last, so that their length moves nothing else.
    pub tables: usize,
}

pub struct Stager {
    tilers: Vec<Tiler>,
    windows: Vec<Option<usize>>,
    blocks: usize,
    state_blocks: usize,
    capacity: Capacity,
    pub words: Vec<u32>,
}

impl Stager {
    pub fn new(tilers: Vec<Tiler>, shape: &CacheShape, blocks: usize, capacity: Capacity) -> Result<Self> {
        let state_blocks = crate::plan::footprint(shape)?.state_blocks;
        Ok(Self {
            tilers,
            windows: shape.groups.iter().map(|group| group.window).collect(),
            blocks,
            state_blocks,
            capacity,
            words: Vec::new(),
        })
    }

    /// With `padded`, no span has more than a token and its drafts, and the layout depends on that number alone: a
    /// graph can be recorded for it. Padding rows store nothing and attend to nothing.
    pub fn stage(&mut self, batch: &Batch, padded: Option<usize>) -> Result<Layout> {
        self.check(batch)?;
        self.words.clear();
        let tokens = batch.tokens.iter().map(|fed| match *fed {
            InputToken::Known(token) => token,
            InputToken::OnDevice(request) => !(request as u32),
        });
        let tokens = self.push(tokens, padded, 0);
        let positions = self.push(batch.positions(), padded, [0; 3]);
        let logits_indices = self.push(batch.logits_indices.iter().copied(), padded, 0);

        let (mut groups, mut tables) = (Vec::new(), Vec::new());
        for group in 0..self.windows.len() {
            let spans = batch.groups.get(group).map_or(&[][..], Vec::as_slice);
            let slot_mapping =
                spans.iter().flat_map(Span::slots).map(|(block, slot)| [block as i32, slot as i32]);
            let work = self.tilers[group].cut(spans, self.windows[group], &mut tables);
            let ([few, many], max) = (work.tiles, padded.map(|rows| self.tilers[group].max(0, rows)));
            let deepest = work.merges.iter().map(|merge| merge.queries.count as usize).max().unwrap_or(0);
            groups.push(GroupLayout {
                slot_mapping: self.push(slot_mapping, padded, [0, -1]),
                tiles: [self.push_work(few, max.map(|max| max.0)), self.push_work(many, None)],
                merges: self.push_work(work.merges, max.map(|max| max.1)),
                merged_queries: if padded.is_some() {
                    (self.tilers[group].group * (1 + self.capacity.drafts)).min(16)
                } else {
                    deepest
                },
            });
        }
        if let Some(block) = tables.iter().copied().max().filter(|&block| block as usize >= self.blocks) {
            bail!("a table names block {block} of {}", self.blocks);
        }
        let [decoding, longer] = delta::describe(&batch.runs, &self.capacity, &mut tables);
        let runs = [
            self.push_work(decoding, padded.filter(|_| self.state_blocks > 0)),
            self.push_work(longer, None),
        ];
        let sample_rows = self.push_work(Vec::<DeviceSampleRow>::new(), padded);
        let layout = Layout {
            tokens,
            positions,
            logits_indices,
            groups,
            runs,
            sample_rows,
            tables: self.push([], None, 0).at,
        };
        self.words.extend(tables);
        Ok(layout)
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

//! Which of a step's words depend on the accepted drafts of its [`PendingSpan`]s, and how. They become `Choices`.

use std::mem::offset_of;

use candle_core::{Result, bail};

use super::{Layout, Stager};
use crate::abi::{DeviceSampleRow, StateSpan as DeviceSpan, Tile};
use crate::cuda::sample_rows::fixed_point;
use crate::cuda::state_spans::{self, StateWords};
use crate::plan::Path;
use crate::plan::tiles::DECODE;
use crate::{Batch, PAGE_TOKENS, PendingSpan, Position, SampleRow, Span, StateSpan};

impl Stager {
    /// Whether the batch's pending spans, if it has any, take only the decode kernels, whose inputs can be moved.
    pub fn can_move(&self, batch: &Batch) -> bool {
        let has_decode_kernels = self.state_blocks == 0 || self.capacity.paths.uses(Path::DeltaStep);
        batch.pending.is_empty() || (self.only_decodes(batch) && has_decode_kernels)
    }

    /// Whether the step has room for its choices. One without pending spans has none.
    pub fn choices_fit(&self) -> bool {
        self.choices.words() == 0 || self.room() > 0
    }

    pub(super) fn check_pending(&self, batch: &Batch) -> Result<()> {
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

    /// Adds the choices for the tokens, positions, slots, attention tiles and runs of a pass that has been staged.
    pub(super) fn stage_pending_spans(&mut self, batch: &Batch, layout: &Layout, states: &mut StateWords) {
        let (words, choices) = (&self.words, &mut self.choices);
        let pending_rows = batch.pending_rows();
        for (rows, pending) in &pending_rows {
            if pending.is_fed {
                choices.token(pending, layout.tokens.at + rows.start);
            }
            let positions = layout.positions.items::<Position>(words).skip(rows.start).take(rows.len());
            for (at, position) in positions {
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
            let tiles = group.tiles[DECODE].items::<Tile>(words);
            for (at, tile) in tiles.filter(|(_, tile)| tile.queries.count > 0) {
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

    /// Adds the choices for a sample row that is staged from the word `at` on: its random number, and the accepted
    /// drafts that its penalties count.
    pub fn stage_pending_sample_row(
        &mut self,
        request: &SampleRow,
        at: usize,
        pending: &PendingSpan,
    ) -> Result<()> {
        let field = |offset: usize| at + offset / 4;
        if request.filters.is_some() {
            if request.later_uniforms.len() != pending.drafts {
                bail!("a sample row lacks a random number for some of its {} pending drafts", pending.drafts);
            }
            let uniforms = [&[request.uniform], request.later_uniforms].concat();
            let uniform = |accepted: usize| fixed_point(uniforms[accepted]);
            self.choices.item(pending, field(offset_of!(DeviceSampleRow, uniform)), uniform);
        }
        if request.penalties.apply() {
            let tokens_at = field(offset_of!(DeviceSampleRow, accepted));
            let count_at = field(offset_of!(DeviceSampleRow, accepted_count));
            self.choices.place_of_tokens(pending, tokens_at, &mut self.words);
            self.choices.item(pending, count_at, |accepted| accepted as u32);
        }
        Ok(())
    }
}

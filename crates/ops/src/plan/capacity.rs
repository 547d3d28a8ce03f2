//! The largest step that will ever run, from which the size of every buffer follows.

use super::{Path, Paths};
use crate::{EncoderWorkspace, Stage};

/// Above this a step takes far longer than its launches, which overlap with the step before.
const MAX_GRAPH_ROWS: usize = 256;
const MAX_LOGIT_ROWS: usize = 256;

/// Rows are padded to a multiple of it. cuBLASLt's manual asks for 4, but its block scales are known to need 8.
pub(crate) const CUBLASLT_ROWS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub rows: usize,
    pub sequences: usize,
    /// The most drafts that one sequence has in a step.
    pub drafts: usize,
    /// The most tokens of one sequence.
    pub length: usize,
    pub vocabulary: usize,
    /// The width of a row, summed over the buffers where logits are before they have the whole vocabulary.
    pub partial_logits: usize,
    /// The bytes of activations for each row, from a [`crate::Trace`].
    pub row_bytes: usize,
    pub graphs: bool,
    /// The most inputs of any quantized weight, or 0.
    pub quantized_inputs: usize,
    pub paths: Paths,
}

impl Capacity {
    pub(crate) fn encoder_workspace(&self, EncoderWorkspace { rows, row_bytes }: EncoderWorkspace) -> Self {
        Self {
            rows,
            sequences: 1,
            drafts: 0,
            length: rows,
            vocabulary: 1,
            partial_logits: 0,
            row_bytes,
            graphs: false,
            quantized_inputs: 0,
            paths: self.paths,
        }
    }

    pub(crate) fn padded_rows(&self) -> usize {
        self.rows.next_multiple_of(CUBLASLT_ROWS)
    }

    /// Logits exist twice: as the model gives them, and as they are sampled from.
    pub(crate) fn arena_bytes(&self) -> usize {
        let activations = self.padded_rows().saturating_mul(self.row_bytes);
        activations.saturating_add(self.logit_rows() * (2 * self.vocabulary + self.partial_logits) * 4)
    }

    /// Enough for a whole batch to share one reading of the weights, and for prompts to be scored briskly.
    pub(crate) fn logit_rows(&self) -> usize {
        self.decoding_rows().clamp(16, MAX_LOGIT_ROWS).min(self.rows)
    }

    pub(crate) fn decoding_rows(&self) -> usize {
        self.sequences.saturating_mul(1 + self.drafts)
    }

    /// The batch sizes that have a graph, rising. A batch is padded to the next.
    pub(crate) fn graph_rows(&self, stage: Stage) -> Vec<usize> {
        let max = match stage {
            Stage::Main => self.decoding_rows(),
            Stage::Draft => self.sequences,
        };
        let max = max.min(self.rows).min(MAX_GRAPH_ROWS);
        let next = |&rows: &usize| {
            let step = if rows < 8 { rows } else { (rows + 1).next_power_of_two().max(64) / 8 };
            (rows < max).then(|| max.min(rows + step))
        };
        std::iter::successors((self.graphs && self.paths.uses(Path::Graphs)).then_some(1), next).collect()
    }

    /// The numbers of sequences for which a round with these many passes of the drafter has a graph.
    pub(crate) fn round_graph_sequences(&self, drafts: usize) -> Vec<usize> {
        let fits = |sequences: &usize| sequences * (1 + drafts) <= self.rows.min(MAX_GRAPH_ROWS);
        self.graph_rows(Stage::Draft).into_iter().filter(fits).collect()
    }

    /// The most graphs that a server captures. With several ranks, the model has two for each size.
    pub fn graph_count(&self) -> usize {
        let rounds = (1..=self.drafts).map(|drafts| self.round_graph_sequences(drafts).len());
        let passes = [Stage::Main, Stage::Main, Stage::Draft].map(|stage| self.graph_rows(stage).len());
        rounds.chain(passes).sum::<usize>() + self.mixed_graph_rows().len()
    }

    /// The sizes that have a graph for batches with part of a prompt. At these, padding costs little beside reading the
    /// weights.
    pub(crate) fn mixed_graph_rows(&self) -> Vec<usize> {
        let max = self.rows.min(MAX_GRAPH_ROWS);
        let next = |&rows: &usize| (rows < max).then(|| max.min(rows + if rows < 64 { 16 } else { 32 }));
        let has_any = self.graphs && self.paths.uses(Path::Graphs) && self.paths.uses(Path::DeltaChunks);
        std::iter::successors(has_any.then_some(max.min(16)), next).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn graphs_reach_the_largest_batch_and_no_further() {
        let sizes = |sequences, rows, graphs| {
            Capacity {
                rows,
                sequences,
                graphs,
                drafts: 0,
                ..crate::selftest::TestLimits::MIN.capacity(Paths::default())
            }
            .graph_rows(Stage::Main)
        };
        assert_eq!(sizes(1, 2048, true), [1]);
        assert_eq!(sizes(100, 20, true), [1, 2, 4, 8, 16, 20]);
        assert_eq!(sizes(1024, 8192, true)[10..], [64, 80, 96, 112, 128, 160, 192, 224, 256]);
        assert!(sizes(64, 64, false).is_empty());
    }
}

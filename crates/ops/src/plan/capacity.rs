//! The largest step that will ever run, from which the size of every buffer follows.

use candle_core::{Result, bail};

use super::sizes::{
    BLAS_WORKSPACE_BYTES, CUBLASLT_ROWS, footprint, sampler_words, scratch_bytes, staged_words,
};
use super::tiles::{Tiler, partial_elements};
use super::{DeviceInfo, Path, Paths};
use crate::{CacheShape, EncoderWorkspace, PAGE_TOKENS, Stage};

/// Above this a step takes far longer than its launches, which overlap with the step before.
const MAX_GRAPH_ROWS: usize = 256;
const MAX_LOGIT_ROWS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub rows: usize,
    pub sequences: usize,
    /// The most that one sequence has in a step.
    pub drafts: usize,
    /// Of one sequence, in tokens.
    pub length: usize,
    pub vocabulary: usize,
    /// Of activations, from a [`crate::Trace`].
    pub row_bytes: usize,
    pub graphs: bool,
    /// The most inputs of any quantized weight, or 0.
    pub quantized_inputs: usize,
    pub paths: Paths,
}

impl Capacity {
    /// All device memory but the weights and the cache. It refuses a shape that the kernels do not have.
    pub fn working_bytes(&self, card: &DeviceInfo, shape: &CacheShape) -> Result<usize> {
        let tilers = Tiler::for_groups(card, shape, self)?;
        // Kernels count positions and places in a step's inputs in 32 bits.
        let staged = staged_words(self, &tilers, shape)?;
        if staged.max(self.length) > 1 << 29 {
            bail!(
                "{} sequences of {} tokens in steps of {} are too many. Lower --max-num-seqs or --max-model-len",
                self.sequences,
                self.length,
                self.rows
            );
        }
        let words = staged + partial_elements(&tilers) + sampler_words(self);
        let others = [self.arena_bytes(), 4 * words, BLAS_WORKSPACE_BYTES];
        Ok(scratch_bytes(self).into_iter().chain(others).fold(0, usize::saturating_add))
    }

    /// All that an encoder workspace takes beside its weights. It shares cuBLAS's workspace.
    pub fn encoder_workspace_bytes(
        &self,
        card: &DeviceInfo,
        encoder_workspace: EncoderWorkspace,
        shape: &CacheShape,
    ) -> Result<usize> {
        let cache = encoder_workspace.rows.div_ceil(PAGE_TOKENS) * footprint(shape)?.block_bytes;
        Ok(self.encoder_workspace(encoder_workspace).working_bytes(card, shape)? - BLAS_WORKSPACE_BYTES
            + cache)
    }

    pub(crate) fn encoder_workspace(&self, EncoderWorkspace { rows, row_bytes }: EncoderWorkspace) -> Self {
        Self {
            rows,
            sequences: 1,
            drafts: 0,
            length: rows,
            vocabulary: 1,
            row_bytes,
            graphs: false,
            quantized_inputs: 0,
            paths: self.paths,
        }
    }

    pub(crate) fn padded_rows(&self) -> usize {
        self.rows.next_multiple_of(CUBLASLT_ROWS)
    }

    /// Logits exist twice: as the model gives them, and as they are drawn from.
    pub(crate) fn arena_bytes(&self) -> usize {
        let activations = self.padded_rows().saturating_mul(self.row_bytes);
        activations.saturating_add(2 * self.logit_rows() * self.vocabulary * 4)
    }

    /// Enough for a whole batch to share one reading of the weights, and for prompts to be scored briskly.
    pub(crate) fn logit_rows(&self) -> usize {
        self.decoding_rows().clamp(16, MAX_LOGIT_ROWS).min(self.rows)
    }

    fn decoding_rows(&self) -> usize {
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

//! The working memory of the kernels of `moe.cuh`, and how their blocks share out an expert.

use candle_core::DType;

use super::DeviceInfo;
use crate::abi::{MOE_DECODE_WARPS, MOE_TILE_ROWS, MoeChoice, MoeTile};
use crate::{MoeShape, Precision};

/// How many outputs of a weight a warp of the decode kernel takes.
const STRIP_OUTPUTS: usize = 16;

impl MoeShape {
    /// What each row takes of the arena: its router's logits, its `route_words`, and for each of its choices the
    /// activations within that expert and those after it.
    pub(crate) fn workspace(self, precision: Precision) -> [(DType, usize); 4] {
        let choices = self.routing.choices();
        [
            (DType::F32, self.router_outputs),
            (DType::U32, self.route_words().iter().sum()),
            (precision.dtype(), choices * self.inner),
            (precision.dtype(), choices * self.hidden),
        ]
    }

    /// A row's share of `MoeArgs`' choices, tiles, sorted choices, arrivals and row scales.
    pub(crate) fn route_words(self) -> [usize; 5] {
        let choices = self.routing.choices();
        [
            choices * size_of::<MoeChoice>() / 4,
            choices * size_of::<MoeTile>() / 4,
            self.routing.all_experts(),
            self.hidden.div_ceil(STRIP_OUTPUTS),
            1,
        ]
    }

    /// Each tile has a choice, and only an expert's last is not full.
    pub(crate) fn max_tiles(self, rows: usize) -> usize {
        let choices = rows * self.routing.choices();
        choices.min(choices / MOE_TILE_ROWS + self.routing.all_experts())
    }

    /// How many warps of the decode kernel share a strip of a weight with these many outputs, and how many blocks that
    /// makes for each expert. They are the most with which all blocks run at once, two on a multiprocessor.
    pub(crate) fn decode_split(self, card: &DeviceInfo, rows: usize, outputs: usize) -> (usize, usize) {
        let blocks = |warps: usize| outputs.div_ceil(MOE_DECODE_WARPS / warps * STRIP_OUTPUTS);
        let fits = |warps: &usize| self.max_tiles(rows) * blocks(*warps) <= 2 * card.multiprocessors;
        let warps = [MOE_DECODE_WARPS, 4, 2].into_iter().find(fits).unwrap_or(1);
        (warps, blocks(warps))
    }
}

//! Sorts a model's attention layers into groups of one size, so that any block of the cache can serve any.

use anyhow::{Result, ensure};
use sconce_ops::{CacheShape, DeltaShape, KvGroup, KvLayer, Precision};

/// What a model's layers have asked of the cache, in their order.
#[derive(Debug, Default)]
pub struct CacheSpecs {
    pub attention: Vec<KvGroup>,
    recurrent: Option<DeltaShape>,
    /// The width of the row that each sequence's state keeps for a drafter, or 0.
    pub carried: usize,
}

impl CacheSpecs {
    /// Returns the layer's index among the recurrent ones.
    pub fn add_recurrent(&mut self, layer: DeltaShape) -> Result<usize> {
        let all = self.recurrent.get_or_insert(DeltaShape { layers: 0, ..layer });
        ensure!(
            *all == DeltaShape { layers: all.layers, ..layer },
            "all layers of linear attention, the model's and a drafter's, must have one shape on each rank. With \
             several ranks, draft_tensor_parallel_size splits the drafter too"
        );
        all.layers += 1;
        Ok(all.layers - 1)
    }

    /// The shape of a sequence's state. A model without recurrent layers has one only to carry a drafter's row.
    fn state(&self) -> Option<DeltaShape> {
        let only_a_row =
            DeltaShape { layers: 0, key_heads: 1, value_heads: 1, key_dim: 128, value_dim: 128, carried: 0 };
        let state = self.recurrent.or((self.carried > 0).then_some(only_a_row));
        state.map(|shape| DeltaShape { carried: self.carried, ..shape })
    }

    /// The cache's shape in the first pass, where a [`crate::loader::Loader`] has no plan and gives each layer its own
    /// group.
    pub fn unplanned(&self) -> CacheShape {
        CacheShape {
            layers: 1,
            groups: self.attention.clone(),
            precision: Precision::Bf16,
            delta: self.state(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct CachePlan {
    groups: Vec<KvGroup>,
    layers_per_block: usize,
    state: Option<DeltaShape>,
    /// The place of each attention layer.
    pub layers: Vec<KvLayer>,
}

/// The layers that have the same heads, window and mask.
struct Kind {
    group: KvGroup,
    layers: usize,
    /// How many of them share the place of one layer of the widest kind.
    packing: usize,
    /// How many of them have been given a place so far.
    placed: usize,
    /// The index of the group that they are filling.
    open_group: usize,
}

impl CachePlan {
    pub fn new(specs: &CacheSpecs) -> Self {
        let (mut kinds, mut kind_of_layer) = (Vec::<Kind>::new(), Vec::new());
        for &group in &specs.attention {
            let index = kinds.iter().position(|kind| kind.group == group).unwrap_or(kinds.len());
            if index == kinds.len() {
                let packing = group.packing(specs.attention.iter().copied());
                kinds.push(Kind { group, layers: 0, packing, placed: 0, open_group: 0 });
            }
            kinds[index].layers += 1;
            kind_of_layer.push(index);
        }
        let places = kinds.iter().map(|kind| (kind.group, kind.layers.div_ceil(kind.packing)));
        let layers_per_block = group_size(&Vec::from_iter(places));

        let (mut groups, mut layers) = (Vec::new(), Vec::new());
        for index in kind_of_layer {
            let kind = &mut kinds[index];
            if kind.placed.is_multiple_of(layers_per_block * kind.packing) {
                kind.open_group = groups.len();
                groups.push(kind.group);
            }
            let place = KvLayer::new(kind.open_group, kind.placed / kind.packing % layers_per_block);
            layers.push(KvLayer { first_head: kind.placed % kind.packing * kind.group.kv_heads, ..place });
            kind.placed += 1;
        }
        Self { groups, layers_per_block, state: specs.state(), layers }
    }

    pub fn shape(&self, precision: Precision) -> CacheShape {
        CacheShape {
            layers: self.layers_per_block,
            groups: self.groups.clone(),
            precision,
            delta: self.state,
        }
    }
}

/// The largest number of layers in a group that wastes little, given each kind and the places that it takes. Each group
/// has block tables of its own, so few groups are better, but the last group of a kind is padded.
///
/// A kind with a window may be padded by an eighth, since the window bounds the waste. The others may be padded only if
/// there are several, as with a draft model, and then by a sixteenth of their total.
fn group_size(kinds: &[(KvGroup, usize)]) -> usize {
    let (windowed, full): (Vec<_>, Vec<_>) = kinds.iter().partition(|(kind, _)| kind.window.is_some());
    let allowed = if full.len() > 1 { full.iter().map(|(_, count)| count).sum::<usize>() / 16 } else { 0 };
    let suits = |&size: &usize| {
        let padding = |&(_, count): &(KvGroup, usize)| count.next_multiple_of(size) - count;
        windowed.iter().all(|kind| padding(kind) <= kind.1 / 8)
            && full.iter().map(padding).sum::<usize>() <= allowed
    };
    (1..=kinds.iter().map(|kind| kind.1).min().unwrap_or(1) + allowed).rfind(suits).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(windows: impl IntoIterator<Item = Option<usize>>) -> CachePlan {
        let attention =
            windows.into_iter().map(|window| KvGroup { window, ..KvGroup::plain(4, 2, 64) }).collect();
        CachePlan::new(&CacheSpecs { attention, ..CacheSpecs::default() })
    }

    #[test]
    fn mixed_layers_make_groups_of_one_size() {
        let mixed = plan([Some(8), Some(8), None, Some(8), Some(8), None]);
        assert_eq!(Vec::from_iter(mixed.groups.iter().map(|group| group.window)), [Some(8), None, Some(8)]);
        let places = Vec::from_iter(mixed.layers.iter().map(|place| (place.group, place.layer)));
        assert_eq!(places, [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]);
        assert_eq!(plan([None; 30]).layers_per_block, 30);
    }

    #[test]
    fn layers_of_half_the_width_share_their_places() {
        // These are the heads of Gemma 4 31B.
        let (sliding, full) =
            (KvGroup { window: Some(1024), ..KvGroup::plain(32, 16, 256) }, KvGroup::plain(32, 4, 512));
        let attention = (1..=60).map(|layer| if layer % 6 > 0 { sliding } else { full }).collect();
        let plan = CachePlan::new(&CacheSpecs { attention, ..CacheSpecs::default() });
        assert_eq!(
            (plan.layers_per_block, plan.groups.iter().filter(|&&group| group == full).count()),
            (5, 1)
        );
        assert_eq!(
            [5, 11, 17].map(|layer| (plan.layers[layer].layer, plan.layers[layer].first_head)),
            [(0, 0), (0, 4), (1, 0)]
        );
    }

    #[test]
    fn gemma_3_has_seven_groups_with_26_layers_or_34() {
        for layers in [26, 34] {
            assert_eq!(plan((1..=layers).map(|layer| (layer % 6 > 0).then_some(512))).groups.len(), 7);
        }
    }
}

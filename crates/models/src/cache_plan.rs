//! Sorts a model's attention layers into groups of one size, so that any block of the cache can serve any.

use sconce_engine::CacheGroup;
use sconce_ops::KvLayer;

#[derive(Debug)]
pub struct CachePlan {
    pub groups: Vec<CacheGroup>,
    pub layers_per_block: usize,
    /// One for each layer.
    pub slot_mapping: Vec<KvLayer>,
}

impl CachePlan {
    /// `windows` has each layer's window, or `None` where it sees everything.
    pub fn new(windows: &[Option<usize>]) -> Self {
        let alike =
            |layers: &[Option<usize>], window| layers.iter().filter(|&&other| other == window).count();
        let divides_all =
            |size: &usize| windows.iter().all(|&window| alike(windows, window).is_multiple_of(*size));
        let layers_per_block = (1..=windows.len()).rfind(divides_all).unwrap_or(1);
        let mut plan = Self { groups: Vec::new(), layers_per_block, slot_mapping: Vec::new() };
        for (index, &window) in windows.iter().enumerate() {
            let layer = alike(&windows[..index], window) % layers_per_block;
            let kind = window.map_or(CacheGroup::Full, CacheGroup::Window);
            let group =
                plan.groups.iter().rposition(|&group| group == kind).filter(|_| layer > 0).unwrap_or_else(
                    || {
                        plan.groups.push(kind);
                        plan.groups.len() - 1
                    },
                );
            plan.slot_mapping.push(KvLayer::new(group, layer));
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixed_layers_make_groups_of_one_size() {
        let plan = CachePlan::new(&[Some(8), Some(8), None, Some(8), Some(8), None]);
        assert_eq!(plan.groups, [CacheGroup::Window(8), CacheGroup::Full, CacheGroup::Window(8)]);
        let slot_mapping: Vec<_> =
            plan.slot_mapping.iter().map(|kv_layer| (kv_layer.group, kv_layer.layer)).collect();
        assert_eq!(slot_mapping, [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]);
        assert_eq!(CachePlan::new(&[None; 30]).layers_per_block, 30);
    }
}

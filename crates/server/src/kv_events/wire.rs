//! A batch of cache events in vLLM's MessagePack format.

use sconce_engine::{CacheEvent, CacheGroup, Medium, PAGE_TOKENS, PageHash, Pages};
use serde::{Serialize, Serializer};

struct BlockHash<'a> {
    hash: &'a PageHash,
    as_integer: bool,
}

impl Serialize for BlockHash<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.hash.last_chunk().filter(|_| self.as_integer) {
            Some(&last) => out.serialize_u64(u64::from_be_bytes(last)),
            None => out.serialize_bytes(self.hash),
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event<'a> {
    BlockStored {
        block_hashes: Vec<BlockHash<'a>>,
        parent_block_hash: Option<BlockHash<'a>>,
        token_ids: &'a [u32],
        block_size: usize,
        lora_id: Option<u64>,
        medium: &'static str,
        lora_name: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        extra_keys: Option<Vec<Option<&'a [String]>>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        group_idx: Option<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_kind: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_sliding_window: Option<usize>,
    },
    BlockRemoved {
        block_hashes: Vec<BlockHash<'a>>,
        medium: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        group_idx: Option<usize>,
    },
    AllBlocksCleared,
}

pub struct Batch {
    /// In seconds since 1970.
    pub time: f64,
    pub events: Vec<CacheEvent>,
    /// The groups of the cache that the events are about.
    pub groups: std::sync::Arc<[CacheGroup]>,
}

impl Batch {
    pub fn encode(&self, replica: usize, integer_hashes: bool) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        let events = Vec::from_iter(self.events.iter().map(|event| self.event(event, integer_hashes)));
        rmp_serde::to_vec_named(&(self.time, events, replica))
    }

    fn event<'a>(&self, event: &'a CacheEvent, as_integer: bool) -> Event<'a> {
        let hash = |hash| BlockHash { hash, as_integer };
        let describe = |pages: &'a Pages| {
            let medium = if pages.medium == Medium::Device { "GPU" } else { "CPU" };
            let group_idx = (*self.groups != [CacheGroup::Full]).then_some(pages.group);
            (pages.hashes.iter().map(hash).collect(), medium, group_idx)
        };
        match event {
            CacheEvent::Stored(pages, contents) => {
                let (block_hashes, medium, group_idx) = describe(pages);
                let keys = &contents.extra_keys;
                let window = match self.groups[pages.group] {
                    CacheGroup::Window(window) => Some(window),
                    _ => None,
                };
                Event::BlockStored {
                    block_hashes,
                    parent_block_hash: contents.parent.as_ref().map(hash),
                    token_ids: &contents.tokens,
                    block_size: PAGE_TOKENS,
                    lora_id: contents.adapter.as_ref().map(|(id, _)| *id),
                    medium,
                    lora_name: contents.adapter.as_ref().map(|(_, name)| name.as_str()),
                    extra_keys: keys.iter().any(|keys| !keys.is_empty()).then(|| {
                        keys.iter().map(|keys| Some(&keys[..]).filter(|keys| !keys.is_empty())).collect()
                    }),
                    group_idx,
                    kv_cache_spec_kind: group_idx
                        .map(|_| if window.is_some() { "sliding_window" } else { "full_attention" }),
                    kv_cache_spec_sliding_window: window,
                }
            }
            CacheEvent::Removed(pages) => {
                let (block_hashes, medium, group_idx) = describe(pages);
                Event::BlockRemoved { block_hashes, medium, group_idx }
            }
            CacheEvent::Cleared => Event::AllBlocksCleared,
        }
    }
}

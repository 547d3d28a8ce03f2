//! Changes to the set of cached pages, for routers that send a request where its prefix is.

use std::ops::Range;

use super::PAGE_TOKENS;
use super::hash::{HashChain, PageHash};
use super::pool::Key;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Medium {
    Device,
    Host,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CacheEvent {
    Stored(Pages, Contents),
    Removed(Pages),
    Cleared,
}

/// Pages of one group, in one tier of the cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Pages {
    pub medium: Medium,
    pub group: usize,
    pub hashes: Vec<PageHash>,
}

/// What consecutive pages on the device hold. It is empty for pages on the host, since the device had them first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub parent: Option<PageHash>,
    pub tokens: Vec<u32>,
    /// The adapter's id and name.
    pub adapter: Option<(u64, String)>,
    /// For each page, what else its hash depends on.
    pub extra_keys: Vec<Vec<String>>,
}

/// One tier's events since they were last taken. Snapshots have none.
pub struct EventLog {
    pub medium: Medium,
    pub events: Vec<CacheEvent>,
}

impl EventLog {
    fn page(&self, key: Key) -> Option<Pages> {
        let Key::Page(group, hash) = key else { return None };
        Some(Pages { medium: self.medium, group, hashes: vec![hash] })
    }

    pub fn removed(&mut self, key: Key) {
        match (self.page(key), self.events.last_mut()) {
            (Some(page), Some(CacheEvent::Removed(last))) if last.group == page.group => {
                last.hashes.extend(page.hashes)
            }
            (page, _) => self.events.extend(page.map(CacheEvent::Removed)),
        }
    }

    pub fn stored_on_host(&mut self, key: Key) {
        match (self.page(key), self.events.last_mut()) {
            (Some(page), Some(CacheEvent::Stored(last, _))) if last.group == page.group => {
                last.hashes.extend(page.hashes)
            }
            (page, _) => self.events.extend(page.map(|page| CacheEvent::Stored(page, Contents::default()))),
        }
    }

    /// Logs that the device has these `pages` of the `tokens`, which the chain has hashed.
    pub fn stored(&mut self, group: usize, chain: &HashChain, tokens: &[u32], pages: Range<usize>) {
        let (hashes, adapter) =
            (chain.known(), chain.request().and_then(|request| request.adapter.as_deref()));
        let contents = Contents {
            parent: pages.start.checked_sub(1).map(|page| hashes[page]),
            tokens: tokens[pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS].into(),
            adapter: adapter.map(|adapter| (adapter.id(), adapter.name.clone())),
            extra_keys: pages.clone().map(|page| chain.extra_keys(page)).collect(),
        };
        self.events.push(CacheEvent::Stored(
            Pages { medium: self.medium, group, hashes: hashes[pages].into() },
            contents,
        ));
    }
}

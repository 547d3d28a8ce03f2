//! What a router knows of a cache from its events alone.

use std::collections::{HashMap, HashSet};

use crate::*;

/// A page's parent, its tokens and its extra keys.
type Identity = (Option<PageHash>, Vec<u32>, Vec<String>);

#[derive(Default)]
pub struct Mirror {
    pub pages: HashSet<(Medium, usize, PageHash)>,
    hashes: HashMap<Identity, PageHash>,
}

impl Mirror {
    pub fn follow(&mut self, event: CacheEvent) {
        match event {
            CacheEvent::Stored(
                Pages { medium, group, hashes },
                Contents { mut parent, tokens, extra_keys, .. },
            ) => {
                assert!(hashes.iter().all(|&hash| self.pages.insert((medium, group, hash))), "stored twice");
                for ((hash, tokens), keys) in
                    hashes.into_iter().zip(tokens.chunks(PAGE_TOKENS)).zip(extra_keys)
                {
                    self.hashes.insert((parent.replace(hash), tokens.into(), keys), hash);
                }
            }
            CacheEvent::Removed(Pages { medium, group, hashes }) => {
                assert!(hashes.iter().all(|&hash| self.pages.remove(&(medium, group, hash))), "never stored");
            }
            CacheEvent::Cleared => self.pages.clear(),
        }
    }

    /// The cached tokens of a prompt without a salt, in a cache of one full group. Its last token is always computed.
    pub fn cached_tokens(&self, prompt: &[u32]) -> usize {
        let mut parent = None;
        let is_cached = |page: &&[u32]| {
            parent = self.hashes.get(&(parent, page.to_vec(), Vec::new())).copied();
            parent.is_some_and(|hash| {
                [Medium::Device, Medium::Host].iter().any(|&tier| self.pages.contains(&(tier, 0, hash)))
            })
        };
        PAGE_TOKENS * prompt[..prompt.len() - 1].chunks_exact(PAGE_TOKENS).take_while(is_cached).count()
    }
}

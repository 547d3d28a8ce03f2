//! A page's identity is a hash of its tokens, of the images that begin in it, and of everything before it.

use std::sync::Arc;

use super::PAGE_TOKENS;

pub type PageHash = [u8; 32];
/// Each with the index of its first token. The tokens of all images are alike.
pub type ImageHashes = Arc<[(usize, [u8; 32])]>;

/// Who may share a sequence's pages.
#[derive(Clone, Copy)]
pub enum CacheScope<'a> {
    /// Every request with the same salt and the same adapter's id, or with none.
    Salted(Option<&'a str>, Option<u64>),
    /// Only the choices of the request with this number.
    Request(u64),
}

pub struct HashChain {
    root: PageHash,
    images: ImageHashes,
    pages: Vec<PageHash>,
}

impl HashChain {
    pub fn new(cache_scope: CacheScope, images: ImageHashes) -> Self {
        // Each kind of root has a key of its own, so no salt can pose as a page or as a request.
        let root = match cache_scope {
            CacheScope::Salted(salt, adapter) => {
                let salted = blake3::derive_key("sconce cache salt", salt.unwrap_or_default().as_bytes());
                adapter.map_or(salted, |id| {
                    blake3::derive_key("sconce adapter", &[&salted[..], &id.to_le_bytes()].concat())
                })
            }
            CacheScope::Request(number) => blake3::derive_key("sconce private pages", &number.to_le_bytes()),
        };
        Self { root, images, pages: Vec::new() }
    }

    /// The hashes of the full pages of `tokens`, which must agree with those of earlier calls.
    pub fn of(&mut self, tokens: &[u32]) -> &[PageHash] {
        let pages = tokens.as_chunks::<PAGE_TOKENS>().0;
        if self.pages.is_empty() {
            // With room for output, or an early token would move a long prompt's hashes.
            self.pages.reserve(2 * pages.len());
        }
        for page in pages.iter().skip(self.pages.len()) {
            let parent = self.pages.last().unwrap_or(&self.root);
            let mut hash = blake3::keyed_hash(parent, page.map(u32::to_le_bytes).as_flattened());
            for (start, image) in self.images.iter().filter(|image| image.0 / PAGE_TOKENS == self.pages.len())
            {
                hash = blake3::keyed_hash(hash.as_bytes(), &[&start.to_le_bytes()[..], image].concat());
            }
            self.pages.push(hash.into());
        }
        &self.pages[..pages.len()]
    }
}

//! A page's identity is a hash of its tokens, of the images that begin in it, and of everything before it.

use std::sync::Arc;

use super::PAGE_TOKENS;
use crate::Request;

pub type PageHash = [u8; 32];
/// Each image's first position and hash. All images have the same token ids, so only this tells them apart.
pub type ImageHashes = Arc<[(usize, [u8; 32])]>;

pub fn image_hashes(request: &Request) -> ImageHashes {
    request.images.iter().map(|image| (image.start, *image.hash())).collect()
}

/// Who may share a sequence's pages.
#[derive(Clone, Copy)]
pub enum CacheScope<'a> {
    /// Every request with the same salt and the same adapter's id as this one, or with none.
    Salted(&'a Arc<Request>),
    /// Only the choices of the request with this number.
    Request(u64),
}

pub struct HashChain {
    root: PageHash,
    /// `None` if the pages are private to one request.
    request: Option<Arc<Request>>,
    images: ImageHashes,
    pages: Vec<PageHash>,
}

impl HashChain {
    pub fn new(cache_scope: CacheScope, images: ImageHashes) -> Self {
        // Each kind of root has a key of its own, so no salt can pose as a page or as a request.
        let root = match cache_scope {
            CacheScope::Salted(request) => {
                let salt = request.cache_salt.as_deref().unwrap_or_default();
                let salted = blake3::derive_key("sconce cache salt", salt.as_bytes());
                request.adapter.as_ref().map_or(salted, |adapter| {
                    blake3::derive_key("sconce adapter", &[&salted[..], &adapter.id().to_le_bytes()].concat())
                })
            }
            CacheScope::Request(number) => blake3::derive_key("sconce private pages", &number.to_le_bytes()),
        };
        let request =
            if let CacheScope::Salted(request) = cache_scope { Some(request.clone()) } else { None };
        Self { root, request, images, pages: Vec::new() }
    }

    pub fn request(&self) -> Option<&Request> {
        self.request.as_deref()
    }

    /// All that [`Self::of`] has made so far.
    pub fn known(&self) -> &[PageHash] {
        &self.pages
    }

    /// What a page's hash depends on beside its tokens, as vLLM lists it: the adapter's name, the hashes of images that
    /// begin in the page, and for the first page the salt.
    pub fn extra_keys(&self, page: usize) -> Vec<String> {
        let Some(request) = self.request() else { return Vec::new() };
        let images = self.images.iter().filter(|image| image.0 / PAGE_TOKENS == page);
        let images = images.map(|image| blake3::Hash::from(image.1).to_string());
        let adapter = request.adapter.iter().map(|adapter| adapter.name.clone());
        adapter.chain(images).chain(request.cache_salt.iter().filter(|_| page == 0).cloned()).collect()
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

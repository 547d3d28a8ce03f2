//! A request that is run as a series of others, such as a beam search. An abort reaches it between them too, and they
//! share their pages even with prefix caching off.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::{Invalid, Limits, Logprobs, Request, RequestSpec, Sampling, Stopping};

#[derive(Debug)]
pub struct Search {
    request: Arc<Request>,
    /// Whether each of its prompts has been aborted.
    aborted: Vec<AtomicBool>,
    /// The number of the request that is its first step.
    pub(crate) id: OnceLock<u64>,
}

impl Search {
    pub fn new(request: Arc<Request>) -> Arc<Self> {
        let aborted = request.prompts.iter().map(|_| AtomicBool::new(false)).collect();
        Arc::new(Self { request, aborted, id: OnceLock::new() })
    }

    /// Asks for the `top` tokens after one of its prompts and each of `outputs`, as one choice for each.
    pub fn step<'a>(
        self: &Arc<Self>,
        prompt: usize,
        outputs: impl Iterator<Item = &'a [u32]>,
        top: usize,
        limits: &Limits,
    ) -> Result<Request, Invalid> {
        let logprobs = Some(Logprobs { top: top.min(limits.vocab_size), ..Logprobs::default() });
        let spec = RequestSpec {
            prompts: outputs.map(|output| [&self.request.prompts[prompt][..], output].concat()).collect(),
            n: 1,
            sampling: Sampling { temperature: 0.0, logprobs, ..Sampling::default() },
            stopping: Stopping { max_tokens: 1, ..Stopping::default() },
            priority: self.request.priority,
            adapter: self.request.adapter.clone(),
            cache_salt: self.request.cache_salt.clone(),
            ..RequestSpec::default()
        };
        let step = Request::new(spec, &Limits { max_logprobs: usize::MAX, ..*limits })?;
        Ok(step.within(self.clone(), prompt, self.request.images.clone()))
    }

    /// Aborts the prompts for which `is_named` holds. Returns whether there were any.
    pub(crate) fn abort(&self, is_named: impl Fn(&str, usize) -> bool) -> bool {
        let named = (0..self.aborted.len()).filter(|&prompt| is_named(&self.request.name, prompt));
        named.filter(|&prompt| !self.aborted[prompt].swap(true, Ordering::Relaxed)).count() > 0
    }

    pub(crate) fn is_aborted(&self, prompt: usize) -> bool {
        self.aborted[prompt].load(Ordering::Relaxed)
    }
}

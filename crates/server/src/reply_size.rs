//! What a reply is charged to the memory budget: an estimate for each token, over all the forms that it passes through.

use sconce_chat::Prepared;
use sconce_engine::{OverBudget, Request};

use crate::start::{Dialect, Start};

/// A token's id and text, in a delta and in JSON.
pub const TOKEN_BYTES: usize = 32;
/// The same for one logprob.
pub const LOGPROB_BYTES: usize = 256;
/// An event on its way from the engine.
const EVENT_BYTES: usize = 96;
/// Tokens and logprobs take this many times more in the Responses API, whose events repeat a tree of JSON values.
const RESPONSES_TOKEN_FACTOR: usize = 4;
const RESPONSES_LOGPROB_FACTOR: usize = 16;
/// A beam's copy of a token, in its step's request and in the engine.
const BEAM_TOKEN_BYTES: usize = 16;

/// Charges for the prompt's logprobs, and returns what each token of output is to be charged.
pub fn charge_reply(Prepared { request, memory, .. }: &Prepared, start: &Start) -> Result<usize, OverBudget> {
    let listed = |top: usize| top.saturating_add(1).saturating_mul(LOGPROB_BYTES);
    memory.grow(request.prompt_logprobs.map_or(0, listed).saturating_mul(request.prompt_of(0).len()))?;
    if start.beams.is_some() {
        let longest = request.prompts.iter().map(Vec::len).max().unwrap_or(0);
        memory.grow(request.n * longest * BEAM_TOKEN_BYTES)?;
    }

    let logprobs = request.sampling.logprobs.as_ref();
    let logprob_bytes =
        logprobs.map_or(0, |logprobs| listed(logprobs.token_ids.as_ref().map_or(logprobs.top, Vec::len)));
    let (token_factor, logprob_factor) = match start.dialect {
        Dialect::Responses => (RESPONSES_TOKEN_FACTOR, RESPONSES_LOGPROB_FACTOR),
        Dialect::Chat | Dialect::Other => (1, 1),
    };
    let token_bytes = logprob_bytes
        .saturating_mul(logprob_factor)
        .saturating_add((EVENT_BYTES + TOKEN_BYTES) * token_factor);
    // A reply that cannot fit is refused before any work is done for it.
    if start.keeps_tokens() {
        memory.check(fewest_tokens(request).saturating_mul(token_bytes))?;
    }
    Ok(token_bytes)
}

/// The fewest tokens that a request can generate, unless it meets a stop string or a stop token.
fn fewest_tokens(request: &Request) -> usize {
    let fewest = if request.stopping.ignore_eos { usize::MAX } else { request.stopping.min_tokens.max(1) };
    (0..request.choices()).map(|choice| request.max_tokens_of(choice).min(fewest)).sum()
}

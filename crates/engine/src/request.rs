//! The only way to make a [`Request`], which checks all that the engine and the kernels rely on.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::{Adapter, Charge, Grammar, MediaItem, OverBudget, Pooling, Sampling, Search, Stopping};

/// Below this, dividing by the temperature would overflow.
const MIN_TEMPERATURE: f32 = 0.01;
const MAX_BIAS: f32 = 100.0;
/// The most bad words that a request may have, and the most token ids whose logprobs it may ask for.
const MAX_LISTED: usize = 128;

/// What is wrong with a request, in words for its sender.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Invalid {
    pub param: &'static str,
    pub message: String,
    /// Each dialect has words of its own for this cause.
    pub overflow: Option<Overflow>,
}

/// A prompt that is too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overflow {
    pub max_model_len: usize,
    /// The prompt has at least this many tokens.
    pub tokens: usize,
}

impl Invalid {
    /// The message is `param` followed by `problem`.
    pub fn new(param: &'static str, problem: impl std::fmt::Display) -> Self {
        Self::worded(param, format!("{param} {problem}"))
    }

    pub fn worded(param: &'static str, message: String) -> Self {
        Self { param, message, overflow: None }
    }

    /// Clients match on the wording, and shorten their conversation. Unless `is_exact`, it may have more `tokens`.
    pub fn too_long(max_model_len: usize, tokens: usize, is_exact: bool) -> Self {
        let message = format!(
            "This model's maximum context length is {max_model_len} tokens. However, your prompt has {}{tokens} input \
             tokens, which leaves no room for output. Please shorten it.",
            if is_exact { "" } else { "at least " }
        );
        Self { param: "input_tokens", message, overflow: Some(Overflow { max_model_len, tokens }) }
    }
}

/// Why a request is not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Memory(#[from] OverBudget),
    #[error("{0}")]
    Busy(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub vocab_size: usize,
    pub max_model_len: usize,
    pub max_logprobs: usize,
    /// For one request: its prompts times `n`.
    pub max_choices: usize,
    /// The most tokens of one image, or 0 if the model takes none.
    pub max_image_tokens: usize,
}

/// A request before it is checked. Choice `prompt × n + sample` continues `prompts[prompt]`.
#[derive(Clone, Debug, Default)]
pub struct RequestSpec {
    /// The name by which an operator can abort it.
    pub name: String,
    pub prompts: Vec<Vec<u32>>,
    /// In order. A request with images has only one prompt.
    pub images: Vec<MediaItem>,
    pub n: usize,
    pub sampling: Sampling,
    pub stopping: Stopping,
    pub grammar: Option<Arc<dyn Grammar>>,
    /// How many alternatives to report at each position of the prompt.
    pub prompt_logprobs: Option<usize>,
    /// Lower goes first.
    pub priority: i64,
    /// Cached prefixes are shared only under the same salt.
    pub cache_salt: Option<String>,
    /// Of a chat's prompt, how many tokens its later turns will begin with. A template may rewrite the rest.
    pub stable_prefixes: [Option<usize>; 2],
    pub adapter: Option<Arc<Adapter>>,
    /// Asks for hidden states, in place of output and of scores.
    pub pooling: Option<Pooling>,
}

#[derive(Clone, Debug)]
pub struct Request {
    spec: RequestSpec,
    max_model_len: usize,
    memory: Charge,
    /// What each token of output is charged.
    token_bytes: usize,
    /// The search that this request is a step of, and the index of that search's prompt.
    search: Option<(Arc<Search>, usize)>,
}

impl std::ops::Deref for Request {
    type Target = RequestSpec;

    fn deref(&self) -> &RequestSpec {
        &self.spec
    }
}

impl Request {
    pub fn new(mut spec: RequestSpec, limits: &Limits) -> Result<Self, Invalid> {
        if spec.pooling.is_some() {
            (spec.stopping, spec.prompt_logprobs, spec.n) = (Stopping::default(), None, 1);
        }
        spec.sampling.check(limits)?;
        spec.stopping.check(limits)?;
        limits.check_logprobs("prompt_logprobs", spec.prompt_logprobs.unwrap_or(0))?;
        limits.check_choices(spec.prompts.len(), spec.n)?;
        for prompt in &spec.prompts {
            if prompt.is_empty() {
                return Err(Invalid::new("prompt", "must have at least one token"));
            }
            limits.check_length(prompt, spec.stopping.max_tokens)?;
            limits.check_tokens("prompt", prompt)?;
        }
        limits.check_images(&spec.prompts, &spec.images)?;

        let RequestSpec { sampling, stopping, .. } = &mut spec;
        if sampling.temperature > 0.0 {
            sampling.temperature = sampling.temperature.max(MIN_TEMPERATURE);
        }
        sampling.logit_bias.iter_mut().for_each(|(_, bias)| *bias = bias.clamp(-MAX_BIAS, MAX_BIAS));
        sampling.logit_bias.sort_by_key(|&(token, _)| token);
        sampling.logit_bias.dedup_by_key(|&mut (token, _)| token);
        stopping.eos_token_ids.retain(|&token| (token as usize) < limits.vocab_size);
        // These are walked at every step, so their length must not be the sender's to choose.
        let stops = [&mut stopping.stop_token_ids, &mut stopping.eos_token_ids];
        for tokens in sampling.allowed_token_ids.iter_mut().chain(stops) {
            tokens.sort_unstable();
            tokens.dedup();
        }
        Ok(Self {
            spec,
            max_model_len: limits.max_model_len,
            memory: Charge::default(),
            token_bytes: 0,
            search: None,
        })
    }

    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.spec.name);
        self
    }

    /// The engine charges each token before it tells of it, and fails the choice if it cannot. So output that nobody
    /// reads does not pile up.
    pub fn charged(mut self, memory: Charge, token_bytes: usize) -> Self {
        (self.memory, self.token_bytes) = (memory, token_bytes);
        self
    }

    pub fn charge_tokens(&self, count: usize) -> Result<(), OverBudget> {
        self.memory.grow(count.saturating_mul(self.token_bytes))
    }

    /// Takes back the charge for tokens that have been sent and are not kept.
    pub fn release_tokens(&self, count: usize) {
        self.memory.shrink(count.saturating_mul(self.token_bytes));
    }

    /// Makes this a step of a search. All of its prompts begin with the search's `prompt`, which has the `images`.
    pub(crate) fn within(mut self, search: Arc<Search>, prompt: usize, images: Vec<MediaItem>) -> Self {
        (self.search, self.spec.images) = (Some((search, prompt)), images);
        self
    }

    pub(crate) fn search(&self) -> Option<&(Arc<Search>, usize)> {
        self.search.as_ref()
    }

    /// Whether it is a step of a search that has been aborted.
    pub(crate) fn is_aborted(&self) -> bool {
        self.search().is_some_and(|(search, prompt)| search.is_aborted(*prompt))
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    pub fn prompt_of(&self, choice: usize) -> &[u32] {
        &self.prompts[choice / self.n]
    }

    pub fn max_tokens_of(&self, choice: usize) -> usize {
        self.stopping.max_tokens.min(self.max_model_len - self.prompt_of(choice).len())
    }
}

impl Limits {
    pub fn check_choices(&self, prompts: usize, n: usize) -> Result<(), Invalid> {
        if prompts == 0 {
            return Err(Invalid::new("prompt", "must not be an empty list"));
        }
        let max = self.max_choices / prompts;
        if !(1..=max).contains(&n) {
            return Err(Invalid::new(
                "n",
                format!("must be from 1 to {max} for {prompts} prompt(s), got {n}"),
            ));
        }
        Ok(())
    }

    /// A prompt must leave room for one token, unless no output is asked for.
    pub fn check_length(&self, prompt: &[u32], max_tokens: usize) -> Result<(), Invalid> {
        if prompt.len() + max_tokens.min(1) > self.max_model_len {
            return Err(Invalid::too_long(self.max_model_len, prompt.len(), true));
        }
        Ok(())
    }

    fn check_images(&self, prompts: &[Vec<u32>], images: &[MediaItem]) -> Result<(), Invalid> {
        let mut free = 0..if let [prompt] = prompts { prompt.len() } else { 0 };
        for (number, tokens) in (1..).zip(images.iter().map(MediaItem::tokens)) {
            if tokens.start < free.start || tokens.end > free.end {
                return Err(Invalid::new(
                    "image",
                    format!("{number} overlaps another, or is not within the prompt"),
                ));
            }
            self.check_image_tokens(number, tokens.len())?;
            free.start = tokens.end;
        }
        Ok(())
    }

    pub fn check_image_tokens(&self, number: usize, tokens: usize) -> Result<(), Invalid> {
        let max = self.max_image_tokens;
        if tokens > max {
            let problem =
                format!("{number} takes {tokens} tokens, and this server has room for images of {max}");
            return Err(Invalid::new("image", problem));
        }
        Ok(())
    }

    fn check_tokens<'a>(
        &self,
        param: &'static str,
        tokens: impl IntoIterator<Item = &'a u32>,
    ) -> Result<(), Invalid> {
        match tokens.into_iter().find(|&&token| token as usize >= self.vocab_size) {
            Some(token) => Err(self.unknown_token(param, token)),
            None => Ok(()),
        }
    }

    pub fn unknown_token(&self, param: &'static str, token: impl std::fmt::Display) -> Invalid {
        Invalid::new(
            param,
            format!("has token id {token}, but the vocabulary's ids are 0 to {}", self.vocab_size - 1),
        )
    }

    pub fn check_logprobs(&self, param: &'static str, count: usize) -> Result<(), Invalid> {
        if count > self.max_logprobs {
            let problem =
                format!("asks for {count} alternatives, but --max-logprobs is {}", self.max_logprobs);
            return Err(Invalid::new(param, problem));
        }
        Ok(())
    }
}

fn check_range(
    param: &'static str,
    value: f32,
    range: impl RangeBounds<f32>,
    wording: &str,
) -> Result<(), Invalid> {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(Invalid::new(param, format!("must be {wording}, got {value}")))
    }
}

impl Sampling {
    pub fn check(&self, limits: &Limits) -> Result<(), Invalid> {
        let above_zero = |max: f32| (Bound::Excluded(0.0), Bound::Included(max));
        check_range("temperature", self.temperature, 0.0..=2.0, "from 0 to 2")?;
        check_range("top_p", self.top_p, above_zero(1.0), "above 0 and at most 1")?;
        check_range("min_p", self.min_p, 0.0..=1.0, "from 0 to 1")?;
        check_range("presence_penalty", self.presence_penalty, -2.0..=2.0, "from -2 to 2")?;
        check_range("frequency_penalty", self.frequency_penalty, -2.0..=2.0, "from -2 to 2")?;
        check_range(
            "repetition_penalty",
            self.repetition_penalty,
            above_zero(f32::MAX),
            "finite and above 0",
        )?;
        for (token, bias) in &self.logit_bias {
            limits.check_tokens("logit_bias", [token])?;
            check_range("logit_bias", *bias, f32::NEG_INFINITY..=f32::INFINITY, "a number")?;
        }
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            return Err(Invalid::new("allowed_token_ids", "must not be empty"));
        }
        limits.check_tokens("allowed_token_ids", self.allowed_token_ids.iter().flatten())?;
        if self.bad_words.len() > MAX_LISTED {
            return Err(Invalid::new("bad_words", format!("may make at most {MAX_LISTED} token sequences")));
        }
        limits.check_tokens("bad_words", self.bad_words.iter().flatten())?;
        if let Some(logprobs) = &self.logprobs {
            limits.check_logprobs("logprobs", logprobs.top)?;
            let listed = logprobs.token_ids.as_deref().unwrap_or_default();
            if listed.len() > MAX_LISTED {
                return Err(Invalid::new("logprob_token_ids", format!("may have at most {MAX_LISTED} ids")));
            }
            limits.check_tokens("logprob_token_ids", listed)?;
        }
        Ok(())
    }
}

impl Stopping {
    fn check(&self, limits: &Limits) -> Result<(), Invalid> {
        let Self { max_tokens, min_tokens, .. } = *self;
        if max_tokens > limits.max_model_len {
            let problem =
                format!("is {max_tokens}, more than max_model_len, which is {}", limits.max_model_len);
            return Err(Invalid::new("max_tokens", problem));
        }
        if min_tokens > max_tokens {
            return Err(Invalid::new(
                "min_tokens",
                format!("is {min_tokens}, more than max_tokens, which is {max_tokens}"),
            ));
        }
        if self
            .repetition
            .is_some_and(|rule| rule.min_count < 2 || rule.min_pattern_size > rule.max_pattern_size)
        {
            let problem =
                "needs a min_count of 2 or more, and a min_pattern_size of at most max_pattern_size";
            return Err(Invalid::new("repetition_detection", problem));
        }
        limits.check_tokens("stop_token_ids", &self.stop_token_ids)
    }
}

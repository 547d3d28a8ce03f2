//! The one request that every dialect makes, before and after it is prepared.

use std::sync::Arc;

use sconce_engine::{Charge, Request, RequestSpec, Sampling};
use serde_json::Value;

use crate::output::Reading;
use crate::reasoning::Start;
use crate::{Conversation, Guidance, Modality, OutputRules, Processor, Truncation};

pub enum Input {
    Chat(Box<Conversation>),
    Prompts(Vec<Prompt>),
    Rendered(Rendered),
}

/// A chat that has been turned into tokens elsewhere.
pub struct Rendered {
    /// Each image has all of its tokens here, not the template's one.
    pub tokens: Vec<u32>,
    pub tools: Vec<Value>,
    pub begins_reasoning: bool,
    pub processor: Option<Processor>,
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct TextRequest {
    pub input: Input,
    pub add_special_tokens: bool,
    pub truncation: Option<Truncation>,
    /// `None` takes the server's default, or else all the room that the context has left.
    pub max_tokens: Option<usize>,
    pub bad_words: Vec<String>,
    pub guidance: Guidance,
    pub output: OutputRules,
    /// The rest of the engine's request. Its prompts, images, `max_tokens`, bad words, EOS ids, grammar and stable
    /// prefixes are filled in from the fields above.
    pub spec: RequestSpec,
}

pub struct Prepared {
    pub request: Request,
    /// The charge so far: for the prompts, images and grammar, but not yet for the reply.
    pub memory: Charge,
    /// The URLs of the images and videos that are left in a chat's prompt.
    pub media_urls: Vec<(Modality, Arc<str>)>,
    /// Each prompt's text, if it came as text and was not truncated.
    pub(crate) texts: Vec<Option<String>>,
    pub(crate) start: Start,
    pub(crate) reading: Reading,
}

impl TextRequest {
    /// One choice for each prompt, with nothing added to it.
    pub fn plain(prompts: Vec<Prompt>, max_tokens: usize, sampling: Sampling) -> Self {
        Self {
            input: Input::Prompts(prompts),
            add_special_tokens: false,
            truncation: None,
            max_tokens: Some(max_tokens),
            bad_words: Vec::new(),
            guidance: Guidance::default(),
            output: OutputRules::default(),
            spec: RequestSpec { n: 1, sampling, ..RequestSpec::default() },
        }
    }
}

impl Prepared {
    /// Whether the output begins as reasoning, or is meant to if the model sees fit.
    pub fn begins_reasoning(&self) -> bool {
        self.reading.reasoning.is_some() && self.start != Start::Answer
    }

    pub fn is_sure_to_reason(&self) -> bool {
        self.reading.reasoning.is_some() && self.start == Start::Reasoning
    }

    pub fn looks_for_calls(&self) -> bool {
        self.reading.offer.is_some()
    }

    /// Leaves reasoning and calls in the text.
    pub fn unparsed(mut self) -> Self {
        (self.reading.reasoning, self.reading.offer) = (None, None);
        self
    }
}

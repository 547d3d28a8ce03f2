//! From the texts that are to be pooled to a request for the engine.

use std::sync::Arc;

use sconce_engine::{
    Charge, Invalid, Logprobs, LogprobsMode, Pooling, PoolingType, Refused, RequestSpec, Sampling,
};
use serde_json::{Map, Value};

use super::{LabelTokens, Pooler, Task};
use crate::tokenizer::{Segments, longest_first};
use crate::{Conversation, Frontend, Message, Prepared, Prompt, TextRequest};

/// The memory for each number of a result, which is in an event, in a vector and in JSON.
const NUMBER_BYTES: usize = 28;
/// A query is tokenized again for each of its documents, up to this much text in all.
const MAX_REPEATED_BYTES: usize = 64 << 20;
/// A shortened text may get other tokens where it was cut.
const SHORTENING_ROUNDS: usize = 4;

pub enum PoolingInput {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
    Pair { query: Arc<str>, document: String },
}

/// How an input that is too long is truncated.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// `None` keeps as many tokens as fit.
    pub keep: Option<usize>,
    pub drops_start: bool,
    /// Whether the tokens that the tokenizer puts around a text stay.
    pub keeps_special_tokens: bool,
}

pub struct PoolingRequest {
    pub inputs: Vec<PoolingInput>,
    pub task: Task,
    /// By default, special tokens are added only to an input that goes through no template.
    pub add_special_tokens: Option<bool>,
    pub cut: Option<Cut>,
    /// An instruction for the template that renders a query with a document.
    pub instruction: Option<String>,
    /// The engine's request, with its priority, cache salt and adapter.
    pub spec: RequestSpec,
}

impl Frontend {
    /// The pooler and the task, or why this model cannot do that. `None` picks the model's default task.
    pub fn pooler_for(&self, task: Option<Task>) -> Result<(&Pooler, Task), Invalid> {
        let refused = |problem: String| Invalid::worded("model", problem);
        let pooler = self.pooler().ok_or_else(|| {
            refused("This model generates text. For embeddings or scores, serve one that is made for them, or pass --runner pooling".into())
        })?;
        let task = task.unwrap_or(pooler.tasks[0]);
        if !pooler.tasks.contains(&task) {
            let own = Vec::from_iter(pooler.tasks.iter().map(|task| task.name())).join(" and ");
            return Err(refused(format!("This model cannot do the task {}, only {own}", task.name())));
        }
        Ok((pooler, task))
    }

    /// [`Self::prepare`] for pooling. Each input is a choice, whose delta goes to [`Pooler::finish`].
    pub fn prepare_pooling(&self, mut request: PoolingRequest, memory: &Charge) -> Result<Prepared, Refused> {
        let (pooler, task) = self.pooler_for(Some(request.task))?;
        let inputs = std::mem::take(&mut request.inputs);
        let repeated = inputs
            .iter()
            .map(|input| if let PoolingInput::Pair { query, .. } = input { query.len() } else { 0 });
        if repeated.sum::<usize>() > MAX_REPEATED_BYTES {
            return Err(Invalid::new("query", "is too long to be repeated for so many documents").into());
        }
        // The labels' logits are those of a token of output.
        let max_tokens = usize::from(pooler.label_tokens.is_some());
        let max_len = self.limits().max_model_len;
        if request.cut.is_some_and(|cut| cut.keep > Some(max_len)) {
            return Err(Invalid::new("truncate_prompt_tokens", format!("may be {max_len} at most")).into());
        }
        let encoder =
            Encoder { frontend: self, pooler, request: &request, room: max_len - max_tokens, memory };
        let (mut prompts, mut second_segments) = (Vec::new(), Vec::new());
        for (index, input) in inputs.into_iter().enumerate() {
            let (tokens, second) =
                encoder.encode(input).map_err(|refused| with_input_index(index, refused))?;
            let vectors = if task.is_by_token() { tokens.len() } else { 1 };
            memory.grow(vectors * pooler.width * NUMBER_BYTES)?;
            prompts.push(Prompt::Tokens(tokens));
            second_segments.push(second);
        }
        let mut spec = RequestSpec { n: 1, ..request.spec };
        match &pooler.label_tokens {
            Some(tokens) => {
                let ids = match tokens {
                    LabelTokens::Contrast(ids) => ids.into(),
                    LabelTokens::Each(ids) => ids.clone(),
                };
                let logprobs = Logprobs {
                    top: 0,
                    token_ids: Some(ids),
                    mode: LogprobsMode { processed: false, logits: true },
                };
                spec.sampling =
                    Sampling { temperature: 0.0, logprobs: Some(logprobs), ..Sampling::default() };
            }
            None => {
                spec.pooling = Some(Pooling {
                    kind: if task.is_by_token() { PoolingType::All } else { pooler.kind },
                    second_segments,
                })
            }
        }
        self.prepare_any(
            TextRequest { spec, ..TextRequest::plain(prompts, max_tokens, Sampling::default()) },
            &[],
            memory,
        )
    }

    /// The text, cut to at most `most` tokens.
    pub fn shortened<'a>(&self, text: &'a str, most: usize, memory: &Charge) -> Result<&'a str, Refused> {
        let _loan = self.tokenizing_loan(text, usize::MAX, memory)?;
        Ok(self.tokenizer().prefix(text, most)?)
    }
}

/// Says which input is too long, and what to do about it.
fn with_input_index(index: usize, refused: Refused) -> Refused {
    let Refused::Invalid(invalid @ Invalid { overflow: Some(overflow), .. }) = refused else {
        return refused;
    };
    let message = format!(
        "This model's maximum context length is {} tokens. However, the input at index {index} has at least {} tokens. \
         Shorten it, or pass truncate_prompt_tokens",
        overflow.max_model_len, overflow.tokens
    );
    Invalid { message, ..invalid }.into()
}

struct Encoder<'a> {
    frontend: &'a Frontend,
    pooler: &'a Pooler,
    request: &'a PoolingRequest,
    /// The most tokens that one input may have.
    room: usize,
    memory: &'a Charge,
}

impl Encoder<'_> {
    /// An input of more tokens is refused. One that will be truncated may have any number.
    fn most_tokens(&self) -> usize {
        if self.request.cut.is_some() { usize::MAX } else { self.room }
    }

    /// How many tokens truncation keeps, if the request asks for it.
    fn kept(&self) -> Option<usize> {
        self.request.cut.map(|cut| cut.keep.unwrap_or(self.room).min(self.room))
    }

    fn encode(&self, input: PoolingInput) -> Result<Segments, Refused> {
        let special = |default| self.request.add_special_tokens.unwrap_or(default);
        let (mut tokens, mut second) = match input {
            PoolingInput::Tokens(tokens) => (tokens, None),
            PoolingInput::Text(text) => self.segments(&text, None, special(true))?,
            PoolingInput::Chat(chat) => {
                self.segments(&self.frontend.template().render(&chat)?, None, special(false))?
            }
            PoolingInput::Pair { query, document } if self.pooler.renders_pairs => {
                (self.rendered([&query, &document], special(false))?, None)
            }
            PoolingInput::Pair { query, document } => {
                self.segments(&query, Some(&document), special(true))?
            }
        };
        let excess = self.kept().map_or(0, |kept| tokens.len().saturating_sub(kept));
        if self.request.cut.is_some_and(|cut| cut.drops_start) {
            tokens.drain(..excess);
            second = second.map(|second| second.saturating_sub(excess));
        } else {
            tokens.truncate(tokens.len() - excess);
        }
        match tokens.len() {
            0 => Err(Invalid::new("input", "must not be empty").into()),
            length if length > self.room => Err(Invalid::too_long(self.room, length, true).into()),
            _ => Ok((tokens, second)),
        }
    }

    fn segments(
        &self,
        first: &str,
        second: Option<&str>,
        add_special_tokens: bool,
    ) -> Result<Segments, Refused> {
        let most = self.most_tokens();
        let encode = |text: &str| match self.pooler.lowercase {
            true => self.frontend.encode(&text.to_lowercase(), false, most, self.memory),
            false => self.frontend.encode(text, false, most, self.memory),
        };
        let inner_cut = self.request.cut.filter(|cut| cut.keeps_special_tokens);
        let within = self.kept().zip(inner_cut.map(|cut| cut.drops_start));
        let (first, second) = (encode(first)?, second.map(encode).transpose()?);
        Ok(self.frontend.tokenizer().join(first, second, add_special_tokens, within)?)
    }

    /// The score is read at the template's end. So truncation takes from the longer text, unless a side is named.
    fn rendered(&self, mut texts: [&str; 2], add_special_tokens: bool) -> Result<Vec<u32>, Refused> {
        let (Self { frontend, memory, request, .. }, mut tokens) = (self, Vec::new());
        let most = self.most_tokens();
        for _ in 0..SHORTENING_ROUNDS {
            let instruction = request.instruction.iter().map(|text| Message::new("system", text));
            let chat = Conversation {
                messages: instruction
                    .chain([Message::new("query", texts[0]), Message::new("document", texts[1])])
                    .collect(),
                variables: Map::from_iter(
                    request.instruction.iter().map(|text| ("instruction".into(), Value::from(&**text))),
                ),
                ..Conversation::default()
            };
            tokens =
                frontend.encode(&frontend.template().render(&chat)?, add_special_tokens, most, memory)?;
            let kept = self.kept().filter(|_| request.cut.is_some_and(|cut| cut.keeps_special_tokens));
            let Some(excess @ 1..) = kept.map(|kept| tokens.len().saturating_sub(kept)) else { break };
            let lengths = [
                frontend.encode(texts[0], false, most, memory)?.len(),
                frontend.encode(texts[1], false, most, memory)?.len(),
            ];
            let shares = longest_first(lengths, (lengths[0] + lengths[1]).saturating_sub(excess));
            texts = [
                frontend.shortened(texts[0], shares[0], memory)?,
                frontend.shortened(texts[1], shares[1], memory)?,
            ];
        }
        Ok(tokens)
    }
}

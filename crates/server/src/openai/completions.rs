//! `/v1/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::{Delta, Generation, Input, Prompt};
use sconce_engine::{Charge, Invalid, Limits, Refused};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::logprobs::{Naming, PromptLogprobs, TextLogprobs};
use super::options::{Options, alternatives, token_ids};
use super::reply::{Ending, Ready, Reply, Writer, check_listing, respond};
use super::structure::StructureFields;
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::{Fields, Int};
use crate::reply_size::{LOGPROB_BYTES, TOKEN_BYTES};

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, ToSchema)]
pub struct CompletionRequest {
    #[serde(flatten)]
    own: CompletionFields,
    #[serde(flatten)]
    structure: StructureFields,
    #[serde(flatten)]
    options: Options,
}

#[derive(Deserialize, ToSchema)]
struct CompletionFields {
    prompt: Prompts,
    /// The number of alternatives.
    logprobs: Option<Int>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Tokens(Vec<Int>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<Int>>),
}

impl Prompts {
    fn convert(self, limits: &Limits) -> Result<Vec<Prompt>, Invalid> {
        let tokens = |ids: Vec<Int>| token_ids(&ids, "prompt", limits).map(Prompt::Tokens);
        match self {
            Self::Text(text) => Ok(vec![Prompt::Text(text)]),
            Self::Tokens(ids) => Ok(vec![tokens(ids)?]),
            Self::Texts(texts) => Ok(texts.into_iter().map(Prompt::Text).collect()),
            Self::TokenLists(lists) => lists.into_iter().map(tokens).collect(),
        }
    }
}

/// Continues one text or several. With `stream`, the reply is a series of server-sent events.
#[utoipa::path(
    post, path = "/v1/completions", operation_id = "create_completion", request_body = CompletionRequest,
    responses((status = 200, description = "OK", body = Reply<Completion>)),
)]
pub async fn create(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(app, body, move |app, fields| prepare(app, fields, &headers)).await
}

pub fn prepare(
    app: &App,
    fields: &Fields,
    headers: &HeaderMap,
) -> Result<Pending<Ready<TextWriter>>, ApiError> {
    let request = CompletionRequest {
        own: fields.take()?,
        structure: fields.take()?,
        options: Options::take(app, fields)?,
    };
    let headers = headers.clone();
    Ok(Pending::without_files(move |app, memory| Ok(request.prepare(app, &headers, memory)?)))
}

impl CompletionRequest {
    fn prepare(self, app: &App, headers: &HeaderMap, memory: &Charge) -> Result<Ready<TextWriter>, Refused> {
        let Self { own, structure, options } = self;
        let limits = app.frontend.limits();
        let (prompts, echo) = (own.prompt.convert(limits)?, options.echo == Some(true));
        if prompts.len() > app.config.max_prompts {
            return Err(Invalid::new(
                "prompt",
                format!("may list at most {} prompts", app.config.max_prompts),
            )
            .into());
        }
        let max_tokens = match options.max_tokens {
            Some(count) => count.at_least(usize::from(!echo), "max_tokens")?,
            None => DEFAULT_MAX_TOKENS.min(limits.max_model_len),
        };
        let logprobs = own.logprobs.map(|count| alternatives(count, "logprobs", limits)).transpose()?;
        let (naming, token_ids) = (options.naming(app), options.return_token_ids == Some(true));
        let (prompt_logprobs, delivery) = (options.prompt_logprobs(limits)?, options.delivery(app, headers)?);

        let mut request =
            options.convert(app, headers, Input::Prompts(prompts), structure, Some(max_tokens), logprobs)?;
        let scored = prompt_logprobs.max(logprobs.filter(|_| echo));
        request.spec.prompt_logprobs = scored;
        let prepared = app.frontend.prepare(request, &[], memory)?;
        let (entries_per_token, entry_bytes) = match scored {
            Some(top) => (top + 1, LOGPROB_BYTES),
            None => (usize::from(echo || token_ids), TOKEN_BYTES),
        };
        check_listing(&prepared, entry_bytes, |tokens| tokens * entries_per_token)?;
        let request = &prepared.request;
        let texts =
            || (0..request.prompts.len()).map(|index| app.frontend.prompt_text(&prepared, index)).collect();
        let echoes = echo.then(texts).transpose()?;
        let writer = TextWriter {
            echoes,
            logprobs,
            naming,
            token_ids,
            prompt_logprobs,
            offsets: vec![0; request.choices()],
        };
        Ok((prepared, delivery, writer))
    }
}

#[derive(Serialize, ToSchema)]
pub struct Completion {
    choices: Vec<TextChoice>,
}

#[derive(Serialize, ToSchema)]
struct TextChoice {
    index: usize,
    text: String,
    logprobs: Option<TextLogprobs>,
    #[serde(flatten)]
    ending: Ending,
    token_ids: Option<Vec<u32>>,
    prompt_token_ids: Option<Vec<u32>>,
    prompt_logprobs: Option<PromptLogprobs>,
}

pub struct TextWriter {
    /// Each prompt's text, with `echo`.
    echoes: Option<Vec<String>>,
    logprobs: Option<usize>,
    naming: Naming,
    token_ids: bool,
    prompt_logprobs: Option<usize>,
    /// For each choice, the characters of the tokens that have been listed.
    offsets: Vec<usize>,
}

impl TextWriter {
    fn choice(&mut self, generation: &Generation, delta: Delta) -> TextChoice {
        let (request, index) = (generation.request(), delta.choice);
        let echo =
            self.echoes.as_ref().filter(|_| delta.first).map(|texts| texts[index / request.n].as_str());
        let scored = delta.first && request.prompt_logprobs.is_some();
        let prompt = if scored { generation.prompt_logprobs(index) } else { Vec::new() };
        let logprobs = self.logprobs.map(|top| {
            let (mut logprobs, offset) = (TextLogprobs::default(), &mut self.offsets[index]);
            prompt
                .iter()
                .filter(|_| echo.is_some())
                .for_each(|one| logprobs.push(one, top, self.naming, offset));
            delta.logprobs.iter().for_each(|one| logprobs.push(one, usize::MAX, self.naming, offset));
            logprobs
        });
        TextChoice {
            index,
            text: echo.unwrap_or_default().to_owned() + &delta.text,
            logprobs,
            ending: Ending::new(delta.end),
            token_ids: self.token_ids.then_some(delta.token_ids),
            prompt_token_ids: (self.token_ids && delta.first).then(|| request.prompt_of(index).to_vec()),
            prompt_logprobs: self
                .prompt_logprobs
                .filter(|_| scored)
                .map(|top| PromptLogprobs::new(&prompt, top)),
        }
    }
}

impl Writer for TextWriter {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Whole = Completion;
    type Chunk = Completion;

    fn whole(&mut self, generation: &Generation, deltas: Vec<Delta>) -> Completion {
        Completion { choices: deltas.into_iter().map(|delta| self.choice(generation, delta)).collect() }
    }

    fn chunks(&mut self, generation: &Generation, delta: Delta) -> Vec<Completion> {
        let shows_more = delta.first || delta.end.is_some() || self.logprobs.is_some() || self.token_ids;
        let shows = shows_more || !delta.text.is_empty();
        Vec::from_iter(shows.then(|| self.whole(generation, vec![delta])))
    }
}

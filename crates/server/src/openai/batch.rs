//! `/v1/chat/completions/batch`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::{Delta, Usage};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::chat::{self, ChatChoice, ChatWriter, WholePrompt};
use super::reply::{Heading, Ready, Reply};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::Fields;
use crate::run::Run;
use crate::start::Start;

/// The other fields are read, and their schema compiled, once for each conversation.
const MAX_REPEATED_BYTES: usize = 8 << 20;

/// With the other fields of a chat, except for tools, streaming, beams and an `n` above 1.
#[derive(Deserialize, ToSchema)]
struct BatchRequest {
    /// A list of conversations.
    messages: Vec<Vec<Value>>,
}

#[derive(Serialize, ToSchema)]
struct BatchCompletion {
    choices: Vec<BatchChoice>,
}

/// Each has a prompt of its own, and so also has what a single chat's reply says of its prompt, if any of that is asked for.
#[derive(Serialize, ToSchema)]
struct BatchChoice {
    #[serde(flatten)]
    choice: ChatChoice,
    #[serde(flatten)]
    prompt: Option<WholePrompt>,
}

fn prepare(
    app: &App,
    mut fields: Fields,
    headers: &HeaderMap,
) -> Result<Pending<Vec<Ready<ChatWriter>>>, ApiError> {
    let BatchRequest { messages } = fields.take()?;
    fields.remove("messages");
    // False, an empty list and an `n` of 1 ask for nothing.
    let asks = |name| {
        fields.get(name).is_some_and(|value| {
            value != false
                && value.as_array().is_none_or(|list| !list.is_empty())
                && value.as_f64() != Some(1.0)
        })
    };
    if let Some(name) =
        ["stream", "tools", "functions", "use_beam_search", "n"].into_iter().find(|name| asks(name))
    {
        return Err(Invalid::new(name, "cannot be used in a batch").into());
    }
    let repeated = serde_json::json!(fields).to_string().len().saturating_mul(messages.len());
    if !(1..=app.config.max_prompts).contains(&messages.len()) || repeated > MAX_REPEATED_BYTES {
        let (most, mib) = (app.config.max_prompts, MAX_REPEATED_BYTES >> 20);
        let problem = format!(
            "must list 1 to {most} conversations, and the other fields times their number stay under {mib} MiB"
        );
        return Err(Invalid::new("messages", problem).into());
    }
    let one = |conversation| {
        fields.set("messages", conversation);
        chat::prepare(app, &fields, headers)
    };
    Ok(Pending::all(messages.into_iter().map(one).collect::<Result<_, _>>()?))
}

/// Answers several conversations. Each has one choice.
#[utoipa::path(
    post, path = "/v1/chat/completions/batch", request_body = BatchRequest,
    responses((status = 200, description = "OK", body = Reply<BatchCompletion>)),
)]
pub async fn batch(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let arrived = app.arrival()?;
    let chats = app.intake(body, move |app, fields| prepare(app, fields, &headers)).await?;
    // The queue is checked once for all chats, so that a batch cannot fill the queue against itself.
    app.check_queue()?;
    let (_, delivery, _) = &chats[0];
    let heading = Heading::new::<ChatWriter>(&app, delivery);
    let mut runs = Vec::new();
    for (prepared, _, writer) in chats {
        let start = Start::whole(heading.id.clone(), arrived);
        runs.push((Run::start_admitted(&app, prepared, start).await?, writer));
    }
    let (mut choices, mut usage) = (Vec::new(), Usage::default());
    for (choice, (mut run, mut writer)) in runs.into_iter().enumerate() {
        for delta in run.rest().await? {
            let prompt = Some(writer.whole_prompt(&run.generation)).filter(|prompt| !prompt.is_empty());
            choices.push(BatchChoice { choice: writer.choice(Delta { choice, ..delta }), prompt });
        }
        let own = run.generation.usage();
        usage.prompt_tokens += own.prompt_tokens;
        usage.cached_tokens += own.cached_tokens;
        usage.completion_tokens += own.completion_tokens;
        usage.reasoning_tokens += own.reasoning_tokens;
    }
    app.blocking(move |app| Ok(heading.reply(app, BatchCompletion { choices }, usage))).await
}

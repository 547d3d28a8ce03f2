//! Anthropic's dialect: `/v1/messages`.

mod output;
mod request;
mod tools;
mod turns;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use sconce_engine::Overflow;
use serde_json::{Value, json};

use self::output::{Output, check_end};
use self::request::CountRequest;
pub use self::request::{MessageRequest, translate};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::openai::chat;
use crate::openai::messages::ConversationFields;
use crate::run::Run;
use crate::sse::{EventWriter, event_stream, typed_event, write_events};
use crate::start::Start;

/// An error in Anthropic's envelope.
pub struct AnthropicError(pub ApiError);

impl<E: Into<ApiError>> From<E> for AnthropicError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for AnthropicError {
    fn into_response(self) -> Response {
        let body = Json(envelope(&self.0));
        (self.0.into_response().into_parts().0, body).into_response()
    }
}

fn envelope(error: &ApiError) -> Value {
    let kind = match error.status().as_u16() {
        401 => "authentication_error",
        404 => "not_found_error",
        413 => "request_too_large",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Claude Code compacts its history on these words, and by as much as the numbers call for.
    let message = error.overflow.map_or(error.message().into(), |Overflow { max_model_len, tokens }| {
        format!("prompt is too long: {tokens} tokens > {} maximum", max_model_len - 1)
    });
    json!({ "type": "error", "error": { "type": kind, "message": message } })
}

/// Continues a chat. With `stream`, the reply is a series of server-sent events.
#[utoipa::path(
    post, path = "/v1/messages", request_body = MessageRequest,
    responses(
        (status = 200, description = "A message", body = Object),
        (status = "4XX", description = "An error in Anthropic's envelope", body = Object),
    ),
)]
pub async fn create_message(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: Result<JsonBody, ApiError>,
) -> Result<Response, AnthropicError> {
    let arrived = app.arrival()?;
    let (prepared, delivery, _) =
        app.intake(body?, move |app, fields| chat::prepare(app, &translate(app, &fields)?, &headers)).await?;
    let id = format!("msg_{}", delivery.id);
    let mut output = Output::new(id.clone(), delivery.model.clone());
    let mut run =
        Run::start(&app, prepared, Start { pace: delivery.pace(), ..Start::whole(id, arrived) }).await?;
    if delivery.streaming.is_some() {
        return Ok(event_stream(&app, write_events(run, output).map(typed_event)));
    }
    let (deltas, usage) = (run.rest().await?, run.generation.usage());
    deltas.iter().try_for_each(check_end)?;
    deltas.into_iter().for_each(|delta| drop(output.write(&app, delta, usage)));
    Ok(Json(output.message(&app, usage)).into_response())
}

/// Counts the tokens of a chat's prompt.
#[utoipa::path(
    post, path = "/v1/messages/count_tokens", request_body = CountRequest,
    responses(
        (status = 200, description = "OK", body = Object),
        (status = "4XX", description = "An error in Anthropic's envelope", body = Object),
    ),
)]
pub async fn count_tokens(
    State(app): State<Arc<App>>,
    body: Result<JsonBody, ApiError>,
) -> Result<Json<Value>, AnthropicError> {
    let counting = app.intake(body?, |app, fields| {
        let chat = fields.take::<CountRequest>()?.translate(app, &fields)?;
        app.check_model(chat.get("model").and_then(Value::as_str))?;
        let mut chat = chat.take::<ConversationFields>()?.convert(app, chat.take()?)?;
        Ok(Pending::new(app.frontend.attachments(&mut chat)?, move |app, files, memory| {
            Ok(app.tokenize(|most| app.frontend.tokenize(chat, false, files, most, memory))?.len())
        }))
    });
    let count = counting.await?;
    Ok(Json(json!({ "input_tokens": count, "context_management": { "original_input_tokens": count } })))
}

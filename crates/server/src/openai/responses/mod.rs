//! `/v1/responses`.

mod items;
mod output;
mod request;
mod store;
mod tools;

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::iter;
use sconce_chat::Pace;
use sconce_engine::{Control, Invalid, Sampling};
use serde_json::{Value, json};

use self::output::{Output, Presentation};
pub use self::request::{ResponseRequest, Translation, translate};
pub use self::store::Store;
use self::store::Stored;
use super::chat;
use crate::app::{App, random_id, unix_time};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::json::Fields;
use crate::params::{Params, PathId};
use crate::run::Run;
use crate::sse::{EventWriter, event_stream, typed_event, write_events};
use crate::start::{Dialect, Start};

/// Makes a response. With `stream`, the reply is a series of server-sent events.
#[utoipa::path(
    post, path = "/v1/responses", request_body = ResponseRequest,
    responses((status = 200, description = "A response", body = Object)),
)]
pub async fn create_response(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let (arrived, memory) = (app.arrival()?, body.memory.clone());
    let intake = app.intake(body, move |app, fields| {
        let Translation { chat, history, settings, background, callees, encrypted_reasoning } =
            translate(app, &fields, &memory)?;
        let streams = chat.get("stream").is_some_and(|stream| stream == true);
        Ok(chat::prepare(app, &chat, &headers)?.with_result().then(move |app, ready| {
            let stem = random_id();
            let mut presentation =
                Presentation { stem: stem.clone(), callees, encrypted_reasoning, begins_reasoning: false };
            let (prepared, delivery, _) = match ready {
                // Codex knows that its history is too long only from such a stream.
                Err(error) if streams && error.overflow.is_some() => {
                    tracing::warn!("A stream has failed at its start: {:?}", error.reason().0);
                    let response = opening(
                        app.model_name(),
                        &format!("resp_{stem}"),
                        settings,
                        &app.frontend.defaults().sampling,
                    );
                    let mut output = Output::new(response, None, presentation);
                    let mut events = output.begin();
                    events.push(output.fail(app, &error));
                    return Ok(ControlFlow::Break(events));
                }
                ready => ready?,
            };
            // A sender who chose the id of a stored response could replace someone else's.
            let id = format!("resp_{}", if history.is_some() { &stem } else { &delivery.id });
            let response = opening(&delivery.model, &id, settings, &prepared.request.sampling);
            let stored = history.map(|history| Stored::new(&id, &response, &history, background));
            memory.grow(stored.as_ref().map_or(0, Stored::opening_bytes))?;
            presentation.begins_reasoning = prepared.is_sure_to_reason();
            Ok(ControlFlow::Continue((
                prepared,
                delivery,
                id,
                Output::new(response, stored, presentation),
                background,
            )))
        }))
    });
    let (prepared, delivery, id, mut output, background) = match intake.await? {
        ControlFlow::Continue(ready) => ready,
        ControlFlow::Break(events) => return Ok(event_stream(&app, iter(events).map(typed_event))),
    };
    let pace = if background && delivery.streaming.is_none() { Pace::Tokens(1) } else { delivery.pace() };
    let mut run =
        Run::start(&app, prepared, Start { dialect: Dialect::Responses, pace, ..Start::whole(id, arrived) })
            .await?;
    let first_events = output.begin();
    if let Some(stored) = output.stored.clone().filter(|_| background) {
        let reply = show(&app, &stored, delivery.streaming.map(|_| 0));
        app.responses.begin(stored);
        tokio::spawn(write_events(run, output).count());
        return reply;
    }
    if delivery.streaming.is_some() {
        return Ok(event_stream(&app, iter(first_events).chain(write_events(run, output)).map(typed_event)));
    }
    let deltas = run.rest().await?;
    let write = move |app: &App| {
        deltas.into_iter().for_each(|delta| drop(output.write(app, delta, run.generation.usage())));
        Ok(Json(output.response).into_response())
    };
    app.blocking(write).await
}

/// A response before it has any output.
fn opening(model: &str, id: &str, settings: Fields, sampling: &Sampling) -> Value {
    // The numbers are widened by way of their text, or 0.7 would become 0.699999988079071.
    let [temperature, top_p] =
        [sampling.temperature, sampling.top_p].map(|number| number.to_string().parse::<f64>().ok());
    let own = json!({
        "id": id, "object": "response", "created_at": unix_time(), "model": model,
        "status": "in_progress", "output": [], "usage": null, "error": null, "incomplete_details": null,
        "temperature": temperature, "top_p": top_p,
    });
    let mut response = json!(settings);
    for (name, value) in own.as_object().into_iter().flatten() {
        response[name] = value.clone();
    }
    response
}

/// Replies with a stored response as it is now, or with a stream of its events from `first_event` on.
fn show(app: &App, stored: &Stored, first_event: Option<usize>) -> Result<Response, ApiError> {
    let Some(first) = first_event else {
        return Ok(([(header::CONTENT_TYPE, "application/json")], stored.response()).into_response());
    };
    let events = stored
        .events(first)
        .ok_or_else(|| Invalid::new("stream", "needs a response that was made with background"))?;
    Ok(event_stream(app, events.map(typed_event)))
}

/// Fetches a stored response, or the events of one that was made in the background.
#[utoipa::path(
    get, path = "/v1/responses/{id}",
    params(("id" = String, Path), ("stream" = Option<bool>, Query), ("starting_after" = Option<u32>, Query)),
    responses((status = 200, description = "A response", body = Object)),
)]
pub async fn retrieve_response(
    State(app): State<Arc<App>>,
    PathId(id): PathId,
    params: Params,
) -> Result<Response, ApiError> {
    let stored = app.responses.find(&id)?;
    let first = params
        .all("starting_after")
        .last()
        .map_or(Ok(0), |after| after.parse::<u32>().map(|after| after as usize + 1));
    let first = first.map_err(|_| Invalid::new("starting_after", "must be a sequence number"))?;
    show(&app, &stored, params.switch("stream", false)?.then_some(first))
}

/// Deletes a stored response, and ends it if it is in progress.
#[utoipa::path(
    delete, path = "/v1/responses/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn delete_response(
    State(app): State<Arc<App>>,
    PathId(id): PathId,
) -> Result<Json<Value>, ApiError> {
    let stored = app.responses.find(&id)?;
    app.responses.remove(&id);
    if !stored.has_ended() {
        app.control(Control::Abort(Some(vec![id.clone()]))).await?;
    }
    Ok(Json(json!({ "id": id, "object": "response", "deleted": true })))
}

/// Ends a response that is in progress in the background.
#[utoipa::path(
    post, path = "/v1/responses/{id}/cancel", params(("id" = String, Path)),
    responses((status = 200, description = "A response", body = Object)),
)]
pub async fn cancel_response(State(app): State<Arc<App>>, PathId(id): PathId) -> Result<Response, ApiError> {
    let stored = app.responses.find(&id)?;
    if stored.has_ended() {
        return Err(ApiError::refused(format!("The response {id} has ended, and cannot be cancelled")));
    }
    app.control(Control::Abort(Some(vec![id]))).await?;
    stored.ended().await;
    show(&app, &stored, None)
}

//! Routes that hosting platforms call.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::pooling::Task;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::openai::{chat, completions};
use crate::pooling::{scores, vectors};

/// For SageMaker: a chat completion if the body has `messages`, and otherwise a text completion. For a model that pools,
/// a ranking, scores, or its own task.
#[utoipa::path(
    post, path = "/invocations", request_body = Object,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn invocations(
    app: State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let task = app.frontend.pooler().map(|pooler| pooler.tasks[0]);
    let deciding_fields: &[&str] =
        if task.is_some() { &["query", "input", "messages"] } else { &["messages"] };
    let (field, body) = app.blocking(|_| Ok((body.first_of(deciding_fields)?, body))).await?;
    match (task, field) {
        (None, Some(_)) => chat::create(app, headers, body).await,
        (None, None) => completions::create(app, headers, body).await,
        (Some(_), Some("query")) => scores::rerank(app, headers, body).await,
        (Some(_), None) => scores::score(app, headers, body).await,
        (Some(Task::Embed), _) => vectors::embeddings(app, headers, body).await,
        (Some(Task::Classify), _) => vectors::classify(app, headers, body).await,
        (Some(_), _) => vectors::pooling(app, headers, body).await,
    }
}

//! The replicas of data parallelism, as routers and autoscalers see them.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderValue;
use sconce_engine::{Invalid, NotScaled};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::app::{App, run_to_completion};
use crate::body::JsonBody;
use crate::error::ApiError;

pub const RANK_HEADER: &str = "X-data-parallel-rank";

tokio::task_local! {
    /// The [`RANK_HEADER`] of the request that is being handled.
    pub static WANTED_RANK: Option<HeaderValue>;
}

/// The replica that the request asks for.
pub fn wanted(app: &App) -> Result<Option<usize>, Invalid> {
    let Ok(Some(header)) = WANTED_RANK.try_get() else { return Ok(None) };
    let count = app.frontend.engines().count();
    let rank = header.to_str().ok().and_then(|rank| rank.parse().ok()).filter(|&rank| rank < count);
    rank.map(Some)
        .ok_or_else(|| Invalid::new(RANK_HEADER, format!("must be from 0 to {}, not {header:?}", count - 1)))
}

#[derive(Deserialize, ToSchema)]
struct Scale {
    new_data_parallel_size: usize,
    /// Seconds for the requests of replicas that are to go. By default 120.
    drain_timeout: Option<f64>,
}

/// Whether replicas are being added or removed.
#[utoipa::path(post, path = "/is_scaling_elastic_ep", responses((status = 200, description = "OK", body = Object)))]
pub async fn is_scaling_elastic_ep(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "is_scaling_elastic_ep": app.frontend.engines().is_scaling() }))
}

/// Adds replicas, or removes the last ones once their requests have ended. It needs `--enable-elastic-ep`.
#[utoipa::path(
    post, path = "/scale_elastic_ep", request_body = Scale,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn scale_elastic_ep(State(app): State<Arc<App>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let Scale { new_data_parallel_size: count, drain_timeout } = app.read(body).await?;
    let timeout =
        Duration::try_from_secs_f64(drain_timeout.unwrap_or(120.0)).ok().filter(|time| !time.is_zero());
    let timeout =
        timeout.ok_or_else(|| Invalid::new("drain_timeout", "must be a number of seconds above 0"))?;
    let scale = async move {
        // A new replica would miss the steps of an update that has begun.
        let _no_update = app.weights.hold_idle().await?;
        app.frontend.engines().scale(count, timeout).await.map_err(|error| match error {
            NotScaled::Refused(_) => ApiError::refused(error),
            NotScaled::Undrained(_) => ApiError::timed_out(error),
        })
    };
    run_to_completion(scale).await?;
    let message = format!("Scaled to {count} data parallel engines");
    tracing::info!("{message}");
    Ok(Json(json!({ "message": message })))
}

/// For each replica, where it publishes KV cache events. Empty without `--kv-events-config`.
#[utoipa::path(get, path = "/kv_event_sources", responses((status = 200, description = "OK", body = Object)))]
pub async fn kv_event_sources(State(app): State<Arc<App>>) -> Json<Value> {
    let source = |replica: usize| {
        Some((replica.to_string(), json!(app.config.kv_events.as_ref()?.of_replica(replica).ok()?)))
    };
    Json((0..app.frontend.engines().count()).filter_map(source).collect())
}

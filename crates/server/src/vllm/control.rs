//! The routes of `VLLM_SERVER_DEV_MODE=1` that inspect, pause and unload the engine.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use sconce_engine::{Control, Invalid, PAGE_TOKENS, PauseMode};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::params::Params;

const MODES: [(&str, PauseMode); 3] =
    [("abort", PauseMode::Abort), ("wait", PauseMode::Wait), ("keep", PauseMode::Keep)];
const TAGS: [&str; 3] = ["weights", "kv_cache", "scheduling"];

#[derive(Deserialize, ToSchema)]
struct AbortRequests {
    /// Without any, all.
    request_ids: Option<Vec<String>>,
}

/// The settings that are in effect, the `VLLM_` variables, and the build.
#[utoipa::path(
    get, path = "/server_info", params(("config_format" = Option<String>, Query)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn server_info(State(app): State<Arc<App>>, params: Params) -> Result<Json<Value>, ApiError> {
    let (limits, cache) = (app.frontend.limits(), &app.metrics.cache);
    let config = json!({
        "model_config": {
            "model": app.config.model, "served_model_name": app.model_name(), "max_model_len": limits.max_model_len,
            "max_logprobs": limits.max_logprobs,
        },
        "cache_config": {
            "block_size": PAGE_TOKENS, "num_gpu_blocks": cache.blocks, "cache_dtype": cache.dtype,
            "enable_prefix_caching": cache.prefix_caching, "gpu_memory_utilization": cache.memory_utilization,
        },
        "parallel_config": {
            "tensor_parallel_size": app.config.tensor_parallel_size, "pipeline_parallel_size": 1,
            "data_parallel_size": app.frontend.engines().count(),
        },
    });
    let as_text = params.one_of("config_format", &[("text", true), ("json", false)])?;
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let is_shown = |name: &str| {
        name.starts_with("VLLM_")
            && !["KEY", "SECRET", "TOKEN", "PASSWORD"].iter().any(|word| name.contains(word))
    };
    Ok(Json(json!({
        "vllm_config": if as_text { config.to_string().into() } else { config },
        "vllm_env": Value::from_iter(variables.filter(|(name, _)| is_shown(name))),
        "system_env": { "sconce_version": env!("CARGO_PKG_VERSION"), "device": cache.device, "arch": std::env::consts::ARCH },
    })))
}

/// The ranks of all replicas, or of one.
#[utoipa::path(
    get, path = "/get_world_size", params(("include_dp" = Option<bool>, Query)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn get_world_size(State(app): State<Arc<App>>, params: Params) -> Result<Json<Value>, ApiError> {
    let replicas = if params.switch("include_dp", true)? { app.frontend.engines().count() } else { 1 };
    Ok(Json(json!({ "world_size": replicas * app.config.tensor_parallel_size })))
}

/// Empties the prefix cache. It fails while requests run, unless they may be recomputed.
#[utoipa::path(
    post, path = "/reset_prefix_cache", params(("reset_running_requests" = Option<bool>, Query)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn reset_prefix_cache(
    State(app): State<Arc<App>>,
    params: Params,
) -> Result<Json<Value>, ApiError> {
    let control = Control::DropPrefixCache { preempt: params.switch("reset_running_requests", false)? };
    Ok(Json(json!({ "success": app.frontend.engines().control(control).await?.is_ok() })))
}

/// Forgets the images that have been encoded.
#[utoipa::path(post, path = "/reset_mm_cache", responses((status = 200, description = "OK")))]
pub async fn reset_mm_cache(State(app): State<Arc<App>>) -> Result<(), ApiError> {
    app.control(Control::DropImages).await.map(drop)
}

/// The same as `/reset_mm_cache`.
#[utoipa::path(post, path = "/reset_encoder_cache", responses((status = 200, description = "OK")))]
pub async fn reset_encoder_cache(app: State<Arc<App>>) -> Result<(), ApiError> {
    reset_mm_cache(app).await
}

/// Holds new requests. The `mode` is `abort`, `wait` or `keep`, for those in flight.
#[utoipa::path(
    post, path = "/pause", params(("mode" = Option<String>, Query), ("clear_cache" = Option<bool>, Query)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn pause(State(app): State<Arc<App>>, params: Params) -> Result<Json<Value>, ApiError> {
    app.control(Control::Pause {
        mode: params.one_of("mode", &MODES)?,
        clear_cache: params.switch("clear_cache", true)?,
    })
    .await?;
    Ok(Json(json!({ "status": "paused" })))
}

/// Ends a pause.
#[utoipa::path(post, path = "/resume", responses((status = 200, description = "OK", body = Object)))]
pub async fn resume(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    app.control(Control::Resume).await?;
    Ok(Json(json!({ "status": "resumed" })))
}

/// Whether it is paused.
#[utoipa::path(get, path = "/is_paused", responses((status = 200, description = "OK", body = Object)))]
pub async fn is_paused(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "is_paused": app.frontend.engines().engine_state().paused }))
}

/// Holds new requests, and from level 1 on frees the device's memory.
#[utoipa::path(
    post, path = "/sleep", params(("level" = Option<u8>, Query), ("mode" = Option<String>, Query)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn sleep(State(app): State<Arc<App>>, params: Params) -> Result<Json<Value>, ApiError> {
    let level = params.one_of("level", &[("1", 1), ("0", 0), ("2", 2)])?;
    app.control(Control::Sleep { mode: params.one_of("mode", &MODES)?, level }).await?;
    Ok(Json(json!({ "status": "sleeping", "level": level })))
}

/// Restores `weights`, `kv_cache`, or by default both.
#[utoipa::path(
    post, path = "/wake_up", params(("tags" = Option<Vec<String>>, Query)),
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn wake_up(State(app): State<Arc<App>>, params: Params) -> Result<Json<Value>, ApiError> {
    let tags = Vec::from_iter(params.all("tags"));
    if let Some(tag) = tags.iter().find(|tag| !TAGS.contains(tag)) {
        return Err(Invalid::new("tags", format!("must be among {TAGS:?}, not {tag:?}")).into());
    }
    let [weights, cache, _] = TAGS.map(|tag| tags.is_empty() || tags.contains(&tag));
    app.control(Control::Wake { weights, cache }).await?;
    let status = if app.frontend.engines().engine_state().sleep.is_some() { "sleeping" } else { "awake" };
    Ok(Json(json!({ "status": status, "tags": Some(tags).filter(|tags| !tags.is_empty()) })))
}

/// Whether it sleeps.
#[utoipa::path(get, path = "/is_sleeping", responses((status = 200, description = "OK", body = Object)))]
pub async fn is_sleeping(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "is_sleeping": app.frontend.engines().engine_state().sleep.is_some() }))
}

/// Ends requests, by the ids of their replies.
#[utoipa::path(
    post, path = "/abort_requests", request_body = AbortRequests,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn abort_requests(State(app): State<Arc<App>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let AbortRequests { request_ids } = app.read(body).await?;
    let aborted = app.control(Control::Abort(request_ids.filter(|ids| !ids.is_empty()))).await?;
    Ok(Json(json!({ "status": "aborted", "aborted": aborted })))
}

//! The routes of `VLLM_SERVER_DEV_MODE=1` that swap in other weights, from a folder on the server.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use sconce_engine::Control;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use utoipa::ToSchema;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;

const FOLDERS_ONLY: &str = "sconce takes no weights over NCCL or CUDA IPC. Save them as safetensors, and name the folder \
    in update_info.weights_path";

pub struct Weights {
    version: watch::Sender<String>,
    /// Held throughout each step of an update.
    progress: Mutex<Progress>,
}

impl Default for Weights {
    fn default() -> Self {
        Self { version: watch::Sender::new("default".into()), progress: Mutex::new(Progress::Idle) }
    }
}

#[derive(PartialEq, Eq)]
enum Progress {
    Idle,
    Started,
    Staged,
}

#[derive(Deserialize, ToSchema)]
struct NewVersion {
    new_version: String,
}

#[derive(Deserialize, ToSchema)]
struct InitTransfer {
    /// Empty, since folders need no connection.
    #[schema(value_type = Object)]
    init_info: serde_json::Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
struct UpdateWeights {
    update_info: WeightsFolder,
}

#[derive(Deserialize, ToSchema)]
struct WeightsFolder {
    /// A folder on the server, with all of the model's tensors.
    #[serde(alias = "path")]
    weights_path: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct FinishUpdate {
    weight_version: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct Rpc {
    /// Only `reload_weights`.
    method: String,
    /// Without a folder, the present one is read again.
    kwargs: Option<WeightsFolder>,
    #[serde(default)]
    args: Vec<Value>,
}

fn done(message: &str) -> Json<Value> {
    Json(json!({ "message": message }))
}

/// A swap and its version belong together, whether or not the sender waits.
async fn to_the_end(
    work: impl Future<Output = Result<(), ApiError>> + Send + 'static,
) -> Result<(), ApiError> {
    tokio::spawn(work).await.map_err(ApiError::internal)?
}

/// The name that was last given to the weights.
#[utoipa::path(get, path = "/weight_info", responses((status = 200, description = "OK", body = Object)))]
pub async fn weight_info(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "weight_version": *app.weights.version.borrow() }))
}

/// Names the weights.
#[utoipa::path(
    post, path = "/update_weight_version", request_body = NewVersion,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn update_weight_version(
    State(app): State<Arc<App>>,
    body: JsonBody,
) -> Result<Json<Value>, ApiError> {
    let NewVersion { new_version } = app.read(body).await?;
    app.weights.version.send_replace(new_version.clone());
    Ok(Json(json!({ "success": true, "new_version": new_version })))
}

/// Not needed. It refuses the settings of any other way than a folder.
#[utoipa::path(
    post, path = "/init_weight_transfer_engine", request_body = InitTransfer,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn init_weight_transfer_engine(
    State(app): State<Arc<App>>,
    body: JsonBody,
) -> Result<Json<Value>, ApiError> {
    let InitTransfer { init_info } = app.read(body).await?;
    init_info
        .is_empty()
        .then(|| done("Weights will come from folders"))
        .ok_or_else(|| ApiError::refused(FOLDERS_ONLY))
}

/// Begins an update, in place of any that is not finished.
#[utoipa::path(
    post, path = "/start_weight_update",
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn start_weight_update(State(app): State<Arc<App>>) -> Json<Value> {
    *app.weights.progress.lock().await = Progress::Started;
    done("Weight update started")
}

/// Always refused.
#[utoipa::path(post, path = "/start_draft_weight_update")]
pub async fn start_draft_weight_update() -> ApiError {
    ApiError::refused(
        "There is no separate draft model: an MTP head is updated with the rest, by /start_weight_update",
    )
}

/// Checks the new weights, while the old ones still serve.
#[utoipa::path(
    post, path = "/update_weights", request_body = UpdateWeights,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn update_weights(State(app): State<Arc<App>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let UpdateWeights { update_info } = app.read(body).await?;
    let folder = update_info.weights_path.ok_or_else(|| ApiError::refused(FOLDERS_ONLY))?;
    let mut progress = app.weights.progress.lock().await;
    if *progress == Progress::Idle {
        return Err(ApiError::refused("Call /start_weight_update first"));
    }
    *progress = Progress::Started;
    app.control(Control::StageWeights(Some(folder.into()))).await?;
    *progress = Progress::Staged;
    Ok(done("The weights fit, and /finish_weight_update will swap them in"))
}

/// Swaps in the new weights, and drops the prefix cache.
#[utoipa::path(
    post, path = "/finish_weight_update", request_body = Option<FinishUpdate>,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn finish_weight_update(
    State(app): State<Arc<App>>,
    body: Option<JsonBody>,
) -> Result<Json<Value>, ApiError> {
    let version = match body {
        Some(body) => app.read::<FinishUpdate>(body).await?.weight_version,
        None => None,
    };
    let finish = async move {
        let mut progress = app.weights.progress.lock().await;
        if std::mem::replace(&mut *progress, Progress::Idle) != Progress::Staged {
            return Err(ApiError::refused(
                "Nothing has changed: /update_weights has accepted no weights in this update",
            ));
        }
        app.control(Control::CommitWeights).await?;
        if let Some(version) = version {
            app.weights.version.send_replace(version);
        }
        Ok(())
    };
    to_the_end(finish).await.map(|()| done("Weight update finished"))
}

/// Does a whole update for the method `reload_weights`, and refuses any other.
#[utoipa::path(
    post, path = "/collective_rpc", request_body = Rpc,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn collective_rpc(State(app): State<Arc<App>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let Rpc { method, kwargs, args } = app.read(body).await?;
    if method != "reload_weights" || !args.is_empty() {
        return Err(ApiError::refused(format!(
            "sconce has no Python workers to call {method:?} on. Its one method is reload_weights, with kwargs.weights_path and no args"
        )));
    }
    let reload = async move {
        let mut progress = app.weights.progress.lock().await;
        *progress = Progress::Idle;
        app.control(Control::StageWeights(kwargs.and_then(|kwargs| kwargs.weights_path).map(Into::into)))
            .await?;
        app.control(Control::CommitWeights).await.map(drop)
    };
    to_the_end(reload).await.map(|()| Json(json!({ "results": [null] })))
}

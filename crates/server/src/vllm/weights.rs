//! The routes of `VLLM_SERVER_DEV_MODE=1` that swap in other weights, from a folder on the server or from a trainer.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use sconce_engine::{Control, NewWeights, Transfer};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard, watch};
use utoipa::ToSchema;

use super::trainer::{InitInfo, Packing, Tensors};
use crate::app::{App, run_to_completion};
use crate::body::JsonBody;
use crate::error::ApiError;

const NEEDS_BACKEND: &str = r#"Weights come over NCCL only with --weight-transfer-config '{"backend": "nccl"}', and never over CUDA IPC. Without it, save them as safetensors, and name the folder in update_info.weights_path"#;

pub struct Weights {
    version: watch::Sender<String>,
    /// Held throughout each step of an update.
    progress: Mutex<Progress>,
    /// The packing that the trainer gave when its group was joined.
    packing: watch::Sender<Packing>,
}

impl Default for Weights {
    fn default() -> Self {
        Self {
            version: watch::Sender::new("default".into()),
            progress: Mutex::new(Progress::Idle),
            packing: watch::Sender::default(),
        }
    }
}

impl Weights {
    /// Fails if an update is under way. No update begins while the guard is held.
    pub async fn hold_idle(&self) -> Result<MutexGuard<'_, Progress>, ApiError> {
        let progress = self.progress.lock().await;
        let is_idle = *progress == Progress::Idle;
        is_idle.then_some(progress).ok_or_else(|| {
            ApiError::refused("A weight update is under way. Call /finish_weight_update first")
        })
    }
}

#[derive(PartialEq, Eq)]
pub enum Progress {
    Idle,
    Started,
    /// A trainer has broadcast some tensors.
    Receiving,
    Staged,
}

#[derive(Deserialize, ToSchema)]
struct NewVersion {
    new_version: String,
}

#[derive(Deserialize, ToSchema)]
struct InitTransfer {
    /// The trainer's NCCL group. Empty for folders, which need no connection.
    #[schema(value_type = Object)]
    init_info: serde_json::Map<String, Value>,
}

#[derive(Deserialize, ToSchema)]
struct UpdateWeights {
    update_info: UpdateInfo,
}

#[derive(Deserialize, ToSchema)]
struct UpdateInfo {
    #[serde(flatten)]
    folder: WeightsFolder,
    /// Without a folder, the `names`, `dtype_names` and `shapes` of the tensors that the trainer broadcasts.
    #[serde(flatten)]
    #[schema(value_type = Object)]
    rest: serde_json::Map<String, Value>,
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

/// Joins a trainer's NCCL group with every GPU. Folders do not need it.
#[utoipa::path(
    post, path = "/init_weight_transfer_engine", request_body = InitTransfer,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn init_weight_transfer_engine(
    State(app): State<Arc<App>>,
    body: JsonBody,
) -> Result<Json<Value>, ApiError> {
    let InitTransfer { init_info } = app.read(body).await?;
    if init_info.is_empty() {
        return Ok(done("Weights will come from folders"));
    }
    check_backend(&app)?;
    let engines = app.frontend.engines();
    let (group, packing) = InitInfo::read(init_info, engines.count() * app.config.tensor_parallel_size)?;
    app.weights.packing.send_replace(packing);
    app.control(Control::Transfer(Transfer::Join(group))).await?;
    Ok(done("Weight transfer initialized"))
}

fn check_backend(app: &App) -> Result<(), ApiError> {
    app.config.weight_transfer.then_some(()).ok_or_else(|| ApiError::refused(NEEDS_BACKEND))
}

/// Begins an update, in place of any that is not finished.
#[utoipa::path(
    post, path = "/start_weight_update",
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn start_weight_update(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let mut progress = app.weights.progress.lock().await;
    *progress = Progress::Started;
    app.control(Control::Transfer(Transfer::Begin)).await?;
    Ok(done("Weight update started"))
}

/// Always refused.
#[utoipa::path(post, path = "/start_draft_weight_update")]
pub async fn start_draft_weight_update() -> ApiError {
    ApiError::refused(
        "A draft model keeps the weights that it was started with. An MTP head is updated with the rest, by /start_weight_update",
    )
}

/// Checks a folder's weights, or receives some of a trainer's. The old ones still serve.
#[utoipa::path(
    post, path = "/update_weights", request_body = UpdateWeights,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn update_weights(State(app): State<Arc<App>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let UpdateWeights { update_info: UpdateInfo { folder, rest } } = app.read(body).await?;
    let (step, on_failure, on_success, message) = match folder.weights_path {
        Some(folder) => {
            let step = Control::StageWeights(NewWeights::Folder(Some(folder.into())));
            (
                step,
                Progress::Started,
                Progress::Staged,
                "The weights fit, and /finish_weight_update will swap them in",
            )
        }
        None => {
            check_backend(&app)?;
            let broadcasts = Tensors::read(rest, *app.weights.packing.borrow())?;
            // After a failure, what has been received is only a part of what was meant.
            (
                Control::Transfer(Transfer::Receive(broadcasts.into())),
                Progress::Idle,
                Progress::Receiving,
                "Weights received",
            )
        }
    };
    let update = async move {
        let mut progress = app.weights.progress.lock().await;
        if *progress == Progress::Idle {
            return Err(ApiError::refused("Call /start_weight_update first"));
        }
        *progress = on_failure;
        app.control(step).await.map(|_| *progress = on_success)
    };
    run_to_completion(update).await.map(|()| done(message))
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
        match std::mem::replace(&mut *progress, Progress::Idle) {
            Progress::Staged => {}
            Progress::Receiving => _ = app.control(Control::StageWeights(NewWeights::Received)).await?,
            Progress::Idle | Progress::Started => {
                return Err(ApiError::refused(
                    "Nothing has changed: /update_weights has accepted no weights in this update",
                ));
            }
        }
        app.control(Control::CommitWeights).await?;
        if let Some(version) = version {
            app.weights.version.send_replace(version);
        }
        Ok(())
    };
    run_to_completion(finish).await.map(|()| done("Weight update finished"))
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
    let folder = kwargs.and_then(|kwargs| kwargs.weights_path).map(Into::into);
    let reload = async move {
        let mut progress = app.weights.progress.lock().await;
        *progress = Progress::Idle;
        app.control(Control::StageWeights(NewWeights::Folder(folder))).await?;
        app.control(Control::CommitWeights).await.map(drop)
    };
    run_to_completion(reload).await.map(|()| Json(json!({ "results": [null] })))
}

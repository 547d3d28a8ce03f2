//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::adapters::Loaded;
use crate::app::{App, random_id};
use crate::error::ApiError;
use crate::params::PathId;

#[derive(Serialize, ToSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    /// Routers choose how to talk to a server by this.
    owned_by: &'static str,
    root: String,
    parent: Option<String>,
    max_model_len: usize,
    permission: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

fn card(app: &App, name: &str) -> ModelCard {
    let permission = json!({
        "id": format!("modelperm-{}", random_id()), "object": "model_permission", "created": app.started,
        "allow_create_engine": false, "allow_sampling": true, "allow_logprobs": true, "allow_search_indices": false,
        "allow_view": true, "allow_fine_tuning": false, "organization": "*", "group": null, "is_blocking": false,
    });
    ModelCard {
        id: name.to_owned(),
        object: "model",
        created: app.started,
        owned_by: "vllm",
        root: app.config.model.clone(),
        parent: None,
        max_model_len: app.frontend.limits().max_model_len,
        permission: vec![permission],
    }
}

fn cards(app: &App) -> Vec<ModelCard> {
    let loaded = app.config.adapters.as_ref().map_or(Vec::new(), |adapters| adapters.loaded().clone());
    let adapters = loaded.into_iter().map(|Loaded { adapter, path, parent }| ModelCard {
        root: path,
        parent: Some(parent.unwrap_or(app.model_name().into())),
        ..card(app, &adapter.name)
    });
    app.config.served_names.iter().map(|name| card(app, name)).chain(adapters).collect()
}

/// Lists the model under each of its names, and then its adapters.
#[utoipa::path(
    get, path = "/v1/models", operation_id = "list_models",
    responses((status = 200, description = "OK", body = ModelList)),
)]
pub async fn list(State(app): State<Arc<App>>) -> Json<ModelList> {
    Json(ModelList { object: "list", data: cards(&app) })
}

/// Describes the model under one of its names, which may contain `/`.
#[utoipa::path(
    get, path = "/v1/models/{id}", operation_id = "retrieve_model", params(("id" = String, Path)),
    responses((status = 200, description = "OK", body = ModelCard)),
)]
pub async fn retrieve(State(app): State<Arc<App>>, PathId(id): PathId) -> Result<Json<ModelCard>, ApiError> {
    app.check_model(Some(&id))?;
    Ok(Json(cards(&app).into_iter().find(|card| card.id == id).unwrap_or_else(|| card(&app, &id))))
}

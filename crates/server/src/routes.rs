//! Every route, and the OpenAPI document made from their wire types.

use std::sync::Arc;

use aide::redoc::Redoc;
use aide::swagger::Swagger;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::response::Html;
use axum::routing::get;
use axum::{Extension, Json, Router};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use crate::app::App;
use crate::error::{ApiError, Reason};
use crate::openai::{batch, chat, completions, models, responses};
use crate::pooling::{cohere, scores, vectors};
use crate::vllm::{
    control, decisions, derender, generate, hosting, render, replicas, scoring, status, tokens, weights,
};
use crate::{access, adapters, anthropic, auth};

/// Adds handlers under the paths that they document.
macro_rules! with {
    ($router:expr, $($module:ident: $($handler:ident)+;)+) => {
        $router$($(.routes(utoipa_axum::routes!($module::$handler)))+)+
    };
}

/// The document's base. It has the one route whose path the router spells otherwise, since
/// a model's id may contain `/`.
#[derive(OpenApi)]
#[openapi(info(title = "sconce"), paths(models::retrieve), components(schemas(ApiError)))]
struct Base;

fn documented(dev_mode: bool) -> OpenApiRouter<Arc<App>> {
    let router = with!(
        OpenApiRouter::with_openapi(Base::openapi()).route("/v1/models/{*id}", get(models::retrieve)),
        chat: create;
        completions: create;
        batch: batch;
        models: list;
        responses: create_response retrieve_response delete_response cancel_response;
        anthropic: create_message count_tokens;
        vectors: embeddings pooling classify;
        scores: score score_v1 rerank rerank_v1 rerank_v2;
        cohere: embed;
        adapters: load_lora_adapter unload_lora_adapter;
        tokens: tokenize detokenize;
        scoring: generative_scoring;
        decisions: systemone;
        render: render_chat_completion render_completion render_response render_message;
        generate: generate abort_generations;
        derender: derender_chat_completion derender_completion;
        hosting: invocations;
        replicas: is_scaling_elastic_ep scale_elastic_ep kv_event_sources;
        status: health ping post_ping version load metrics;
    );
    if !dev_mode {
        return router;
    }
    with!(
        router,
        control: server_info get_world_size reset_prefix_cache reset_mm_cache reset_encoder_cache abort_requests;
        control: pause resume is_paused sleep wake_up is_sleeping;
        weights: weight_info update_weight_version init_weight_transfer_engine collective_rpc;
        weights: start_weight_update start_draft_weight_update update_weights finish_weight_update;
    )
}

/// Gives each operation the usual error, unless it has its own. Logs the routes too.
fn complete(mut document: Value, root_path: &str) -> Value {
    let schema = json!({ "$ref": "#/components/schemas/ApiError" });
    let refused =
        json!({ "description": "Refused", "content": { "application/json": { "schema": schema } } });
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            tracing::info!("Route: {path}, Methods: {}", method.to_uppercase());
            if operation["responses"]["4XX"].is_null() {
                operation["responses"]["4XX"] = refused.clone();
            }
        }
    }
    if !root_path.is_empty() {
        document["servers"] = json!([{ "url": root_path }]);
    }
    document
}

pub fn router(app: Arc<App>) -> Router {
    let (mut router, document) = documented(app.config.dev_mode).split_for_parts();
    let document = complete(json!(document), &app.config.root_path);
    if app.config.openapi {
        // The viewers' scripts are inside their pages. A relative address also holds behind a proxy.
        router = router
            .route("/openapi.json", get(Json(document)))
            .route("/docs", get(async || Html(Swagger::new("openapi.json").with_title("sconce").html())))
            .route(
                "/docs/oauth2-redirect",
                get(Html("<!DOCTYPE html><title>sconce</title>sconce does not use OAuth.")),
            )
            .route("/redoc", get(async || Html(Redoc::new("openapi.json").with_title("sconce").html())));
    }
    router = router
        .fallback(async || detail(StatusCode::NOT_FOUND, "This server has no such route"))
        .method_not_allowed_fallback(async || {
            detail(StatusCode::METHOD_NOT_ALLOWED, "The route takes another method")
        })
        .layer(from_fn_with_state(app.clone(), auth::guard));
    if let Some(cors) = &app.config.cors {
        router = router.layer(cors.0.clone());
    }
    router.layer(from_fn_with_state(app.clone(), access::observe)).with_state(app)
}

fn detail(status: StatusCode, reason: &str) -> (StatusCode, Extension<Reason>, Json<Value>) {
    (status, Extension(Reason(reason.into())), Json(json!({ "detail": status.canonical_reason() })))
}

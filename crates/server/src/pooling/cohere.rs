//! Cohere's `/v2/embed`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use sconce_chat::pooling::{Cut, PoolingInput, Task};
use sconce_engine::{Charge, Invalid};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::encoding::{Endianness, Packing};
use super::{Job, Results, Writer, check_count, serve};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::{ApiError, unsupported};
use crate::json::{Fields, Int};

#[derive(Deserialize, ToSchema)]
struct EmbedRequest {
    texts: Vec<String>,
    /// Picks the checkpoint's prompt for such texts, if it has one.
    input_type: Option<String>,
    output_dimension: Option<Int>,
    embedding_types: Option<Vec<EmbeddingType>>,
    truncate: Option<Truncate>,
    /// For each text.
    max_tokens: Option<Int>,
}

#[derive(Clone, Copy, Deserialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum EmbeddingType {
    Float,
    Binary,
    Ubinary,
    Base64,
}

#[derive(Clone, Copy, Deserialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
enum Truncate {
    None,
    Start,
    End,
}

#[derive(Serialize)]
struct Embeddings {
    #[serde(skip_serializing_if = "Option::is_none")]
    binary: Option<Vec<Vec<i8>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ubinary: Option<Vec<Vec<u8>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    float: Option<Vec<Vec<f32>>>,
}

#[derive(Serialize)]
struct Reply {
    id: String,
    embeddings: Embeddings,
    texts: Vec<String>,
    meta: Value,
    response_type: &'static str,
}

impl Embeddings {
    fn of(results: Results, types: &[EmbeddingType]) -> Self {
        // A bit for each number's sign, from the highest on.
        let signs = |numbers: &[f32]| {
            (0..).zip(numbers).map(|(at, &number)| u8::from(number >= 0.0) << (7 - at)).sum::<u8>()
        };
        let bytes = || results.iter().flatten().map(|vector| vector.chunks(8).map(signs));
        let asked = |kind| types.contains(&kind);
        let packing = Packing { endianness: Endianness::Little, ..Packing::default() };
        Self {
            binary: asked(EmbeddingType::Binary).then(|| {
                bytes()
                    .map(|bytes| bytes.map(|byte| byte.wrapping_sub(128).cast_signed()).collect())
                    .collect()
            }),
            ubinary: asked(EmbeddingType::Ubinary).then(|| bytes().map(Iterator::collect).collect()),
            base64: asked(EmbeddingType::Base64)
                .then(|| results.iter().map(|vectors| packing.base64(vectors)).collect()),
            float: (types.is_empty() || asked(EmbeddingType::Float)).then(|| results.concat()),
        }
    }
}

fn embedding(app: &App, fields: &Fields, _: &Charge) -> Result<(Job, Writer), ApiError> {
    if let Some(param) =
        ["images", "inputs"].into_iter().find(|&name| fields.get(name).is_some_and(|list| *list != json!([])))
    {
        return Err(unsupported(param, "the embedding of anything but texts").into());
    }
    let request: EmbedRequest = fields.take()?;
    let (pooler, task) = app.frontend.pooler_for(Some(Task::Embed))?;
    check_count(app, request.texts.len(), "texts")?;
    let names = match request.input_type.as_deref() {
        Some("search_query") => vec!["search_query", "query"],
        Some("search_document") => vec!["search_document", "document", "passage"],
        other => Vec::from_iter(other),
    };
    let prompt = names.into_iter().find_map(|name| pooler.prompts.get(name)).map_or("", String::as_str);
    let inputs = request.texts.iter().map(|text| PoolingInput::Text(format!("{prompt}{text}"))).collect();
    let keep = request.max_tokens.map(|most| most.at_least(1, "max_tokens")).transpose()?;
    let cut = match request.truncate.unwrap_or(Truncate::End) {
        Truncate::None if keep.is_some() => {
            return Err(Invalid::new("max_tokens", "needs a truncate other than NONE").into());
        }
        Truncate::None => None,
        side => Some(Cut { keep, drops_start: side == Truncate::Start, keeps_special_tokens: true }),
    };
    let writer: Writer = Box::new(move |_, heading, results| {
        let embeddings = Embeddings::of(results, &request.embedding_types.unwrap_or_default());
        let meta = json!({ "api_version": { "version": "2" }, "billed_units": { "input_tokens": heading.usage.prompt_tokens } });
        Ok(Json(Reply {
            id: heading.id,
            embeddings,
            texts: request.texts,
            meta,
            response_type: "embeddings_by_type",
        })
        .into_response())
    });
    Ok((Job { dimensions: request.output_dimension, cut, ..Job::new(task, inputs) }, writer))
}

/// Embeds texts for Cohere's clients.
#[utoipa::path(post, path = "/v2/embed", request_body = EmbedRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn embed(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    serve(app, headers, body, "embd-", embedding).await
}

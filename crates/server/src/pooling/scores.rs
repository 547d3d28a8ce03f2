//! `/score` and `/rerank`: by a cross-encoder, or else by the cosine of two embeddings.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use sconce_chat::pooling::{PoolingInput, Task, cosine};
use sconce_engine::{Charge, Invalid};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Heading, Job, Listing, PoolingOptions, Results, Writer, check_count, serve};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::json::{Fields, Int};

#[derive(ToSchema)]
#[expect(dead_code, reason = "it is read part by part")]
struct ScoreRequest {
    #[serde(flatten)]
    texts: ScoreTexts,
    #[serde(flatten)]
    pairs: PairFields,
    #[serde(flatten)]
    options: PoolingOptions,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it is read part by part")]
struct RerankRequest {
    #[serde(flatten)]
    texts: RerankTexts,
    #[serde(flatten)]
    pairs: PairFields,
    #[serde(flatten)]
    options: PoolingOptions,
}

#[derive(Deserialize, ToSchema)]
struct ScoreTexts {
    /// One, or one for each document. Also `text_1` or `data_1`.
    #[serde(alias = "text_1", alias = "data_1")]
    queries: Texts,
    /// Also `items`, `text_2` or `data_2`.
    #[serde(alias = "items", alias = "text_2", alias = "data_2")]
    documents: Texts,
}

#[derive(Deserialize, ToSchema)]
struct RerankTexts {
    query: String,
    documents: Texts,
    /// 0 is all.
    top_n: Option<Int>,
    return_documents: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct PairFields {
    /// 0 is no limit.
    max_tokens_per_query: Option<Int>,
    max_tokens_per_doc: Option<Int>,
    /// For the template of a reranker that has one.
    instruction: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of strings or of objects with only a text")]
enum Texts {
    One(String),
    Several(Vec<String>),
    Wrapped(Vec<Document>),
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Document {
    text: String,
}

impl Texts {
    fn list(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Several(texts) => texts,
            Self::Wrapped(documents) => documents.into_iter().map(|document| document.text).collect(),
        }
    }
}

/// Also returns how many of the job's inputs are queries, which come before the documents. Pairs have none.
fn job(
    app: &App,
    fields: &Fields,
    queries: &[String],
    documents: &[String],
    memory: &Charge,
) -> Result<(Job, usize), ApiError> {
    let own: PairFields = fields.take()?;
    let (pooler, _) = app.frontend.pooler_for(None)?;
    check_count(app, documents.len(), "documents")?;
    if ![1, documents.len()].contains(&queries.len()) {
        return Err(Invalid::new(
            "queries",
            format!("must be one, or as many as the {} documents", documents.len()),
        )
        .into());
    }
    if own.instruction.is_some() && !pooler.renders_pairs {
        return Err(Invalid::new("instruction", "needs a reranker with a template for pairs").into());
    }
    let shortened = |texts: &[String], most: Option<Int>, param| -> Result<Vec<String>, ApiError> {
        let Some(most @ 1..) = most.map(|most| most.at_least(0, param)).transpose()? else {
            return Ok(texts.into());
        };
        texts.iter().map(|text| Ok(app.frontend.shortened(text, most, memory)?.into())).collect()
    };
    let queries = shortened(queries, own.max_tokens_per_query, "max_tokens_per_query")?;
    let documents = shortened(documents, own.max_tokens_per_doc, "max_tokens_per_doc")?;
    if pooler.tasks.contains(&Task::Embed) {
        let count = queries.len();
        return Ok((
            Job::new(Task::Embed, queries.into_iter().chain(documents).map(PoolingInput::Text).collect()),
            count,
        ));
    }
    if !pooler.tasks.contains(&Task::Classify) || pooler.width != 1 {
        let message =
            "This model gives no scores. That takes an embedding model, or a classifier with one label";
        return Err(Invalid::worded("model", message.into()).into());
    }
    let queries = Vec::from_iter(queries.into_iter().map(Arc::<str>::from));
    let pairs = queries
        .into_iter()
        .cycle()
        .zip(documents)
        .map(|(query, document)| PoolingInput::Pair { query, document });
    Ok((Job { instruction: own.instruction, ..Job::new(Task::Classify, pairs.collect()) }, 0))
}

/// A score for each document.
fn scores(results: Results, queries: usize) -> Vec<f32> {
    let vectors = results.concat();
    match vectors.split_at(queries) {
        ([], pairs) => pairs.concat(),
        (queries, documents) => {
            queries.iter().cycle().zip(documents).map(|(query, document)| cosine(query, document)).collect()
        }
    }
}

#[derive(Serialize)]
struct Score {
    index: usize,
    object: &'static str,
    score: f32,
}

fn scoring(app: &App, fields: &Fields, memory: &Charge) -> Result<(Job, Writer), ApiError> {
    let texts: ScoreTexts = fields.take()?;
    let (job, queries) = job(app, fields, &texts.queries.list(), &texts.documents.list(), memory)?;
    let writer: Writer = Box::new(move |_, heading, results| {
        let data = scores(results, queries).into_iter().enumerate().map(|(index, score)| Score {
            index,
            object: "score",
            score,
        });
        Ok(Json(Listing { heading, data: data.collect() }).into_response())
    });
    Ok((job, writer))
}

#[derive(Serialize)]
struct Ranked {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
    relevance_score: f32,
}

#[derive(Serialize)]
struct Ranking {
    #[serde(flatten)]
    heading: Heading,
    results: Vec<Ranked>,
}

fn reranking(app: &App, fields: &Fields, memory: &Charge) -> Result<(Job, Writer), ApiError> {
    let RerankTexts { query, documents, top_n, return_documents } = fields.take()?;
    let (documents, top_n) = (documents.list(), top_n.unwrap_or_default().at_least(0, "top_n")?);
    let (job, queries) = job(app, fields, &[query], &documents, memory)?;
    let writer: Writer = Box::new(move |_, heading, results| {
        let ranked = |(index, (relevance_score, text))| Ranked {
            index,
            document: (return_documents != Some(false)).then_some(Document { text }),
            relevance_score,
        };
        let mut results =
            Vec::from_iter(scores(results, queries).into_iter().zip(documents).enumerate().map(ranked));
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(if top_n == 0 { usize::MAX } else { top_n });
        Ok(Json(Ranking { heading, results }).into_response())
    });
    Ok((job, writer))
}

/// Scores documents against queries.
#[utoipa::path(post, path = "/score", request_body = ScoreRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn score(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    serve(app, headers, body, "score-", scoring).await
}

/// The same as `/score`.
#[utoipa::path(post, path = "/v1/score", request_body = ScoreRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn score_v1(
    app: State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    score(app, headers, body).await
}

/// Sorts documents by their relevance to a query.
#[utoipa::path(post, path = "/rerank", request_body = RerankRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn rerank(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    serve(app, headers, body, "score-", reranking).await
}

/// The same as `/rerank`.
#[utoipa::path(post, path = "/v1/rerank", request_body = RerankRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn rerank_v1(
    app: State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    rerank(app, headers, body).await
}

/// The same as `/rerank`.
#[utoipa::path(post, path = "/v2/rerank", request_body = RerankRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn rerank_v2(
    app: State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    rerank(app, headers, body).await
}

//! `/v1/embeddings`, `/pooling` and `/classify`: a result for each input.

use std::fmt::Write;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use sconce_chat::pooling::{PoolingInput, Task};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::encoding::{EmbedDtype, EncodingFormat, Endianness, Packing};
use super::{Heading, Job, Listing, PoolingOptions, Results, Writer, check_count, serve};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::{ApiError, unsupported};
use crate::json::{Fields, Int};
use crate::openai::messages::ConversationFields;
use crate::openai::options::token_ids;

#[derive(ToSchema)]
#[expect(dead_code, reason = "it is read part by part")]
struct VectorRequest {
    #[serde(flatten)]
    own: VectorFields,
    #[serde(flatten)]
    options: PoolingOptions,
}

#[derive(Deserialize, ToSchema)]
struct VectorFields {
    /// Or else a chat's `messages`.
    input: Option<Input>,
    dimensions: Option<Int>,
    encoding_format: Option<EncodingFormat>,
    embed_dtype: Option<EmbedDtype>,
    endianness: Option<Endianness>,
    /// For `/pooling`: `embed`, `classify`, `token_embed` or `token_classify`.
    #[schema(value_type = Option<String>)]
    task: Option<Task>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Input {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<Int>),
    TokenLists(Vec<Vec<Int>>),
}

/// `task` is the route's, if it has one.
fn job(app: &App, fields: &Fields, own: VectorFields, task: Option<Task>) -> Result<Job, ApiError> {
    let (_, task) = app.frontend.pooler_for(task.or(own.task))?;
    let tokens = |ids: &Vec<Int>| token_ids(ids, "input", app.frontend.limits()).map(PoolingInput::Tokens);
    let inputs = match (own.input, fields.get("messages")) {
        (Some(Input::Text(text)), None) => vec![PoolingInput::Text(text)],
        (Some(Input::Texts(texts)), None) => texts.into_iter().map(PoolingInput::Text).collect(),
        (Some(Input::Tokens(ids)), None) => vec![tokens(&ids)?],
        (Some(Input::TokenLists(lists)), None) => lists.iter().map(tokens).collect::<Result<_, _>>()?,
        (None, Some(_)) => {
            let mut chat = fields.take::<ConversationFields>()?.convert(app, fields.take()?)?;
            chat.add_generation_prompt &= fields.get("add_generation_prompt").is_some();
            if chat.messages.iter().flat_map(|message| &message.parts).any(|part| part.text().is_none()) {
                return Err(unsupported("messages", "the pooling of anything but text").into());
            }
            vec![PoolingInput::Chat(chat.into())]
        }
        _ => return Err(Invalid::new("input", "or messages is needed, and not both").into()),
    };
    check_count(app, inputs.len(), "input")?;
    Ok(Job { dimensions: own.dimensions, ..Job::new(task, inputs) })
}

#[derive(Serialize)]
#[serde(untagged)]
enum Numbers {
    Vector(Vec<f32>),
    Matrix(Vec<Vec<f32>>),
    Packed(String),
}

#[derive(Serialize)]
#[serde(tag = "object", rename_all = "lowercase")]
enum Item {
    Embedding { index: usize, embedding: Numbers },
    Pooling { index: usize, data: Numbers },
}

fn vectors(
    app: &App,
    fields: &Fields,
    task: Option<Task>,
    item: fn(usize, Numbers) -> Item,
) -> Result<(Job, Writer), ApiError> {
    let own: VectorFields = fields.take()?;
    let format = own.encoding_format.unwrap_or_default();
    let packing = Packing {
        embed_dtype: own.embed_dtype.unwrap_or_default(),
        endianness: own.endianness.unwrap_or_default(),
    };
    let job = job(app, fields, own, task)?;
    let is_by_token = job.task.is_by_token();
    let numbers = move |vectors: Vec<Vec<f32>>| match format {
        EncodingFormat::Base64 => Numbers::Packed(packing.base64(&vectors)),
        _ if is_by_token => Numbers::Matrix(vectors),
        _ => Numbers::Vector(vectors.concat()),
    };
    let writer: Writer = Box::new(move |_, heading, results| {
        if matches!(format, EncodingFormat::Bytes | EncodingFormat::BytesOnly) {
            let heading = (format == EncodingFormat::Bytes).then_some(heading);
            return Ok(raw(heading, &results, packing, is_by_token));
        }
        let data =
            results.into_iter().enumerate().map(|(index, vectors)| item(index, numbers(vectors))).collect();
        Ok(Json(Listing { heading, data }).into_response())
    });
    Ok((job, writer))
}

/// A reply of packed numbers. With a heading, the header `metadata` has that and each result's place in the body.
fn raw(heading: Option<Heading>, results: &Results, packing: Packing, is_by_token: bool) -> Response {
    let (mut body, mut data) = (Vec::new(), Vec::new());
    for (index, vectors) in results.iter().enumerate() {
        let (start, shape) = (body.len(), [vectors.len(), vectors.first().map_or(0, Vec::len)]);
        body.extend(packing.bytes(vectors));
        data.push(json!({
            "index": index, "embed_dtype": packing.embed_dtype, "endianness": packing.endianness,
            "start": start, "end": body.len(), "shape": shape[usize::from(!is_by_token)..],
        }));
    }
    let metadata = heading.map(|heading| escape_to_ascii(&json!(Listing { heading, data }).to_string()));
    (metadata.map(|metadata| [("metadata", metadata)]), body).into_response()
}

/// A header is ASCII, and a model's name need not be.
fn escape_to_ascii(json: &str) -> String {
    let mut ascii = String::new();
    for unit in json.encode_utf16() {
        _ = match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => ascii.write_char(byte.into()),
            _ => write!(ascii, "\\u{unit:04x}"),
        };
    }
    ascii
}

/// Embeds texts, token ids or a chat.
#[utoipa::path(post, path = "/v1/embeddings", request_body = VectorRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn embeddings(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    serve(app, headers, body, "embd-", |app, fields, _| {
        vectors(app, fields, Some(Task::Embed), |index, embedding| Item::Embedding { index, embedding })
    })
    .await
}

/// The results of any task that the model can do, also by token.
#[utoipa::path(post, path = "/pooling", request_body = VectorRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn pooling(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    serve(app, headers, body, "pool-", |app, fields, _| {
        vectors(app, fields, None, |index, data| Item::Pooling { index, data })
    })
    .await
}

#[derive(Serialize)]
struct Class {
    index: usize,
    label: Option<String>,
    num_classes: usize,
    probs: Vec<f32>,
}

/// Gives each input its likeliest label, and the probability of each.
#[utoipa::path(post, path = "/classify", request_body = VectorRequest, responses((status = 200, description = "OK", body = Object)))]
pub async fn classify(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    serve(app, headers, body, "classify-", |app, fields, _| {
        let writer: Writer = Box::new(|pooler, heading, results| {
            let class = |(index, probs): (usize, Vec<f32>)| {
                let best = probs.iter().zip(&pooler.labels).rev().max_by(|a, b| a.0.total_cmp(b.0));
                Class { index, label: best.map(|(_, label)| label.clone()), num_classes: probs.len(), probs }
            };
            let data = results.into_iter().flatten().enumerate().map(class).collect();
            Ok(Json(Listing { heading, data }).into_response())
        });
        Ok((job(app, fields, fields.take()?, Some(Task::Classify))?, writer))
    })
    .await
}

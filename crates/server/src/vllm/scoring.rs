//! `/generative_scoring`: how likely some labels are as the next token.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::Prepared;
use sconce_engine::{Charge, Invalid, Refused};
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::labels::{CommonFields, Settings, prepare_labels, read_labels, shares};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::Int;
use crate::openai::options::token_ids;
use crate::openai::reply::Heading;
use crate::start::Start;

/// A limit on the query's tokens times the items, since the query is repeated for each.
const MAX_TOKENS: usize = 1 << 24;

/// `model`, `cache_salt`, `priority` and `request_id` apply too.
#[derive(Deserialize, ToSchema)]
struct ScoringRequest {
    query: TextOrTokens,
    items: Vec<TextOrTokens>,
    /// The score is that of the first.
    label_token_ids: Vec<Int>,
    /// False gives the probability within the vocabulary, not among the labels.
    apply_softmax: Option<bool>,
    item_first: Option<bool>,
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of token ids")]
enum TextOrTokens {
    Text(String),
    Tokens(Vec<Int>),
}

impl ScoringRequest {
    /// Also returns the tokens of the labels.
    fn prepare(
        &self,
        app: &App,
        settings: Settings,
        memory: &Charge,
    ) -> Result<(Prepared, Vec<u32>), Refused> {
        let (limits, item_first) = (app.frontend.limits(), self.item_first == Some(true));
        let tokens = |part: &TextOrTokens, param, is_first: bool| match part {
            TextOrTokens::Text(text) => {
                let special = is_first && self.add_special_tokens != Some(false);
                app.frontend.encode(text, special, limits.max_model_len, memory)
            }
            TextOrTokens::Tokens(ids) => Ok(token_ids(ids, param, limits)?),
        };
        let (query, most) = (tokens(&self.query, "query", !item_first)?, app.config.max_prompts);
        if !(1..=most).contains(&self.items.len()) || query.len() * self.items.len() > MAX_TOKENS {
            let problem =
                format!("must be 1 to {most}, with at most {MAX_TOKENS} tokens of query between them");
            return Err(Invalid::new("items", problem).into());
        }
        let join = |item| {
            let item = tokens(item, "items", item_first)?;
            let prompt = if item_first { [&item[..], &query] } else { [&query[..], &item] }.concat();
            limits.check_length(&prompt, 1)?;
            memory.grow(size_of_val(&prompt[..]))?;
            Ok(prompt)
        };
        if self.label_token_ids.is_empty() {
            return Err(Invalid::new("label_token_ids", "must not be empty").into());
        }
        let labels = token_ids(&self.label_token_ids, "label_token_ids", limits)?;
        let prompts = self.items.iter().map(join).collect::<Result<_, Refused>>()?;
        let prepared = prepare_labels(app, prompts, labels.clone(), settings, memory)?;
        Ok((prepared, labels))
    }
}

/// Scores each item after a query, by the probability of a label as the next token.
#[utoipa::path(
    post, path = "/generative_scoring", request_body = ScoringRequest,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn generative_scoring(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let preparing = app.intake(body, move |app, fields| {
        let request: ScoringRequest = fields.take()?;
        let (settings, id) = fields.take::<CommonFields>()?.check(app, &headers)?;
        Ok(Pending::without_files(move |app, memory| {
            let (prepared, labels) = request.prepare(app, settings, memory)?;
            Ok((id, prepared, labels, request.apply_softmax != Some(false)))
        }))
    });
    let (id, prepared, labels, among_labels) = preparing.await?;
    let model = app.name_of(prepared.request.adapter.as_deref());
    let heading = Heading::of(&app, format!("generative-scoring-{id}"), "list", model);
    let (readings, usage) = read_labels(&app, prepared, Start::whole(heading.id.clone(), arrived)).await?;
    let data = readings.iter().enumerate().map(|(index, reading)| {
        let (shares, total) = shares(reading, &labels);
        json!({ "index": index, "object": "score", "score": shares[0] * if among_labels { 1.0 } else { total.exp() } })
    });
    Ok(heading.reply(&app, json!({ "data": Vec::from_iter(data) }), usage))
}

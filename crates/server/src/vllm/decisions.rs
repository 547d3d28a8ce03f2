//! `/v1/systemone`: typed questions about one state, each answered by the probabilities of letters.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use sconce_chat::{Conversation, Logprob, Message, Prepared};
use sconce_engine::{Charge, Invalid};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::labels::{CommonFields, Settings, prepare_labels, read_labels, shares};
use crate::app::{App, unix_time};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::start::Start;

const MAX_QUESTIONS: usize = 64;

/// `model`, `cache_salt`, `priority` and `request_id` apply too.
#[derive(Deserialize, ToSchema)]
struct DecisionRequest {
    /// A text, or any JSON.
    state: Value,
    instructions: Option<String>,
    /// By their ids.
    questions: std::collections::BTreeMap<String, Question>,
}

#[derive(Deserialize, ToSchema)]
struct Question {
    #[schema(inline)]
    r#type: Form,
    instructions: Option<Value>,
    /// For a `choice`, up to 26 names with their meanings. For a `score`, 2 to 10 levels, from the lowest. For a
    /// `noul`, what `true` and `false` mean.
    criteria: Option<Value>,
}

#[derive(Clone, Copy, Deserialize, serde::Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Form {
    Choice,
    Noul,
    Score,
}

/// A question with its options, each by its name in the answer and with its wording.
struct Asked {
    id: String,
    form: Form,
    options: Vec<(String, String)>,
}

fn wording(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

impl Question {
    fn options(&self) -> Option<Vec<(String, String)>> {
        let criteria = self.criteria.as_ref().unwrap_or(&Value::Null);
        let named = |name: &str, meaning: &Value| match wording(meaning) {
            meaning if meaning.is_empty() => (name.to_owned(), name.to_owned()),
            meaning => (name.to_owned(), format!("{name}: {meaning}")),
        };
        let (options, counts): (Vec<_>, _) = match self.r#type {
            Form::Choice => {
                (criteria.as_object()?.iter().map(|(name, meaning)| named(name, meaning)).collect(), 1..=26)
            }
            Form::Noul => (vec![named("yes", &criteria["true"]), named("no", &criteria["false"])], 2..=2),
            Form::Score => (
                (0..)
                    .map(|level: u8| level.to_string())
                    .zip(criteria.as_array()?.iter().take(11).map(wording))
                    .collect(),
                2..=10,
            ),
        };
        counts.contains(&options.len()).then_some(options)
    }
}

impl DecisionRequest {
    /// Also returns the questions as they were asked, and the tokens of the letters.
    fn prepare(
        self,
        app: &App,
        settings: Settings,
        memory: &Charge,
    ) -> Result<(Prepared, Vec<Asked>, Vec<u32>), ApiError> {
        if !(1..=MAX_QUESTIONS).contains(&self.questions.len()) {
            return Err(Invalid::new("questions", format!("must be 1 to {MAX_QUESTIONS}")).into());
        }
        let letters = ('A'..='Z')
            .map(|letter| app.frontend.tokenizer().id(&letter.to_string()))
            .collect::<Option<Vec<_>>>();
        let (mut prompts, mut asked) = (Vec::new(), Vec::new());
        for (id, question) in self.questions {
            let problem = || {
                format!(
                    "have {id:?}, whose criteria are not a map of 1 to 26 options or a list of 2 to 10 levels, as its type needs"
                )
            };
            let options = question.options().ok_or_else(|| Invalid::new("questions", problem()))?;
            let listed: String =
                ('A'..).zip(&options).map(|(letter, option)| format!("{letter}. {}\n", option.1)).collect();
            // The state comes first, so that all questions share its place in the prefix cache.
            let (state, task) =
                (wording(&self.state), question.instructions.as_ref().map_or(id.clone(), wording));
            let text = format!("{state}\n\nQuestion: {task}\n{listed}Answer with the letter alone.");
            let instructions = self.instructions.as_deref().map(|text| Message::new("system", text));
            let chat = Conversation {
                messages: instructions.into_iter().chain([Message::new("user", &text)]).collect(),
                variables: Map::from_iter([("enable_thinking".into(), false.into())]),
                add_generation_prompt: true,
                ..Conversation::default()
            };
            let prompt =
                app.frontend.tokenize(chat, false, &[], app.frontend.limits().max_model_len, memory)?;
            app.frontend.limits().check_length(&prompt, 1)?;
            prompts.push(prompt);
            asked.push(Asked { id, form: question.r#type, options });
        }
        let unfit = || {
            let message = "This model reasons before every answer, or has no token for some letter";
            ApiError::new(StatusCode::NOT_IMPLEMENTED, "NotImplementedError", None, message)
        };
        let letters = letters.filter(|_| !app.frontend.opens_reasoning(&prompts)).ok_or_else(unfit)?;
        let prepared = prepare_labels(app, prompts, letters.clone(), settings, memory)?;
        Ok((prepared, asked, letters))
    }
}

impl Asked {
    /// The answer, and its diagnostics.
    fn answer(&self, reading: &Logprob, letters: &[u32]) -> (Value, Value) {
        let labels = &letters[..self.options.len()];
        let (shares, total) = shares(reading, labels);
        let names = self.options.iter().map(|(name, _)| name.clone());
        let best =
            (0..shares.len()).fold(0, |best, index| if shares[index] > shares[best] { index } else { best });
        let probabilities = Value::from_iter(names.zip(shares.iter().copied()));
        let mut answer =
            json!({ "type": self.form, "probabilities": probabilities, "confidence": shares[best] });
        match self.form {
            Form::Choice => answer["choice"] = self.options[best].0.clone().into(),
            Form::Noul => answer["noul"] = shares[0].into(),
            Form::Score => {
                answer["score"] =
                    (0..).zip(&shares).map(|(level, share)| f64::from(level) * share).sum::<f64>().into();
                answer["legend"] = self.options.iter().cloned().collect();
            }
        }
        (answer, json!({ "label_mass": total.exp(), "argmax_is_label": labels.contains(&reading.token.id) }))
    }
}

/// Answers typed questions about a state, with probabilities.
#[utoipa::path(
    post, path = "/v1/systemone", request_body = DecisionRequest,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn systemone(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Json<Value>, ApiError> {
    let arrived = Instant::now();
    let preparing = app.intake(body, move |app, fields| {
        let request: DecisionRequest = fields.take()?;
        let (settings, id) = fields.take::<CommonFields>()?.check(app, &headers)?;
        Ok(Pending::without_files(move |app, memory| {
            Ok((format!("decision-{id}"), request.prepare(app, settings, memory)?))
        }))
    });
    let (id, (prepared, asked, letters)) = preparing.await?;
    let model = app.name_of(prepared.request.adapter.as_deref()).to_owned();
    let (readings, usage) = read_labels(&app, prepared, Start::whole(id.clone(), arrived)).await?;
    let mut reply = json!({
        "id": id, "object": "structured_decision", "created": unix_time(), "model": model,
        "usage": { "input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens },
    });
    for (asked, reading) in asked.iter().zip(&readings) {
        let (answer, diagnostics) = asked.answer(reading, &letters);
        reply["answers"][&asked.id] = answer;
        reply["diagnostics"][&asked.id] = diagnostics;
    }
    Ok(Json(reply))
}

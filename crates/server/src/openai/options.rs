//! The fields that chat and text completions share, and their conversion to the one internal request.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::HeaderMap;
use sconce_chat::{Guidance, Input, OutputRules, Pace, TextRequest, Truncation};
use sconce_engine::{Adapter, Invalid, Limits, Logprobs, Repetition, RequestSpec, Sampling, Stopping};
use serde::Deserialize;
use utoipa::ToSchema;

use super::logprobs::Naming;
use super::reply::{Delivery, Streaming};
use super::structure::StructureFields;
use crate::access::REQUEST_ID;
use crate::app::{App, random_id};
use crate::error::ApiError;
use crate::json::{Fields, Int};
use crate::unsupported;

const MAX_SALT_CHARS: usize = 128;
/// Every chunk repeats the id.
const MAX_ID_BYTES: usize = 512;
/// Every token is searched along with that much of the text before it.
const MAX_STOP_BYTES: usize = 16 << 10;

#[derive(Deserialize, ToSchema)]
pub struct Options {
    model: Option<String>,
    #[serde(skip)]
    adapter: Option<Arc<Adapter>>,
    pub max_tokens: Option<Int>,
    #[serde(default)]
    min_tokens: Int,
    n: Option<Int>,

    temperature: Option<f32>,
    top_p: Option<f32>,
    /// 0 and -1 turn it off.
    top_k: Option<Int>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    /// -1 means none.
    seed: Option<Int>,
    /// By token id.
    logit_bias: Option<BTreeMap<String, f32>>,
    allowed_token_ids: Option<Vec<Int>>,
    bad_words: Option<Vec<String>>,

    stop: Option<Stop>,
    stop_token_ids: Option<Vec<Int>>,
    #[serde(default)]
    ignore_eos: bool,
    include_stop_str_in_output: Option<bool>,
    repetition_detection: Option<RepetitionDetection>,
    /// Reasoning is ended after so many tokens. -1 means never.
    thinking_token_budget: Option<Int>,
    /// `n` is then the width.
    use_beam_search: Option<bool>,
    length_penalty: Option<f32>,

    add_special_tokens: Option<bool>,
    skip_special_tokens: Option<bool>,
    /// -1 keeps as many as fit.
    truncate_prompt_tokens: Option<Int>,
    #[schema(inline)]
    truncation_side: Option<Side>,

    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    stream_interval: Option<Int>,
    pub echo: Option<bool>,
    prompt_logprobs: Option<Int>,
    logprob_token_ids: Option<Vec<Int>>,
    pub return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,

    cache_salt: Option<String>,
    priority: Option<Int>,
    request_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Left,
    Right,
}

#[derive(Default, Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
struct RepetitionDetection {
    /// 0 turns it off.
    max_pattern_size: Int,
    min_pattern_size: Int,
    min_count: Int,
}

pub fn token_ids(ids: &[Int], param: &'static str, limits: &Limits) -> Result<Vec<u32>, Invalid> {
    ids.iter().map(|id| u32::try_from(id.0).map_err(|_| limits.unknown_token(param, id.0))).collect()
}

/// A number of alternatives, where -1 is the whole vocabulary.
pub fn alternatives(count: Int, param: &'static str, limits: &Limits) -> Result<usize, Invalid> {
    let count = if count.0 == -1 { limits.vocab_size } else { count.at_least(0, param)? };
    limits.check_logprobs(param, count).map(|()| count)
}

/// Reads `truncate_prompt_tokens`. Its -1 becomes `None`, which keeps as many as fit.
pub fn tokens_to_keep(count: Int) -> Result<Option<usize>, Invalid> {
    (count.0 != -1).then(|| count.at_least(1, "truncate_prompt_tokens")).transpose()
}

impl Options {
    /// Reads the options, refuses unsupported fields, and checks the model's name.
    pub fn take(app: &App, fields: &Fields) -> Result<Self, ApiError> {
        unsupported::refuse(fields, unsupported::OF_COMPLETIONS)?;
        let options: Self = fields.take()?;
        app.check_model(options.model.as_deref()).map(|adapter| Self { adapter, ..options })
    }

    pub fn naming(&self, app: &App) -> Naming {
        if self.return_tokens_as_token_ids.unwrap_or(app.config.tokens_as_ids) {
            Naming::Ids
        } else {
            Naming::Text
        }
    }

    pub fn prompt_logprobs(&self, limits: &Limits) -> Result<Option<usize>, Invalid> {
        let count =
            self.prompt_logprobs.map(|count| alternatives(count, "prompt_logprobs", limits)).transpose()?;
        if self.stream == Some(true) && count > Some(0) {
            return Err(Invalid::new("prompt_logprobs", "cannot be used with stream"));
        }
        Ok(count)
    }

    pub fn delivery(&self, app: &App, headers: &HeaderMap) -> Result<Delivery, Invalid> {
        let id = request_id(self.request_id.as_deref(), headers)?;
        let interval = self.stream_interval.map(|count| count.at_least(1, "stream_interval")).transpose()?;
        let streaming = match (self.stream, &self.stream_options) {
            (Some(true), options) => {
                let asks = |field: fn(&StreamOptions) -> Option<bool>| {
                    app.config.force_include_usage || options.as_ref().and_then(field) == Some(true)
                };
                let usage = asks(|options| options.include_usage);
                let pace = Pace::Tokens(interval.unwrap_or(app.config.stream_interval));
                Some(Streaming {
                    pace,
                    usage,
                    running_usage: usage && asks(|options| options.continuous_usage_stats),
                })
            }
            (_, Some(_)) => return Err(Invalid::new("stream_options", "needs stream to be true")),
            (_, None) => None,
        };
        let length_penalty = (self.use_beam_search == Some(true)).then(|| self.length_penalty.unwrap_or(1.0));
        Ok(Delivery { id, model: app.name_of(self.adapter.as_deref()).into(), streaming, length_penalty })
    }

    /// `logprobs` is the number of alternatives to report, if any scores are.
    pub fn convert(
        self,
        app: &App,
        headers: &HeaderMap,
        input: Input,
        structure: StructureFields,
        max_tokens: Option<usize>,
        logprobs: Option<usize>,
    ) -> Result<TextRequest, Invalid> {
        let limits = app.frontend.limits();
        let spec = RequestSpec {
            name: String::new(),
            prompts: Vec::new(),
            images: Vec::new(),
            n: self.n.map_or(Ok(1), |n| n.at_least(1, "n"))?,
            sampling: self.sampling(app, logprobs)?,
            stopping: self.stopping(limits)?,
            grammar: None,
            prompt_logprobs: self.prompt_logprobs(limits)?,
            priority: priority(self.priority, headers)?,
            cache_salt: self.cache_salt.map(check_salt).transpose()?,
            stable_prefixes: [None; 2],
            adapter: self.adapter,
            pooling: None,
        };
        let stop = match self.stop {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Several(stop)) => stop,
            None => Vec::new(),
        };
        if stop.len() > app.config.max_stop_strings || stop.iter().any(String::is_empty) {
            return Err(Invalid::new(
                "stop",
                format!("may have at most {} strings, and no empty one", app.config.max_stop_strings),
            ));
        }
        if stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Invalid::new("stop", format!("may have no string of over {MAX_STOP_BYTES} bytes")));
        }
        let truncation = self.truncate_prompt_tokens.map(|keep| {
            let keep = tokens_to_keep(keep)?;
            Ok(Truncation::Tokens { keep, drop_end: self.truncation_side == Some(Side::Right) })
        });
        let budget = self.thinking_token_budget.filter(|budget| budget.0 != -1);
        Ok(TextRequest {
            add_special_tokens: self.add_special_tokens.unwrap_or(matches!(input, Input::Prompts(_))),
            input,
            truncation: truncation.transpose()?,
            max_tokens,
            bad_words: self.bad_words.unwrap_or_default(),
            guidance: Guidance {
                structure: structure.convert(&app.frontend.parsers().json_style)?,
                tools: None,
                thinking_budget: budget
                    .map(|budget| budget.at_least(0, "thinking_token_budget"))
                    .transpose()?,
            },
            output: OutputRules {
                stop,
                include_stop: self.include_stop_str_in_output == Some(true),
                skip_special_tokens: self.skip_special_tokens != Some(false),
            },
            spec,
        })
    }

    fn sampling(&self, app: &App, logprobs: Option<usize>) -> Result<Sampling, Invalid> {
        let (defaults, limits) = (&app.frontend.defaults().sampling, app.frontend.limits());
        let ids = |ids: &Option<Vec<Int>>, param| {
            ids.as_deref().map(|ids| token_ids(ids, param, limits)).transpose()
        };
        let listed = ids(&self.logprob_token_ids, "logprob_token_ids")?.filter(|ids| !ids.is_empty());
        if listed.is_some() && logprobs.is_none() {
            return Err(Invalid::new("logprob_token_ids", "needs logprobs"));
        }
        let biases = self.logit_bias.iter().flatten().map(|(key, &bias)| {
            key.parse()
                .map(|token| (token, bias))
                .map_err(|_| Invalid::new("logit_bias", format!("has the key {key:?}, which is no token id")))
        });
        Ok(Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            top_k: match self.top_k {
                None => defaults.top_k,
                Some(Int(-1 | 0)) => None,
                Some(Int(count @ 1..)) => Some(count as usize),
                Some(Int(count)) => {
                    return Err(Invalid::new("top_k", format!("must be at least -1, got {count}")));
                }
            },
            min_p: self.min_p.unwrap_or(defaults.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            seed: self.seed.filter(|seed| seed.0 != -1).map(|seed| seed.0.cast_unsigned()),
            logit_bias: biases.collect::<Result<_, _>>()?,
            allowed_token_ids: ids(&self.allowed_token_ids, "allowed_token_ids")?,
            bad_words: Vec::new(),
            logprobs: logprobs.map(|top| Logprobs { top, token_ids: listed, mode: app.config.logprobs_mode }),
        })
    }

    fn stopping(&self, limits: &Limits) -> Result<Stopping, Invalid> {
        let repetition = self.repetition_detection.as_ref().map(|rule| {
            let count = |count: Int| count.at_least(0, "repetition_detection");
            Ok(Repetition {
                min_pattern_size: count(rule.min_pattern_size)?,
                max_pattern_size: count(rule.max_pattern_size)?,
                min_count: count(rule.min_count)?,
            })
        });
        Ok(Stopping {
            min_tokens: self.min_tokens.at_least(0, "min_tokens")?,
            ignore_eos: self.ignore_eos,
            stop_token_ids: token_ids(
                self.stop_token_ids.as_deref().unwrap_or_default(),
                "stop_token_ids",
                limits,
            )?,
            repetition: repetition
                .transpose()?
                .filter(|rule| rule.min_pattern_size > 0 || rule.max_pattern_size > 0),
            ..Stopping::default()
        })
    }
}

/// A request's priority. The header wins over the field.
pub fn priority(field: Option<Int>, headers: &HeaderMap) -> Result<i64, Invalid> {
    let Some(header) = headers.get("x-vllm-priority") else { return Ok(field.unwrap_or_default().0) };
    let priority = header.to_str().ok().and_then(|text| text.parse().ok());
    priority.ok_or_else(|| Invalid::new("priority", "in the X-Vllm-Priority header must be an integer"))
}

/// A request's id, which is random if it has none. The header wins over the field.
pub fn request_id(field: Option<&str>, headers: &HeaderMap) -> Result<String, Invalid> {
    let header = headers.get(REQUEST_ID).map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
    let id = header.or(field.map(String::from)).filter(|id| !id.is_empty()).unwrap_or_else(random_id);
    if id.len() > MAX_ID_BYTES {
        return Err(Invalid::new(
            "request_id",
            format!("and X-Request-Id may have {MAX_ID_BYTES} bytes at most"),
        ));
    }
    Ok(id)
}

pub fn check_salt(salt: String) -> Result<String, Invalid> {
    if (1..=MAX_SALT_CHARS).contains(&salt.chars().count()) && !salt.contains(['@', '/', '\\', '\0']) {
        return Ok(salt);
    }
    Err(Invalid::new(
        "cache_salt",
        format!("must have 1 to {MAX_SALT_CHARS} characters, without @, /, \\ or NUL"),
    ))
}

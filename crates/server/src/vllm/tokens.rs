//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use sconce_engine::{Invalid, Refused};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::{Fields, Int};
use crate::openai::messages::ConversationFields;
use crate::openai::tools::ToolLists;

/// As in vLLM, `--max-tokenize-tokens` defaults to this or to twice the context, whichever is more.
const DEFAULT_MAX_TOKENS: usize = 128 << 10;

impl App {
    fn max_tokenize_tokens(&self) -> usize {
        self.config
            .max_tokenize_tokens
            .unwrap_or(DEFAULT_MAX_TOKENS.max(2 * self.frontend.limits().max_model_len))
    }

    fn too_many_tokens(&self, param: &'static str) -> Invalid {
        Invalid::new(
            param,
            format!("may have {} tokens at most, which is --max-tokenize-tokens", self.max_tokenize_tokens()),
        )
    }

    /// Calls `encode` with the limit of `--max-tokenize-tokens`, and names that flag if there are too many tokens.
    pub fn tokenize(
        &self,
        encode: impl FnOnce(usize) -> Result<Vec<u32>, Refused>,
    ) -> Result<Vec<u32>, Refused> {
        let most = self.max_tokenize_tokens();
        match encode(most) {
            Ok(tokens) if tokens.len() > most => Err(self.too_many_tokens("prompt").into()),
            Err(Refused::Invalid(invalid))
                if invalid.overflow.is_some_and(|over| over.max_model_len == most) =>
            {
                Err(self.too_many_tokens("prompt").into())
            }
            other => other,
        }
    }
}

#[derive(Deserialize, ToSchema)]
struct TokenizeOptions {
    model: Option<String>,
    /// True for a prompt, and false for messages, whose template writes them.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct TokenizePrompt {
    prompt: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum TokenizeInput {
    Prompt(TokenizePrompt),
    Chat(Box<ConversationFields>),
}

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    #[serde(flatten)]
    input: TokenizeInput,
    #[serde(flatten)]
    tools: ToolLists,
    #[serde(flatten)]
    options: TokenizeOptions,
}

impl TokenizeRequest {
    fn take(fields: &Fields) -> Result<Self, ApiError> {
        let is_chat = fields.get("prompt").is_none() && fields.get("messages").is_some();
        let input =
            if is_chat { TokenizeInput::Chat(fields.take()?) } else { TokenizeInput::Prompt(fields.take()?) };
        Ok(Self { input, tools: fields.take()?, options: fields.take()? })
    }
}

#[derive(Serialize, ToSchema)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    /// As the vocabulary spells them.
    token_strs: Option<Vec<Option<String>>>,
}

/// Tokenizes a prompt, or a chat as its template renders it.
#[utoipa::path(
    post, path = "/tokenize", request_body = TokenizeRequest,
    responses((status = 200, description = "OK", body = Tokenized)),
)]
pub async fn tokenize(State(app): State<Arc<App>>, body: JsonBody) -> Result<Response, ApiError> {
    app.intake(body, |app, fields| {
        let TokenizeRequest { input, tools, options } = TokenizeRequest::take(&fields)?;
        app.check_model(options.model.as_deref())?;
        let special = options.add_special_tokens.unwrap_or(matches!(input, TokenizeInput::Prompt(_)));
        let reply = move |app: &App, tokens: Vec<u32>| {
            let spell = || tokens.iter().map(|&id| app.frontend.tokenizer().entry(id)).collect();
            let token_strs = (options.return_token_strs == Some(true)).then(spell);
            let max_model_len = app.frontend.limits().max_model_len;
            Json(Tokenized { count: tokens.len(), max_model_len, tokens, token_strs }).into_response()
        };
        Ok(match input {
            TokenizeInput::Prompt(fields) => Pending::without_files(move |app, memory| {
                let tokens =
                    app.tokenize(|most| app.frontend.encode(&fields.prompt, special, most, memory))?;
                Ok(reply(app, tokens))
            }),
            TokenizeInput::Chat(fields) => {
                let mut chat = fields.convert(app, tools)?;
                Pending::new(app.frontend.attachments(&mut chat)?, move |app, files, memory| {
                    let tokens =
                        app.tokenize(|most| app.frontend.tokenize(chat, special, files, most, memory))?;
                    Ok(reply(app, tokens))
                })
            }
        })
    })
    .await
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    model: Option<String>,
    tokens: Vec<Int>,
}

#[derive(Serialize, ToSchema)]
struct Detokenized {
    prompt: String,
}

/// Turns tokens into text. Special tokens are kept, and unknown ids are dropped.
#[utoipa::path(
    post, path = "/detokenize", request_body = DetokenizeRequest,
    responses((status = 200, description = "OK", body = Detokenized)),
)]
pub async fn detokenize(State(app): State<Arc<App>>, body: JsonBody) -> Result<Response, ApiError> {
    app.blocking(move |app| {
        let request: DetokenizeRequest = body.parse()?.take()?;
        app.check_model(request.model.as_deref())?;
        if request.tokens.len() > app.max_tokenize_tokens() {
            return Err(app.too_many_tokens("tokens").into());
        }
        let mut tokens = Vec::new();
        for token in request.tokens {
            tokens.extend(u32::try_from(token.at_least(0, "tokens")?));
        }
        Ok(Json(Detokenized { prompt: app.frontend.tokenizer().decode(&tokens)? }).into_response())
    })
    .await
}

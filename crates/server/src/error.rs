//! Errors in OpenAI's envelope, with vLLM's type names.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use sconce_engine::{Failure, Invalid, OverBudget, Overflow, Refused};
use serde::Serialize;
use utoipa::ToSchema;

/// Messages quote what was sent, which can be megabytes.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Debug, Serialize, ToSchema)]
pub struct ApiError {
    error: ErrorDetail,
    #[serde(skip)]
    reason: Reason,
    #[serde(skip)]
    pub overflow: Option<Overflow>,
}

/// Why a request was refused, as the log may have it. It goes along with the response.
#[derive(Clone, Debug)]
pub struct Reason(pub String);

impl Reason {
    /// Leaves out the strings that the message quotes, which may be a prompt.
    fn of(message: &str) -> Self {
        let (mut reason, mut is_quoted, mut characters) = (String::new(), false, message.chars());
        while let Some(character) = characters.next().filter(|_| reason.len() < MAX_MESSAGE_BYTES) {
            match character {
                '"' => {
                    is_quoted = !is_quoted;
                    reason += if is_quoted { "…" } else { "" };
                }
                '\\' if is_quoted => _ = characters.next(),
                _ if is_quoted => {}
                _ => reason.push(character),
            }
        }
        Self(reason)
    }
}

#[derive(Debug, Serialize, ToSchema)]
struct ErrorDetail {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    /// The HTTP status.
    code: u16,
}

impl ApiError {
    pub fn new(
        status: StatusCode,
        r#type: &'static str,
        param: Option<String>,
        message: impl Display,
    ) -> Self {
        let mut message = message.to_string();
        let reason = Reason::of(&message);
        if message.len() > MAX_MESSAGE_BYTES {
            let kept = MAX_MESSAGE_BYTES / 2;
            message.replace_range(
                message.floor_char_boundary(kept)..message.ceil_char_boundary(message.len() - kept),
                "…",
            );
        }
        Self { error: ErrorDetail { message, r#type, param, code: status.as_u16() }, reason, overflow: None }
    }

    /// The body is not JSON of the right form.
    pub fn malformed(param: Option<String>, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "Bad Request", param, message)
    }

    /// A 400 that is no one field's fault.
    pub fn refused(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequestError", None, message)
    }

    pub fn timed_out(message: impl Display) -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "Request Timeout", None, message)
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "Payload Too Large", None, message)
    }

    /// A 503, which tells the client to try again.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "Service Unavailable", None, message)
    }

    pub fn unknown_model(name: &str, served: &[String]) -> Self {
        let message = format!("The model `{name}` does not exist. This server has: {}", served.join(", "));
        Self::new(StatusCode::NOT_FOUND, "NotFoundError", Some("model".into()), message)
    }

    pub fn internal(problem: impl Display) -> Self {
        tracing::error!("A request failed: {:?}", problem.to_string());
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError", None, problem)
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.error.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn message(&self) -> &str {
        &self.error.message
    }

    pub fn reason(&self) -> &Reason {
        &self.reason
    }
}

impl From<Invalid> for ApiError {
    fn from(invalid: Invalid) -> Self {
        let Invalid { param, message, overflow } = invalid;
        Self {
            overflow,
            ..Self::new(StatusCode::BAD_REQUEST, "BadRequestError", Some(param.into()), message)
        }
    }
}

impl From<OverBudget> for ApiError {
    fn from(over: OverBudget) -> Self {
        if over == OverBudget::Busy { Self::unavailable(over) } else { Self::too_large(over) }
    }
}

impl From<Refused> for ApiError {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Invalid(invalid) => invalid.into(),
            Refused::Memory(over) => over.into(),
            Refused::Busy(reason) => Self::unavailable(reason),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::AllTokensBanned => Invalid::worded("allowed_token_ids", failure.to_string()).into(),
            Failure::Constraint(_) => Invalid::worded("structured_outputs", failure.to_string()).into(),
            Failure::Memory(over) => over.into(),
            Failure::NotFinite | Failure::Panicked | Failure::EngineStopped => Self::internal(failure),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry =
            (self.status() == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (self.status(), retry, Extension(self.reason.clone()), Json(self)).into_response()
    }
}

/// Refuses a field that would change the answer, and so must not be ignored.
pub fn unsupported(param: &'static str, what: &str) -> Invalid {
    Invalid::new(param, format!("asks for {what}, which this server does not support"))
}

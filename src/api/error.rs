//! The error reply. One body satisfies both contracts: Blaxel's clients read `error`, and
//! sandboxd's `code` and `message`.

mod statuses;

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
pub use statuses::Failure;
use utoipa::ToSchema;

use super::extract::Json;
use crate::gate::Frozen;
use crate::gate::status::QuiesceStatus;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    code: &'static str,
    freeze: Option<Box<QuiesceStatus>>,
}

#[derive(Serialize, ToSchema)]
pub struct ErrorResponse {
    error: String,
    /// The same text as `error`.
    message: String,
    #[schema(example = "NOT_FOUND")]
    code: &'static str,
    /// Present when the sandbox is frozen.
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<QuiesceStatus>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let code = match status.as_u16() {
            401 => "UNAUTHENTICATED",
            403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            409 | 412 => "CONFLICT",
            422 => "UNPROCESSABLE",
            503 => "UNAVAILABLE",
            ..500 => "INVALID_ARGUMENT",
            _ => "INTERNAL",
        };
        Self {
            status,
            message: format!("{message:#}"),
            code,
            freeze: None,
        }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }
}

impl From<Frozen> for ApiError {
    fn from(frozen: Frozen) -> Self {
        let error = Self::new(StatusCode::SERVICE_UNAVAILABLE, &frozen);
        Self {
            freeze: Some(frozen.0),
            ..error.with_code("SANDBOX_FROZEN")
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{}", self.message.escape_debug());
        }
        let body = ErrorResponse {
            error: self.message.clone(),
            message: self.message,
            code: self.code,
            status: self.freeze.map(|status| *status),
        };
        let mut response = (self.status, Json(body)).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Bearer realm=\"sandboxd\"");
            (response.headers_mut()).insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

//! Request parts whose rejections have the contracts' error shape and name their cause.

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use super::error::{ApiError, ApiResult};
use super::header_syntax;
use crate::files::BODY_PATIENCE;

pub const MAX_JSON_BYTES: usize = 64 << 20;

/// A JSON object. As a request, an empty body is `{}` and a null field is an absent one.
pub struct Json<T>(pub T);

pub struct Query<T>(pub T);

/// The route's parameters, percent-decoded.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let body = read_body(request.into_body(), MAX_JSON_BYTES).await?;
        let invalid = |cause: &dyn std::fmt::Display| {
            ApiError::bad_request(format!("invalid JSON body: {cause}"))
        };
        let body = body.trim_prefix("\u{feff}".as_bytes());
        let body = match body.trim_ascii() {
            b"" | b"null" => b"{}",
            object @ [b'{', ..] => object,
            _ => return Err(invalid(&"expected an object")),
        };
        if let Ok(value) = serde_json::from_slice(body) {
            return Ok(Self(value));
        }
        let mut value = serde_json::from_slice(body).map_err(|error| invalid(&error))?;
        drop_nulls(&mut value);
        (serde_path_to_error::deserialize(value).map(Self)).map_err(|error| invalid(&error))
    }
}

pub fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs))
            .map(Self)
            .map_err(|error| ApiError::bad_request(format!("invalid query: {error}")))
    }
}

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(path) => Ok(Self(path.0)),
            Err(rejection) => Err(ApiError::bad_request(rejection.body_text())),
        }
    }
}

pub async fn read_body(body: Body, limit: usize) -> ApiResult<Bytes> {
    let too_large = || {
        let message = format!("the request body is larger than {} MiB", limit >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(body.size_hint().lower() as usize);
    let mut chunks = body.into_data_stream();
    let stalled = |_| ApiError::bad_request("the request body stalled");
    let broken = |error| ApiError::bad_request(format!("the request body broke off: {error}"));
    while let Some(chunk) = timeout(BODY_PATIENCE, chunks.next())
        .await
        .map_err(stalled)?
    {
        bytes.extend_from_slice(&chunk.map_err(broken)?);
        if bytes.len() > limit {
            return Err(too_large());
        }
    }
    Ok(bytes.into())
}

/// The weight that `Accept` gives to `media_type` by name; 0 if it is not named.
pub fn accepts(headers: &HeaderMap, media_type: &str) -> f32 {
    let values = headers.get_all(header::ACCEPT).into_iter();
    let weights =
        values.filter_map(|it| Some(header_syntax::weight(it.to_str().ok()?, media_type)));
    weights.fold(0.0, f32::max)
}

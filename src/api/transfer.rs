//! File paths, modes, writes and downloads, as the protocols carry them.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::error::{ApiError, ApiResult};
use super::header_syntax;
use super::socket::FilePart;
use super::text::http_date;
use crate::files::{self, Content, Files, Mode, OpenFile, Reach, Scope};

const MAX_PATH: usize = 4095;

/// The last segment of the route, decoded. It need not be UTF-8.
#[derive(IntoParams)]
#[into_params(names("path"), parameter_in = Path)]
pub struct FilePath(
    /// Slashes may be written as they are, or as `%2F`.
    #[param(value_type = String)]
    pub PathBuf,
);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DeleteQuery {
    /// Delete a directory with all it holds.
    #[serde(default)]
    pub recursive: bool,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[expect(dead_code, reason = "only describes a body")] Vec<u8>);

#[derive(ToSchema)]
#[expect(dead_code, reason = "only describes a body")]
pub struct FileForm {
    file: Binary,
    /// In octal, for a file that is new.
    permissions: Option<String>,
}

impl FilePath {
    pub fn decode(segment: &str) -> ApiResult<PathBuf> {
        checked_path(percent_decode_str(segment).collect())
    }
}

pub fn checked_path(bytes: Vec<u8>) -> ApiResult<PathBuf> {
    if bytes.contains(&0) {
        return Err(ApiError::bad_request("the path contains a NUL byte"));
    }
    if bytes.len() > MAX_PATH {
        return Err(ApiError::bad_request(format!(
            "the path is longer than {MAX_PATH} bytes"
        )));
    }
    Ok(OsString::from_vec(bytes).into())
}

impl<S: Sync> FromRequestParts<S> for FilePath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Self::decode(parts.uri.path().rsplit('/').next().unwrap_or_default()).map(Self)
    }
}

pub fn parse_mode(text: &str) -> files::Result<Option<u32>> {
    let digits = text.trim();
    match u32::from_str_radix(digits.trim_prefix("0o"), 8) {
        _ if digits.is_empty() => Ok(None),
        Ok(mode @ ..=0o7777) => Ok(Some(mode)),
        _ => Err(files::Error::Invalid(format!(
            "invalid permissions {text:.20}: expected an octal mode such as 0644"
        ))),
    }
}

/// What REST and MCP both take to write a file or make a directory.
#[derive(Default, Deserialize, ToSchema, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FileRequest {
    /// Needed to replace what a file holds.
    #[schema(nullable = false)]
    #[schemars(with = "String", skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    pub is_directory: bool,
    /// In octal, for a file or directory that is new.
    permissions: String,
}

impl FileRequest {
    pub async fn apply(self, files: &Arc<Files>, path: PathBuf) -> files::Result<()> {
        let permissions = parse_mode(&self.permissions)?;
        let mode = permissions.map_or(Mode::Usual, Mode::IfNew);
        let write = move |scope: &Scope| match self.content {
            _ if self.is_directory => scope.make_dir(&path, permissions, true),
            Some(content) => scope.write(&path, content.as_bytes(), mode),
            None => scope.write_nothing(&path, mode),
        };
        files.change(Reach::Anywhere, write).await
    }
}

pub fn header_value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("built from visible ASCII")
}

/// Answers with the file's bytes, heeding `Range`, `If-Range` and `If-Modified-Since`.
pub fn download(file: OpenFile, request: &HeaderMap, content_type: &'static str) -> Response {
    let text = |name: HeaderName| request.get(name)?.to_str().ok();
    let (size, modified) = (file.meta.size, http_date(file.meta.modified));
    let date = |text: &str| httpdate::parse_http_date(text).ok();
    if text(header::IF_MODIFIED_SINCE)
        .and_then(date)
        .is_some_and(|since| date(&modified) <= Some(since))
    {
        return StatusCode::NOT_MODIFIED.into_response();
    }
    let is_current = text(header::IF_RANGE).is_none_or(|version| version == modified);
    let part = text(header::RANGE)
        .filter(|_| is_current)
        .and_then(|it| header_syntax::range(it, size));
    if part.as_ref().is_some_and(Range::is_empty) {
        let message = format!("the range lies outside the file's {size} bytes");
        let error = ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, message);
        return ([(header::CONTENT_RANGE, format!("bytes */{size}"))], error).into_response();
    }
    let range = part.clone().unwrap_or(0..size);
    let mut response = match file.content {
        Content::Small(bytes) if part.is_none() => Response::new(bytes.into()),
        content => {
            let direct = match &content {
                Content::Local(file) => Some(FilePart(file.clone(), range.clone())),
                _ => None,
            };
            let mut response = Response::new(Body::from_stream(content.stream(range.clone())));
            direct.map(|direct| response.extensions_mut().insert(direct));
            response
        }
    };
    let headers = response.headers_mut();
    headers.reserve(8);
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::CONTENT_LENGTH, (range.end - range.start).into());
    headers.insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    headers.insert(header::LAST_MODIFIED, header_value(modified));
    if let Some(Range { start, end }) = part {
        let range = format!("bytes {start}-{}/{size}", end - 1);
        headers.insert(header::CONTENT_RANGE, header_value(range));
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    response
}

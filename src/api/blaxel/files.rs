//! `/filesystem` and `/filesystem-copy`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{JSON, SuccessResponse, success};
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::{Json, Query};
use crate::api::form::Form;
use crate::api::listing::{Directory, File};
use crate::api::text::http_date;
use crate::api::transfer::{
    Binary, DeleteQuery, FileForm, FilePath, FileRequest, checked_path, download, header_value,
};
use crate::daemon::Daemon;
use crate::files::{Content, Disposition, Error, Files, Mode, Opened, Overwrite, Reach};
use crate::user::Owners;
use crate::utf8;

const OCTETS: &str = "application/octet-stream";

pub fn routes() -> Endpoints {
    endpoints![read_file, stat_file, write_file, delete_file, copy]
}

/// For the routes on which a missing path has a status of its own.
pub fn when_missing(status: StatusCode) -> impl Fn(Error) -> ApiError {
    move |error| match error.is_missing() {
        true => ApiError::new(status, error),
        false => error.into(),
    }
}

/// A path as it is opened, and as replies show it.
struct Located {
    real: PathBuf,
    asked: PathBuf,
}

impl Located {
    fn new(files: &Files, path: PathBuf) -> Self {
        let asked = files.expand_home(path);
        let real = files.locate(&asked);
        Self { real, asked }
    }

    fn shown(&self) -> PathBuf {
        match self.asked.trim_prefix(".") {
            relative if relative.file_name().is_some() && relative.is_relative() => {
                relative.components().collect()
            }
            _ => self.real.clone(),
        }
    }

    fn text(&self) -> Option<String> {
        Some(self.shown().to_string_lossy().into())
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ReadQuery {
    /// Send the bytes, whatever `Accept` says.
    #[serde(default)]
    download: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only describes a body")]
enum FileOrDirectory {
    File(File),
    Directory(Directory),
}

/// Read a file, or list a directory
///
/// A relative path starts from `WORKDIR`. A file comes as JSON, unless `Accept` asks for another type.
#[utoipa::path(get, path = "/filesystem/{path}", tag = "filesystem", params(FilePath, ReadQuery), responses(
    (status = 200, content((FileOrDirectory = "application/json"), (Binary = "*/*"))),
    (status = 206, body = Binary, content_type = "*/*"),
    (status = 304),
    (status = "default", body = ErrorResponse)))]
async fn read_file(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(query): Query<ReadQuery>,
    request: Request,
) -> ApiResult<Response> {
    let (files, headers) = (&daemon.files, request.headers());
    let path = Located::new(files, path);
    let not_found = when_missing(StatusCode::NOT_FOUND);
    let file = match files
        .read(Reach::Anywhere, &path.real)
        .await
        .map_err(&not_found)?
    {
        Opened::File(file) => file,
        Opened::Directory(_) => {
            let list = files.inspect(Reach::Anywhere, move |it| {
                Directory::list(it, &path.real, &path.shown())
            });
            return Ok(Json(list.await.map_err(not_found)?).into_response());
        }
    };
    if query.download || wants_bytes(headers) {
        let content_type = mime_guess::from_path(&path.real)
            .first_raw()
            .unwrap_or(OCTETS);
        let mut response = download(file, headers, content_type);
        let disposition = header_value(attachment(&path.real));
        (response.headers_mut()).insert(header::CONTENT_DISPOSITION, disposition);
        return Ok(response);
    }
    let owners = Owners::naming(file.meta.uid, file.meta.gid);
    let description = File::new(&path.shown(), &file.meta, &owners);
    let json = match file.content {
        Content::Small(bytes) => description.with_text(&utf8::decode(bytes)).into(),
        _ => Body::from_stream(description.with_content(file)),
    };
    Ok((
        [(header::CONTENT_TYPE, HeaderValue::from_static(JSON))],
        json,
    )
        .into_response())
}

fn wants_bytes(headers: &HeaderMap) -> bool {
    let accept = headers
        .get(header::ACCEPT)
        .and_then(|it| it.to_str().ok())
        .unwrap_or_default();
    accept.contains(OCTETS)
        || !(accept.is_empty() || accept.contains(JSON) || accept.contains("*/*"))
}

fn attachment(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !b"\"\\%".contains(byte);
    match name.iter().all(is_plain) {
        true => [
            "attachment; filename=\"",
            &String::from_utf8_lossy(name),
            "\"",
        ]
        .concat(),
        false => format!(
            "attachment; filename*=UTF-8''{}",
            percent_encode(name, NON_ALPHANUMERIC)
        ),
    }
}

/// Describe a path in headers
///
/// `X-File-Type` is `file` or `directory`, and is absent if the path cannot be reached.
#[utoipa::path(head, path = "/filesystem/{path}", tag = "filesystem", params(FilePath), responses(
    (status = 200, headers(("X-File-Type" = String), ("X-File-Mode" = String), ("Last-Modified" = String))),
    (status = "default")))]
async fn stat_file(State(daemon): State<Arc<Daemon>>, FilePath(path): FilePath) -> HeaderMap {
    let path = daemon.files.resolve(path);
    let mut headers = HeaderMap::new();
    if let Ok(meta) = daemon
        .files
        .inspect(Reach::Anywhere, move |it| it.stat(&path))
        .await
    {
        let (kind, size) = if meta.is_dir() {
            ("directory", 0)
        } else {
            ("file", meta.size)
        };
        headers.insert("x-file-type", header_value(kind.into()));
        headers.insert("x-file-mode", header_value(format!("{:o}", meta.mode)));
        headers.insert(
            header::LAST_MODIFIED,
            header_value(http_date(meta.modified)),
        );
        headers.insert(header::CONTENT_LENGTH, size.into());
    }
    headers
}

/// Write a file, or make a directory
///
/// Parents are created. A symlink is followed, an existing file keeps its mode and owner, and a
/// failed upload leaves the file as it was.
#[utoipa::path(put, path = "/filesystem/{path}", tag = "filesystem", params(FilePath),
    request_body(content((FileRequest = "application/json"), (FileForm = "multipart/form-data"))),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn write_file(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    request: Request,
) -> ApiResult<Json<SuccessResponse>> {
    let files = &daemon.files;
    let path = Located::new(files, path);
    let (shown, path) = (path.text(), path.real);
    if let Some(form) = Form::announced_by(request.headers())? {
        let chunks = form.chunks(request.into_body());
        files
            .upload(
                Reach::Anywhere,
                path,
                (Disposition::Replace, Mode::Usual),
                chunks,
            )
            .await?;
        return Ok(success("Binary file uploaded successfully", shown));
    }
    if request.body().is_end_stream() {
        return Err(ApiError::bad_request("the request has no body"));
    }
    let Json(request) = Json::<FileRequest>::from_request(request, &()).await?;
    let message = match request.is_directory {
        true => "Directory created successfully",
        false => "File created/updated successfully",
    };
    request.apply(files, path).await?;
    Ok(success(message, shown))
}

/// Delete a file, a symlink or a directory
#[utoipa::path(delete, path = "/filesystem/{path}", tag = "filesystem", params(FilePath, DeleteQuery),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn delete_file(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(query): Query<DeleteQuery>,
) -> ApiResult<Json<SuccessResponse>> {
    let shown = Located::new(&daemon.files, path.clone()).text();
    let path = daemon.files.resolve_doomed(path)?;
    let removal = daemon
        .files
        .change(Reach::Anywhere, move |it| it.remove(&path, query.recursive));
    removal.await.map_err(when_missing(StatusCode::NOT_FOUND))?;
    Ok(success("Deleted successfully", shown))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct CopyRequest {
    source: String,
    destination: String,
    #[serde(default)]
    no_overwrite: bool,
}

#[derive(Serialize, ToSchema)]
struct CopyResponse {
    source: String,
    destination: String,
    message: &'static str,
}

/// Copy as `cp -r` does
#[utoipa::path(post, path = "/filesystem-copy", tag = "filesystem", request_body = CopyRequest,
    responses((status = 200, body = CopyResponse), (status = "default", body = ErrorResponse)))]
async fn copy(
    State(daemon): State<Arc<Daemon>>,
    Json(request): Json<CopyRequest>,
) -> ApiResult<Json<CopyResponse>> {
    let locate = |path: &str| match path {
        "" => Err(ApiError::bad_request("source and destination are required")),
        _ => Ok(daemon.files.resolve(checked_path(path.into())?)),
    };
    let (source, destination) = (locate(&request.source)?, locate(&request.destination)?);
    let overwrite = if request.no_overwrite {
        Overwrite::Never
    } else {
        Overwrite::Merge
    };
    let copies_contents = request.source == "." || request.source.ends_with("/.");
    let has_slash = request.destination.ends_with('/');
    let copying = daemon
        .files
        .change(Reach::Anywhere, move |scope| match copies_contents {
            true => scope.copy_contents(&source, &destination, overwrite),
            false => scope.copy(
                &source,
                &scope.placement(&source, destination, has_slash),
                overwrite,
            ),
        });
    copying.await.map_err(|error| match error {
        _ if error.errno() == Some(Errno::EXIST) => {
            ApiError::new(StatusCode::CONFLICT, error).with_code("FILE_ALREADY_EXISTS")
        }
        Error::Invalid(message) => Error::Unfit(message).into(),
        error => error.into(),
    })?;
    Ok(Json(CopyResponse {
        source: request.source,
        destination: request.destination,
        message: "Files copied successfully",
    }))
}

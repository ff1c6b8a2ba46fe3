//! The REST half of the Kubernetes sandboxd API.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, future::ready};
use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::endpoints::{Endpoints, endpoints};
use super::error::{ApiError, ErrorResponse, Failure};
use super::extract::{Json, Query};
use super::form::{Form, raw_chunks};
use super::text::http_date;
use super::transfer::{
    Binary, DeleteQuery, FileForm, FilePath, checked_path, download, parse_mode,
};
use crate::daemon::Daemon;
use crate::files::{self, Chunk, Disposition, Entry, Mode, Opened, Overwrite, Reach, Scope};

/// `/v1/metadata` hides every variable whose name contains one of these.
const SENSITIVE: [&str; 10] = [
    "TOKEN", "SECRET", "PASSWORD", "PASSWD", "CRED", "KEY", "AUTH", "BEARER", "PRIVATE", "CERT",
];

pub fn routes() -> Endpoints {
    endpoints![
        get_path,
        head_path,
        put_path,
        delete_path,
        move_or_copy,
        readiness,
        metadata
    ]
}

type Reply<T> = Result<T, Failure>;

#[derive(Serialize, ToSchema)]
struct DirectoryListing {
    path: String,
    entries: Vec<FileEntry>,
}

#[derive(Serialize, ToSchema)]
struct FileEntry {
    name: String,
    size: u64,
    /// `file` or `directory`.
    r#type: &'static str,
    modified_at: String,
    mode: String,
}

/// Symlinks are resolved, and left out if they dangle or escape.
fn list(scope: &Scope, dir: &Path) -> files::Result<Vec<FileEntry>> {
    let describe = |Entry { name, meta }| {
        let meta = match meta.kind {
            FileType::Symlink => scope.stat(&dir.join(&name)).ok()?,
            _ => meta,
        };
        Some(FileEntry {
            name: name.to_string_lossy().into(),
            size: meta.size,
            r#type: if meta.is_dir() { "directory" } else { "file" },
            modified_at: format!("{:.0}", meta.modified),
            mode: format!("{:04o}", meta.mode & 0o777),
        })
    };
    Ok(scope.list(dir)?.into_iter().filter_map(describe).collect())
}

/// Read a file, or list a directory, under the root directory
#[utoipa::path(get, path = "/v1/files/{path}", tag = "sandboxd", params(FilePath), responses(
    (status = 200, content((Binary = "application/octet-stream"), (DirectoryListing = "application/json"))),
    (status = 206, body = Binary, content_type = "application/octet-stream"),
    (status = 304),
    (status = "default", body = ErrorResponse)))]
async fn get_path(
    State(daemon): State<Arc<Daemon>>,
    FilePath(asked): FilePath,
    request: Request,
) -> Reply<Response> {
    let path = daemon.files.locate_in_root(&asked)?;
    Ok(match daemon.files.read(Reach::RootDir, &path).await? {
        Opened::File(file) => download(file, request.headers(), "application/octet-stream"),
        Opened::Directory(meta) => {
            let listing = DirectoryListing {
                path: files::normalize(&Path::new("/").join(asked))
                    .to_string_lossy()
                    .into(),
                entries: daemon
                    .files
                    .inspect(Reach::RootDir, move |it| list(it, &path))
                    .await?,
            };
            (
                [(header::LAST_MODIFIED, http_date(meta.modified))],
                Json(listing),
            )
                .into_response()
        }
    })
}

/// Check that a path exists
#[utoipa::path(head, path = "/v1/files/{path}", tag = "sandboxd", params(FilePath),
    responses((status = 200), (status = "default")))]
async fn head_path(
    daemon: State<Arc<Daemon>>,
    path: FilePath,
    request: Request,
) -> Reply<Response> {
    get_path(daemon, path, request).await
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct PutQuery {
    /// Such as `0755`. Without it a new file gets 0644, and an existing one keeps its mode.
    mode: Option<String>,
    append: bool,
    /// `directory` makes one.
    r#type: String,
    /// With `type=directory`, make its parents too.
    parents: bool,
}

/// Write a file all at once, or make a directory
///
/// With `If-None-Match: *`, an existing file gives 412.
#[utoipa::path(put, path = "/v1/files/{path}", tag = "sandboxd", params(FilePath, PutQuery),
    request_body(content((Binary = "application/octet-stream"), (FileForm = "multipart/form-data"))),
    responses((status = 204), (status = "default", body = ErrorResponse)))]
async fn put_path(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(query): Query<PutQuery>,
    request: Request,
) -> Reply<StatusCode> {
    let invalid = |message| Err(ApiError::bad_request(message).into());
    let (files, path) = (&daemon.files, daemon.files.locate_in_root(&path)?);
    let mode = match query.mode.as_deref() {
        Some(mode) if mode.len() == 4 && mode.starts_with('0') => parse_mode(mode)?,
        Some(_) => return invalid("mode must be four octal digits, such as 0644"),
        None => None,
    };
    let create_only = request
        .headers()
        .get(header::IF_NONE_MATCH)
        .is_some_and(|it| it == "*");
    let disposition = match (query.r#type.as_str(), query.append, create_only) {
        ("directory", false, _) => {
            files
                .change(Reach::RootDir, move |it| {
                    it.make_dir(&path, mode, query.parents)
                })
                .await?;
            return Ok(StatusCode::NO_CONTENT);
        }
        ("" | "file", false, false) => Disposition::Replace,
        ("" | "file", true, false) => Disposition::Append,
        ("" | "file", false, true) => Disposition::CreateOnly,
        (_, false, _) => return invalid("type must be file or directory"),
        (_, true, _) => return invalid("append goes with neither a type nor If-None-Match"),
    };
    let chunks = match Form::announced_by(request.headers())? {
        Some(form) => form
            .chunks(request.into_body())
            .try_filter(|chunk| ready(matches!(chunk, Chunk::Data(_))))
            .left_stream(),
        None => raw_chunks(request.into_body()).right_stream(),
    };
    let how = (disposition, mode.map_or(Mode::Usual, Mode::Always));
    files
        .upload(Reach::RootDir, path, how, chunks)
        .await
        .map_err(|error| match error.errno() {
            Some(Errno::EXIST) if create_only => {
                ApiError::new(StatusCode::PRECONDITION_FAILED, error).into()
            }
            Some(Errno::NOTDIR) => ApiError::bad_request(error).into(),
            _ => Failure::from(error),
        })?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete a file, a symlink or a directory
#[utoipa::path(delete, path = "/v1/files/{path}", tag = "sandboxd", params(FilePath, DeleteQuery),
    responses((status = 204), (status = "default", body = ErrorResponse)))]
async fn delete_path(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(query): Query<DeleteQuery>,
) -> Reply<StatusCode> {
    let (goes_up, path) = (path.ends_with(".."), daemon.files.locate_in_root(&path)?);
    if goes_up {
        return Err(ApiError::bad_request("refusing to delete a path that ends in ..").into());
    }
    daemon
        .files
        .change(Reach::RootDir, move |it| it.remove(&path, query.recursive))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct TransferQuery {
    #[param(required = true)]
    destination: String,
    /// Replace a file. A directory is never replaced.
    overwrite: bool,
}

/// Move or copy: end the path with `:move` or `:copy`
#[utoipa::path(post, path = "/v1/files/{path}", tag = "sandboxd", params(FilePath, TransferQuery),
    responses((status = 204), (status = "default", body = ErrorResponse)))]
async fn move_or_copy(
    State(daemon): State<Arc<Daemon>>,
    uri: Uri,
    Query(query): Query<TransferQuery>,
) -> Reply<StatusCode> {
    // Before decoding, since a colon in a file's name arrives encoded.
    let segment = uri.path().rsplit('/').next().unwrap_or_default();
    let Some((source, action @ ("move" | "copy"))) = segment.rsplit_once(':') else {
        let message = "POST needs a path that ends with :move or :copy";
        let error = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message);
        return Err(error.into());
    };
    if query.destination.is_empty() {
        return Err(ApiError::bad_request("destination is required").into());
    }
    let locate = |path: PathBuf| daemon.files.locate_in_root(&path);
    let source = locate(FilePath::decode(source)?)?;
    let has_slash = query.destination.ends_with('/');
    let target = locate(checked_path(query.destination.into())?)?;
    let overwrite = if query.overwrite {
        Overwrite::Files
    } else {
        Overwrite::Never
    };
    let is_move = action == "move";
    let transfer = daemon.files.change(Reach::RootDir, move |scope| {
        let target = scope.target(&source, target, has_slash);
        match is_move {
            true => scope.rename(&source, &target, overwrite),
            false => scope.copy(&source, &target, overwrite),
        }
    });
    transfer.await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
struct Readiness {
    status: &'static str,
    uptime_seconds: u64,
}

/// Report readiness
#[utoipa::path(get, path = "/v1/health", tag = "sandboxd", security(()),
    responses((status = 200, body = Readiness), (status = 503, body = ErrorResponse)))]
async fn readiness(State(daemon): State<Arc<Daemon>>) -> Reply<Json<Readiness>> {
    if daemon.stopping.is_cancelled() {
        return Err(ApiError::from(crate::process::Error::ShuttingDown).into());
    }
    Ok(Json(Readiness {
        status: "ok",
        uptime_seconds: daemon.started.elapsed().as_secs(),
    }))
}

#[derive(Serialize, ToSchema)]
struct Metadata {
    env: BTreeMap<String, String>,
}

/// Show the variables that the orchestrator set, without secrets
#[utoipa::path(get, path = "/v1/metadata", tag = "sandboxd", responses((status = 200, body = Metadata)))]
async fn metadata(State(daemon): State<Arc<Daemon>>) -> Json<Metadata> {
    let is_shown = |name: &str| {
        let upper = name.to_ascii_uppercase();
        name.starts_with(&daemon.metadata_env_prefix)
            && !SENSITIVE.iter().any(|it| upper.contains(it))
    };
    let variables = daemon
        .processes
        .environment
        .variables(&crate::variables::reloaded());
    let texts = variables
        .iter()
        .filter_map(|(name, value)| name.to_str().zip(value.to_str()));
    let env = texts
        .filter(|(name, _)| is_shown(name))
        .map(|(name, value)| (name.into(), value.into()));
    Json(Metadata { env: env.collect() })
}

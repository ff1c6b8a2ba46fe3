//! `/filesystem/tree`, whose paths are always absolute.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, TryStreamExt};
use rustix::fs::FileType;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::files::when_missing;
use super::{JSON, SuccessResponse, split_list, success};
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::{Json, Query};
use crate::api::listing::{Directory, File, Subdirectory, open_object};
use crate::api::text::push_json;
use crate::api::transfer::{DeleteQuery, FilePath, checked_path};
use crate::daemon::Daemon;
use crate::files::{Entry, Files, Filter, Mode, Opened, Reach, normalize};
use crate::user::Owners;

pub fn routes() -> Endpoints {
    endpoints![read_tree, write_tree, delete_tree]
}

fn absolute(path: PathBuf) -> PathBuf {
    normalize(&Path::new("/").join(path))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", default)]
struct TreeQuery {
    /// List everything below the path, flat. The other options apply only then.
    recursive: bool,
    /// Include the text of each file.
    content: bool,
    /// Comma-separated globs for the names of files.
    patterns: String,
    /// Comma-separated names of directories to skip.
    exclude_dirs: String,
    exclude_hidden: bool,
    /// 10,000 by default, and at most 100,000.
    max_files: Option<u64>,
    /// Of content: 32 MiB by default, and at most 256 MiB.
    max_bytes: Option<u64>,
}

/// List a directory, or read the whole tree below it
#[utoipa::path(get, path = "/filesystem/tree/{path}", tag = "filesystem", params(FilePath, TreeQuery),
    responses((status = 200, body = Directory), (status = "default", body = ErrorResponse)))]
async fn read_tree(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(query): Query<TreeQuery>,
) -> ApiResult<Response> {
    let (files, root) = (daemon.files.clone(), absolute(path));
    let bad_root = when_missing(StatusCode::BAD_REQUEST);
    let limit = |name, value: Option<u64>, default, most| match value.unwrap_or(default) {
        value if (1..=most).contains(&value) => Ok(value),
        _ => Err(ApiError::bad_request(format!(
            "{name} must be between 1 and {most}"
        ))),
    };
    let max_files = limit("maxFiles", query.max_files, 10_000, 100_000)?;
    let max_bytes = limit("maxBytes", query.max_bytes, 32 << 20, 256 << 20)?;
    if !query.recursive {
        let list = files.inspect(Reach::Anywhere, move |it| Directory::list(it, &root, &root));
        return Ok(Json(list.await.map_err(bad_root)?).into_response());
    }
    let filter = Filter {
        exclude_dirs: split_list(&query.exclude_dirs),
        exclude_hidden: query.exclude_hidden,
        patterns: split_list(&query.patterns),
    };
    let (top, max_bytes) = (root.clone(), query.content.then_some(max_bytes));
    let walk = files.inspect(Reach::Anywhere, move |it| {
        it.tree(&top, &filter, max_files, max_bytes)
    });
    let entries = walk.await.map_err(bad_root)?;
    let json = tree_json(files, root, entries, query.content);
    Ok(([(header::CONTENT_TYPE, JSON)], Body::from_stream(json)).into_response())
}

#[derive(Serialize)]
struct TreeHead {
    #[serde(flatten)]
    root: Subdirectory,
    recursive: bool,
    subdirectories: Vec<Subdirectory>,
}

/// Reads each file only when the client is ready for it.
fn tree_json(
    files: Arc<Files>,
    root: PathBuf,
    entries: Vec<Entry>,
    with_content: bool,
) -> impl Stream<Item = io::Result<Vec<u8>>> {
    let (dirs, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| it.meta.is_dir());
    let head = TreeHead {
        root: Subdirectory::new(&root),
        recursive: true,
        subdirectories: dirs
            .iter()
            .map(|it| Subdirectory::new(&root.join(&it.name)))
            .collect(),
    };
    let (mut out, owners) = (Vec::new(), Owners::current());
    open_object(&mut out, &head, "files");
    out.push(b'[');
    async_stream::try_stream! {
        for (index, entry) in others.into_iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            let path = root.join(entry.name);
            let description = File::new(&path, &entry.meta, &owners);
            let opened = match with_content && entry.meta.kind == FileType::RegularFile {
                true => files.read(Reach::Anywhere, &path).await.ok(),
                false => None,
            };
            if let Some(Opened::File(file)) = opened {
                let mut pieces = std::pin::pin!(description.with_content(file));
                while let Some(piece) = pieces.try_next().await? {
                    out.extend(piece);
                    if out.len() >= 128 << 10 {
                        yield std::mem::take(&mut out);
                    }
                }
            } else {
                push_json(&mut out, &description);
            }
        }
        out.extend(b"]}");
        yield out;
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
struct TreeRequest {
    /// Content, by path below the root.
    files: BTreeMap<String, String>,
    #[schema(ignore, value_type = Option<String>)]
    content: Option<IgnoredAny>,
    #[schema(ignore, value_type = Option<bool>)]
    is_directory: Option<IgnoredAny>,
}

/// Write many files below a directory, and list it
#[utoipa::path(put, path = "/filesystem/tree/{path}", tag = "filesystem", params(FilePath),
    request_body = TreeRequest,
    responses((status = 200, body = Directory), (status = "default", body = ErrorResponse)))]
async fn write_tree(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Json(request): Json<TreeRequest>,
) -> ApiResult<Json<Directory>> {
    if request.files.is_empty() && request.content.or(request.is_directory).is_some() {
        let message = "this is the tree route; give a file under a directory called \"tree\" its absolute path";
        return Err(ApiError::bad_request(message));
    }
    let root = absolute(path);
    let place = |(name, content): (String, String)| {
        let inner = checked_path(name.trim_start_matches('/').into())?;
        if inner.file_name().is_none() || inner.components().any(|it| it == Component::ParentDir) {
            return Err(ApiError::bad_request(format!(
                "{name:?} names no file below the root"
            )));
        }
        Ok((normalize(&root.join(inner)), content))
    };
    let contents: Vec<_> = request
        .files
        .into_iter()
        .map(place)
        .collect::<ApiResult<_>>()?;
    let writing = daemon.files.change(Reach::Anywhere, move |scope| {
        scope.make_dir(&root, None, true)?;
        for (path, content) in contents {
            scope.write(&path, content.as_bytes(), Mode::Usual)?;
        }
        Directory::list(scope, &root, &root)
    });
    Ok(Json(writing.await?))
}

/// Delete a directory
#[utoipa::path(delete, path = "/filesystem/tree/{path}", tag = "filesystem", params(FilePath, DeleteQuery),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn delete_tree(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(query): Query<DeleteQuery>,
) -> ApiResult<Json<SuccessResponse>> {
    let path = absolute(path);
    let shown = path.to_string_lossy().into();
    daemon
        .files
        .change(Reach::Anywhere, move |it| it.remove(&path, query.recursive))
        .await?;
    Ok(success("Directory deleted successfully", Some(shown)))
}

//! `/watch/filesystem`.

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use super::files::when_missing;
use super::{TEXT, split_list, streamed};
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiResult, ErrorResponse};
use crate::api::extract::Query;
use crate::api::text::push_json;
use crate::api::transfer::FilePath;
use crate::daemon::Daemon;
use crate::files::{Change, OVERFLOW, Operation, Reach};

const KEEPALIVE: Duration = Duration::from_secs(30);

pub fn routes() -> Endpoints {
    endpoints![watch]
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WatchQuery {
    /// Comma-separated texts. Paths that contain one are not reported.
    #[serde(default)]
    ignore: String,
}

/// Stream a directory's changes
///
/// End the path with `/**` to include all below it. Each line is `{op, name, path, error}` or
/// `[keepalive]`. `op` is `CREATE`, `WRITE`, `REMOVE`, `RENAME` or `CHMOD`; `OVERFLOW` means that
/// events were lost, and `ERROR` ends the stream.
#[utoipa::path(get, path = "/watch/filesystem/{path}", tag = "filesystem", params(FilePath, WatchQuery), responses(
    (status = 200, body = String, content_type = "text/plain"), (status = "default", body = ErrorResponse)))]
async fn watch(
    State(daemon): State<Arc<Daemon>>,
    FilePath(mut path): FilePath,
    Query(query): Query<WatchQuery>,
) -> ApiResult<Response> {
    let recursive = path.ends_with("**") && path.pop();
    let (files, root) = (&daemon.files, daemon.files.resolve(path));
    let watcher = files.watch(
        Reach::Anywhere,
        root.clone(),
        recursive,
        split_list(&query.ignore),
    );
    let watcher = watcher
        .await
        .map_err(when_missing(StatusCode::BAD_REQUEST))?;
    let changes = watcher
        .changes(files.clone())
        .take_until(daemon.stopping.clone().cancelled_owned());
    let lines = async_stream::stream! {
        let mut changes = pin!(changes);
        loop {
            let mut out = Vec::new();
            match tokio::time::timeout(KEEPALIVE, changes.next()).await {
                Ok(Some(Ok(changes))) => changes.iter().for_each(|change| push_change(&mut out, change)),
                Ok(Some(Err(error))) => push_event(&mut out, "ERROR", &root, Some(&error.to_string())),
                Ok(None) => break,
                Err(_) => out.extend(b"[keepalive]\n"),
            }
            yield out;
        }
    };
    Ok(streamed(TEXT, lines))
}

fn push_change(out: &mut Vec<u8>, change: &Change) {
    let (op, error) = match change.operation {
        Operation::Create => ("CREATE", None),
        Operation::Write => ("WRITE", None),
        Operation::Remove => ("REMOVE", None),
        Operation::Rename => ("RENAME", None),
        Operation::Chmod => ("CHMOD", None),
        Operation::Overflow => ("OVERFLOW", Some(OVERFLOW)),
    };
    push_event(out, op, &change.path, error);
}

fn push_event(out: &mut Vec<u8>, op: &str, path: &Path, error: Option<&str>) {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let dir = path.parent().unwrap_or(path).to_string_lossy();
    push_json(
        out,
        &json!({"op": op, "name": name, "path": dir, "error": error}),
    );
    out.push(b'\n');
}

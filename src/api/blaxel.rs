//! Blaxel's Sandbox API.

mod archive;
mod codegen;
mod drives;
mod files;
mod health;
mod multipart;
mod network;
mod output;
mod process;
mod search;
mod system;
mod tree;
mod watch;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use utoipa::ToSchema;

use super::endpoints::Endpoints;
use super::extract::Json;

const JSON: &str = "application/json";
const NDJSON: &str = "application/x-ndjson";
const TEXT: &str = "text/plain; charset=utf-8";

pub fn routes() -> Endpoints {
    health::routes()
        .merge(archive::routes())
        .merge(process::routes())
        .merge(files::routes())
        .merge(tree::routes())
        .merge(multipart::routes())
        .merge(search::routes())
        .merge(watch::routes())
        .merge(drives::routes())
        .merge(system::routes())
        .merge(network::routes())
        .merge(codegen::routes())
}

#[derive(Serialize, ToSchema)]
struct SuccessResponse {
    message: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
}

fn success(message: &'static str, path: Option<String>) -> Json<SuccessResponse> {
    Json(SuccessResponse { message, path })
}

fn streamed(
    content_type: &'static str,
    chunks: impl Stream<Item = Vec<u8>> + Send + 'static,
) -> Response {
    let headers = [
        (header::CONTENT_TYPE.as_str(), content_type),
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(chunks.map(Ok::<_, !>))).into_response()
}

/// A comma within braces belongs to a glob.
fn split_list(list: &str) -> Vec<String> {
    let mut depth = 0usize;
    let separates = |character| {
        match character {
            '{' => depth += 1,
            '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        character == ',' && depth == 0
    };
    let items = list
        .split(separates)
        .map(str::trim)
        .filter(|item| !item.is_empty());
    items.map(String::from).collect()
}

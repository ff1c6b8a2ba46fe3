//! `/codegen/*`.

use std::sync::Arc;

use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiResult, ErrorResponse};
use crate::api::extract::{Json, Query};
use crate::api::transfer::FilePath;
use crate::codegen::{RankedFile, Ranking};
use crate::daemon::Daemon;

pub fn routes() -> Endpoints {
    endpoints![fast_apply, rerank]
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ApplyEditRequest {
    /// The changed parts, with `// ... existing code ...` for the rest.
    code_edit: String,
    #[serde(default)]
    model: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ApplyEditResponse {
    success: bool,
    message: &'static str,
    path: String,
    provider: &'static str,
    original_content: String,
    updated_content: String,
}

#[derive(Serialize, ToSchema)]
struct RerankingResponse {
    success: bool,
    message: String,
    files: Vec<RankedFile>,
}

/// Have a model merge an edit into a file
#[utoipa::path(put, path = "/codegen/fastapply/{path}", tag = "codegen", params(FilePath), request_body = ApplyEditRequest,
    responses((status = 200, body = ApplyEditResponse), (status = "default", body = ErrorResponse)))]
async fn fast_apply(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Json(request): Json<ApplyEditRequest>,
) -> ApiResult<Json<ApplyEditResponse>> {
    let asked = path.to_string_lossy().into();
    let applied = daemon
        .codegen
        .apply(
            daemon.files.resolve(path),
            &request.code_edit,
            &request.model,
        )
        .await?;
    Ok(Json(ApplyEditResponse {
        success: true,
        message: "Code edit applied successfully",
        path: asked,
        provider: applied.provider,
        original_content: applied.original,
        updated_content: applied.updated,
    }))
}

/// Have a model find the files that bear on a question
#[utoipa::path(get, path = "/codegen/reranking/{path}", tag = "codegen", params(FilePath, Ranking),
    responses((status = 200, body = RerankingResponse), (status = "default", body = ErrorResponse)))]
async fn rerank(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Query(ranking): Query<Ranking>,
) -> ApiResult<Json<RerankingResponse>> {
    let mut files = daemon
        .codegen
        .rerank(daemon.files.resolve(path.clone()), ranking)
        .await?;
    // So that each can be passed to the file routes as it is.
    let base = path.trim_prefix(".");
    files
        .iter_mut()
        .for_each(|file| file.path = base.join(&file.path).to_string_lossy().into());
    Ok(Json(RerankingResponse {
        success: true,
        message: format!("Found {} relevant files", files.len()),
        files,
    }))
}

//! `/filesystem-multipart`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{SuccessResponse, success};
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::{Json, Path, Query};
use crate::api::form::Form;
use crate::api::transfer::{FileForm, FilePath, parse_mode};
use crate::daemon::Daemon;
use crate::files::{Part, Upload};

pub fn routes() -> Endpoints {
    endpoints![
        list_uploads,
        initiate_upload,
        upload_part,
        list_parts,
        complete_upload,
        abort_upload
    ]
}

#[derive(Deserialize, IntoParams)]
#[into_params(names("uploadId"), parameter_in = Path)]
struct UploadId(String);

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct UploadedPart {
    part_number: u32,
    /// The MD5 of the part, in hexadecimal.
    etag: String,
    size: u64,
    uploaded_at: String,
}

impl From<Part> for UploadedPart {
    fn from(part: Part) -> Self {
        Self {
            part_number: part.number,
            etag: part.etag,
            size: part.size,
            uploaded_at: part.uploaded_at.to_string(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct FileUpload {
    upload_id: String,
    path: String,
    permissions: u32,
    initiated_at: String,
    /// By part number.
    parts: BTreeMap<String, UploadedPart>,
}

impl From<Upload> for FileUpload {
    fn from(upload: Upload) -> Self {
        Self {
            upload_id: upload.id,
            path: upload.path.to_string_lossy().into(),
            permissions: upload.mode,
            initiated_at: upload.initiated_at.to_string(),
            parts: upload
                .parts
                .into_iter()
                .map(|it| (it.number.to_string(), it.into()))
                .collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct UploadList {
    uploads: Vec<FileUpload>,
}

/// List the uploads under way
#[utoipa::path(get, path = "/filesystem-multipart", tag = "multipart",
    responses((status = 200, body = UploadList), (status = "default", body = ErrorResponse)))]
async fn list_uploads(State(daemon): State<Arc<Daemon>>) -> ApiResult<Json<UploadList>> {
    let uploads = daemon
        .files
        .list_uploads()
        .await?
        .into_iter()
        .map(Into::into)
        .collect();
    Ok(Json(UploadList { uploads }))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
struct InitiateRequest {
    /// In octal, for a file that is new.
    permissions: String,
}

/// Begin an upload in parts
#[utoipa::path(post, path = "/filesystem-multipart/initiate/{path}", tag = "multipart", params(FilePath),
    request_body = Option<InitiateRequest>,
    responses((status = 200, body = FileUpload), (status = "default", body = ErrorResponse)))]
async fn initiate_upload(
    State(daemon): State<Arc<Daemon>>,
    FilePath(path): FilePath,
    Json(request): Json<InitiateRequest>,
) -> ApiResult<Json<FileUpload>> {
    let mode = parse_mode(&request.permissions)?.unwrap_or(0o644);
    let path = daemon.files.resolve(path);
    Ok(Json(daemon.files.initiate_upload(path, mode).await?.into()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct PartQuery {
    /// From 1 to 10000.
    part_number: u32,
}

/// Upload a part, or replace it
#[utoipa::path(put, path = "/filesystem-multipart/{uploadId}/part", tag = "multipart", params(UploadId, PartQuery),
    request_body(content = FileForm, content_type = "multipart/form-data"),
    responses((status = 200, body = UploadedPart), (status = "default", body = ErrorResponse)))]
async fn upload_part(
    State(daemon): State<Arc<Daemon>>,
    Path(UploadId(id)): Path<UploadId>,
    Query(query): Query<PartQuery>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<UploadedPart>> {
    let no_form = || ApiError::bad_request("send the part as the file field of a multipart form");
    let chunks = Form::announced_by(&headers)?
        .ok_or_else(no_form)?
        .chunks(body);
    Ok(Json(
        daemon
            .files
            .upload_part(id, query.part_number, chunks)
            .await?
            .into(),
    ))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct PartList {
    upload_id: String,
    parts: Vec<UploadedPart>,
}

/// List an upload's parts
#[utoipa::path(get, path = "/filesystem-multipart/{uploadId}/parts", tag = "multipart", params(UploadId),
    responses((status = 200, body = PartList), (status = "default", body = ErrorResponse)))]
async fn list_parts(
    State(daemon): State<Arc<Daemon>>,
    Path(UploadId(id)): Path<UploadId>,
) -> ApiResult<Json<PartList>> {
    let upload = daemon.files.find_upload(id).await?;
    Ok(Json(PartList {
        upload_id: upload.id,
        parts: upload.parts.into_iter().map(Into::into).collect(),
    }))
}

#[derive(Deserialize, ToSchema)]
struct CompleteRequest {
    parts: Vec<ListedPart>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ListedPart {
    part_number: u32,
    etag: String,
}

/// Join the listed parts into the file
#[utoipa::path(post, path = "/filesystem-multipart/{uploadId}/complete", tag = "multipart", params(UploadId),
    request_body = CompleteRequest,
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn complete_upload(
    State(daemon): State<Arc<Daemon>>,
    Path(UploadId(id)): Path<UploadId>,
    Json(request): Json<CompleteRequest>,
) -> ApiResult<Json<SuccessResponse>> {
    let parts = request
        .parts
        .into_iter()
        .map(|it| (it.part_number, it.etag))
        .collect();
    let path = daemon.files.complete_upload(id, parts).await?;
    Ok(success(
        "Multipart upload completed successfully",
        Some(path.to_string_lossy().into()),
    ))
}

/// Discard an upload
#[utoipa::path(delete, path = "/filesystem-multipart/{uploadId}/abort", tag = "multipart", params(UploadId),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn abort_upload(
    State(daemon): State<Arc<Daemon>>,
    Path(UploadId(id)): Path<UploadId>,
) -> ApiResult<Json<SuccessResponse>> {
    daemon.files.abort_upload(id).await?;
    Ok(success("Multipart upload aborted successfully", None))
}

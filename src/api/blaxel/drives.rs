//! `/drives/mount`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::caller::Caller;
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::{Json, Path};
use crate::daemon::Daemon;
use crate::drives::{Error, Mount};

pub fn routes() -> Endpoints {
    endpoints![list_drives, mount_drive, unmount_drive]
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.to_string())
    }
}

#[derive(Deserialize, ToSchema)]
struct DriveMountRequest(Mount);

#[derive(Serialize, ToSchema)]
struct DriveListResponse {
    mounts: Vec<Mount>,
}

#[derive(Serialize, ToSchema)]
struct DriveMountResponse {
    success: bool,
    message: &'static str,
    #[serde(flatten)]
    mount: Mount,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct DriveUnmountResponse {
    success: bool,
    message: &'static str,
    mount_path: String,
}

/// List the mounted drives
#[utoipa::path(get, path = "/drives/mount", tag = "drive", responses((status = 200, body = DriveListResponse)))]
async fn list_drives(State(daemon): State<Arc<Daemon>>) -> Json<DriveListResponse> {
    Json(DriveListResponse {
        mounts: daemon.drives.list(),
    })
}

/// Mount a drive, creating it if it is new
#[utoipa::path(post, path = "/drives/mount", tag = "drive", request_body = DriveMountRequest, responses(
    (status = 200, body = DriveMountResponse),
    (status = 400, body = ErrorResponse),
    (status = 403, body = ErrorResponse),
    (status = 409, body = ErrorResponse),
    (status = 500, body = ErrorResponse),
))]
async fn mount_drive(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Json(request): Json<DriveMountRequest>,
) -> ApiResult<Json<DriveMountResponse>> {
    let _permit = daemon.gate.admit()?;
    let mount = daemon
        .drives
        .mount_as(request.0, caller.restricted_to)
        .await?;
    Ok(Json(DriveMountResponse {
        success: true,
        message: "Drive mounted",
        mount,
    }))
}

/// Flush a drive and unmount it
#[utoipa::path(delete, path = "/drives/mount/{mountPath}", tag = "drive", params(("mountPath" = String, Path)), responses(
    (status = 200, body = DriveUnmountResponse),
    (status = 400, body = ErrorResponse),
    (status = 403, body = ErrorResponse),
    (status = 500, body = ErrorResponse),
))]
async fn unmount_drive(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Path(path): Path<String>,
) -> ApiResult<Json<DriveUnmountResponse>> {
    let _permit = daemon.gate.admit()?;
    let mount_path = daemon.drives.unmount(&path, caller.restricted_to).await?;
    Ok(Json(DriveUnmountResponse {
        success: true,
        message: "Drive unmounted",
        mount_path,
    }))
}

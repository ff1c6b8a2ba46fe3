//! `/upgrade` and `/environment/reload`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::caller::Caller;
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::Json;
use crate::daemon::Daemon;
use crate::upgrade;
use crate::variables::{self, ReloadResponse};

pub fn routes() -> Endpoints {
    endpoints![start_upgrade, reload_environment]
}

impl From<upgrade::Error> for ApiError {
    fn from(error: upgrade::Error) -> Self {
        match error {
            upgrade::Error::Invalid(_) => Self::bad_request(error),
            upgrade::Error::Running => Self::new(StatusCode::CONFLICT, error),
            upgrade::Error::Unsaved(_) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
            upgrade::Error::Sandbox(error) => error.into(),
        }
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", default)]
struct UpgradeRequest {
    /// A release's tag, or `latest`, which is the default.
    version: String,
    /// Where the releases are, in place of `--upgrade-base-url`.
    base_url: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct UpgradeResponse {
    message: &'static str,
    version: String,
    base_url: String,
}

/// Replace the daemon with another release
///
/// The reply comes at once; `lastUpgrade` in `/health` tells the rest.
#[utoipa::path(post, path = "/upgrade", tag = "system", request_body = Option<UpgradeRequest>,
    responses((status = 200, body = UpgradeResponse), (status = "default", body = ErrorResponse)))]
async fn start_upgrade(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Json(request): Json<UpgradeRequest>,
) -> ApiResult<Json<UpgradeResponse>> {
    caller.require_privilege("an upgrade")?;
    let release = daemon.upgrades.start(&request.base_url, &request.version)?;
    Ok(Json(UpgradeResponse {
        message: "Upgrade initiated",
        base_url: release.shown_base(),
        version: release.version,
    }))
}

/// Apply the variables in the metadata file
///
/// The daemon, and every command that starts afterwards, sees them.
#[utoipa::path(post, path = "/environment/reload", tag = "system",
    responses((status = 200, body = ReloadResponse), (status = "default", body = ErrorResponse)))]
async fn reload_environment(State(daemon): State<Arc<Daemon>>) -> ApiResult<Json<ReloadResponse>> {
    let outcome = tokio::task::block_in_place(|| variables::reload(&daemon.runtime_dir.path));
    outcome.map(Json).map_err(|error| match error {
        variables::Error::Missing(_) => ApiError::new(StatusCode::NOT_FOUND, error),
        variables::Error::Failed(_) => ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error),
    })
}

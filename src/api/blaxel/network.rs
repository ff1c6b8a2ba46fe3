//! `/network/*`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{SuccessResponse, success};
use crate::api::caller::Caller;
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::{Json, Path};
use crate::daemon::Daemon;
use crate::network::ports::{PortInfo, Subject};
use crate::network::{monitor, tunnel};

pub fn routes() -> Endpoints {
    endpoints![
        list_ports,
        start_monitor,
        stop_monitor,
        configure_tunnel,
        disconnect_tunnel
    ]
}

impl From<monitor::Error> for ApiError {
    fn from(error: monitor::Error) -> Self {
        match error {
            monitor::Error::TooMany => Self::new(StatusCode::UNPROCESSABLE_ENTITY, error),
            _ => Self::bad_request(error),
        }
    }
}

impl From<tunnel::Error> for ApiError {
    fn from(error: tunnel::Error) -> Self {
        let status = match error {
            tunnel::Error::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            tunnel::Error::NotRunning => StatusCode::BAD_REQUEST,
            tunnel::Error::Apply(_) | tunnel::Error::Stop(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

#[derive(Serialize, ToSchema)]
struct Ports {
    pid: i32,
    ports: Vec<PortInfo>,
}

#[derive(Deserialize, ToSchema)]
struct PortMonitorRequest {
    /// Gets a POST of `{"pid", "port"}` for each port that opens.
    callback: String,
}

#[derive(Serialize, ToSchema)]
struct Monitoring {
    pid: i32,
    message: &'static str,
}

#[derive(Deserialize, ToSchema)]
struct TunnelConfigRequest {
    /// The tunnel's JSON, in base64.
    config: String,
}

async fn look_at(daemon: &Daemon, caller: Caller, pid: i32) -> ApiResult<(Subject, Vec<PortInfo>)> {
    let subject = Subject {
        processes: daemon.processes.clone(),
        pid,
        viewer: caller.restricted_to,
    };
    let found = subject.ports().await;
    let (ports, _) = found.ok_or_else(|| {
        ApiError::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            format!("process {pid} not found"),
        )
    })?;
    Ok((subject, ports))
}

/// List the sockets of a process and its descendants
#[utoipa::path(get, path = "/network/process/{pid}/ports", tag = "network", params(("pid" = i32, Path)),
    responses((status = 200, body = Ports), (status = "default", body = ErrorResponse)))]
async fn list_ports(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Path(pid): Path<i32>,
) -> ApiResult<Json<Ports>> {
    Ok(Json(Ports {
        pid,
        ports: look_at(&daemon, caller, pid).await?.1,
    }))
}

/// Call back for each port that a process listens on, until it ends
#[utoipa::path(post, path = "/network/process/{pid}/monitor", tag = "network", params(("pid" = i32, Path)),
    request_body = PortMonitorRequest,
    responses((status = 200, body = Monitoring), (status = "default", body = ErrorResponse)))]
async fn start_monitor(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    Path(pid): Path<i32>,
    Json(request): Json<PortMonitorRequest>,
) -> ApiResult<Json<Monitoring>> {
    daemon
        .monitors
        .start(look_at(&daemon, caller, pid).await?.0, &request.callback)?;
    Ok(Json(Monitoring {
        pid,
        message: "Port monitoring started",
    }))
}

/// Stop every monitor of a process
#[utoipa::path(delete, path = "/network/process/{pid}/monitor", tag = "network", params(("pid" = i32, Path)),
    responses((status = 200, body = Monitoring), (status = "default", body = ErrorResponse)))]
async fn stop_monitor(State(daemon): State<Arc<Daemon>>, Path(pid): Path<i32>) -> Json<Monitoring> {
    daemon.monitors.stop(pid);
    Json(Monitoring {
        pid,
        message: "Port monitoring stopped",
    })
}

/// A change of routes that a departing client cut short would leave half a tunnel.
async fn to_completion(
    change: impl Future<Output = Result<(), tunnel::Error>> + Send + 'static,
) -> ApiResult<()> {
    Ok(tokio::spawn(change)
        .await
        .map_err(|error| tunnel::Error::Apply(error.into()))??)
}

/// Set up the WireGuard tunnel, or replace it
#[utoipa::path(put, path = "/network/tunnel/config", tag = "network", request_body = TunnelConfigRequest,
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn configure_tunnel(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
    request: ApiResult<Json<TunnelConfigRequest>>,
) -> ApiResult<Json<SuccessResponse>> {
    caller.require_privilege("the tunnel")?;
    // The parser's own complaint could quote a key.
    let config = request
        .ok()
        .map(|Json(request)| request.config)
        .filter(|config| !config.is_empty());
    let config = config
        .ok_or_else(|| ApiError::bad_request("config is required: a JSON string of base64"))?;
    to_completion(async move { daemon.tunnel.configure(&config).await }).await?;
    Ok(success("Tunnel configuration updated", None))
}

/// Take the tunnel down, and restore the routes
#[utoipa::path(delete, path = "/network/tunnel", tag = "network",
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn disconnect_tunnel(
    State(daemon): State<Arc<Daemon>>,
    caller: Caller,
) -> ApiResult<Json<SuccessResponse>> {
    caller.require_privilege("the tunnel")?;
    to_completion(async move { daemon.tunnel.disconnect().await }).await?;
    Ok(success("Tunnel disconnected", None))
}

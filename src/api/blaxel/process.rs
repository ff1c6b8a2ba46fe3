//! `/process`.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::time::{Instant, timeout};
use utoipa::IntoParams;

use super::{JSON, NDJSON, SuccessResponse, TEXT, output, streamed, success};
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiError, ApiResult, ErrorResponse};
use crate::api::extract::{Json, Path, Query, accepts, read_body};
use crate::api::process::{
    KILL_WAIT, ProcessLogs, ProcessRequest, ProcessResponse, SHORT_TAIL, STOP_WAIT, describe, end,
};
use crate::api::text::push_json;
use crate::daemon::Daemon;
use crate::process::{Process, Status};

/// Of each stream, in `logs` and in a wait.
const LONG_TAIL: u64 = 4 << 20;
const MAX_STDIN_BYTES: usize = 8 << 20;
const PORT_WAIT: Duration = Duration::from_secs(60);

pub fn routes() -> Endpoints {
    endpoints![
        list_processes,
        execute,
        get_process,
        stop,
        kill,
        wait,
        logs,
        stream_logs,
        write_stdin,
        close_stdin
    ]
}

#[derive(Deserialize, IntoParams)]
#[into_params(names("identifier"), parameter_in = Path)]
struct Identifier(
    /// A pid or a name.
    String,
);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WaitQuery {
    /// Seconds; 60 by default.
    timeout: Option<u32>,
}

/// List running and finished processes
#[utoipa::path(get, path = "/process", tag = "process",
    responses((status = 200, body = Vec<ProcessResponse>)))]
async fn list_processes(State(daemon): State<Arc<Daemon>>) -> Response {
    // Streamed, since the tails of a thousand processes add up.
    let processes = daemon.processes.list().into_iter().enumerate();
    let entries = processes.map(|(index, process)| {
        let mut entry = Vec::from(if index == 0 { "" } else { "," });
        push_json(&mut entry, &describe(&process, SHORT_TAIL));
        entry
    });
    let array = [b"[".into()]
        .into_iter()
        .chain(entries)
        .chain([b"]".into()]);
    streamed(JSON, futures_util::stream::iter(array))
}

/// Run a command
///
/// With `Accept: application/x-ndjson` or `text/event-stream`, the reply is one record to a line:
/// `stdout`, `stderr` and `keepalive`, and last `result` or `error`.
#[utoipa::path(post, path = "/process", tag = "process", request_body = ProcessRequest, responses(
    (status = 200, content((ProcessResponse = "application/json"), (String = "application/x-ndjson"))),
    (status = "default", body = ErrorResponse)))]
async fn execute(
    State(daemon): State<Arc<Daemon>>,
    headers: HeaderMap,
    Json(request): Json<ProcessRequest>,
) -> ApiResult<Response> {
    let is_streaming = accepts(&headers, NDJSON) + accepts(&headers, "text/event-stream") > 0.0;
    let to_completion = request.wait_for_completion || is_streaming;
    let (spec, ports) = request.into_parts();
    let process = daemon.processes.start(spec).await?;
    let follower = is_streaming.then(|| process.follow());
    let outcome = async move {
        await_process(&daemon, &process, &ports, to_completion).await?;
        Ok(describe(
            &process,
            if to_completion { LONG_TAIL } else { SHORT_TAIL },
        ))
    };
    Ok(match follower {
        Some(follower) => streamed(NDJSON, output::execution(follower, outcome)),
        None => Json(outcome.await?).into_response(),
    })
}

async fn await_process(
    daemon: &Daemon,
    process: &Process,
    ports: &[u16],
    to_completion: bool,
) -> ApiResult<()> {
    let (seconds, started) = (process.spec.timeout, Instant::now());
    let patience = (seconds > 0).then(|| Duration::from_secs(seconds));
    (daemon.processes)
        .wait_for_ports(process, ports, patience.unwrap_or(PORT_WAIT))
        .await?;
    match patience {
        _ if !to_completion => {}
        None => drop(process.finished().await),
        Some(patience) => {
            let ended = timeout(
                patience.saturating_sub(started.elapsed()),
                process.finished(),
            );
            let is_late = match ended.await {
                // The keeper's clock started first, so its kill may come first.
                Ok(state) if state.status == Status::Killed => {
                    let age = Timestamp::now().duration_since(state.started_at);
                    age.unsigned_abs() >= patience
                }
                ended => ended.is_err(),
            };
            if is_late {
                let pid = process.state().pid;
                let fate = if process.spec.keep_alive {
                    "was killed"
                } else {
                    "is still running"
                };
                let message =
                    format!("process {pid} timed out after {seconds} seconds, and {fate}");
                return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message));
            }
        }
    }
    Ok(())
}

/// Describe a process
#[utoipa::path(get, path = "/process/{identifier}", tag = "process", params(Identifier),
    responses((status = 200, body = ProcessResponse), (status = "default", body = ErrorResponse)))]
async fn get_process(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
) -> ApiResult<Json<ProcessResponse>> {
    Ok(Json(describe(&*daemon.processes.find(&id)?, SHORT_TAIL)))
}

/// Describe a process once it has ended, or the timeout has passed
#[utoipa::path(get, path = "/process/{identifier}/wait", tag = "process", params(Identifier, WaitQuery),
    responses((status = 200, body = ProcessResponse), (status = "default", body = ErrorResponse)))]
async fn wait(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
    Query(query): Query<WaitQuery>,
) -> ApiResult<Json<ProcessResponse>> {
    let process = daemon.processes.find(&id)?;
    let patience = Duration::from_secs(query.timeout.unwrap_or(60).into());
    timeout(patience, process.finished()).await.ok();
    Ok(Json(describe(&process, SHORT_TAIL)))
}

/// Send SIGTERM to a process and all its descendants
#[utoipa::path(delete, path = "/process/{identifier}", tag = "process", params(Identifier),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn stop(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
) -> ApiResult<Json<SuccessResponse>> {
    end(&daemon, &id, Process::stop, STOP_WAIT).await?;
    Ok(success("Process stopped successfully", None))
}

/// Kill a process and all its descendants
#[utoipa::path(delete, path = "/process/{identifier}/kill", tag = "process", params(Identifier),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn kill(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
) -> ApiResult<Json<SuccessResponse>> {
    end(&daemon, &id, Process::kill, KILL_WAIT).await?;
    Ok(success("Process killed successfully", None))
}

/// Read a process's output
#[utoipa::path(get, path = "/process/{identifier}/logs", tag = "process", params(Identifier),
    responses((status = 200, body = ProcessLogs), (status = "default", body = ErrorResponse)))]
async fn logs(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
) -> ApiResult<Json<ProcessLogs>> {
    Ok(Json(
        describe(&*daemon.processes.find(&id)?, LONG_TAIL).output,
    ))
}

/// Follow a process's output from its start until it ends
///
/// Lines start with `stdout:` or `stderr:`. `Accept: application/x-ndjson` gives exact records
/// instead: `stdout`, `stderr`, `restart`, `truncated` and `keepalive`.
#[utoipa::path(get, path = "/process/{identifier}/logs/stream", tag = "process", params(Identifier), responses(
    (status = 200, content((String = "text/plain"), (String = "application/x-ndjson"))),
    (status = "default", body = ErrorResponse)))]
async fn stream_logs(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let follower = daemon.processes.find(&id)?.follow();
    let records = accepts(&headers, NDJSON);
    Ok(
        match records > 0.0 && records >= accepts(&headers, "text/plain") {
            true => streamed(NDJSON, output::records(follower)),
            false => streamed(TEXT, output::lines(follower)),
        },
    )
}

/// Write the body to a process's standard input
#[utoipa::path(post, path = "/process/{identifier}/stdin", tag = "process", params(Identifier),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn write_stdin(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
    body: Body,
) -> ApiResult<Json<SuccessResponse>> {
    let process = daemon.processes.find(&id)?;
    let bytes = read_body(body, MAX_STDIN_BYTES).await?;
    daemon.processes.write_stdin(&process, &bytes).await?;
    Ok(success("Stdin written successfully", None))
}

/// Close a process's standard input
#[utoipa::path(delete, path = "/process/{identifier}/stdin", tag = "process", params(Identifier),
    responses((status = 200, body = SuccessResponse), (status = "default", body = ErrorResponse)))]
async fn close_stdin(
    State(daemon): State<Arc<Daemon>>,
    Path(Identifier(id)): Path<Identifier>,
) -> ApiResult<Json<SuccessResponse>> {
    daemon.processes.find(&id)?.close_stdin().await?;
    Ok(success("Stdin closed successfully", None))
}

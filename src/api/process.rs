//! How Blaxel's routes and the MCP tools ask for processes, and describe them.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::Duration;

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::error::{ApiError, ApiResult};
use super::text::http_date;
use crate::daemon::Daemon;
use crate::process::{Process, Spec, Status};

/// Of each stream, in `get` and `list`.
pub const SHORT_TAIL: u64 = 64 << 10;
const KEEP_ALIVE_SECONDS: u64 = 600;
/// A stop or a kill waits this long for its effect, so that the next `get` usually shows it.
pub const STOP_WAIT: Duration = Duration::from_millis(100);
pub const KILL_WAIT: Duration = Duration::from_secs(3);

#[derive(Default, Deserialize, ToSchema, JsonSchema)]
#[schemars(extend("required" = ["command"]))]
#[serde(rename_all = "camelCase", default)]
pub struct ProcessRequest {
    /// Run by the shell.
    #[schema(required, example = "ls -la")]
    command: String,
    name: String,
    working_dir: String,
    /// Added to the daemon's variables.
    env: BTreeMap<String, String>,
    pub wait_for_completion: bool,
    /// Answer once the process listens on all of these, on more than loopback.
    #[schema(value_type = Vec<u16>)]
    wait_for_ports: Vec<NonZeroU16>,
    /// Seconds to wait; 0 for no limit. The process is killed then only with `keepAlive`.
    pub timeout: Option<u64>,
    /// Keep the sandbox from scaling to zero. `timeout` then defaults to 600.
    keep_alive: bool,
    restart_on_failure: bool,
    /// Negative for no limit.
    max_restarts: i64,
    /// Open a pipe to the process's standard input.
    #[schemars(skip)]
    stdin: bool,
}

impl ProcessRequest {
    /// What to start, and the ports to wait for.
    pub fn into_parts(self) -> (Spec, Vec<u16>) {
        let spec = Spec {
            name: self.name,
            command: self.command,
            working_dir: self.working_dir,
            env: self.env,
            restart_on_failure: self.restart_on_failure,
            max_restarts: self.max_restarts,
            keep_alive: self.keep_alive,
            timeout: (self.timeout).unwrap_or(if self.keep_alive {
                KEEP_ALIVE_SECONDS
            } else {
                0
            }),
            stdin: self.stdin,
        };
        let ports: Vec<u16> = self.wait_for_ports.into_iter().map(u16::from).collect();
        (spec, ports)
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProcessResponse {
    pid: String,
    name: String,
    command: String,
    working_dir: String,
    status: Status,
    /// -1 after a signal.
    exit_code: i32,
    started_at: String,
    /// Empty while the process runs.
    completed_at: String,
    restart_on_failure: bool,
    max_restarts: i64,
    restart_count: i64,
    keep_alive: bool,
    stdin: bool,
    #[serde(flatten)]
    pub output: ProcessLogs,
}

#[derive(Serialize, ToSchema)]
pub struct ProcessLogs {
    stdout: String,
    stderr: String,
    /// `stdout`, then `stderr`.
    logs: String,
}

pub fn describe(process: &Process, tail: u64) -> ProcessResponse {
    let (spec, state) = (&process.spec, process.state());
    let [stdout, stderr] = process.tails(&state, tail);
    ProcessResponse {
        pid: state.pid.to_string(),
        name: spec.name.clone(),
        command: spec.command.clone(),
        working_dir: spec.working_dir.clone(),
        status: state.status,
        exit_code: state.exit_code,
        started_at: http_date(state.started_at),
        completed_at: state.completed_at.map(http_date).unwrap_or_default(),
        restart_on_failure: spec.restart_on_failure,
        max_restarts: spec.max_restarts,
        restart_count: state.restart_count,
        keep_alive: spec.keep_alive,
        stdin: spec.stdin,
        output: ProcessLogs {
            logs: [&*stdout, &*stderr].concat(),
            stdout,
            stderr,
        },
    }
}

pub async fn end(
    daemon: &Daemon,
    id: &str,
    how: fn(&Process),
    patience: Duration,
) -> ApiResult<()> {
    let process = daemon.processes.find(id)?;
    let state = process.state();
    if state.released && matches!(state.status, Status::Completed | Status::Failed) {
        let message = format!("process {id} is not running");
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    how(&process);
    timeout(patience, process.released()).await.ok();
    Ok(())
}

//! The tools for processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::{Entry, NoArguments, Reply, tool};
use crate::api::process::{KILL_WAIT, ProcessRequest, SHORT_TAIL, STOP_WAIT, describe, end};
use crate::daemon::Daemon;
use crate::process::Process;

const USUAL_SECONDS: u64 = 30;
/// Clients and gateways give up on a call after a minute.
const LONGEST_WAIT_SECONDS: u64 = 58;
/// Of each stream. A model reads these, and a list may have a thousand processes.
const LISTED_TAIL: u64 = 1 << 10;
const LOGS_TAIL: u64 = 1 << 20;

pub fn tools() -> Vec<Entry> {
    vec![
        tool(
            "processesList",
            "List running and finished processes, with the end of their output",
            list,
        )
        .read_only(),
        tool(
            "processExecute",
            "Run a shell command, by default in / and in the background. With waitForCompletion, wait for its output for up to `timeout` seconds (30 by default, 58 at most); pollRequired then says that it still runs",
            execute,
        ),
        tool("processGet", "Describe a process", get).read_only(),
        tool("processGetLogs", "Read a process's output", logs).read_only(),
        tool(
            "processStop",
            "Send SIGTERM to a process and its descendants",
            |daemon, it| finish(daemon, it, Process::stop, STOP_WAIT),
        ),
        tool(
            "processKill",
            "Kill a process and its descendants",
            |daemon, it| finish(daemon, it, Process::kill, KILL_WAIT),
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Identifier {
    /// A pid or a name.
    identifier: String,
}

async fn list(daemon: Arc<Daemon>, _: NoArguments) -> Reply {
    let processes: Vec<_> = daemon
        .processes
        .list()
        .iter()
        .map(|it| describe(it, LISTED_TAIL))
        .collect();
    Ok(json!({"processes": processes}))
}

async fn execute(daemon: Arc<Daemon>, request: ProcessRequest) -> Reply {
    let to_completion = request.wait_for_completion;
    let seconds = match request.timeout.unwrap_or(USUAL_SECONDS) {
        0 => LONGEST_WAIT_SECONDS,
        seconds => seconds.min(LONGEST_WAIT_SECONDS),
    };
    let (mut spec, ports) = request.into_parts();
    spec.stdin = false;
    if spec.working_dir.is_empty() {
        spec.working_dir = "/".into();
    }
    let process = daemon.processes.start(spec).await?;
    let (patience, started) = (Duration::from_secs(seconds), Instant::now());
    let mut is_late = match (daemon.processes)
        .wait_for_ports(&process, &ports, patience)
        .await
    {
        Err(_) if process.state().is_running() => true,
        waited => waited.map(|()| false)?,
    };
    if to_completion {
        let left = patience.saturating_sub(started.elapsed());
        is_late |= timeout(left, process.finished()).await.is_err();
    }
    let state = process.state();
    let mut reply = json!({
        "pid": state.pid.to_string(),
        "name": process.spec.name,
        "status": state.status,
        "exitCode": state.exit_code,
        "logs": process.tails(&state, SHORT_TAIL).concat(),
    });
    if is_late && state.is_running() {
        reply["pollRequired"] = true.into();
        reply["message"] = format!(
            "still running after {seconds} seconds; follow it with processGet and processGetLogs"
        )
        .into();
    }
    Ok(reply)
}

async fn get(daemon: Arc<Daemon>, Identifier { identifier }: Identifier) -> Reply {
    Ok(json!(describe(
        &*daemon.processes.find(&identifier)?,
        SHORT_TAIL
    )))
}

async fn logs(daemon: Arc<Daemon>, Identifier { identifier }: Identifier) -> Reply {
    let process = daemon.processes.find(&identifier)?;
    Ok(json!({"logs": process.tails(&process.state(), LOGS_TAIL).concat()}))
}

async fn finish(
    daemon: Arc<Daemon>,
    Identifier { identifier }: Identifier,
    how: fn(&Process),
    patience: Duration,
) -> Reply {
    end(&daemon, &identifier, how, patience).await?;
    Ok(json!({"status": daemon.processes.find(&identifier)?.state().status}))
}

//! The last step of an upgrade: the daemon winds down and becomes the new program. Its listening
//! sockets stay open throughout, so that connections wait and none is refused.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use crate::api::Server;
use crate::daemon::Daemon;
use crate::passed::Passed;
use crate::sandbox;
use crate::upgrade::Handover;

/// New connections wait during these two, so they are short.
const REPLY_PATIENCE: Duration = Duration::from_secs(1);
const WRITE_PATIENCE: Duration = Duration::from_secs(5);

/// Returns only if it fails, and then `server` may have stopped accepting.
///
/// Calls that are under way first get `patience` to finish, while new ones are still served.
pub async fn switch(
    program: File,
    daemon: &Daemon,
    server: &Server,
    listeners: &[OwnedFd],
    patience: Duration,
) -> anyhow::Result<!> {
    wait_until(patience, || {
        !server.is_answering() && !daemon.processes.has_piped_process()
    })
    .await;
    let _claim = daemon.sandbox.claim()?;
    drop(daemon.gate.admit()?);
    server.step_aside(REPLY_PATIENCE).await;
    let is_still = wait_until(WRITE_PATIENCE, || {
        daemon.gate.drained().now_or_never().is_some()
    })
    .await;
    ensure!(
        is_still,
        "a call is still writing; try again when it has finished"
    );
    let (terminals, _paused) = daemon.terminals.save().await?;
    let handover = Handover {
        listeners: listeners
            .iter()
            .map(Passed::copy_of)
            .collect::<Result<_, _>>()?,
        token_digest: server.token_digest(),
        previous: Some(Passed(
            File::open("/proc/self/exe")
                .context("cannot open the running program")?
                .into(),
        )),
        installed: sandbox::installed_program().map(Into::into),
        processes: daemon.processes.estate().await?,
        terminals,
        ..Handover::default()
    };
    Err(handover.execute(&program))
}

async fn wait_until(patience: Duration, condition: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() >= patience {
            return false;
        }
        sleep(Duration::from_millis(2)).await;
    }
    true
}

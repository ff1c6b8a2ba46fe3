//! `waitForPorts`. The kernel announces no `listen`, so this is the one place that polls.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Error, Process, Result, Status, Supervisor, tree};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

impl Supervisor {
    /// Resolves once the process or its descendants accept outside connections on all `ports`.
    pub async fn wait_for_ports(
        &self,
        process: &Process,
        ports: &[u16],
        patience: Duration,
    ) -> Result<()> {
        if ports.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        loop {
            let listeners = self.listeners(process, ports).await;
            let on = |port: u16| listeners.iter().filter(move |it| it.port() == port);
            let is_open = |port| on(port).any(|it| !it.ip().to_canonical().is_loopback());
            let Some(port) = ports.iter().copied().find(|port| !is_open(*port)) else {
                return Ok(());
            };
            let state = process.state();
            // A launcher that succeeded may have left the server to a descendant.
            if state.released || !matches!(state.status, Status::Running | Status::Completed) {
                return Err(Error::PortsNotOpen(format!(
                    "process {} exited with code {} before it opened port {port}",
                    state.pid, state.exit_code
                )));
            }
            if started.elapsed() >= patience {
                let hint = match on(port).next() {
                    Some(_) => ", which is open on loopback only; listen on 0.0.0.0",
                    None => "",
                };
                return Err(Error::PortsNotOpen(format!(
                    "process {} timed out after {} seconds waiting for port {port}{hint}",
                    state.pid,
                    patience.as_secs()
                )));
            }
            let pause = (started.elapsed() / 8).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            let ended = process.wait_for(|now| now.status != state.status || now.released);
            tokio::time::timeout(pause, ended).await.ok();
        }
    }

    async fn listeners(&self, process: &Process, ports: &[u16]) -> Vec<SocketAddr> {
        let (keeper, user, ports) = (process.keeper_pid(), self.user.clone(), ports.to_vec());
        let search = move || {
            // In a container, root lacks the capability to see another user's descriptors.
            let _acting = user.as_ref().map(|user| user.act());
            Some(tree::listeners(keeper?, &ports))
        };
        let found = tokio::task::spawn_blocking(search).await;
        found.ok().flatten().unwrap_or_default()
    }
}

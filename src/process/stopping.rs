//! Ends the whole workload. Finding descendants means reading all of `/proc`, so the daemon does that
//! once for all its keepers: a thousand that each did their own would take minutes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, timeout};

use super::record::Order;
use super::tree::{self, Descendant};
use super::{Process, Supervisor};

/// How long killed processes get to disappear. Only one stuck in the kernel needs it.
pub const KILL_WAIT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// Commands hear first. One that saw its daemonized child end would go on to its next step.
const HEAD_START: Duration = Duration::from_millis(100);

impl Supervisor {
    /// Ends every process and every descendant, by force after `grace`. Returns the pids of the
    /// processes that were running, or whose descendants were.
    pub async fn stop_all(&self, grace: Duration) -> Vec<String> {
        let live = self.live();
        let gone = |patience| timeout(patience, join_all(live.iter().map(|it| it.released())));
        end(&live, Process::stop, Signal::TERM).await;
        if gone(grace).await.is_err() {
            let started = Instant::now();
            end(&live, Process::kill, Signal::KILL).await;
            // Again and again, for those that forked meanwhile.
            while gone(started.elapsed().max(FIRST_PAUSE)).await.is_err() {
                send(Signal::KILL, &descendants(&live));
                if started.elapsed() >= KILL_WAIT {
                    tracing::warn!("processes {:?} outlived SIGKILL", self.workload_pids());
                    break;
                }
            }
        }
        live.iter().map(|it| it.state().pid.to_string()).collect()
    }

    /// Every process that a command has started and that still lives.
    pub fn workload_pids(&self) -> Vec<i32> {
        descendants(&self.live()).iter().map(|it| it.pid).collect()
    }
}

/// Each keeper signals its command's group, if the command still runs. The others get `signal` here.
async fn end(processes: &[Arc<Process>], how: fn(&Process), signal: Signal) {
    let mut others = descendants(processes);
    let living: HashSet<_> = others.iter().map(|it| it.pid).collect();
    let commands = processes.iter().map(|it| it.state().current_pid);
    let groups: HashSet<_> = commands.filter(|pid| living.contains(pid)).collect();
    let is_outside = |it: &Descendant| !groups.contains(&it.group);
    others.retain(is_outside);
    for process in processes {
        process.order(&Order::GroupOnly);
        how(process);
    }
    if signal == Signal::TERM && !others.is_empty() {
        let ends = (processes.iter()).map(|it| it.wait_for(|state| !state.is_running()));
        timeout(HEAD_START, join_all(ends)).await.ok();
        others = descendants(processes);
        others.retain(is_outside);
    }
    send(signal, &others);
}

fn descendants(processes: &[Arc<Process>]) -> Vec<Descendant> {
    match processes {
        [] => Vec::new(),
        _ => tree::descendants(processes.iter().filter_map(|it| it.keeper_pid())),
    }
}

fn send(signal: Signal, to: &[Descendant]) {
    for pid in to.iter().filter_map(|it| Pid::from_raw(it.pid)) {
        kill_process(pid, signal).ok();
    }
}

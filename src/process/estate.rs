//! What only the daemon holds of its processes, and must pass on when an upgrade replaces it.

use std::io;

use anyhow::Context;
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;

use super::Supervisor;
use super::record::{Record, Streams};
use crate::open_files;
use crate::passed::Passed;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Estate {
    /// By the ids of their processes, which would otherwise see the end of their input.
    stdins: Vec<(u64, Passed)>,
    keepers: Vec<i32>,
    /// The soft limit that the first daemon was started with.
    open_files: Option<u64>,
}

impl Estate {
    /// Call it before the supervisor opens, which notes the limit for commands.
    pub fn restore_limit(&self) {
        open_files::set(self.open_files.or_else(open_files::get)).ok();
    }
}

impl Supervisor {
    /// Whether a command runs that could not outlive its client's connection.
    pub fn has_piped_process(&self) -> bool {
        self.live()
            .iter()
            .any(|it| it.streams == Streams::Pipes && it.state().is_running())
    }

    pub async fn estate(&self) -> anyhow::Result<Estate> {
        self.save_missing_records()?;
        let (live, mut stdins) = (self.live(), Vec::new());
        for process in &live {
            if let Some(stdin) = &*process.stdin.lock().await {
                stdins.push((process.id, Passed::copy_of(stdin)?));
            }
        }
        let mut keepers: Vec<_> = live.iter().filter_map(|it| it.keeper_pid()).collect();
        keepers.extend(self.table().idle.iter().map(|it| it.orders.keeper_pid));
        Ok(Estate {
            stdins,
            keepers,
            open_files: self.environment.open_files,
        })
    }

    /// A keeper that found the filesystem full has left this daemon the only one to know how its
    /// process ended.
    fn save_missing_records(&self) -> anyhow::Result<()> {
        for process in self.list() {
            let (state, path) = (process.state(), process.paths.record());
            if state.released && path.metadata().map_or(0, |it| it.len()) == 0 {
                let record = Record {
                    id: process.id,
                    spec: process.spec.clone(),
                    streams: process.streams,
                    state,
                };
                std::fs::write(&path, serde_json::to_vec(&record)?)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    }

    pub async fn inherit(&self, estate: &Estate) -> io::Result<()> {
        let live = self.live();
        for (id, stdin) in &estate.stdins {
            if let Some(process) = live.iter().find(|it| it.id == *id) {
                *process.stdin.lock().await =
                    Some(pipe::Sender::from_owned_fd(stdin.0.try_clone()?)?);
            }
        }
        // Those with nothing to keep have ended, and are still this process's to reap.
        let busy: Vec<_> = live.iter().filter_map(|it| it.keeper_pid()).collect();
        for pid in estate
            .keepers
            .iter()
            .filter(|pid| !busy.contains(pid))
            .filter_map(|pid| Pid::from_raw(*pid))
        {
            tokio::task::spawn_blocking(move || waitpid(Some(pid), WaitOptions::empty()));
        }
        Ok(())
    }
}

//! Bounds what is kept of processes. Each keeper bounds its own log; this bounds their sum, and the
//! number of finished processes.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::log::GRAIN;
use super::{Options, Process, Supervisor};
use crate::memory;

const MAX_FINISHED: usize = 1000;

pub struct Retention {
    pub per_stream: u64,
    total: u64,
    /// Output since the sum was last checked.
    unchecked: AtomicU64,
}

impl Retention {
    pub fn new(options: &Options, dir: &Path) -> anyhow::Result<Self> {
        let filesystem = rustix::fs::statvfs(dir)?;
        let total = match (options.max_total_log_bytes, filesystem.f_blocks) {
            (Some(total), _) => total,
            (None, 0) => memory::total()? / 10,
            (None, blocks) => (memory::total()? / 10).min(blocks * filesystem.f_frsize / 2),
        };
        Ok(Self {
            per_stream: options.max_log_bytes.min(total / 4).max(GRAIN),
            total,
            unchecked: AtomicU64::new(0),
        })
    }

    /// Cuts where it hurts least: the oldest finished processes down to a tail, then the others
    /// down to an equal share, then those tails.
    fn enforce(&self, processes: &[Arc<Process>]) {
        let size = |process: &Arc<Process>| process.log_size(self.per_stream);
        let mut used: u64 = processes.iter().map(size).sum();
        let (done, live): (Vec<_>, Vec<_>) = processes.iter().partition(|it| it.state().released);
        let share = self.total / 4 / live.len().max(1) as u64;
        for (group, keep) in [(&done, GRAIN), (&live, share), (&done, 0)] {
            for process in group {
                let before = size(process);
                if used > self.total && before > keep {
                    process.trim_log(keep);
                    used = used.saturating_sub(before.saturating_sub(size(process)));
                }
            }
        }
    }
}

impl Supervisor {
    pub(super) fn count_output(self: &Arc<Self>, bytes: u64) {
        let Retention {
            unchecked, total, ..
        } = &self.retention;
        if unchecked.fetch_add(bytes, Ordering::Relaxed) + bytes > total / 16 {
            unchecked.store(0, Ordering::Relaxed);
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.retention.enforce(&this.list()));
        }
    }

    pub(super) fn forget_oldest(&self) {
        let mut table = self.table();
        if table.listed.len() <= MAX_FINISHED + table.live.len() {
            return;
        }
        let done = (table.listed.values())
            .filter(|it| !table.live.contains_key(&it.id) && it.state().released);
        let oldest = done
            .min_by_key(|it| it.state().completed_at)
            .map(|it| it.id);
        let forgotten = oldest.and_then(|id| table.listed.remove(&id));
        drop(table);
        if let Some(process) = forgotten {
            std::fs::remove_file(process.paths.record()).ok();
            process.paths.remove_logs(process.state().log);
        }
    }
}

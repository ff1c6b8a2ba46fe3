//! Stops the workload and makes the root read-only, and the reverse.

use std::time::Duration;

use anyhow::Context;
use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsPickFlags, MountFlags};

use super::{ROOT, Result, Sandbox, blocking};
use crate::gate::status::QuiesceState;

const REASON: &str = "archive export";
/// Calls that were admitted before the freeze get this long to finish.
const DRAIN: Duration = Duration::from_secs(60);

impl Sandbox {
    /// Call with the gate closed.
    pub(super) async fn drain(&self) -> Result<()> {
        let drained = tokio::time::timeout(DRAIN, self.gate.drained()).await;
        Ok(
            drained
                .context("an API call is still writing, a minute after new ones were refused")?,
        )
    }

    /// Returns the identifiers of the processes that it stopped.
    pub(super) async fn stop_workload(&self, grace: Duration) -> Vec<String> {
        let supervised = self.processes.workload_pids();
        let foreground = async {
            if let Some(host) = &self.host {
                host.stop_foreground(grace, &supervised).await;
            }
        };
        tokio::join!(self.processes.stop_all(grace), foreground).0
    }

    pub(super) async fn freeze(&self, grace: Duration) -> Result<()> {
        self.try_update(|record| {
            if record.status.state == QuiesceState::Active {
                record.status.enter(QuiesceState::Quiescing, REASON);
            }
        })?;
        self.drain().await?;
        let running = self.workload().processes;
        self.try_update(|record| record.stopped = running)?;
        let stopped = self.stop_workload(grace).await;
        self.try_update(|record| {
            record.status.stopped_processes.extend(stopped);
            record.remounted |= !is_read_only();
        })?;
        self.drives
            .flush()
            .await
            .context("cannot flush the drives")?;
        let refusal = blocking(|| Ok(make_read_only().err())).await?;
        self.update(|record| {
            record.status.read_only_root = refusal.is_none();
            let reason = refusal.map_or(REASON.into(), |why| {
                format!("{REASON}; the root stays writable, as {why}")
            });
            record.status.enter(QuiesceState::Quiesced, &reason);
        });
        Ok(())
    }

    /// Makes the root writable again, if a freeze made it read-only.
    pub(super) fn thaw(&self) -> Result<()> {
        if super::lock(&self.record).remounted {
            // The freeze needed only one of the two, so the other may well be refused.
            let thawed = set_filesystem("rw").and(set_mount(MountFlags::empty()));
            if is_read_only() {
                thawed.context("cannot make the root writable again")?;
            }
            self.update(|record| (record.remounted, record.status.read_only_root) = (false, false));
        }
        Ok(())
    }
}

pub(super) fn is_read_only() -> bool {
    rustix::fs::statvfs(ROOT).is_ok_and(|status| status.f_flag.contains(StatVfsMountFlags::RDONLY))
}

pub(super) fn mount_id(path: &str) -> Option<u64> {
    rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)
        .ok()
        .map(|status| status.stx_mnt_id)
}

/// A read-only filesystem stops every mount namespace. A read-only mount stops only this one, but
/// can be had while another has a file open for writing.
fn make_read_only() -> std::result::Result<(), String> {
    let attempt = || set_filesystem("ro").or_else(|_| set_mount(MountFlags::RDONLY));
    // A drive's server lets go of its files a moment after the workload has.
    let mut outcome = attempt();
    for _ in 0..10 {
        if outcome != Err(Errno::BUSY) {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
        outcome = attempt();
    }
    outcome.map_err(|errno| match errno {
        Errno::BUSY => holders(),
        other => format!("the remount failed: {other}"),
    })
}

fn set_filesystem(mode: &str) -> rustix::io::Result<()> {
    let context = mount::fspick(CWD, ROOT, FsPickFlags::FSPICK_CLOEXEC)?;
    mount::fsconfig_set_flag(&context, mode)?;
    mount::fsconfig_reconfigure(&context)
}

fn set_mount(mode: MountFlags) -> rustix::io::Result<()> {
    // A remount clears whichever of these it does not repeat.
    let kept = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let current = MountFlags::from_bits_truncate(rustix::fs::statvfs(ROOT)?.f_flag.bits() as u32);
    mount::mount_remount(ROOT, MountFlags::BIND | mode | current & kept, "")
}

fn holders() -> String {
    let root = mount_id(ROOT);
    let writers =
        archive::writers::open_for_writing().filter(|writer| Some(writer.mount_id) == root);
    let named: Vec<_> = (writers.take(5))
        .map(|writer| {
            let name =
                std::fs::read_to_string(format!("/proc/{}/comm", writer.pid)).unwrap_or_default();
            format!(
                "process {} ({}) has {} open for writing",
                writer.pid,
                name.trim(),
                writer.path.display()
            )
        })
        .collect();
    match named.is_empty() {
        true => "a file is mapped for writing, or held open from outside this PID namespace".into(),
        false => named.join(", and "),
    }
}

//! The daemon's restore: at boot, exactly once, or on request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use archive::restore::Target;
use archive::{Location, Manifest, Progress, RESTORE_MARK, Restore};
use rustix::fs::{XattrFlags, removexattr, setxattr};
use rustix::io::Errno;
use serde::Serialize;
use utoipa::ToSchema;

use super::host::{Event, Host};
use super::record::Workload;
use super::{Claim, Error, Job, ROOT, Result, STOP_TIMEOUT, Sandbox, blocking, lock};
use crate::drives::Drives;
use crate::gate::status::{QuiesceState, RestoreProgress, RestoreState};
use crate::metrics;
use crate::process::Awake;

const BOOT_URL: &str = "BL_ARCHIVE_IMPORT_URL";
const REASON: &str = "restoring the archived filesystem";
const FAILED: &str =
    "a restore failed; POST /archive/import to try again, or /archive/resume to go on as it is";

pub struct Import {
    /// One archive, or a chain, oldest first.
    pub archives: Vec<Location>,
    pub excludes: Vec<String>,
    pub relaunch_processes: bool,
    pub ignore_image: bool,
    pub stop_timeout: Duration,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImportResult {
    manifest: Manifest,
    restored: u64,
    deleted: u64,
    /// Paths that are excluded, or have something mounted on them.
    skipped: Vec<String>,
    failed_relaunches: Vec<String>,
    duration: String,
}

/// How far a restore has got. It is kept on the root itself, so a new upper layer forgets it, and
/// nothing else does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    WritingAtBoot = 1,
    Done = 2,
    /// The root may hold work by now, which the archive of the boot must not replace.
    WritingOnRequest = 3,
}

impl Mark {
    fn get() -> Option<Self> {
        let mut value = [0];
        rustix::fs::getxattr(ROOT, RESTORE_MARK, &mut value).ok()?;
        [Self::WritingAtBoot, Self::Done, Self::WritingOnRequest]
            .into_iter()
            .find(|mark| *mark as u8 == value[0])
    }

    /// Ends a restore that failed.
    pub fn give_up() -> Result<()> {
        // On a host that is no sandbox, nothing is restored and nothing is noted.
        if !archive::layers::is_overlay(ROOT.as_ref())? {
            return Ok(());
        }
        // With no mark to replace, it matters only if the next start could restore.
        let is_harmless = |error: &anyhow::Error| {
            Self::get().is_none()
                && (boot_url().is_none() || error.downcast_ref() == Some(&Errno::PERM))
        };
        match Self::Done.set() {
            Err(error) if !is_harmless(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn set(self) -> anyhow::Result<()> {
        let set = || setxattr(ROOT, RESTORE_MARK, &[self as u8], XattrFlags::empty());
        let noted = match set() {
            // A full tmpfs has no room for the new mark beside the old one.
            Err(Errno::NOSPC) if removexattr(ROOT, RESTORE_MARK).is_ok() => set(),
            other => other,
        };
        noted.context("cannot note the restore on the root")
    }
}

fn boot_url() -> Option<std::ffi::OsString> {
    std::env::var_os(BOOT_URL).filter(|url| !url.is_empty())
}

/// Mounts the drives that an archive recorded.
pub(super) async fn mount_drives(
    drives: &Arc<Drives>,
    recorded: &[serde_json::Value],
) -> anyhow::Result<()> {
    for mount in recorded {
        let mount = serde_json::from_value(mount.clone())
            .context("the archive's list of drives is unreadable")?;
        drives
            .mount(mount)
            .await
            .context("cannot mount the archive's drives again")?;
    }
    Ok(())
}

impl Sandbox {
    /// Closes the gate before the first request is served, if there is anything to restore.
    pub(super) fn boot(self: &Arc<Self>) -> anyhow::Result<()> {
        if let Some(workload) = self
            .host
            .as_ref()
            .map(Host::take_over)
            .transpose()?
            .flatten()
        {
            self.try_update(|record| record.pending = Some(workload))?;
        }
        let (sandbox, busy, mark) = (self.clone(), self.claim()?, Mark::get());
        if let Some(url) = boot_url().filter(|_| matches!(mark, None | Some(Mark::WritingAtBoot))) {
            self.update(|record| record.status.enter(QuiesceState::Restoring, REASON));
            let progress = self.begin_restore();
            match Location::parse(&url) {
                Ok(archive) => {
                    let (archives, excludes) = (vec![archive], Vec::new());
                    let request = Import {
                        archives,
                        excludes,
                        relaunch_processes: true,
                        ignore_image: false,
                        stop_timeout: STOP_TIMEOUT,
                    };
                    self.spawn_restore(request, Mark::WritingAtBoot, progress, busy);
                }
                Err(error) => self.end_restore(busy, Some(format!("{BOOT_URL}: {error}"))),
            }
        } else if mark.is_some_and(|mark| mark != Mark::Done) {
            self.update(|record| record.status.enter(QuiesceState::Restoring, FAILED));
        } else if lock(&self.record).pending.is_some() {
            self.update(|record| {
                record.status.enter(QuiesceState::Restoring, REASON);
                // The restore that the last daemon left unfinished goes on.
                if let Some(restore) = &mut record.status.restore {
                    restore.state = RestoreState::Relaunching;
                    (restore.course.finished_at, restore.course.error) = (None, None);
                }
            });
            tokio::spawn(async move {
                let outcome = sandbox.relaunch().await;
                if outcome.is_err() {
                    sandbox.announce(Event::Failed);
                }
                sandbox.end_restore(busy, outcome.as_ref().err().map(ToString::to_string));
                sandbox.announce(Event::Ready);
            });
            return Ok(());
        }
        self.announce(Event::Ready);
        Ok(())
    }

    fn announce(&self, event: Event) {
        self.host.iter().for_each(|host| host.announce(event));
    }

    /// The workload is stopped only once the archive has been opened and found to fit.
    pub fn import(self: &Arc<Self>, request: Import) -> Result<Job<ImportResult>> {
        let busy = self.claim()?;
        Ok(self.spawn_restore(request, Mark::WritingOnRequest, self.begin_restore(), busy))
    }

    fn begin_restore(&self) -> Arc<Progress> {
        self.update(|record| record.status.restore = Some(RestoreProgress::default()));
        self.start_counting()
    }

    fn spawn_restore(
        self: &Arc<Self>,
        request: Import,
        mark: Mark,
        progress: Arc<Progress>,
        busy: Claim,
    ) -> Job<ImportResult> {
        let sandbox = self.clone();
        Job(tokio::spawn(async move {
            let _awake = Awake::hold();
            let outcome =
                metrics::timed("restore", sandbox.restore(request, mark, progress.clone())).await;
            metrics::RESTORED_BYTES.inc_by(progress.done.get());
            sandbox.end_restore(busy, outcome.as_ref().err().map(ToString::to_string));
            outcome
        }))
    }

    fn end_restore(&self, busy: Claim, error: Option<String>) {
        let progress = lock(&self.progress).clone();
        error
            .iter()
            .for_each(|error| tracing::warn!("the restore failed: {error}"));
        self.conclude(busy, |record| {
            let status = &mut record.status;
            match &error {
                None => status.activate(),
                Some(_) if status.state == QuiesceState::Restoring => status.reason = FAILED.into(),
                Some(_) => {}
            }
            if status.restore.is_some() || error.is_some() {
                let restore = status.restore.get_or_insert_default();
                restore.count(&progress);
                restore.finish(error);
            }
        });
    }

    fn enter_phase(&self, state: RestoreState) {
        self.update(|record| {
            record
                .status
                .restore
                .iter_mut()
                .for_each(|restore| restore.state = state)
        });
    }

    async fn restore(
        self: &Arc<Self>,
        request: Import,
        mark: Mark,
        progress: Arc<Progress>,
    ) -> Result<ImportResult> {
        let (sandbox, started) = (self.clone(), Instant::now());
        let excludes = super::daemon_excludes(&request.excludes)?;
        let left_out = excludes.clone();
        let restore = blocking(move || {
            let layers = sandbox.layers(None);
            if let Err(Error::NotASandbox) = layers {
                return Err(Error::NotASandbox);
            }
            // Not the one to write through, which must be made after the thaw.
            let target = Target::at(ROOT.as_ref(), left_out)?;
            let restore = Restore::open(&request.archives, progress)?;
            let image = layers
                .ok()
                .and_then(|layers| layers.image.id)
                .filter(|_| !request.ignore_image);
            restore.manifest().check_image(image.as_deref())?;
            restore.check(&target)?;
            Ok(restore)
        })
        .await?;

        self.try_update(|record| {
            record.status.enter(QuiesceState::Restoring, REASON);
            (record.stopped, record.pending) = (None, None);
        })?;
        self.drain().await?;
        self.stop_workload(request.stop_timeout).await;
        self.enter_phase(RestoreState::Extracting);
        let sandbox = self.clone();
        let restored = blocking(move || {
            sandbox.thaw()?;
            mark.set()?;
            let baseline = restore.baseline();
            let restored = restore.apply(&Target::at(ROOT.as_ref(), excludes)?)?;
            let processes = restored
                .processes
                .as_deref()
                .filter(|_| request.relaunch_processes);
            let workload = Workload::of(&restored.manifest, processes)?;
            // On a disk, the files have to outlast a power cut if the mark does.
            let root = std::fs::File::open(ROOT);
            (root.and_then(|root| Ok(rustix::fs::syncfs(root)?)))
                .context("cannot flush the restored files")?;
            // In this order, a crash can neither restore twice nor forget the workload.
            sandbox.try_update(|record| record.pending = Some(workload))?;
            Mark::Done.set()?;
            *lock(&sandbox.baseline) = baseline;
            Ok(restored)
        })
        .await?;
        Ok(ImportResult {
            failed_relaunches: self.relaunch().await?,
            manifest: restored.manifest,
            restored: restored.restored,
            deleted: restored.deleted,
            skipped: restored.skipped,
            duration: super::elapsed(started),
        })
    }

    /// Without its drives a process would write to the directory beneath, so then none starts.
    async fn relaunch(&self) -> Result<Vec<String>> {
        let workload = lock(&self.record).pending.clone().unwrap_or_default();
        self.enter_phase(RestoreState::Relaunching);
        mount_drives(&self.drives, &workload.drives).await?;
        let failures = self
            .processes
            .relaunch(workload.processes.unwrap_or_default())
            .await;
        failures
            .iter()
            .for_each(|failure| tracing::warn!("cannot relaunch {}", failure.escape_debug()));
        self.update(|record| {
            record.pending = None;
            record
                .status
                .restore
                .iter_mut()
                .for_each(|restore| restore.failed_relaunches = failures.clone());
        });
        Ok(failures)
    }
}

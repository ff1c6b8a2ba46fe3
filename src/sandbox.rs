//! The sandbox as a whole. [`run`] assembles one; [`Sandbox`] is the daemon's view from inside,
//! which freezes, exports and restores its own root.

mod export;
mod freeze;
mod host;
mod import;
mod left_out;
mod pause;
mod record;
pub mod run;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context;
use archive::export::Baseline;
use archive::{Layers, Progress};
pub use export::{ChangedPath, Export, ExportResult};
use host::Host;
pub use import::{Import, ImportResult};
use left_out::daemon_excludes;
pub use left_out::{INSTALLED_PROGRAM, excludes, installed_program};
use record::{Record, Workload};
use tokio::sync::OwnedMutexGuard;

use crate::drives::Drives;
use crate::gate::Gate;
use crate::gate::status::{ExportState, QuiesceState, QuiesceStatus, RestoreState};
use crate::process::Supervisor;
use crate::state_file;

const ROOT: &str = "/";
/// Between SIGTERM and SIGKILL, unless the caller says otherwise.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub type Result<T> = std::result::Result<T, Error>;
type Claim = OwnedMutexGuard<()>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Conflict(&'static str),
    #[error(
        "this daemon's root is not an overlay, so it is no sandbox to freeze or restore: start it with `sandkeep run`, or in a container or microVM"
    )]
    NotASandbox,
    #[error(transparent)]
    Archive(#[from] archive::Error),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Snapshots")]
#[group(skip)]
pub struct Options {
    /// The image under the root, where it cannot be found
    #[arg(long, value_name = "IMG")]
    image: Option<PathBuf>,
    /// Hold live checkpoints in this directory, off the root, until they are sent [default: in memory]
    #[arg(long, value_name = "DIR")]
    capture_dir: Option<PathBuf>,
}

pub struct Sandbox {
    options: Options,
    gate: Gate,
    processes: Arc<Supervisor>,
    drives: Arc<Drives>,
    /// Present under `sandkeep run`.
    host: Option<Host>,
    record: Mutex<Record>,
    record_path: PathBuf,
    /// Held by the one export, restore or resume that is under way.
    busy: Arc<tokio::sync::Mutex<()>>,
    /// The counters of that export or restore.
    progress: Mutex<Arc<Progress>>,
    /// The chain that was last extended or restored, which the next increment most likely builds on.
    baseline: Mutex<Option<Baseline>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic")
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .context("the work was cut short")?
}

/// An export or a restore. It runs to its end whether or not anyone waits for it.
pub struct Job<T>(tokio::task::JoinHandle<Result<T>>);

impl<T> Job<T> {
    pub async fn outcome(self) -> Result<T> {
        self.0.await.context("the work was cut short")?
    }
}

impl Sandbox {
    /// Picks up where an earlier daemon stopped, and starts the restore that the sandbox boots with.
    pub fn open(
        options: Options,
        runtime_dir: &Path,
        gate: Gate,
        processes: Arc<Supervisor>,
        drives: Arc<Drives>,
    ) -> anyhow::Result<Arc<Self>> {
        let record_path = runtime_dir.join("archive.json");
        let mut record: Record = state_file::load(&record_path)?.unwrap_or_default();
        record.note_restart();
        gate.update(|status| *status = record.status.clone());
        archive::transfer::MORE_AUTHORITIES.get_or_init(|| Host::lent_authorities);
        let host = Host::inside();
        host.iter().for_each(Host::enrol_program);
        let sandbox = Arc::new(Self {
            options,
            gate,
            processes,
            drives,
            host,
            record: record.into(),
            record_path,
            busy: Arc::default(),
            progress: Mutex::default(),
            baseline: None.into(),
        });
        sandbox.boot()?;
        Ok(sandbox)
    }

    pub fn status(&self) -> QuiesceStatus {
        let mut status = self.gate.status();
        let progress = lock(&self.progress).clone();
        if let Some(export) = status
            .export
            .as_mut()
            .filter(|export| export.state == ExportState::Running)
        {
            export.sent = progress.done.get();
        }
        match &mut status.restore {
            Some(restore) if restore.course.finished_at.is_none() => restore.count(&progress),
            Some(_) => {}
            None => status.restore = self.host.as_ref().and_then(Host::restore_progress),
        }
        status
    }

    /// Lifts a freeze, also one that a failed restore left. Stopped processes stay stopped.
    pub async fn resume(self: &Arc<Self>) -> Result<QuiesceStatus> {
        let (sandbox, busy) = (self.clone(), self.claim()?);
        blocking(move || {
            sandbox.thaw()?;
            if sandbox.gate.status().state == QuiesceState::Restoring {
                // What the workload does from here on must not be restored over at the next start.
                import::Mark::give_up()?;
            }
            sandbox.conclude(busy, |record| {
                (record.stopped, record.pending) = (None, None);
                record.status.activate();
            });
            Ok(sandbox.status())
        })
        .await
    }

    /// Before the daemon exits: lets an export clean up, and tells `run --save` what was running.
    pub async fn settle(&self) {
        lock(&self.progress).cancel();
        drop(tokio::time::timeout(Duration::from_secs(10), self.busy.lock()).await);
        if let Some(host) = &self.host {
            let pending = lock(&self.record).pending.clone();
            if let Err(error) = host.hand_over(&pending.unwrap_or_else(|| self.workload())) {
                tracing::error!("{error:#}");
            }
        }
    }

    /// Keeps exports and restores from starting.
    pub fn claim(&self) -> Result<Claim> {
        // Waits out `conclude`, so that a job which shows as ended refuses nobody.
        let _record = lock(&self.record);
        let busy = self.busy.clone().try_lock_owned();
        busy.or(Err(Error::Conflict(
            "an export or a restore is in progress; see /archive/status",
        )))
    }

    fn start_counting(&self) -> Arc<Progress> {
        let progress = Arc::<Progress>::default();
        *lock(&self.progress) = progress.clone();
        progress
    }

    /// Changes the state, and saves it for the next daemon.
    fn try_update(&self, change: impl FnOnce(&mut Record)) -> anyhow::Result<()> {
        let mut record = lock(&self.record);
        change(&mut record);
        self.publish(&record)
    }

    fn publish(&self, record: &Record) -> anyhow::Result<()> {
        self.gate.update(|status| *status = record.status.clone());
        state_file::store(&self.record_path, record)
    }

    /// Makes a job's last change and gives up its claim, as one step.
    fn conclude(&self, claim: Claim, change: impl FnOnce(&mut Record)) {
        let mut record = lock(&self.record);
        change(&mut record);
        if let Err(error) = self.publish(&record) {
            tracing::error!("{error:#}");
        }
        drop(claim);
    }

    fn update(&self, change: impl FnOnce(&mut Record)) {
        if let Err(error) = self.try_update(change) {
            tracing::error!("{error:#}");
        }
    }

    /// What runs and what is mounted, with the processes that an export has stopped.
    fn workload(&self) -> Workload {
        let mut processes = self.processes.saved();
        if let Some(stopped) = &lock(&self.record).stopped {
            record::revive(&mut processes, stopped);
        }
        let drives = self
            .drives
            .list()
            .into_iter()
            .map(|mount| serde_json::json!(mount))
            .collect();
        Workload {
            processes: Some(processes),
            drives,
        }
    }

    fn layers(&self, image: Option<&Path>) -> Result<Layers> {
        if !archive::layers::is_overlay(ROOT.as_ref())? {
            return Err(Error::NotASandbox);
        }
        Ok(find_layers(
            ROOT.as_ref(),
            image.or(self.options.image.as_deref()),
        )?)
    }
}

/// Whether this process is in a sandbox of `sandkeep run`.
pub fn is_under_run() -> bool {
    Host::inside().is_some()
}

/// Like [`Layers::find`], but it also knows the layers that `sandkeep run` keeps out of sight.
pub fn find_layers(root: &Path, image: Option<&Path>) -> archive::Result<Layers> {
    let is_own_root = root
        .canonicalize()
        .is_ok_and(|root| root == Path::new(ROOT));
    match Host::inside().filter(|_| is_own_root && image.is_none()) {
        Some(host) => host.layers(),
        None => Layers::find(root, image),
    }
}

/// A duration as Go prints it.
fn elapsed(since: std::time::Instant) -> String {
    format!("{:.3}s", since.elapsed().as_secs_f64())
}

/// Whether `run --lazy` has yet to download a part of the root.
pub fn is_restoring_lazily() -> bool {
    let progress = Host::inside().and_then(|host| host.restore_progress());
    progress.is_some_and(|it| it.state != RestoreState::Succeeded)
}

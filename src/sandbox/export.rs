//! The daemon's export: of a frozen sandbox, or as a live checkpoint.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use archive::export::{Baseline, Capture, Compression, Extras, Payload};
use archive::tree::Change;
use archive::{Destination, Excludes, Layers, Location, Manifest, Plan, Progress};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Error, Job, Result, Sandbox, blocking, lock, pause};
use crate::gate::status::{ExportProgress, QuiesceState};
use crate::metrics;
use crate::process::Awake;

/// A write that was under way as the pause began can spoil a capture.
const CAPTURE_ATTEMPTS: usize = 3;
const WRITES_UNDER_WAY: Duration = Duration::from_millis(250);

pub struct Export {
    pub excludes: Vec<String>,
    pub image: Option<PathBuf>,
    pub save_processes: bool,
    pub stop_timeout: Duration,
    /// Pause the workload and let it go on, rather than stop it.
    pub live: bool,
    /// The chain that this is an increment of, oldest first.
    pub parents: Vec<Location>,
    pub compression: Compression,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExportResult {
    manifest: Manifest,
    /// The bytes stored. For a dry run, the bytes before compression.
    size: u64,
    uploaded: bool,
    duration: String,
    stopped_processes: Vec<String>,
    /// Only for a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<ChangedPath>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    /// How long a live checkpoint paused the workload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_ms: Option<f64>,
}

#[derive(Serialize, ToSchema)]
pub struct ChangedPath {
    pub path: String,
    #[schema(value_type = String, example = "added")]
    pub kind: Change,
    size: u64,
}

impl ChangedPath {
    pub fn all(tree: &archive::Tree) -> impl Iterator<Item = Self> {
        tree.changes().map(|(path, entry)| Self {
            path: String::from_utf8_lossy_owned(path),
            kind: entry.change,
            size: entry.size,
        })
    }
}

/// An export that has been checked, and has changed nothing yet.
struct Prepared {
    sandbox: Arc<Sandbox>,
    request: Export,
    layers: Arc<Layers>,
    excludes: Excludes,
    parent: Option<Baseline>,
    started: Instant,
}

impl Sandbox {
    pub async fn dry_run(self: &Arc<Self>, request: Export) -> Result<ExportResult> {
        let sandbox = self.clone();
        blocking(move || {
            let mut export = Prepared::new(sandbox, request, None)?;
            let plan = export.preview()?;
            let mut changes: Vec<_> = ChangedPath::all(&plan.tree).collect();
            // The contract has no kind for a path that is the image's again.
            changes
                .iter_mut()
                .filter(|change| change.kind == Change::Reverted)
                .for_each(|change| change.kind = Change::Modified);
            Ok(ExportResult {
                changes: Some(changes),
                ..export.result(&plan)
            })
        })
        .await
    }

    /// Returns once all is checked that can be without stopping the workload.
    pub async fn export(
        self: &Arc<Self>,
        request: Export,
        destination: Destination,
    ) -> Result<Job<ExportResult>> {
        let (sandbox, busy) = (self.clone(), self.claim()?);
        let (export, destination) = blocking(move || {
            destination.check(None)?;
            let mut export = Prepared::new(sandbox, request, Some(&destination.location()))?;
            let has_workload = !export.request.live && !export.sandbox.workload_pids().is_empty();
            if has_workload
                && destination.is_limited()
                && export.request.compression == Compression::None
            {
                destination.check(Some(export.preview()?.size()))?;
            }
            Ok((export, destination))
        })
        .await?;
        let progress = self.start_counting();
        self.update(|record| record.status.export = Some(ExportProgress::default()));
        let sandbox = self.clone();
        Ok(Job(tokio::spawn(async move {
            let _awake = Awake::hold();
            let was_active = sandbox.gate.status().state == QuiesceState::Active;
            let outcome = metrics::timed("export", export.run(destination, progress.clone())).await;
            metrics::EXPORTED_BYTES.inc_by(outcome.as_ref().map_or(0, |result| result.size));
            let thawed = outcome.is_err()
                && was_active
                && sandbox
                    .thaw()
                    .inspect_err(|error| tracing::error!("{error}"))
                    .is_ok();
            sandbox.conclude(busy, |record| {
                let export = record.status.export.get_or_insert_default();
                export.finish(outcome.as_ref().err().map(ToString::to_string));
                export.sent = progress.done.get();
                export.size = outcome.as_ref().map_or(export.size, |result| result.size);
                if thawed {
                    record.status.activate();
                }
            });
            outcome
        })))
    }

    fn workload_pids(&self) -> Vec<i32> {
        self.host.as_ref().map_or_else(
            || self.processes.workload_pids(),
            |host| host.workload_pids(),
        )
    }

    fn capture_file(&self, size: u64) -> anyhow::Result<File> {
        if let Some(dir) = &self.options.capture_dir {
            return tempfile::tempfile_in(dir)
                .with_context(|| format!("cannot create a file in {}", dir.display()));
        }
        // `run` has no such flag.
        let advice = match self.host {
            Some(_) => "",
            None => ", or serve with --capture-dir",
        };
        ensure!(
            size < crate::memory::available()? / 2,
            "the checkpoint takes {size} bytes, over half of the free memory: give it a parent, or export without `live`{advice}"
        );
        Ok(
            rustix::fs::memfd_create("sandkeep-checkpoint", rustix::fs::MemfdFlags::CLOEXEC)?
                .into(),
        )
    }
}

impl Prepared {
    fn new(sandbox: Arc<Sandbox>, request: Export, destination: Option<&Location>) -> Result<Self> {
        if sandbox.gate.status().state == QuiesceState::Restoring {
            return Err(Error::Conflict(
                "the sandbox is frozen for a restore; see /archive/status",
            ));
        }
        let started = Instant::now();
        let excludes = super::daemon_excludes(&request.excludes)?;
        let layers = Arc::new(sandbox.layers(request.image.as_deref())?);
        let mut export = Self {
            sandbox,
            request,
            layers,
            excludes,
            parent: None,
            started,
        };
        if !export.request.parents.is_empty() {
            let parent = Baseline::open(
                &export.request.parents,
                &mut lock(&export.sandbox.baseline),
                &Arc::default(),
            )?;
            let parent = export.parent.insert(parent);
            parent.check(&export.layers, destination)?;
            parent.prepare(&export.layers, &export.excludes)?;
        }
        Ok(export)
    }

    fn extras(&self) -> Extras {
        let mut workload = self.sandbox.workload();
        workload.processes.take_if(|_| !self.request.save_processes);
        workload.into()
    }

    fn preview(&mut self) -> Result<Plan> {
        Ok(Plan::preview(
            self.layers.clone(),
            &self.excludes,
            self.extras(),
            self.parent.as_mut(),
        )?)
    }

    fn scan(&mut self) -> Result<Arc<Plan>> {
        let plan = Plan::scan(
            self.layers.clone(),
            &self.excludes,
            self.extras(),
            self.parent.as_mut(),
        )?;
        self.sandbox
            .update(|record| record.status.export.get_or_insert_default().size = plan.size());
        Ok(Arc::new(plan))
    }

    async fn run(
        mut self,
        destination: Destination,
        progress: Arc<Progress>,
    ) -> Result<ExportResult> {
        let sandbox = self.sandbox.clone();
        let is_live = self.request.live && sandbox.gate.status().state == QuiesceState::Active;
        let stilled = match is_live {
            true => sandbox
                .drives
                .flush()
                .await
                .context("cannot flush the drives")
                .map_err(Error::from),
            false => metrics::timed("freeze", sandbox.freeze(self.request.stop_timeout)).await,
        };
        if is_live {
            sandbox.gate.set_paused(true);
            drop(tokio::time::timeout(WRITES_UNDER_WAY, sandbox.gate.drained()).await);
        }
        blocking(move || {
            let compression = self.request.compression;
            let made = stilled.and_then(|()| match is_live {
                true => self
                    .capture()
                    .map(|(plan, capture)| (plan, capture.into_payload(compression, progress))),
                false => self
                    .scan()
                    .map(|plan| (plan.clone(), Payload::new(plan, compression, progress))),
            });
            sandbox.gate.set_paused(false);
            let (plan, payload) = made.inspect_err(|_| destination.abandon())?;
            let size = destination.send(&payload)?;
            let id = payload.id().map(String::from);
            if let Some((parent, id)) = self.parent.take().zip(id.clone()) {
                self.parent = parent
                    .advance(&plan, id, destination.location().to_string())
                    .ok();
            }
            let status = sandbox.gate.status();
            let pause_ms = status.export.and_then(|export| export.pause_ms);
            Ok(ExportResult {
                size,
                uploaded: true,
                id,
                pause_ms,
                stopped_processes: status.stopped_processes,
                ..self.result(&plan)
            })
        })
        .await
    }

    fn capture(&mut self) -> Result<(Arc<Plan>, Capture)> {
        let sandbox = self.sandbox.clone();
        let mut attempts = 0;
        loop {
            let (captured, pause) = pause::paused(
                || sandbox.workload_pids(),
                || {
                    let plan = self.scan()?;
                    let capture = Capture::take(&plan, sandbox.capture_file(plan.size())?)?;
                    Ok((plan, capture))
                },
            );
            sandbox.update(|record| {
                *record
                    .status
                    .export
                    .get_or_insert_default()
                    .pause_ms
                    .get_or_insert(0.0) += pause.as_secs_f64() * 1e3
            });
            metrics::operation("pause", captured.is_ok(), pause);
            attempts += 1;
            if attempts == CAPTURE_ATTEMPTS
                || !matches!(captured, Err(Error::Archive(archive::Error::Changed(_))))
            {
                return captured;
            }
        }
    }

    fn result(&self, plan: &Plan) -> ExportResult {
        ExportResult {
            manifest: plan.manifest.clone(),
            size: plan.size(),
            uploaded: false,
            duration: super::elapsed(self.started),
            stopped_processes: Vec::new(),
            changes: None,
            id: None,
            pause_ms: None,
        }
    }
}

impl Drop for Prepared {
    /// What the parent has learned serves the next increment, whether or not this one was stored.
    fn drop(&mut self) {
        if let Some(parent) = self.parent.take() {
            *lock(&self.sandbox.baseline) = Some(parent);
        }
    }
}

//! `sandkeep export`, and the same for `run --save`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use archive::export::{Baseline, Extras, Payload};
use archive::{Destination, Excludes, Layers, Location, Manifest, Plan};
use indicatif::HumanBytes;
use serde::Serialize;

use super::diff::Root;
use super::meter::{OnSignal, metered};
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    root: Root,
    archive: OsString,
    #[command(flatten)]
    saving: Saving,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

// How to save. clap would show a doc comment as the description of the command.
#[derive(clap::Args)]
pub struct Saving {
    /// Save only what differs from this earlier archive. If it is an increment itself, its own
    /// parents are looked for beside it, or can be named before it
    #[arg(long, value_name = "ARCHIVE")]
    parent: Vec<OsString>,
    /// A header that the presigned URL was signed for
    #[arg(long, value_name = "NAME: VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    text.split_once(':')
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .ok_or("expected NAME: VALUE")
}

/// A destination that has been checked as far as it can be.
pub struct Saver {
    pub destination: Destination,
    pub parent: Option<Baseline>,
}

#[derive(Serialize)]
pub struct Saved {
    archive: String,
    id: Option<String>,
    size: u64,
    manifest: Manifest,
}

impl Saving {
    pub fn is_given(&self) -> bool {
        !self.parent.is_empty() || !self.header.is_empty()
    }

    pub fn prepare(&self, archive: &OsStr) -> anyhow::Result<Saver> {
        let destination = Destination::Whole(
            Location::parse(archive)?,
            self.header.iter().cloned().collect(),
        );
        destination.check(None)?;
        let parents = Location::parse_all(&self.parent)?;
        let parent = (!parents.is_empty())
            .then(|| Baseline::open(&parents, &mut None, &Arc::default()))
            .transpose()?;
        Ok(Saver {
            destination,
            parent,
        })
    }
}

impl Saver {
    pub fn check(&self, layers: &Layers) -> archive::Result<()> {
        self.parent
            .iter()
            .try_for_each(|parent| parent.check(layers, Some(&self.destination.location())))
    }

    pub fn save(
        &mut self,
        layers: Arc<Layers>,
        excludes: &Excludes,
        extras: Extras,
        signals: &Signals,
    ) -> anyhow::Result<Saved> {
        metered("Saving", signals, OnSignal::CleanUp, |progress| {
            let plan = Arc::new(Plan::scan(layers, excludes, extras, self.parent.as_mut())?);
            let location = self.destination.location();
            let payload = Payload::new(plan.clone(), location.compression(), progress);
            let size = self.destination.send(&payload)?;
            Ok(Saved {
                archive: location.to_string(),
                id: payload.id().map(Into::into),
                size,
                manifest: plan.manifest.clone(),
            })
        })
    }
}

impl std::fmt::Display for Saved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "saved {} ({}): {}",
            self.archive,
            HumanBytes(self.size),
            super::inspect::counts(&self.manifest)
        )
    }
}

impl Export {
    pub fn run(self) -> anyhow::Result<()> {
        let (layers, mut excludes) = self.root.open()?;
        let mut saver = self.saving.prepare(&self.archive)?;
        saver.check(&layers)?;
        let location = saver.destination.location();
        // An archive that is kept in the root would otherwise hold the one before it.
        if let Location::File(path) = &location
            && let Ok((path, root)) = path
                .canonicalize()
                .and_then(|path| Ok((path, self.root.path.canonicalize()?)))
            && let Ok(within) = path.strip_prefix(root)
        {
            excludes.add(within.as_os_str().as_bytes())?;
        }
        let saved = saver.save(
            Arc::new(layers),
            &excludes,
            Extras::default(),
            &Signals::catch()?,
        )?;
        match location {
            Location::Pipe if self.json => super::print_json(std::io::stderr(), &saved)?,
            _ if self.json => super::print_json(super::stdout(), &saved)?,
            _ => eprintln!("{saved}"),
        }
        Ok(())
    }
}

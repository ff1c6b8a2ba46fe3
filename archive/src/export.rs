//! Lays out an archive from metadata alone. Its size is then exact, and any block of it can be
//! made on its own, any number of times.

mod baseline;
mod capture;
mod content;
mod ledger;
mod mapped;
mod members;
mod output;
mod payload;

use std::sync::Arc;

pub use baseline::Baseline;
pub use capture::Capture;
use jiff::Timestamp;
pub use payload::{Compression, Payload};

use crate::diff::{self, Diff};
use crate::format::header;
use crate::format::manifest::{self, Extension, Manifest};
use crate::format::{self, index};
use crate::tree::{Change, Entry, Paths, Tree};
use crate::{Error, Excludes, Layers, Result};
use ledger::Ledger;

/// What an archive holds besides files.
#[derive(Clone, Default)]
pub struct Extras {
    pub processes: Option<Vec<u8>>,
    pub drives: Vec<serde_json::Value>,
}

pub struct Plan {
    pub manifest: Manifest,
    pub tree: Tree,
    layers: Arc<Layers>,
    /// The members before the entries.
    head: Vec<u8>,
    body_len: u64,
    size: u64,
    started: Timestamp,
    hashes: Ledger<content::Hashes>,
    mapped: mapped::Mapped,
}

impl Plan {
    /// Scans a root that should be at rest. From here on, a change to it fails the export.
    /// With a `parent`, the archive is an increment.
    pub fn scan(
        layers: Arc<Layers>,
        excludes: &Excludes,
        extras: Extras,
        parent: Option<&mut Baseline>,
    ) -> Result<Self> {
        let started = Timestamp::now();
        let earlier = parent.as_deref().map(|parent| &parent.tree);
        let diff = diff::at_rest(&layers, excludes, earlier)?;
        let mut plan = Self::lay_out(layers, diff, started, excludes, extras, parent)?;
        plan.mapped = mapped::Mapped::note(&plan)?;
        Ok(plan)
    }

    /// What an export would hold, of a root that may be in use.
    pub fn preview(
        layers: Arc<Layers>,
        excludes: &Excludes,
        extras: Extras,
        parent: Option<&mut Baseline>,
    ) -> Result<Self> {
        let started = Timestamp::now();
        let diff = diff::diff(&layers, excludes)?;
        Self::lay_out(layers, diff, started, excludes, extras, parent)
    }

    fn lay_out(
        layers: Arc<Layers>,
        diff: Diff,
        started: Timestamp,
        excludes: &Excludes,
        extras: Extras,
        mut parent: Option<&mut Baseline>,
    ) -> Result<Self> {
        let Diff {
            mut tree,
            skipped_sockets,
        } = diff;
        if let Some(parent) = &mut parent {
            tree = parent.subtract_from(tree, &layers, started)?;
        }
        let mut manifest = Manifest {
            version: if parent.is_some() {
                manifest::INCREMENT
            } else {
                manifest::COMPLETE
            },
            // Whole seconds, so that two plans of one tree have one size.
            created_at: format!("{:.0}", started),
            api_version: concat!("sandkeep ", env!("CARGO_PKG_VERSION")).into(),
            image_device: layers.image.name.clone(),
            root: "/".into(),
            excludes: excludes.to_strings(),
            added: tree.count(Change::Added),
            modified: tree.count(Change::Modified),
            deleted: Vec::new(),
            payload_bytes: tree.entries.iter().map(Entry::stored_len).sum(),
            processes: extras.processes.is_some(),
            sandkeep: Some(Extension {
                format: manifest::FORMAT,
                image: layers.image.id.clone(),
                skipped_sockets,
                drives: extras.drives,
                parent: parent.map(|parent| parent.newest.clone()),
                deleted_encoded: Vec::new(),
            }),
        };
        let mut paths = Paths::new(&tree);
        for (at, _) in tree
            .entries
            .iter()
            .enumerate()
            .filter(|(_, entry)| entry.change == Change::Deleted)
        {
            manifest.add_deletion(paths.of(at).to_vec());
        }

        let mut head = Vec::new();
        header::own_member(
            &mut head,
            format::MANIFEST,
            &serde_json::to_vec(&manifest).expect("plain data"),
        );
        if let Some(processes) = &extras.processes {
            header::own_member(&mut head, format::PROCESSES, processes);
        }
        let (table_len, position, largest) = members::place(&mut tree, head.len() as u64)?;
        let trailer_len = index::trailer_len(position, table_len);
        // No export may succeed that a restore would refuse.
        if largest > format::METADATA_LIMIT || trailer_len > index::TRAILER_LIMIT {
            let limits = "the manifest may take 256 MiB and the index 1 GiB";
            return Err(Error::Invalid(format!(
                "too many changes for one archive ({limits}): exclude some paths"
            )));
        }
        let hashes = Ledger::new(format::block_count(position));
        Ok(Self {
            manifest,
            tree,
            layers,
            head,
            body_len: position,
            size: position + trailer_len,
            started,
            hashes,
            mapped: Default::default(),
        })
    }

    /// The exact size of the uncompressed archive.
    pub fn size(&self) -> u64 {
        self.size
    }
}

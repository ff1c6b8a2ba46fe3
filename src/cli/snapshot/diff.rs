//! `sandkeep diff`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use archive::printable;
use archive::tree::Change;
use archive::{Excludes, Layers};
use serde::Serialize;

use crate::sandbox::{self, ChangedPath};

// What to compare. clap would show a doc comment as the description of the command.
#[derive(clap::Args)]
pub struct Root {
    /// Where the overlay is mounted, or any directory with --image
    #[arg(value_name = "ROOT")]
    pub path: PathBuf,
    /// An EROFS or squashfs file or device, or a directory [default: the overlay's own]
    #[arg(long, value_name = "IMG")]
    image: Option<PathBuf>,
    /// Leave out this path under the root, too
    #[arg(long, value_name = "PATH")]
    exclude: Vec<OsString>,
}

impl Root {
    pub fn open(&self) -> archive::Result<(Layers, Excludes)> {
        Ok((
            sandbox::find_layers(&self.path, self.image.as_deref())?,
            sandbox::excludes(&self.path, &self.exclude)?,
        ))
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Each line is A (added), M (modified) or D (deleted, with all that was under it), and a path."
)]
pub struct Diff {
    #[command(flatten)]
    root: Root,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    changes: Vec<ChangedPath>,
    skipped_sockets: u64,
}

pub fn letter(change: Change) -> char {
    match change {
        Change::Unchanged => ' ',
        Change::Added => 'A',
        Change::Modified => 'M',
        Change::Deleted => 'D',
        Change::Reverted => 'R',
    }
}

impl Diff {
    pub fn run(self) -> anyhow::Result<()> {
        let (layers, excludes) = self.root.open()?;
        let archive::diff::Diff {
            tree,
            skipped_sockets,
        } = archive::diff::diff(&layers, &excludes)?;
        let mut out = super::stdout();
        if self.json {
            return Ok(super::print_json(
                out,
                &Report {
                    changes: ChangedPath::all(&tree).collect(),
                    skipped_sockets,
                },
            )?);
        }
        for (path, entry) in tree.changes() {
            writeln!(out, "{} {}", letter(entry.change), printable(&path))?;
        }
        Ok(out.flush()?)
    }
}

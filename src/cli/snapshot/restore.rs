//! `sandkeep restore`.

use std::ffi::OsString;
use std::path::PathBuf;

use archive::Location;
use archive::restore::Target;

use super::meter::{OnSignal, metered};
use crate::sandbox;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Restore {
    /// A complete archive, then any increments, oldest first
    #[arg(value_name = "ARCHIVE", required = true)]
    archives: Vec<OsString>,
    /// Where the overlay is mounted, or a copy of the image
    root: PathBuf,
    /// Leave out this path under the root, too
    #[arg(long, value_name = "PATH")]
    exclude: Vec<OsString>,
    /// Restore onto another image than the archive was made on
    #[arg(long)]
    ignore_image: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Restore {
    pub fn run(self) -> anyhow::Result<()> {
        let target = Target::at(&self.root, sandbox::excludes(&self.root, &self.exclude)?)?;
        let restored = metered(
            "Restoring",
            &Signals::catch()?,
            OnSignal::Exit,
            |progress| {
                let restore =
                    archive::Restore::open(&Location::parse_all(&self.archives)?, progress)?;
                if restore.manifest().image().is_some() && !self.ignore_image {
                    let image = sandbox::find_layers(&self.root, None)
                        .ok()
                        .and_then(|layers| layers.image.id);
                    restore.manifest().check_image(image.as_deref())?;
                }
                Ok(restore.apply(&target)?)
            },
        )?;
        if self.json {
            return Ok(super::print_json(super::stdout(), &restored)?);
        }
        restored
            .skipped
            .iter()
            .for_each(|path| eprintln!("left {path} as it was: it is excluded, or a mount point"));
        eprintln!(
            "restored {} entries and {} deletions",
            restored.restored, restored.deleted
        );
        Ok(())
    }
}

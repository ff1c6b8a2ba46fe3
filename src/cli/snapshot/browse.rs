//! `sandkeep browse`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use archive::{Archive, Cache, Chain, Location};
use fusefs::MountOptions;
use fusefs::view::{Deletions, View};

use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Browse {
    /// Any one archive, or a whole chain, oldest first
    #[arg(value_name = "ARCHIVE", required = true)]
    archives: Vec<OsString>,
    /// Where to mount it; created if missing
    dir: PathBuf,
}

impl Browse {
    pub fn run(self) -> anyhow::Result<()> {
        let Chain { archives, tree } = match &Location::parse_all(&self.archives)?[..] {
            [only] => Archive::open(only, &Arc::default()).map(|(archive, tree)| Chain {
                archives: vec![archive],
                tree,
            })?,
            chain => Chain::open(chain, &Arc::default())?,
        };
        // A dead mount cannot be looked at, and is replaced below.
        if self.dir.try_exists().is_ok_and(|exists| !exists) {
            std::fs::create_dir_all(&self.dir)
                .with_context(|| format!("cannot create {}", self.dir.display()))?;
        }
        let signals = Signals::catch()?;
        let view = View::new(tree, Arc::new(Cache::bounded(archives)), Deletions::Hidden);
        let options = MountOptions {
            read_only: true,
            ..MountOptions::default()
        };
        let mounted = Arc::new(fusefs::mount(view, "archive", &self.dir, &options)?);
        eprintln!(
            "mounted on {}; unmount it, or press Ctrl-C, to stop",
            self.dir.display()
        );
        let watched = mounted.clone();
        std::thread::spawn(move || {
            while signals
                .next(None)
                .is_ok_and(|received| received.is_none_or(|received| !received.asks_to_end()))
            {
            }
            // Nothing is lost by leaving while a file is still open.
            std::process::exit(
                watched
                    .unmount()
                    .inspect_err(|error| eprintln!("sandkeep: {error}"))
                    .map_or(1, |()| 0),
            );
        });
        Ok(mounted.wait()?)
    }
}

//! Applies an archive to a root. The archive is untrusted: every write goes through `Target`,
//! which follows no symlink and enters no mount. A restore that failed can be run again.

mod indexed;
mod layer;
mod metadata;
mod streamed;
mod support;
mod target;

use std::sync::Arc;

pub use layer::prepare_layer;
use serde::Serialize;
pub use target::Target;

use crate::export::Baseline;
use crate::source::{Source, Stream};
use crate::{Chain, Location, Manifest, Progress, Result, chain};

/// Archives that are open, and of which nothing has been written yet.
pub struct Restore {
    input: Input,
    progress: Arc<Progress>,
}

enum Input {
    Indexed(Chain),
    Stream(Box<Stream>),
}

#[derive(Serialize)]
pub struct Restored {
    pub manifest: Manifest,
    pub restored: u64,
    pub deleted: u64,
    /// Paths that were left as they were, because they are excluded or something is mounted there.
    pub skipped: Vec<String>,
    #[serde(skip)]
    pub processes: Option<Vec<u8>>,
}

impl Restore {
    /// One archive, or a whole chain, oldest first.
    pub fn open(locations: &[Location], progress: Arc<Progress>) -> Result<Self> {
        let input = match locations {
            [only] => match Source::open(only, &progress)? {
                Source::Indexed(archive, tree) => {
                    Input::Indexed(Chain::of(vec![(*archive, tree)])?)
                }
                Source::Stream(stream) => {
                    chain::check_complete(&stream.manifest, only).map(|()| Input::Stream(stream))?
                }
            },
            _ => Input::Indexed(Chain::open(locations, &progress)?),
        };
        Ok(Self { input, progress })
    }

    pub fn manifest(&self) -> &Manifest {
        match &self.input {
            Input::Indexed(chain) => &chain.newest().manifest,
            Input::Stream(stream) => &stream.manifest,
        }
    }

    /// Whether it can go to [`Target::upper_layer`], which needs every ancestor's metadata.
    pub fn is_indexed(&self) -> bool {
        matches!(self.input, Input::Indexed(_))
    }

    /// What the next increment needs of a chain that has several archives.
    pub fn baseline(&self) -> Option<Baseline> {
        match &self.input {
            Input::Indexed(chain) if chain.archives.len() > 1 => Some(chain.into()),
            _ => None,
        }
    }

    /// Refuses an archive that `target` cannot hold. Of a stream, that shows only as it is written.
    pub fn check(&self, target: &Target) -> Result<()> {
        match &self.input {
            Input::Indexed(chain) => support::check(&chain.tree, target, target.is_upper_layer),
            Input::Stream(_) => Ok(()),
        }
    }

    pub fn apply(self, target: &Target) -> Result<Restored> {
        self.check(target)?;
        let progress = &self.progress;
        let (manifest, processes) = match self.input {
            Input::Indexed(mut chain) => {
                indexed::admit(&mut chain.tree, target);
                progress.total.add(chain.size());
                // Of a longer chain, the blocks that later archives have replaced are passed over.
                indexed::apply(
                    &chain.archives,
                    &chain.tree,
                    target,
                    progress,
                    chain.archives.len() == 1,
                )?;
                (
                    chain.newest().manifest.clone(),
                    chain.newest().processes.clone(),
                )
            }
            Input::Stream(mut stream) => {
                streamed::apply(&mut stream, target, progress)?;
                (stream.manifest, stream.processes)
            }
        };
        let (restored, deleted) = (progress.restored.get(), progress.deleted.get());
        Ok(Restored {
            manifest,
            processes,
            restored,
            deleted,
            skipped: target.take_skipped(),
        })
    }
}

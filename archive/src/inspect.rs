//! Describes an archive without restoring it.

use std::sync::Arc;

use serde::Serialize;

use crate::source::Source;
use crate::tree::{Change, Entry, Paths};
use crate::{Location, Manifest, Progress, Result, workers};

#[derive(Serialize)]
pub struct Inspection {
    pub manifest: Manifest,
    /// Upstream's archives have none, and a stream's is known only at its end.
    pub id: Option<String>,
    /// Zero for a pipe that was not read to its end.
    pub size: u64,
    /// Whether every byte was read and checked.
    pub verified: bool,
}

/// Called with a path, the path that it is a hard link of, and its entry.
pub type Lister<'a> = &'a mut dyn FnMut(&[u8], Option<&[u8]>, &Entry);

/// Reads no more than `verify` and `list` call for.
pub fn inspect(
    location: &Location,
    verify: bool,
    mut list: Option<Lister>,
    progress: &Arc<Progress>,
) -> Result<Inspection> {
    match Source::open(location, progress)? {
        Source::Indexed(archive, tree) => {
            if verify {
                progress.total.add(archive.size());
                workers::run(archive.threads(), || {
                    archive.for_each_block(progress, |_| true, || (), |(), _, _| Ok(()))
                })?;
            }
            let mut paths = Paths::new(&tree);
            for (at, entry) in tree.entries.iter().enumerate().skip(1) {
                let Some(list) = &mut list else { break };
                let first_name = entry.rare().link_to.map(|first| tree.path(first as usize));
                list(paths.of(at), first_name.as_deref(), entry);
            }
            Ok(Inspection {
                size: archive.size(),
                id: Some(archive.id().into()),
                manifest: archive.manifest,
                verified: verify,
            })
        }
        Source::Stream(mut stream) => {
            let verified = verify || list.is_some();
            let mut ignore = |_: &[u8], _: Option<&[u8]>, _: &Entry| {};
            let list = list.unwrap_or(&mut ignore);
            for path in stream.manifest.deletions() {
                list(
                    &path,
                    None,
                    &Entry {
                        change: Change::Deleted,
                        ..Entry::default()
                    },
                );
            }
            while verified && let Some(member) = stream.next()? {
                if !member.path.is_empty() {
                    list(&member.path, member.first_name.as_deref(), &member.entry);
                }
            }
            let size = if verified {
                progress.done.get()
            } else {
                progress.total.get()
            };
            Ok(Inspection {
                manifest: stream.manifest,
                id: stream.id,
                size,
                verified,
            })
        }
    }
}

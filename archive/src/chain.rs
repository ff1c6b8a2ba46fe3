//! A complete archive and the increments on top of it, as one tree.

use std::sync::Arc;

use crate::{Archive, Error, Location, Manifest, Progress, Result, Tree};

/// Restoring opens them all at once.
pub(crate) const LONGEST: usize = 500;

pub struct Chain {
    /// Oldest first, and never empty.
    pub archives: Vec<Archive>,
    pub tree: Tree,
}

impl Chain {
    /// `locations` are oldest first, and must be all of the chain.
    pub fn open(locations: &[Location], progress: &Arc<Progress>) -> Result<Self> {
        Self::of(open_all(locations, progress)?)
    }

    pub(crate) fn of(links: Vec<(Archive, Tree)>) -> Result<Self> {
        check_order(&links)?;
        let (archives, mut trees): (Vec<_>, Vec<_>) = links.into_iter().unzip();
        for (number, tree) in (0..).zip(&mut trees) {
            tree.entries
                .iter_mut()
                .for_each(|entry| entry.archive = number);
        }
        let mut trees = trees.into_iter();
        let base = trees
            .next()
            .ok_or_else(|| Error::Invalid("no archive was named".into()))?;
        Ok(Self {
            tree: Tree::join(trees.collect())?
                .into_iter()
                .try_fold(base, Tree::merge)?,
            archives,
        })
    }

    /// Its manifest and its processes stand for the whole chain.
    pub fn newest(&self) -> &Archive {
        &self.archives[self.archives.len() - 1]
    }

    /// The bytes stored, in all of the archives.
    pub fn size(&self) -> u64 {
        self.archives.iter().map(Archive::size).sum()
    }
}

pub(crate) fn too_long() -> Error {
    Error::Invalid(format!(
        "a chain may have {LONGEST} archives: start a new one with a complete export"
    ))
}

/// Each takes a few round trips, so several are opened at once.
pub(crate) fn open_all(
    locations: &[Location],
    progress: &Arc<Progress>,
) -> Result<Vec<(Archive, Tree)>> {
    if locations.len() > LONGEST {
        return Err(too_long());
    }
    let mut links = Vec::new();
    for batch in locations.chunks(8) {
        let opened: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = batch
                .iter()
                .map(|location| scope.spawn(|| Archive::open(location, progress)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no panic"))
                .collect()
        });
        links.extend(opened.into_iter().collect::<Result<Vec<_>>>()?);
    }
    Ok(links)
}

/// The error for an increment whose parent was not given.
pub(crate) fn check_complete(manifest: &Manifest, location: &Location) -> Result<()> {
    manifest.parent().map_or(Ok(()), |parent| {
        Err(Error::Invalid(format!(
            "the chain is incomplete: {location} is an increment of archive {} ({}); name every archive, oldest first",
            parent.id.escape_debug(),
            parent.location.escape_debug()
        )))
    })
}

fn check_order(links: &[(Archive, Tree)]) -> Result<()> {
    let mut previous = None;
    for (archive, _) in links {
        let parent = archive.manifest.parent().map(|parent| &*parent.id);
        if parent != previous {
            if links.iter().all(|(other, _)| Some(other.id()) != parent) {
                check_complete(&archive.manifest, &archive.location)?;
            }
            let location = &archive.location;
            return Err(Error::Invalid(format!(
                "the chain is out of order at {location}: name the complete archive first, then each increment in turn"
            )));
        }
        previous = Some(archive.id());
    }
    Ok(())
}

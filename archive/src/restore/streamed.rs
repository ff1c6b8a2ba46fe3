//! Restores members in the order in which they arrive. One thread makes every name, so that order
//! holds; a second fills the small files, which takes nearly as long.

use std::collections::BTreeMap;
use std::sync::mpsc::{SyncSender, sync_channel};

use super::metadata::Prior;
use super::target::{Directory, NewFile, Target};
use crate::error::Context;
use crate::format::reader::Member;
use crate::path::{normalize, split};
use crate::source::Stream;
use crate::tree::Entry;
use crate::{Error, Progress, Result, workers};

/// Three batches can be under way, each file with its bytes and an open descriptor.
const BATCH: usize = 48;
const SMALL: u64 = 128 << 10;

struct Unfilled {
    new: NewFile,
    path: Vec<u8>,
    entry: Entry,
    data: Vec<u8>,
}

pub(super) fn apply(stream: &mut Stream, target: &Target, progress: &Progress) -> Result<()> {
    let fill = |Unfilled {
                    new,
                    path,
                    entry,
                    data,
                }| {
        new.write(&entry, entry.offset, &data)
            .doing_at("write", &path)?;
        target.finish_file(&new, &entry).doing_at("restore", &path)
    };
    workers::run(1, || {
        let (batches, unfilled) = sync_channel::<Vec<Unfilled>>(1);
        let directories = std::thread::scope(|scope| {
            let filler = scope.spawn(|| unfilled.into_iter().flatten().try_for_each(fill));
            let made = make_names(stream, target, progress, batches);
            filler.join().expect("no panic").and(made)
        })?;
        directories
            .iter()
            .try_for_each(|(path, entry)| target.finish_directory(path, entry, Prior::Unknown))
    })
}

/// Returns the directories, whose metadata is yet to be set.
fn make_names(
    stream: &mut Stream,
    target: &Target,
    progress: &Progress,
    batches: SyncSender<Vec<Unfilled>>,
) -> Result<Vec<(Vec<u8>, Entry)>> {
    let mut blocked = delete(stream, target, progress)?;
    let (mut directories, mut batch) = (Vec::new(), Vec::new());
    // The filler leaves only with an error, which is then the one to report.
    let hand_over = |batch| batches.send(batch).or(Err(Error::Cancelled));
    let mut parent: Option<Directory> = None;
    while let Some(Member {
        path,
        first_name,
        entry,
    }) = stream.next()?
    {
        if path.is_empty() && !entry.is_dir() {
            return Err(Error::refuse(&path, "would replace the root"));
        }
        if path.is_empty() {
            directories.push((path, entry));
            continue;
        }
        if !target.admits(&path) {
            continue;
        }
        blocked.remove(&path);
        let (parent_path, name) = split(&path);
        let directory = match parent.take() {
            Some(directory) if directory.path == parent_path => directory,
            _ => enter_or_make(target, parent_path)?,
        };
        let directory = parent.insert(directory);
        if let Some(first_name) = first_name {
            directory.link(name, &first_name)?;
        } else if entry.is_dir() {
            directory.make_directory(name, 0o700)?;
            directories.push((path, entry));
        } else if entry.stored_len() == 0 {
            directory.make_node(name, &entry)?;
        } else if entry.stored_len() <= SMALL {
            batch.push(Unfilled {
                new: directory.create_file(name, &entry)?,
                data: stream.tar.content()?,
                path,
                entry,
            });
        } else {
            let new = directory.create_file(name, &entry)?;
            stream
                .tar
                .data(|start, piece| new.write(&entry, start, piece).doing_at("write", &path))?;
            target
                .finish_file(&new, &entry)
                .doing_at("restore", &path)?;
        }
        if batch.len() == BATCH {
            hand_over(std::mem::take(&mut batch))?;
        }
        progress.restored.add(1);
    }
    hand_over(batch)?;
    blocked
        .pop_first()
        .map_or(Ok(directories), |(_, refusal)| Err(refusal))
}

/// Applies the manifest's deletions. Returns the symlinks that stood in the way of some: that is
/// in order only where the archive itself brings that name, as on a second attempt.
fn delete(
    stream: &Stream,
    target: &Target,
    progress: &Progress,
) -> Result<BTreeMap<Vec<u8>, Error>> {
    let confine = |path: Vec<u8>| {
        normalize(&path)
            .filter(|path| !path.is_empty())
            .ok_or_else(|| Error::refuse(&path, "points outside the root"))
    };
    let paths: Vec<_> = stream
        .manifest
        .deletions()
        .map(confine)
        .collect::<Result<_>>()?;
    let mut blocked = BTreeMap::new();
    for path in paths.iter().filter(|path| target.admits(path)) {
        let (parent, name) = split(path);
        match target.enter(parent) {
            Ok(directory) => directory.delete(name)?,
            Err(refusal @ Error::Unsafe { .. }) => {
                blocked.extend(
                    prefixes(parent)
                        .find(|prefix| target.enter(prefix).is_err())
                        .map(|link| (link.to_vec(), refusal)),
                );
            }
            Err(error) if error.is_vanished() => {}
            Err(error) => return Err(error),
        }
        progress.deleted.add(1);
    }
    Ok(blocked)
}

/// `a`, `a/b` and `a/b/c`, for the last.
fn prefixes(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (1..=path.len())
        .filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'))
        .map(|end| &path[..end])
}

/// Other tools' archives may leave a parent out.
fn enter_or_make<'a>(target: &'a Target, path: &[u8]) -> Result<Directory<'a>> {
    match target.enter(path) {
        Err(error) if error.is_vanished() => {
            prefixes(path).try_fold(target.enter(b"")?, |parent, prefix| {
                match target.enter(prefix) {
                    Err(Error::Io { cause, .. })
                        if cause.kind() == std::io::ErrorKind::NotFound =>
                    {
                        parent.make_directory(split(prefix).1, 0o755)?;
                        target.enter(prefix)
                    }
                    other => other,
                }
            })
        }
        other => other,
    }
}

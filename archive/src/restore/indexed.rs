//! Restores from an index, on many threads: first the names that need no data, then the blocks in
//! any order, then hard links, and last the directories' own metadata.

use std::collections::{HashMap, hash_map};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use rayon::prelude::*;

use super::metadata::Prior;
use super::target::{Directory, NewFile, Target};
use crate::error::Context;
use crate::path::printable;
use crate::tree::{Change, Entry, Paths, Tree};
use crate::{Archive, Progress, Result, workers};

/// Drops the entries that the target excludes.
pub(super) fn admit(tree: &mut Tree, target: &Target) {
    let mut paths = Paths::new(tree);
    let mut admitted = vec![true; tree.entries.len()];
    let mut in_doubt = vec![false; tree.entries.len()];
    in_doubt[0] = true;
    for (at, entry) in tree.entries.iter().enumerate().skip(1) {
        if in_doubt[entry.parent as usize] {
            let path = paths.of(at);
            (admitted[at], in_doubt[at]) = (target.admits(path), target.excludes.touches(path));
        }
    }
    if admitted.contains(&false) {
        relink(tree, &admitted);
        tree.retain(admitted);
    }
}

/// Where a file's first name is not `admitted`, the next one that is takes over its data.
fn relink(tree: &mut Tree, admitted: &[bool]) {
    let mut heirs = HashMap::new();
    for at in (0..admitted.len()).filter(|&at| admitted[at]) {
        let first = tree.entries[at].rare().link_to;
        let Some(first) = first.filter(|&first| !admitted[first as usize]) else {
            continue;
        };
        let heir = *heirs.entry(first).or_insert(at);
        let (file, link) = (tree.entries[first as usize].clone(), &mut tree.entries[at]);
        if heir == at {
            *link = Entry {
                parent: link.parent,
                name: std::mem::take(&mut link.name),
                change: link.change,
                ..file
            };
        } else {
            link.rare.get_or_insert_default().link_to = Some(heir as u32);
        }
    }
}

/// `archives` hold the data of `tree`, oldest first. With `read_all`, the blocks that hold none of
/// it are read and checked too.
pub(super) fn apply(
    archives: &[Archive],
    tree: &Tree,
    target: &Target,
    progress: &Progress,
    read_all: bool,
) -> Result<()> {
    let job = Job {
        tree,
        target,
        progress,
        priors: vec![OnceLock::new(); tree.entries.len()],
        unfinished: Mutex::default(),
        naming: RwLock::default(),
    };
    let threads = archives.iter().map(Archive::threads).max().unwrap_or(1);
    let write_all = || {
        let mut archives = archives.iter().enumerate();
        archives.try_for_each(|(number, archive)| job.write_data(archive, number, read_all))
    };
    workers::run(workers::cores(), || {
        std::thread::scope(|scope| {
            let naming = job.naming.write().expect("no panic");
            let writing = scope.spawn(|| workers::run(threads, write_all));
            let named = job.make_names();
            // Or the error would wait for the blocks that are on their way.
            if named.is_err() {
                progress.cancel();
            }
            drop(naming);
            named.and(writing.join().expect("no panic"))
        })?;
        let links = job.select(|entry| entry.rare().link_to.is_some());
        job.in_parents(&links, |parent, _, entry| {
            parent.link(
                &entry.name,
                &tree.path(entry.rare().link_to.unwrap_or(0) as usize),
            )
        })?;
        // Deepest first. Copying a directory up makes an overlay save its parent's time and put it
        // back, which could undo a time that another thread was setting.
        let finish =
            |&at: &usize| target.finish_directory(&tree.path(at), &tree.entries[at], job.prior(at));
        job.by_depth(Entry::is_dir)
            .iter()
            .rev()
            .try_for_each(|level| level.par_iter().try_for_each(finish))?;
        finish(&0)
    })
}

struct Job<'a> {
    tree: &'a Tree,
    target: &'a Target,
    progress: &'a Progress,
    /// Of each directory that has been made.
    priors: Vec<OnceLock<Prior>>,
    /// Files that span blocks, each with the bytes that it still lacks.
    unfinished: Mutex<HashMap<usize, (Arc<NewFile>, u64)>>,
    /// Held while the directories are made. The first blocks are on their way meanwhile.
    naming: RwLock<()>,
}

/// The directory that a thread used last.
type Cursor<'a> = Option<(u32, Directory<'a>)>;

impl<'a> Job<'a> {
    fn select(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<usize> {
        (0..self.tree.entries.len())
            .filter(|&at| wanted(&self.tree.entries[at]))
            .collect()
    }

    fn prior(&self, directory: usize) -> Prior {
        *self.priors[directory].get().unwrap_or(&Prior::Unknown)
    }

    fn parent<'c>(&self, cursor: &'c mut Cursor<'a>, entry: &Entry) -> Result<&'c Directory<'a>> {
        let parent = entry.parent as usize;
        let directory = match cursor.take() {
            Some((at, directory)) if at == entry.parent => directory,
            _ => self
                .target
                .enter_knowing(&self.tree.path(parent), self.prior(parent))?,
        };
        Ok(&cursor.insert((entry.parent, directory)).1)
    }

    fn in_parents(
        &self,
        entries: &[usize],
        act: impl Fn(&Directory, usize, &Entry) -> Result<()> + Sync,
    ) -> Result<()> {
        entries
            .par_iter()
            .with_min_len(16)
            .with_max_len(256)
            .try_for_each_init(Cursor::default, |cursor, &at| {
                let entry = &self.tree.entries[at];
                self.progress.check()?;
                act(self.parent(cursor, entry)?, at, entry)?;
                match entry.change {
                    Change::Deleted => self.progress.deleted.add(1),
                    Change::Added | Change::Modified => self.progress.restored.add(1),
                    Change::Unchanged | Change::Reverted => {}
                }
                Ok(())
            })
    }

    /// The `wanted` entries below the root, a list for each depth.
    fn by_depth(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Vec<usize>> {
        let mut depths = vec![0; self.tree.entries.len()];
        let mut levels: Vec<Vec<usize>> = Vec::new();
        for (at, entry) in self.tree.entries.iter().enumerate().skip(1) {
            let depth = depths[entry.parent as usize];
            depths[at] = depth + 1;
            if wanted(entry) {
                levels.resize_with(levels.len().max(depth + 1), Vec::new);
                levels[depth].push(at);
            }
        }
        levels
    }

    /// One depth at a time, so that each entry's parent exists.
    fn make_names(&self) -> Result<()> {
        let levels =
            self.by_depth(|entry| entry.stored_len() == 0 && entry.rare().link_to.is_none());
        levels.iter().try_for_each(|level| {
            self.in_parents(level, |parent, at, entry| match entry.change {
                Change::Reverted => Ok(()),
                Change::Deleted => parent.delete(&entry.name),
                _ if entry.is_dir() => parent
                    .make_directory(&entry.name, 0o700)
                    .map(|prior| _ = self.priors[at].set(prior)),
                _ => parent.make_node(&entry.name, entry),
            })
        })
    }

    fn write_data(&self, archive: &Archive, number: usize, read_all: bool) -> Result<()> {
        let entries = &self.tree.entries;
        let mut files =
            self.select(|entry| entry.stored_len() > 0 && usize::from(entry.archive) == number);
        files.sort_unstable_by_key(|&at| entries[at].offset);
        let within = |window: &Range<u64>| {
            let first = files.partition_point(|&at| entries[at].data_end() <= window.start);
            &files[first..files.partition_point(|&at| entries[at].offset < window.end)]
        };
        let wanted = |window| read_all || !within(&window).is_empty();
        archive.for_each_block(
            self.progress,
            wanted,
            Cursor::default,
            |cursor, window, block| {
                drop(self.naming.read().expect("no panic"));
                // Making them may have failed.
                self.progress.check()?;
                within(&window)
                    .iter()
                    .try_for_each(|&at| self.write_piece(cursor, at, window.clone(), block))
            },
        )
    }

    fn write_piece(
        &self,
        cursor: &mut Cursor<'a>,
        at: usize,
        window: Range<u64>,
        block: &[u8],
    ) -> Result<()> {
        let entry = &self.tree.entries[at];
        let path = || printable(&self.tree.path(at));
        let mut create = || self.parent(cursor, entry)?.create_file(&entry.name, entry);
        let piece_len = entry.data_end().min(window.end) - entry.offset.max(window.start);
        let write = |new: &NewFile| {
            new.write(entry, window.start, block)
                .doing_with("write", path)
        };
        let finish = |new: &NewFile| {
            self.progress.restored.add(1);
            self.target
                .finish_file(new, entry)
                .doing_with("restore", path)
        };
        if piece_len == entry.stored_len() {
            let new = create()?;
            return write(&new).and_then(|()| finish(&new));
        }
        let unfinished = || self.unfinished.lock().expect("no panic");
        let new = match unfinished().entry(at) {
            hash_map::Entry::Occupied(open) => Arc::clone(&open.get().0),
            hash_map::Entry::Vacant(slot) => {
                Arc::clone(&slot.insert((Arc::new(create()?), entry.stored_len())).0)
            }
        };
        write(&new)?;
        let mut unfinished = unfinished();
        unfinished
            .entry(at)
            .and_modify(|(_, lacking)| *lacking -= piece_len);
        if unfinished[&at].1 > 0 {
            return Ok(());
        }
        unfinished.remove(&at);
        drop(unfinished);
        finish(&new)
    }
}

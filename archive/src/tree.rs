//! The one model of changed entries, shared by the diff, the archive and the restore.
//!
//! Entry 0 is the root. Entries are in depth-first order with siblings sorted by name, so a parent
//! precedes its children. Each holds a name and not a path, so that memory is flat in depth.

mod align;
mod digest;
mod entry;

pub(crate) use align::{Pair, align, subtree_ends};
pub(crate) use digest::Digest;
pub(crate) use entry::Stamp;
pub use entry::{Change, Entry, Extent, Rare, Time, Xattrs};

use crate::path::{is_name, join};
use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub struct Tree {
    pub entries: Vec<Entry>,
}

impl Tree {
    /// The entry's path from the root, without a leading slash.
    pub fn path(&self, index: usize) -> Vec<u8> {
        let upward = |&at: &usize| (at != 0).then(|| self.entries[at].parent as usize);
        let lineage = std::iter::successors(Some(index), upward).filter(|&at| at != 0);
        let mut names: Vec<&[u8]> = lineage.map(|at| &*self.entries[at].name).collect();
        names.reverse();
        names.join(&b'/')
    }

    /// Every changed entry with its path. The root's path is `.`.
    pub fn changes(&self) -> impl Iterator<Item = (Vec<u8>, &Entry)> {
        let mut paths = Paths::new(self);
        let changed = self
            .entries
            .iter()
            .enumerate()
            .filter(|(_, e)| e.change != Change::Unchanged);
        changed.map(move |(at, entry)| (if at == 0 { b"." } else { paths.of(at) }.to_vec(), entry))
    }

    pub fn count(&self, change: Change) -> u64 {
        self.entries
            .iter()
            .filter(|entry| entry.change == change)
            .count() as u64
    }

    /// Drops the entries that are not `wanted` and have no wanted entry under them.
    pub(crate) fn retain(&mut self, mut wanted: Vec<bool>) {
        wanted[0] = true;
        for at in (1..self.entries.len()).rev() {
            wanted[self.entries[at].parent as usize] |= wanted[at];
        }
        let mut kept = 0;
        let number = |&wanted: &bool| {
            kept += u32::from(wanted);
            kept - 1
        };
        let numbers: Vec<u32> = wanted.iter().map(number).collect();
        let mut wanted = wanted.into_iter();
        self.entries.retain_mut(|entry| {
            entry.parent = numbers[entry.parent as usize];
            if let Some(first) = entry.rare.as_mut().and_then(|rare| rare.link_to.as_mut()) {
                *first = numbers[*first as usize];
            }
            wanted.next() == Some(true)
        });
    }

    /// Checks how the entries of an archive, each of them well formed, relate to one another.
    pub(crate) fn validate(&self) -> Result<()> {
        let broken = || Error::damaged("its index does not describe a tree");
        let root = self
            .entries
            .first()
            .filter(|root| root.is_dir() && root.parent == 0);
        root.filter(|root| root.rare().link_to.is_none())
            .ok_or_else(broken)?;
        // The directories above the current entry, each with its latest child's name.
        let mut open: Vec<(u32, &[u8])> = vec![(0, b"")];
        for (at, entry) in self.entries.iter().enumerate().skip(1) {
            while open.pop_if(|(dir, _)| *dir != entry.parent).is_some() {}
            let (_, previous) = open.last_mut().ok_or_else(broken)?;
            if !is_name(&entry.name) {
                return Err(Error::refuse(&entry.name, "is not a plain file name"));
            }
            let linked = entry.rare().link_to.is_none_or(|first| {
                self.entries[..at].get(first as usize).is_some_and(|first| {
                    first.exists()
                        && !first.is_dir()
                        && first.rare().link_to.is_none()
                        && first.mode == entry.mode
                })
            });
            if *std::mem::replace(previous, &entry.name) >= *entry.name || !linked {
                return Err(broken());
            }
            if entry.is_dir() {
                open.push((at as u32, b""));
            }
        }
        Ok(())
    }
}

/// Builds the paths of neighbouring entries without walking up from each.
pub(crate) struct Paths<'a> {
    tree: &'a Tree,
    parent: u32,
    prefix_len: usize,
    path: Vec<u8>,
}

impl<'a> Paths<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        Self {
            tree,
            parent: 0,
            prefix_len: 0,
            path: Vec::new(),
        }
    }

    pub fn of(&mut self, index: usize) -> &[u8] {
        let entry = &self.tree.entries[index];
        if entry.parent != self.parent {
            self.parent = entry.parent;
            self.path = join(&self.tree.path(entry.parent as usize), b"");
            self.prefix_len = self.path.len();
        }
        self.path.truncate(self.prefix_len);
        self.path.extend_from_slice(&entry.name);
        &self.path
    }
}

//! What an earlier walk found, which spares this one listings and questions about xattrs.
//!
//! Setting an xattr changes a file's stamp, and so does adding or removing a name a directory's.
//! Every name is still asked for its status.

use crate::tree::{Entry, Stamp, Tree, subtree_ends};

/// Its stamps are either blank, or too old for a later change to repeat them.
pub(crate) struct Earlier<'a> {
    tree: &'a Tree,
    ends: Vec<u32>,
}

/// The earlier entry at one path.
#[derive(Clone, Copy)]
pub(super) struct Known<'a> {
    earlier: &'a Earlier<'a>,
    at: u32,
}

impl<'a> Earlier<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        let ends = subtree_ends(tree);
        Self { tree, ends }
    }

    pub(super) fn root(&self) -> Known<'_> {
        Known {
            earlier: self,
            at: 0,
        }
    }
}

impl<'a> Known<'a> {
    fn entry(self) -> &'a Entry {
        &self.earlier.tree.entries[self.at as usize]
    }

    pub fn name(self) -> &'a [u8] {
        &self.entry().name
    }

    /// Sorted by name.
    pub fn children(self) -> impl Iterator<Item = Self> {
        let end_of = move |at: u32| self.earlier.ends[at as usize];
        let within = move |at| (at < end_of(self.at)).then_some(Self { at, ..self });
        std::iter::successors(within(self.at + 1), move |child| within(end_of(child.at)))
    }

    pub fn lacks_xattrs(self, stamp: Stamp) -> bool {
        self.entry().stamp == stamp && self.entry().rare().xattrs.is_empty()
    }

    /// Whether `children` are what a listing would give.
    pub fn has_all_names(self, stamp: Stamp) -> bool {
        self.entry().stamp == stamp && self.entry().has_all_names
    }
}

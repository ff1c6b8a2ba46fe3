//! Two trees side by side: what tells an increment from its parent, and what joins them again.

use std::cmp::Ordering;
use std::ops::Range;

use super::{Change, Tree};
use crate::{Error, Result};

/// One path, with its entry in each tree that has it.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    /// The pair of the directory above.
    pub parent: u32,
    pub old: Option<u32>,
    pub new: Option<u32>,
}

/// For each entry, the first one that is not under it.
pub(crate) fn subtree_ends(tree: &Tree) -> Vec<u32> {
    let mut ends: Vec<u32> = (1..=tree.entries.len() as u32).collect();
    for (at, entry) in tree.entries.iter().enumerate().rev() {
        ends[entry.parent as usize] = ends[entry.parent as usize].max(ends[at]);
    }
    ends
}

/// Every path of either tree, in order, except what `old` has under a directory that `new` replaces.
pub(crate) fn align(old: &Tree, new: &Tree) -> Vec<Pair> {
    let (old_ends, new_ends) = (subtree_ends(old), subtree_ends(new));
    let below = |ends: &[u32], at: Option<u32>| at.map_or(0..0, |at| at + 1..ends[at as usize]);
    let take = |ends: &[u32], siblings: &mut Range<u32>| {
        let at = siblings.start;
        siblings.start = ends[at as usize];
        at
    };
    let mut pairs = vec![Pair {
        parent: 0,
        old: Some(0),
        new: Some(0),
    }];
    let mut open = vec![(0, below(&old_ends, Some(0)), below(&new_ends, Some(0)))];
    while let Some((parent, olds, news)) = open.last_mut() {
        let order = match (olds.start < olds.end, news.start < news.end) {
            (true, true) => old.entries[olds.start as usize]
                .name
                .cmp(&new.entries[news.start as usize].name),
            (true, false) => Ordering::Less,
            (false, true) => Ordering::Greater,
            (false, false) => {
                open.pop();
                continue;
            }
        };
        let pair = Pair {
            parent: *parent,
            old: order.is_le().then(|| take(&old_ends, olds)),
            new: order.is_ge().then(|| take(&new_ends, news)),
        };
        let is_replaced = pair
            .new
            .is_some_and(|at| !new.entries[at as usize].is_dir());
        if !is_replaced {
            let is_renewed = pair
                .new
                .is_some_and(|at| new.entries[at as usize].is_renewed);
            open.push((
                pairs.len() as u32,
                below(&old_ends, pair.old.filter(|_| !is_renewed)),
                below(&new_ends, pair.new),
            ));
        }
        pairs.push(pair);
    }
    pairs
}

impl Tree {
    /// What this tree becomes with `increment` on top.
    pub(crate) fn merge(self, increment: Self) -> Result<Self> {
        self.combine(increment, false)
    }

    /// The one increment that does what these do in turn. By halves, so that no entry is moved once
    /// for each of them.
    pub(crate) fn join(mut increments: Vec<Self>) -> Result<Option<Self>> {
        if increments.len() < 2 {
            return Ok(increments.pop());
        }
        let later = increments.split_off(increments.len() / 2);
        let halves = Self::join(increments)?.zip(Self::join(later)?);
        halves
            .map(|(earlier, later)| earlier.combine(later, true))
            .transpose()
    }

    /// `is_increment` if this tree, and so the result, has yet to be put on top of another.
    fn combine(mut self, mut increment: Self, is_increment: bool) -> Result<Self> {
        let pairs = align(&self, &increment);
        // Where each tree's entries, and each pair, end up.
        let mut places = [&self, &increment].map(|tree| vec![None; tree.entries.len()]);
        let mut pair_places = Vec::with_capacity(pairs.len());
        let mut entries = Vec::with_capacity(pairs.len());
        for pair in pairs {
            pair_places.push(entries.len() as u32);
            let old = pair.old.map(|at| &self.entries[at as usize]);
            let was_emptied = old.is_some_and(|old| old.is_renewed || !old.is_dir());
            let (tree, places, at) = match pair.new {
                Some(at) => (&mut increment, &mut places[1], at as usize),
                None => (&mut self, &mut places[0], pair.old.unwrap_or(0) as usize),
            };
            let mut entry = std::mem::take(&mut tree.entries[at]);
            if entry.change == Change::Reverted && !is_increment {
                continue;
            }
            entry.is_renewed = is_increment && (entry.is_renewed || was_emptied);
            entry.parent = pair_places[pair.parent as usize];
            if let Some(first) = entry.rare().link_to {
                let first = places[first as usize].ok_or_else(|| {
                    Error::damaged("an increment breaks a hard link of its parent")
                })?;
                entry.rare_mut().link_to = Some(first);
            }
            places[at] = Some(entries.len() as u32);
            entries.push(entry);
        }
        Ok(Self { entries })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::Entry;

    /// Each of three names is absent, a file, a directory, deleted or reverted.
    fn grow(tree: &mut Tree, parent: u32, depth: u32, random: &mut fastrand::Rng) {
        for name in [b"a", b"b", b"c"] {
            let (change, mode) = match random.u8(..10) {
                0 => (Change::Added, 0o100644),
                1 => (Change::Deleted, 0),
                2 => (Change::Reverted, 0),
                3..=7 if depth > 0 => (Change::Modified, 0o40755),
                _ => continue,
            };
            let at = tree.entries.len() as u32;
            let (name, uid) = (name[..].into(), random.u32(..));
            tree.entries.push(Entry {
                parent,
                name,
                change,
                mode,
                uid,
                ..Entry::default()
            });
            if change == Change::Modified {
                grow(tree, at, depth - 1, random);
            }
        }
    }

    #[test]
    fn joined_increments_do_what_they_do_in_turn() {
        let mut random = fastrand::Rng::with_seed(1);
        let shown = |tree: Tree| {
            let entries = tree.entries.into_iter();
            entries
                .map(|it| (it.parent, it.name, it.uid))
                .collect::<Vec<_>>()
        };
        for count in (1..8).cycle().take(2000) {
            let mut any = || {
                let mut tree = Tree {
                    entries: vec![Entry {
                        mode: 0o40755,
                        ..Entry::default()
                    }],
                };
                grow(&mut tree, 0, 3, &mut random);
                tree
            };
            let (base, increments): (_, Vec<_>) = (any(), (0..count).map(|_| any()).collect());
            let in_turn = increments
                .iter()
                .cloned()
                .try_fold(base.clone(), Tree::merge);
            let at_once = base.merge(Tree::join(increments).unwrap().unwrap());
            assert_eq!(shown(in_turn.unwrap()), shown(at_once.unwrap()));
        }
    }
}

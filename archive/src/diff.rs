//! What a root holds that its image does not.
//!
//! One walk compares the two, a directory per task. `names` decides which names to look at,
//! `compare` judges each, and `links` settles the hard links once all of them are known.

mod compare;
mod earlier;
mod links;
mod names;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use crate::error::Context;
use crate::layers::Guide;
use crate::path::{join, printable};
use crate::tree::{Change, Entry, Tree};
use crate::{Error, Excludes, Layers, Result, dir, sys, workers};
use compare::{Comparer, Found, Sequel};
use earlier::{Earlier, Known};
use names::{Directory, Look, Visit};

/// Entries, from which their memory matters more than a millisecond.
const MANY: usize = 100_000;

pub struct Diff {
    pub tree: Tree,
    /// Sockets mean nothing without their process, so they are counted and left out.
    pub skipped_sockets: u64,
}

/// Compares a root with its image. The root may be in use: what vanishes meanwhile is left out.
pub fn diff(layers: &Layers, excludes: &Excludes) -> Result<Diff> {
    diff_knowing(layers, excludes, None)
}

/// The same for a root that must be at rest. An `earlier` diff of it makes this faster.
pub(crate) fn at_rest(
    layers: &Layers,
    excludes: &Excludes,
    earlier: Option<&Tree>,
) -> Result<Diff> {
    let earlier = earlier.map(Earlier::new);
    let attempt = || {
        let diff = diff_knowing(layers, excludes, earlier.as_ref().map(Earlier::root))?;
        check_directories(layers, &diff.tree).map(|()| diff)
    };
    // The walk itself can move a ctime: the overlay notes its own marks on a directory when it first
    // looks it up, and drops a needless one when it next lists it.
    let again = |error| match error {
        Error::Changed(_) => attempt(),
        other => Err(other),
    };
    attempt().or_else(again).or_else(again)
}

fn diff_knowing(layers: &Layers, excludes: &Excludes, known: Option<Known>) -> Result<Diff> {
    let look = match layers.guide {
        Guide::Upper(_) => Look::Upper,
        Guide::Copies => Look::Copies,
        Guide::Everywhere => Look::Everywhere,
        Guide::Nothing => Look::Distrust,
    };
    workers::run(workers::cores(), || {
        let walk = |look| Walk::new(layers, excludes).run(Visit::of_root(look, known));
        let (diff, saw_every_link) = walk(look)?;
        // A changed file also has a name among the untouched ones, and only a search finds it.
        if !saw_every_link && matches!(look, Look::Upper | Look::Copies) {
            return Ok(walk(Look::Everywhere)?.0);
        }
        Ok(diff)
    })
}

/// Fails if a directory of `tree` changed after it was listed: a file moved during the walk could
/// be missing from both places.
fn check_directories(layers: &Layers, tree: &Tree) -> Result<()> {
    let check = |(index, entry): (usize, &Entry)| {
        let (path, in_upper) = (tree.path(index), entry.stamp.in_upper);
        let status =
            dir::locate_dir(layers.top(in_upper), &path).and_then(|dir| dir::stat(dir, b""));
        // The overlay may renumber a directory whenever it drops it from its cache.
        match status.doing_at("read", &path) {
            Ok(status) if dir::stamp(&status, in_upper).ctime_nanos == entry.stamp.ctime_nanos => {
                Ok(())
            }
            Err(error) if !error.is_vanished() => Err(error),
            _ => Err(Error::Changed(printable(&path))),
        }
    };
    workers::run(workers::cores(), || {
        tree.entries
            .par_iter()
            .enumerate()
            .filter(|(_, entry)| entry.is_dir())
            .try_for_each(check)
    })
}

/// What was kept of a directory.
#[derive(Default)]
struct Listing<'a> {
    /// In the shares that were judged at once, which joining would hold twice.
    kept: Vec<Vec<Found<'a>>>,
    has_all_names: bool,
}

impl<'a> Listing<'a> {
    fn len(&self) -> usize {
        self.kept.iter().map(Vec::len).sum()
    }

    fn take(&mut self) -> impl Iterator<Item = Found<'a>> + use<'a> {
        std::mem::take(&mut self.kept).into_iter().flatten()
    }
}

struct Walk<'a> {
    layers: &'a Layers,
    excludes: &'a Excludes,
    /// In the order in which the directories were met.
    listings: Mutex<Vec<Listing<'a>>>,
    sockets: AtomicU64,
    failure: Mutex<Option<Error>>,
}

impl<'a> Walk<'a> {
    fn new(layers: &'a Layers, excludes: &'a Excludes) -> Self {
        Self {
            layers,
            excludes,
            listings: Mutex::default(),
            sockets: 0.into(),
            failure: None.into(),
        }
    }

    fn run(self, visit: Visit<'a>) -> Result<(Diff, bool)> {
        let root = compare::root(self.layers).doing_at("read", b"")?;
        rayon::scope(|scope| {
            self.descend(scope, Vec::new(), visit);
        });
        if let Some(error) = self.failure.into_inner().expect("no panic") {
            return Err(error);
        }
        let mut listings = self.listings.into_inner().expect("no panic");
        let mut entries = Vec::with_capacity(1 + listings.iter().map(Listing::len).sum::<usize>());
        entries.push(root);
        let mut linked = Vec::new();
        let mut open = vec![(0, listings[0].take())];
        while let Some((parent, siblings)) = open.last_mut() {
            let Some(found) = siblings.next() else {
                open.pop();
                continue;
            };
            let index = entries.len() as u32;
            entries.push(Entry {
                parent: *parent,
                ..found.entry
            });
            match found.sequel.as_deref() {
                Some(&Sequel::Link(link)) => linked.push((index, link)),
                Some(&Sequel::Listing(number)) => {
                    let listing = &mut listings[number as usize];
                    entries[index as usize].has_all_names = listing.has_all_names;
                    open.push((index, listing.take()));
                }
                Some(Sequel::Descend(_)) | None => {}
            }
        }
        // The listings have left holes between the names, which nothing later would fill.
        if entries.len() > MANY {
            sys::release_free_memory();
        }
        let mut tree = Tree { entries };
        let saw_every_link = links::settle(&mut tree, linked);
        tree.retain(
            tree.entries
                .iter()
                .map(|entry| entry.change != Change::Unchanged)
                .collect(),
        );
        Ok((
            Diff {
                tree,
                skipped_sockets: self.sockets.into_inner(),
            },
            saw_every_link,
        ))
    }

    /// Queues a directory, and returns the number of its listing.
    fn descend<'s>(&'s self, scope: &rayon::Scope<'s>, path: Vec<u8>, visit: Visit<'a>) -> u32 {
        let number = {
            let mut listings = self.listings.lock().expect("no panic");
            listings.push(Listing::default());
            listings.len() - 1
        };
        scope.spawn(move |scope| match self.visit(scope, &path, visit) {
            Ok(listing) => self.listings.lock().expect("no panic")[number] = listing,
            Err(error) if error.is_vanished() => {}
            Err(error) => drop(self.failure.lock().expect("no panic").get_or_insert(error)),
        });
        number as u32
    }

    fn visit<'s>(
        &'s self,
        scope: &rayon::Scope<'s>,
        path: &[u8],
        visit: Visit<'a>,
    ) -> Result<Listing<'a>> {
        let directory = Directory::open(self.layers, path, visit).doing_at("list", path)?;
        let mut names = directory.names(visit).doing_at("list", path)?;
        let (listed, in_image) = (names.len(), visit.in_image);
        let excluded = self.excludes.names_in(path);
        names.retain(|name| !excluded.contains(&&*name.name));
        let judge = |names: &mut [names::Name<'a>]| {
            let mut comparer = Comparer::new(&directory);
            let mut kept = Vec::with_capacity(if in_image { 0 } else { names.len() });
            for name in names {
                match comparer
                    .compare(name)
                    .doing_with("read", || printable(&join(path, &name.name)))
                {
                    Ok(Some(mut found)) => {
                        found.entry.name = std::mem::take(&mut name.name).into();
                        kept.push(found);
                    }
                    Ok(None) => {}
                    Err(error) if error.is_vanished() => {}
                    Err(error) => return Err(error),
                }
            }
            self.sockets.fetch_add(comparer.sockets, Relaxed);
            Ok(kept)
        };
        // A name that the image may have too takes several times as long.
        let share = if in_image { 64 } else { 512 };
        let shares = names.par_chunks_mut(share).map(judge);
        let mut listing = Listing {
            kept: shares.collect::<Result<_>>()?,
            has_all_names: false,
        };
        // Of a directory that the image has too, only the changes stay in the tree.
        listing.has_all_names = !in_image && listing.len() == listed;
        for Found { entry, sequel } in listing.kept.iter_mut().flatten() {
            if let Some(sequel) = sequel
                && let Sequel::Descend(visit) = **sequel
            {
                **sequel = Sequel::Listing(self.descend(scope, join(path, &entry.name), visit));
            }
        }
        Ok(listing)
    }
}

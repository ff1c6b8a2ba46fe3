//! What a chain of archives holds already, so that an increment can leave it out.
//!
//! A file is proved unchanged by its digest. Once it has been, its stamp stands in for the digest
//! for as long as a [`Watch`] has seen nobody able to write to it.

use std::sync::Arc;

use rayon::prelude::*;

use super::Plan;
use super::content::{self, Files};
use crate::format::manifest::Parent;
use crate::tree::{self, Change, Entry, Pair, Stamp, Tree};
use crate::writers::Watch;
use crate::{
    Archive, Chain, Error, Excludes, Layers, Location, Manifest, Progress, Result, chain, diff,
    workers,
};

pub struct Baseline {
    /// The chain's newest archive.
    pub(super) newest: Parent,
    manifest: Manifest,
    /// Where each archive of the chain is.
    locations: Vec<String>,
    /// The other names under which some of them were last given.
    aliases: Vec<String>,
    pub(super) tree: Tree,
    watch: Option<Arc<Watch>>,
}

impl From<&Chain> for Baseline {
    fn from(chain: &Chain) -> Self {
        let newest = chain.newest();
        Self {
            newest: Parent {
                id: newest.id().into(),
                location: newest.location.to_string(),
            },
            manifest: newest.manifest.clone(),
            locations: chain
                .archives
                .iter()
                .map(|archive| archive.location.to_string())
                .collect(),
            aliases: Vec::new(),
            tree: chain.tree.clone(),
            watch: None,
        }
    }
}

impl Baseline {
    /// `locations` end with the parent. The archives before them are looked for beside the first.
    /// If `known` is that parent already, it is used as it is, with all that it has learned.
    pub fn open(
        locations: &[Location],
        known: &mut Option<Self>,
        progress: &Arc<Progress>,
    ) -> Result<Self> {
        let mut links = chain::open_all(locations, progress)?;
        if let Some(known) = known.take_if(|known| {
            links
                .last()
                .is_some_and(|(newest, _)| newest.id() == known.newest.id)
        }) {
            let aliases = locations.iter().map(Location::to_string).collect();
            return Ok(Self { aliases, ..known });
        }
        while let Some((oldest, _)) = links.first().filter(|_| links.len() < chain::LONGEST) {
            let Some(parent) = oldest.manifest.parent() else {
                break;
            };
            let guesses = oldest.location.neighbours(&parent.location).into_iter();
            let mut found = guesses.filter_map(|guess| Archive::open(&guess, progress).ok());
            match found.find(|(found, _)| parent.id == found.id()) {
                Some(link) => links.insert(0, link),
                None => break,
            }
        }
        Ok(Self::from(&Chain::of(links)?))
    }

    /// Refuses an increment that could not be restored, were it sent to `destination`.
    pub fn check(&self, layers: &Layers, destination: Option<&Location>) -> Result<()> {
        if self.locations.len() >= chain::LONGEST {
            return Err(chain::too_long());
        }
        let real = |path: &str| std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let is_in_chain = |to: &&Location| {
            (self.locations.iter().chain(&self.aliases))
                .any(|link| real(link) == real(&to.to_string()))
        };
        if let Some(to) = destination
            .filter(|to| !matches!(to, Location::Pipe))
            .filter(is_in_chain)
        {
            return Err(Error::Invalid(format!(
                "the increment would replace {to}, which it builds on: give it a name of its own"
            )));
        }
        self.manifest.check_image(layers.image.id.as_deref())
    }

    /// Does the reading while the workload still runs, so that a later scan needs only stamps.
    pub fn prepare(&mut self, layers: &Layers, excludes: &Excludes) -> Result<()> {
        if self.watch.is_some() {
            return Ok(());
        }
        self.tree
            .entries
            .iter_mut()
            .for_each(|entry| entry.stamp = Stamp::default());
        match Watch::start(&layers.root) {
            Ok(watch) => self.watch = Some(watch),
            Err(error) => {
                tracing::warn!(
                    "every increment will read every file, for want of fanotify: {error}"
                );
                return Ok(());
            }
        }
        let started = jiff::Timestamp::now();
        self.subtract_from(diff::diff(layers, excludes)?.tree, layers, started)
            .map(drop)
    }

    /// What `live`, scanned from `started` on, has that this lacks, and the reverse.
    pub(super) fn subtract_from(
        &mut self,
        mut live: Tree,
        layers: &Layers,
        started: jiff::Timestamp,
    ) -> Result<Tree> {
        let suspects = self.watch.as_ref().and_then(|watch| watch.take_suspects());
        for entry in &mut self.tree.entries {
            if suspects
                .as_ref()
                .is_none_or(|suspects| suspects.contains(&(entry.stamp.inode as u32)))
            {
                entry.stamp = Stamp::default();
            }
        }
        let pairs = tree::align(&self.tree, &live);
        let mut same = self.compare(&pairs, &live, layers)?;
        // A group of hard links is saved whole or not at all.
        let links = || {
            live.entries
                .iter()
                .enumerate()
                .filter_map(|(at, entry)| Some((at, entry.rare().link_to? as usize)))
        };
        links().for_each(|(at, first)| same[first] &= same[at]);
        links().for_each(|(at, first)| same[at] &= same[first]);

        let mut wanted: Vec<bool> = pairs
            .iter()
            .map(|pair| match pair.new {
                Some(new) => !same[new as usize],
                // Reverting a directory reverts all that is under it.
                None => pairs[pair.parent as usize].new.is_some(),
            })
            .collect();
        wanted[0] = true;
        for (at, pair) in pairs.iter().enumerate().rev() {
            wanted[pair.parent as usize] |= wanted[at];
        }
        let (mut entries, mut pair_places, mut places) =
            (Vec::new(), Vec::new(), vec![0; live.entries.len()]);
        for (pair, wanted) in pairs.iter().zip(wanted) {
            pair_places.push(entries.len() as u32);
            let old = &mut self.tree.entries[pair.old.unwrap_or(0) as usize];
            let mut entry = match pair.new.map(|new| new as usize) {
                Some(new) if wanted => {
                    places[new] = entries.len() as u32;
                    std::mem::take(&mut live.entries[new])
                }
                None if wanted => Entry {
                    name: old.name.clone(),
                    change: Change::Reverted,
                    ..Entry::default()
                },
                Some(new) => {
                    let new = &live.entries[new];
                    old.stamp = settled(new.stamp, started);
                    old.has_all_names = new.has_all_names;
                    continue;
                }
                None => continue,
            };
            entry.parent = pair_places[pair.parent as usize];
            if let Some(first) = entry.rare().link_to {
                entry.rare_mut().link_to = Some(places[first as usize]);
            }
            entries.push(entry);
        }
        Ok(Tree { entries })
    }

    /// Which entries of `live` are as the chain has them.
    fn compare(&self, pairs: &[Pair], live: &Tree, layers: &Layers) -> Result<Vec<bool>> {
        let mut counterparts = vec![None; live.entries.len()];
        for (old_at, at) in pairs.iter().filter_map(|pair| pair.old.zip(pair.new)) {
            counterparts[at as usize] = Some(old_at);
        }
        let is_same = |files: &mut Files, (at, new): (usize, &Entry)| {
            let Some(old) = counterparts[at].map(|old| &self.tree.entries[old as usize]) else {
                return Ok(false);
            };
            let looks_same = old.change == new.change
                && old.same_metadata(new)
                && old.rare().extents == new.rare().extents
                && old.rare().link_to.map(Some)
                    == new.rare().link_to.map(|first| counterparts[first as usize]);
            if !looks_same || new.stored_len() == 0 || old.stamp == new.stamp {
                return Ok(looks_same);
            }
            match files.digest(at, old) {
                Err(Error::Changed(_)) => Ok(false),
                digest => Ok(digest? == old.digest),
            }
        };
        workers::run(workers::cores(), || {
            // The few files that have to be read tend to be neighbours.
            let entries = live.entries.par_iter().with_max_len(64).enumerate();
            entries
                .map_init(|| Files::new(layers, live), is_same)
                .collect()
        })
    }

    /// The chain with the increment of `plan` on top, once that has been stored at `location`.
    pub fn advance(mut self, plan: &Plan, id: String, location: String) -> Result<Self> {
        let mut increment = plan.tree.clone();
        for (at, digest) in content::digests(&plan.all_hashes(&Progress::default())?) {
            increment.entries[at].digest = digest;
        }
        for entry in &mut increment.entries {
            entry.stamp = settled(entry.stamp, plan.started);
        }
        self.locations.push(location.clone());
        Ok(Self {
            newest: Parent { id, location },
            tree: self.tree.merge(increment)?,
            ..self
        })
    }
}

/// Drops a stamp so recent that a later write could fall in the same tick of the clock.
fn settled(stamp: Stamp, scanned: jiff::Timestamp) -> Stamp {
    let tick_nanos = if stamp.ctime_nanos % 1_000_000_000 == 0 {
        2_000_000_000
    } else {
        20_000_000
    };
    if i128::from(stamp.ctime_nanos) + tick_nanos < scanned.as_nanosecond() {
        stamp
    } else {
        Stamp::default()
    }
}

//! Ties the kernel's nodes to the filer's entries, which it knows only by path.
//!
//! Locks are taken in this order: an inode's `content`, leases, `renames`, then any one of the rest.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Instant;

use super::client::Client;
use super::entry::text;
use super::filer::Place;
use super::inode::Inode;
use super::proto::Entry;
use super::retry::{Attempt, Fault};
use crate::nodes::TRUST;
use crate::store::{Attr, Errno, FileType, Node, ROOT, Result};

impl Client {
    pub fn inode(&self, node: Node) -> Result<Arc<Inode>> {
        self.nodes.lock().get(node).cloned().ok_or(Errno::STALE)
    }

    pub fn child(&self, parent: Node, name: &OsStr) -> Option<Arc<Inode>> {
        let nodes = self.nodes.lock();
        nodes.get(nodes.child(parent, name)?).cloned()
    }

    pub fn path(&self, node: Node) -> Result<String> {
        let below = self.nodes.lock().path(node).ok_or(Errno::STALE)?;
        Ok([&self.root, str::from_utf8(&below).or(Err(Errno::ILSEQ))?].concat())
    }

    pub fn place(&self, parent: Node, name: &OsStr) -> Result<Place> {
        Ok(Place {
            directory: self.path(parent)?,
            name: text(name)?.into(),
        })
    }

    /// Asks about a directory's path, again if a rename in this mount changed the path meanwhile.
    pub fn at_path<T>(
        &self,
        directory: Node,
        mut ask: impl FnMut(&str) -> Attempt<T>,
    ) -> Attempt<(String, T)> {
        loop {
            let path = self.path(directory)?;
            let answer = ask(&path);
            let _after_any_rename = self.renames.read();
            if self.path(directory)? == path {
                return Ok((path, answer?));
            }
        }
    }

    /// Finds the inode's entry under one of its names, dropping those that prove wrong. Fails with
    /// `EEXIST` if another file has taken its name, else with `ESTALE`.
    fn locate_by_name(
        &self,
        inode: &Inode,
        find: &mut impl FnMut(&Place) -> Attempt<Option<Entry>>,
    ) -> Attempt<(Place, Entry)> {
        if inode.node == ROOT {
            let place = Place::of(&self.root);
            return Ok((
                place.clone(),
                find(&place)?
                    .filter(|entry| inode.is(entry))
                    .ok_or(Errno::STALE)?,
            ));
        }
        loop {
            let renames = *self.renames.read();
            let (parent, name) = self.nodes.lock().name_to_try(inode.node)?;
            if let Ok(place) = self.place(parent, &name) {
                match find(&place)? {
                    Some(entry) if inode.is(&entry) => return Ok((place, entry)),
                    Some(_) => self.nodes.lock().note_replacement(inode.node),
                    None => {}
                }
            }
            if *self.renames.read() == renames {
                self.nodes.lock().disown(inode.node, parent, &name);
            }
        }
    }

    /// Follows an open file also to where another mount has moved it.
    pub fn locate(
        &self,
        inode: &Inode,
        mut find: impl FnMut(&Place) -> Attempt<Option<Entry>>,
    ) -> Attempt<(Place, Entry)> {
        match self.locate_by_name(inode, &mut find) {
            Err(Fault::Refused(Errno::STALE | Errno::EXIST)) => {
                let place = *inode.seen.lock().moved_to.clone().ok_or(Errno::STALE)?;
                let entry = find(&place)?
                    .filter(|entry| inode.is(entry))
                    .ok_or(Errno::STALE)?;
                Ok((place, entry))
            }
            located => located,
        }
    }

    /// `locate_by_name` for a reader.
    pub fn find_by_name(&self, inode: &Inode) -> Result<(Place, Entry)> {
        let attempt = || self.locate_by_name(inode, &mut |place| self.leases.find(place));
        self.filer.patience.persist(attempt)
    }

    /// The inode's entry as it is now.
    pub fn fetch(&self, inode: &Inode) -> Result<Entry> {
        let asked = Instant::now();
        let (_, entry) = self
            .filer
            .patience
            .persist(|| self.locate(inode, |place| self.leases.find(place)))?;
        inode.observe(&entry, asked);
        Ok(entry)
    }

    /// Counts a reference to an entry that was seen in the directory at `path`.
    pub fn refer(
        &self,
        parent: Node,
        path: &str,
        entry: &Entry,
        asked: Instant,
    ) -> Result<Arc<Inode>> {
        let name = OsStr::new(&entry.name);
        let node = match self.child(parent, name).filter(|known| known.is(entry)) {
            Some(known) => known.node,
            None if entry.attributes.inode > ROOT && !self.is_taken(path, entry)? => {
                entry.attributes.inode
            }
            None => {
                let mut node = entry.derived_node(&format!("{path}/{}", entry.name));
                // A file that was renamed from here has kept the number.
                let is_elsewhere = |node| {
                    self.path(node)
                        .is_ok_and(|known| Place::of(&known) != Place::new(path, &entry.name))
                };
                while is_elsewhere(node) {
                    node += 1;
                }
                node
            }
        };
        let mut nodes = self.nodes.lock();
        let mut is_new = false;
        let inode = nodes
            .refer(node, parent, name, || {
                is_new = true;
                Inode::new(node, entry, asked)
            })
            .clone();
        drop(nodes);
        if !is_new {
            inode.observe(entry, asked);
        }
        Ok(inode)
    }

    /// Whether a different file has this entry's inode number. `weed mount` derives the number
    /// from the path and the second, and copies of an entry keep it.
    fn is_taken(&self, path: &str, entry: &Entry) -> Result<bool> {
        let Ok(known) = self.inode(entry.attributes.inode) else {
            return Ok(false);
        };
        if !known.is(entry) {
            return Ok(true);
        }
        match self.find_by_name(&known) {
            Ok((place, _)) if place == Place::new(path, &entry.name) => Ok(false),
            Ok((_, other)) => {
                Ok(entry.hard_link_id.is_empty() || other.hard_link_id != entry.hard_link_id)
            }
            Err(Errno::STALE | Errno::EXIST) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub fn current_attr(&self, inode: &Inode) -> Result<Attr> {
        let seen = inode.seen.lock();
        let (attr, is_open) = (seen.attr, seen.is_open);
        if seen.is_ahead
            || attr.links == 0
            || seen.confirmed.is_some_and(|when| when.elapsed() < TRUST)
        {
            return Ok(attr);
        }
        drop(seen);
        let asked = Instant::now();
        let fetched = match is_open {
            true => self.fetch(inode),
            false => self.find_by_name(inode).map(|found| found.1),
        };
        match fetched {
            Ok(entry) => Ok(inode.observe(&entry, asked)),
            Err(Errno::STALE) if is_open => Ok(attr),
            // An open asks this first, and needs the kernel's single retry for itself.
            Err(Errno::EXIST) if attr.kind == FileType::RegularFile => Ok(attr),
            Err(Errno::EXIST) => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }
}

//! Making, linking and removing names.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::client::Client;
use super::content::Content;
use super::entry::text;
use super::filer::Place;
use super::inode::Inode;
use super::leases::Turn;
use super::proto::Entry;
use super::retry::{Attempt, Fault};
use crate::random;
use crate::store::{Attr, Changes, Errno, FileType, New, Node, Result};

const SETGID: u16 = 0o2000;

impl Client {
    pub fn lookup(&self, parent: Node, name: &OsStr) -> Result<Attr> {
        let wanted = text(name).map_err(|_| Errno::NOENT)?;
        let asked = Instant::now();
        let (path, found) = self
            .filer
            .patience
            .persist(|| self.at_path(parent, |path| self.leases.find(&Place::new(path, wanted))))?;
        match found {
            Some(entry) => Ok(self.refer(parent, &path, &entry, asked)?.attr()),
            // The name is not dropped: a file may still be on its way to being committed there.
            None => Err(Errno::NOENT),
        }
    }

    /// Holds the directory of a name that is about to change.
    pub fn enter(&self, turn: &mut Turn, parent: Node, name: &OsStr) -> Attempt<Place> {
        self.reach(parent, name, |path| turn.enter(path))
    }

    /// The same for a name that is about to go. Finding it proves that its directory is there.
    fn approach(&self, turn: &mut Turn, parent: Node, name: &OsStr) -> Attempt<Place> {
        self.reach(parent, name, |path| turn.hold(path))
    }

    fn reach(
        &self,
        parent: Node,
        name: &OsStr,
        take: impl FnMut(&str) -> Attempt<()>,
    ) -> Attempt<Place> {
        let name = text(name)?;
        Ok(Place::new(&self.at_path(parent, take)?.0, name))
    }

    pub fn touch(&self, directory: Node) {
        self.inode(directory)
            .iter()
            .for_each(|directory| directory.touch());
    }

    /// A file that is being opened stays unborn for now.
    pub fn make(
        &self,
        parent: Node,
        name: &OsStr,
        new: &New,
        is_opened: bool,
    ) -> Result<(Arc<Inode>, Entry)> {
        let (mut new, directory) = (*new, self.inode(parent)?.attr());
        if directory.permissions & SETGID != 0 {
            new.gid = directory.gid;
            new.permissions |= if new.kind == FileType::Directory {
                SETGID
            } else {
                0
            };
        }
        let entry = Entry::new(text(name)?, &new)?;
        self.leases.transact(|turn| {
            let place = self.enter(turn, parent, name)?;
            let made = match new.kind {
                _ if is_opened && turn.find(&place)?.is_some() => Err(Errno::EXIST.into()),
                _ if is_opened => turn.conceive(&place.directory, &entry),
                FileType::Directory => turn.create_directory(&place, &entry),
                _ => turn.create(&place.directory, &entry),
            };
            match made {
                Err(Fault::Refused(Errno::EXIST))
                    if turn.in_doubt
                        && turn.find(&place)?.is_some_and(|found| {
                            found.attributes.inode == entry.attributes.inode
                        }) =>
                {
                    Ok(())
                }
                made => made,
            }
        })?;
        self.touch(parent);
        let node = entry.attributes.inode;
        let inode = self
            .nodes
            .lock()
            .refer(node, parent, name, || {
                Inode::new(node, &entry, Instant::now())
            })
            .clone();
        Ok((inode, entry))
    }

    pub fn link(&self, inode: &Arc<Inode>, parent: Node, name: &OsStr) -> Result<Attr> {
        self.with_content(inode, |content| {
            self.commit(inode, content, false)?;
            let mut counted = None;
            let linked = self.leases.transact(|turn| {
                let target = self.enter(turn, parent, name)?;
                let (source, mut entry) = self.locate(inode, |place| Self::hold(turn, place))?;
                match turn.find(&target)? {
                    Some(found) if counted.is_some() && inode.is(&found) => return Ok(found),
                    Some(_) => return Err(Errno::EXIST.into()),
                    None => {}
                }
                if entry.hard_link_id.is_empty() {
                    entry.hard_link_id = [&random::<16>()[..], &[1]].concat();
                    self.transfers.move_inline_to_chunk(&mut entry)?;
                }
                // The count goes up first: one too many leaks chunks, one too few would free them early.
                if counted != Some(entry.hard_link_counter) {
                    entry.hard_link_counter = entry.hard_link_counter.max(1) + 1;
                }
                counted = Some(entry.hard_link_counter);
                entry.claim(inode.node);
                entry.change(&Changes::default(), SystemTime::now());
                let entry = Entry {
                    name: target.name.clone(),
                    ..turn.update(&source.directory, entry)?
                };
                turn.create(&target.directory, &entry).map(|()| entry)
            })?;
            content.rebase(linked);
            self.touch(parent);
            self.nodes
                .lock()
                .refer(inode.node, parent, name, || inode.clone());
            Ok(inode.publish(content))
        })
    }

    pub fn remove_directory(&self, parent: Node, name: &OsStr) -> Result<()> {
        self.leases.transact(|turn| {
            let place = self.approach(turn, parent, name)?;
            // Another mount may have an unborn file in it.
            turn.hold(&place.path())?;
            turn.settle(&place.path())?;
            turn.left(&place.path());
            delete(turn, &place, true)
        })?;
        self.unbound(parent, name);
        Ok(())
    }

    pub fn unlink(&self, parent: Node, name: &OsStr) -> Result<()> {
        let inode = self.child(parent, name).ok_or(Errno::STALE)?;
        self.with_content(&inode, |content| {
            let is_plain = content.handles == 0 && inode.attr().links == 1;
            self.settle_before_removal(&inode, content);
            let mut doomed = None;
            self.leases.transact(|turn| {
                let place = self.approach(turn, parent, name)?;
                if !is_plain || turn.in_doubt {
                    match Self::hold(turn, &place)? {
                        Some(entry) if inode.is(&entry) => doomed = Some(entry),
                        _ if turn.in_doubt => return turn.enter(&place.directory),
                        _ => return Err(Errno::STALE.into()),
                    }
                }
                let keeps_data = doomed
                    .as_ref()
                    .is_some_and(|entry| content.handles > 0 || entry.hard_link_counter > 1);
                delete(turn, &place, !keeps_data)
            })?;
            self.unbound(parent, name);
            if let Some(entry) = doomed {
                self.lost_link(&inode, content, entry);
            }
            Ok(())
        })
    }

    /// Commits what could not be kept for an orphan: appends, and what other links must show.
    pub fn settle_before_removal(&self, inode: &Inode, content: &mut Content) {
        if content.must_commit_before(false) || inode.attr().links > 1 {
            // A failure is the writer's to hear of.
            let _ = self.commit(inode, content, false);
        }
    }

    /// Takes in that one name of `entry` is gone.
    pub fn lost_link(&self, inode: &Inode, content: &mut Content, mut entry: Entry) {
        content.orphaned = entry.hard_link_counter <= 1;
        entry.hard_link_counter -= 1;
        entry.change(&Changes::default(), SystemTime::now());
        content.rebase(entry);
        inode.publish(content);
    }

    pub fn unbound(&self, parent: Node, name: &OsStr) {
        if let Some(inode) = self.child(parent, name) {
            let mut seen = inode.seen.lock();
            (seen.attr.links, seen.changed) = (seen.attr.links.saturating_sub(1), Instant::now());
        }
        self.nodes.lock().unbind(parent, name);
        self.touch(parent);
    }
}

fn delete(turn: &mut Turn, place: &Place, with_data: bool) -> Attempt<()> {
    if turn.delete(place, with_data)? {
        return Ok(());
    }
    // If the directory has moved, so may the name.
    turn.enter(&place.directory)?;
    turn.in_doubt.ok_or(Errno::NOENT.into())
}

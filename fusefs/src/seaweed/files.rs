//! Opening, changing and closing files.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::client::Client;
use super::content::Content;
use super::extents::zeros;
use super::inode::Inode;
use super::proto::Entry;
use crate::store::{Attr, Changes, Errno, FallocateFlags, Opened, Result};

pub struct File {
    pub inode: Arc<Inode>,
    pub writes: bool,
    /// The file's count of losses when this was opened.
    losses: u32,
    /// Where the last read ended.
    pub read_to: AtomicU64,
}

impl File {
    /// After a loss the file lacks what this descriptor was told it had written.
    fn check(&self, content: &Content) -> Result<()> {
        content
            .losses
            .1
            .filter(|_| self.writes && content.losses.0 != self.losses)
            .map_or(Ok(()), Err)
    }
}

impl Client {
    fn add_handle(&self, inode: &Arc<Inode>, content: &mut Content, writes: bool) -> File {
        content.handles += 1;
        inode.seen.lock().is_open = true;
        if writes {
            self.writers
                .lock()
                .entry(inode.node)
                .or_insert_with(|| (inode.clone(), 0))
                .1 += 1;
        }
        File {
            inode: inode.clone(),
            writes,
            losses: content.losses.0,
            read_to: AtomicU64::new(0),
        }
    }

    /// Always asks the filer: events arrive too late to promise close-to-open.
    pub fn open(&self, inode: &Arc<Inode>, writes: bool) -> Result<Opened<File>> {
        if !writes {
            self.transfers
                .siblings
                .opening(inode.node, &self.transfers.cache);
        }
        self.with_content(inode, |content| {
            let before = inode.attr();
            // With no name left, the open has come through /proc.
            if content.handles == 0 || self.nodes.lock().name(inode.node).is_some() {
                match self.find_by_name(inode) {
                    Err(Errno::EXIST) => return Err(Errno::STALE),
                    found => content.rebase(found?.1),
                }
            }
            let same_attr = inode.publish(content) == before;
            let same_content =
                std::mem::replace(&mut inode.seen.lock().cached_version, content.version)
                    == content.version;
            Ok(Opened {
                file: self.add_handle(inode, content, writes),
                same_content,
                same_attr,
            })
        })
    }

    /// A file that has been removed stays as it was.
    pub fn refresh(&self, inode: &Inode, content: &mut Content) -> Result<()> {
        match (!content.orphaned).then(|| self.fetch(inode)) {
            Some(Ok(entry)) => content.rebase(entry),
            Some(Err(error)) if error != Errno::STALE => return Err(error),
            _ => {}
        }
        inode.publish(content);
        Ok(())
    }

    pub fn flush(&self, file: &File, durable: bool) -> Result<()> {
        if file.writes || durable {
            self.with_content(&file.inode, |content| {
                self.commit(&file.inode, content, durable)
                    .and_then(|()| file.check(content))
            })?;
        }
        if durable {
            // It may have been written before, and closed without a sync.
            let chunks = self.with_content(&file.inode, |content| {
                let stored = self.transfers.cache.resolve(&content.base.chunks)?;
                Result::Ok([&stored, content.uploaded()].concat())
            })?;
            self.transfers.volumes.sync_those_of(&chunks)?;
        }
        Ok(())
    }

    pub fn release(&self, file: &File) {
        let inode = &file.inode;
        self.with_content(inode, |content| {
            if file.writes || content.handles == 1 {
                // Writes through a mapping can come after the last `close`. A failure is logged.
                let _ = self.commit(inode, content, false);
            }
            content.handles -= 1;
            if content.handles == 0 {
                let mut seen = inode.seen.lock();
                (seen.is_open, seen.moved_to) = (false, None);
            }
            if content.handles == 0 && content.orphaned {
                let _ = content.await_uploads();
                let (uploaded, unused) = content.clear(&self.transfers);
                self.filer
                    .discard([std::mem::take(&mut content.base.chunks), uploaded, unused].concat());
            }
        });
        let mut writers = self.writers.lock();
        if file.writes
            && let Some((_, count)) = writers.get_mut(&inode.node)
        {
            *count -= 1;
            if *count == 0 {
                writers.remove(&inode.node);
            }
        }
    }

    /// Runs a step after whose failure the file's changes are incomplete.
    pub fn or_lose<T>(
        &self,
        inode: &Inode,
        content: &mut Content,
        step: impl FnOnce(&mut Content) -> Result<T>,
    ) -> Result<T> {
        step(content)
            .inspect_err(|&error| self.lose_changes(inode, content, error, error != Errno::IO))
    }

    pub fn write(&self, file: &File, offset: Option<u64>, data: &[u8]) -> Result<()> {
        self.with_content(&file.inode, |content| {
            file.check(content)
                .and_then(|()| self.write_to(&file.inode, content, offset, data))
        })
    }

    fn write_to(
        &self,
        inode: &Inode,
        content: &mut Content,
        offset: Option<u64>,
        data: &[u8],
    ) -> Result<()> {
        // No other mount can append to an orphan.
        let offset = offset.or_else(|| content.orphaned.then(|| content.size()));
        if content.must_commit_before(offset.is_none()) {
            self.commit(inode, content, false)?;
        }
        self.or_lose(inode, content, |content| {
            content.write(offset, data, &self.transfers)
        })?;
        inode.publish_write(content);
        Ok(())
    }

    /// Reserves no space. A chunk cannot be split, so a punched hole is written as zeros.
    pub fn allocate(&self, file: &File, range: Range<u64>, mode: FallocateFlags) -> Result<()> {
        self.with_content(&file.inode, |content| {
            file.check(content)?;
            if mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
                for (at, zeros) in self
                    .data_in(&file.inode, content, range.clone())?
                    .into_iter()
                    .flat_map(zeros)
                {
                    self.write_to(&file.inode, content, Some(at), zeros)?;
                }
            }
            if !mode.contains(FallocateFlags::KEEP_SIZE) && range.end > content.size() {
                // A write, since setting the size would cut off what another mount has added.
                self.write_to(&file.inode, content, Some(range.end - 1), &[0])?;
            }
            Ok(())
        })
    }

    /// Joins the commit that a writer's `close` will make, if there is one.
    pub fn setattr(&self, inode: &Inode, changes: &Changes, file: Option<&File>) -> Result<Attr> {
        self.with_content(inode, |content| {
            let is_deferred = content.orphaned
                || content.dirty_since().is_some()
                || file.is_some_and(|file| file.writes);
            file.map_or(Ok(()), |file| file.check(content))?;
            if changes.size.is_some() {
                inode.seen.lock().cached_version = 0;
                if content.must_commit_before(false) {
                    self.commit(inode, content, false)?;
                }
            }
            if changes.mtime.is_some() {
                inode.untouch();
            }
            self.or_lose(inode, content, |content| {
                content.change(changes, &self.transfers)
            })?;
            if !is_deferred {
                self.commit(inode, content, false)?;
            }
            Ok(inode.publish(content))
        })
    }

    /// Starts a new file's life, with a commit owed even if nothing is written.
    pub fn open_new(&self, inode: &Arc<Inode>, entry: Entry) -> File {
        self.with_content(inode, |content| {
            content.rebase(entry);
            content.touch();
            inode.publish(content);
            self.add_handle(inode, content, true)
        })
    }
}

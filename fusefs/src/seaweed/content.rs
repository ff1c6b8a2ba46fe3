//! An open file: the entry that it is based on, and the changes that the filer has yet to see.
//!
//! Changes are kept as operations, not as a new entry, because a commit applies them to whatever
//! the filer holds by then. Reads see three layers: the base, chunks uploaded since, the buffer.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::{Instant, SystemTime};

use super::buffers::{self, CHUNK};
use super::cache::Cache;
use super::extents::{Extents, Runs, Slice};
use super::proto::{Chunk, Entry};
use super::transfers::Transfers;
use crate::store::{Attr, Changes, Errno, Result, time_parts};

/// For all files together. Beyond it, each write is sent on at once.
const MOST_BUFFERED: usize = 24 << 20;
const MOST_RUNS: usize = 1024;

#[derive(Default)]
struct Pending {
    /// When the first change was made, and when the last.
    since: Option<(Instant, SystemTime)>,
    changes: Changes,
    /// The base shows only up to here.
    cut: Option<u64>,
    /// Offsets count from the end of the base, wherever that is at the commit.
    appending: bool,
    /// The end of the furthest write.
    end: u64,
    /// In the order of writing.
    uploaded: Vec<Chunk>,
    uploaded_view: Extents,
    uploading: Vec<Receiver<Result<Chunk>>>,
    buffer: Runs,
    /// Uploaded, then truncated away.
    unused: Vec<Chunk>,
}

/// Where to get a range of the file.
#[derive(Default)]
pub struct Plan {
    pub range: Range<u64>,
    /// Each with the distance from the chunk's offsets to the file's.
    pub slices: Vec<(Slice, u64)>,
    /// Bytes at hand, which lie over the slices.
    pub patches: Vec<(u64, Vec<u8>)>,
}

#[derive(Default)]
pub struct Content {
    pub base: Entry,
    base_size: u64,
    pub version: u64,
    base_view: Option<Extents>,
    pending: Pending,
    pub handles: usize,
    /// It has no name any more, and this mount frees its chunks at the last close.
    pub orphaned: bool,
    /// How many times changes were lost, and why the last time.
    pub losses: (u32, Option<Errno>),
}

impl Content {
    pub fn rebase(&mut self, entry: Entry) {
        let version = entry.version();
        if std::mem::replace(&mut self.version, version) != version {
            self.base_view = None;
        }
        (self.base_size, self.base) = (entry.size(), entry);
    }

    pub fn dirty_since(&self) -> Option<Instant> {
        self.pending.since.map(|since| since.0)
    }

    pub fn touch(&mut self) {
        self.pending.since = Some((
            self.dirty_since().unwrap_or_else(Instant::now),
            SystemTime::now(),
        ));
    }

    pub fn changes_data(&self) -> bool {
        self.pending.end > 0 || self.pending.changes.size.is_some()
    }

    /// Appends and other changes of data cannot share a commit.
    pub fn must_commit_before(&self, append: bool) -> bool {
        self.changes_data() && self.pending.appending != append
    }

    fn origin(&self, base_size: u64) -> u64 {
        if self.pending.appending { base_size } else { 0 }
    }

    fn size_over(&self, base_size: u64) -> u64 {
        self.pending
            .changes
            .size
            .unwrap_or(base_size)
            .max(self.origin(base_size) + self.pending.end)
    }

    pub fn size(&self) -> u64 {
        self.size_over(self.base_size)
    }

    pub fn attr(&self, stored: Attr) -> Attr {
        let Pending { since, changes, .. } = self.pending;
        let size = if self.changes_data() {
            self.size()
        } else {
            stored.size
        };
        Attr {
            size,
            // Programs take a file without blocks for one big hole.
            blocks: (stored.blocks + self.pending.end.div_ceil(512)).min(size.div_ceil(512)),
            permissions: changes.permissions.unwrap_or(stored.permissions),
            links: if self.orphaned { 0 } else { stored.links },
            uid: changes.uid.unwrap_or(stored.uid),
            gid: changes.gid.unwrap_or(stored.gid),
            atime: changes.atime.unwrap_or(stored.atime),
            mtime: changes.mtime.unwrap_or(stored.mtime),
            ctime: since.map_or(stored.ctime, |since| since.1),
            ..stored
        }
    }

    pub fn change(&mut self, new: &Changes, transfers: &Transfers) -> Result<()> {
        self.touch();
        if let Some(size) = new.size {
            self.await_uploads()?;
            let pending = &mut self.pending;
            pending.cut = Some(pending.cut.map_or(size, |cut| cut.min(size)));
            pending.end = pending.end.min(size);
            pending
                .unused
                .extend(transfers.truncate(&mut pending.uploaded, size)?);
            pending.uploaded_view = Extents::default();
            pending
                .uploaded
                .iter()
                .for_each(|chunk| pending.uploaded_view.cover(chunk.clone()));
            pending.changes.mtime = Some(SystemTime::now());
            self.with_buffer(transfers, |buffer| buffer.truncate(size));
        }
        let old = self.pending.changes;
        self.pending.changes = Changes {
            permissions: new.permissions.or(old.permissions),
            uid: new.uid.or(old.uid),
            gid: new.gid.or(old.gid),
            size: new.size.or(old.size),
            atime: new.atime.or(old.atime),
            mtime: new.mtime.or(old.mtime),
        };
        Ok(())
    }

    fn with_buffer<T>(&mut self, transfers: &Transfers, change: impl FnOnce(&mut Runs) -> T) -> T {
        transfers
            .buffered
            .fetch_sub(self.pending.buffer.bytes(), Ordering::Relaxed);
        let outcome = change(&mut self.pending.buffer);
        transfers
            .buffered
            .fetch_add(self.pending.buffer.bytes(), Ordering::Relaxed);
        outcome
    }

    pub fn write(
        &mut self,
        offset: Option<u64>,
        mut data: &[u8],
        transfers: &Transfers,
    ) -> Result<()> {
        self.touch();
        self.pending.changes.mtime = Some(SystemTime::now());
        self.pending.appending = offset.is_none();
        let mut at = offset.unwrap_or(self.pending.end);
        self.pending.end = self.pending.end.max(at + data.len() as u64);
        while !data.is_empty() {
            let (now, later) = data.split_at(data.len().min(CHUNK - self.pending.buffer.bytes()));
            self.with_buffer(transfers, |buffer| buffer.write(at, now));
            (at, data) = (at + now.len() as u64, later);
            let buffer = &self.pending.buffer;
            if buffer.bytes() == CHUNK
                || buffer.count() >= MOST_RUNS
                || transfers.buffered.load(Ordering::Relaxed) > MOST_BUFFERED
            {
                let runs = self.with_buffer(transfers, Runs::take);
                self.start_uploads(runs, transfers);
                self.collect_uploads(false)?;
            }
        }
        Ok(())
    }

    fn start_uploads(&mut self, runs: Vec<(u64, Vec<u8>)>, transfers: &Transfers) {
        let started = runs
            .into_iter()
            .map(|(offset, data)| transfers.start_upload(offset, data));
        self.pending.uploading.extend(started);
    }

    fn add_uploaded(&mut self, chunk: Chunk) {
        self.pending.uploaded_view.cover(chunk.clone());
        self.pending.uploaded.push(chunk);
    }

    fn collect_uploads(&mut self, wait: bool) -> Result<()> {
        while let Some(oldest) = self.pending.uploading.first() {
            let outcome = if wait {
                oldest.recv().ok().or(Some(Err(Errno::IO)))
            } else {
                oldest.try_recv().ok()
            };
            let Some(outcome) = outcome else { break };
            self.pending.uploading.remove(0);
            self.add_uploaded(outcome?);
        }
        Ok(())
    }

    pub fn await_uploads(&mut self) -> Result<()> {
        self.collect_uploads(true)
    }

    /// Empties the buffer into the volumes, the last run on this thread.
    pub fn upload_all(&mut self, durable: bool, transfers: &Transfers) -> Result<()> {
        let mut runs = self.with_buffer(transfers, Runs::take);
        let Some((offset, data)) = runs.pop() else {
            return self.await_uploads();
        };
        self.start_uploads(runs, transfers);
        let data = buffers::share(data);
        let last = transfers.volumes.upload(offset, &data, durable)?;
        transfers.cache.keep(&last, &data);
        self.await_uploads().map(|()| self.add_uploaded(last))
    }

    pub fn uploaded(&self) -> &[Chunk] {
        &self.pending.uploaded
    }

    /// Whether an earlier attempt at this commit got through.
    pub fn has_landed_in(&self, entry: &Entry, cache: &Cache) -> Result<bool> {
        let Some(last) = self.pending.uploaded.last() else {
            return Ok(false);
        };
        Ok(cache
            .resolve(&entry.chunks)?
            .iter()
            .any(|chunk| chunk.id() == last.id()))
    }

    /// Makes the changes, whose data must be uploaded, to the entry as the filer now has it.
    pub fn apply_to(&self, entry: &mut Entry, transfers: &Transfers) -> Result<()> {
        let pending = &self.pending;
        entry.change(
            &pending.changes,
            pending.since.map_or_else(SystemTime::now, |since| since.1),
        );
        if !self.changes_data() {
            return Ok(());
        }
        let base_size = entry.size();
        if pending.cut == Some(0) {
            entry.content.clear();
        } else {
            require_local_data(entry)?;
            transfers.move_inline_to_chunk(entry)?;
        }
        let resolved = if pending.cut == Some(0) {
            Vec::new()
        } else {
            transfers.cache.resolve(&entry.chunks)?
        };
        let now = time_parts(SystemTime::now());
        let latest = resolved
            .iter()
            .map(|chunk| chunk.modified_ts_ns)
            .fold(now.0 * 1_000_000_000 + i64::from(now.1), i64::max);
        if let Some(cut) = pending.cut {
            entry.chunks = resolved;
            transfers.truncate(&mut entry.chunks, cut)?;
        }
        let origin = self.origin(base_size) as i64;
        let stamped = pending.uploaded.iter().zip(latest + 1..);
        entry
            .chunks
            .extend(stamped.map(|(chunk, modified_ts_ns)| Chunk {
                offset: chunk.offset + origin,
                modified_ts_ns,
                ..chunk.clone()
            }));
        let size = self.size_over(base_size);
        if entry.chunks.is_empty() && size > 0 {
            // The S3 gateway cannot read a file that is all hole.
            entry.chunks.push(Chunk {
                modified_ts_ns: latest + 1,
                ..transfers.volumes.upload(size - 1, &vec![0].into(), false)?
            });
        }
        entry.resize(size);
        Ok(())
    }

    /// Forgets the changes. Returns the chunks uploaded for them, and those never needed.
    pub fn clear(&mut self, transfers: &Transfers) -> (Vec<Chunk>, Vec<Chunk>) {
        self.with_buffer(transfers, Runs::take);
        let pending = std::mem::take(&mut self.pending);
        (pending.uploaded, pending.unused)
    }

    pub fn base_view(&mut self, cache: &Cache) -> Result<&Extents> {
        let view = self
            .base_view
            .take()
            .map_or_else(|| cache.resolve(&self.base.chunks).map(Extents::of), Ok)?;
        Ok(self.base_view.insert(view))
    }

    /// Uploads under way must have been awaited.
    pub fn plan(&mut self, range: Range<u64>, cache: &Cache) -> Result<Plan> {
        let range = range.start.min(self.size())..range.end.min(self.size());
        let shown = self
            .pending
            .cut
            .map_or(self.base_size, |cut| cut.min(self.base_size));
        if range.start < shown {
            require_local_data(&self.base)?;
        }
        self.base_view(cache)?;
        let (origin, inline) = (self.origin(self.base_size), self.base.inline());
        let mut plan = Plan {
            range: range.clone(),
            ..Plan::default()
        };
        let from_base = |plan: &mut Plan, part: Range<u64>| {
            let end = part.end.min(shown).max(part.start);
            plan.slices.extend(
                self.base_view
                    .iter()
                    .flat_map(|view| view.slices(part.start..end))
                    .map(|slice| (slice, 0)),
            );
            plan.slices
                .extend((end < part.end).then_some(((end..part.end, None), 0)));
            let held = inline
                .get(part.start as usize..inline.len().min(end as usize))
                .filter(|held| !held.is_empty());
            plan.patches
                .extend(held.map(|held| (part.start, held.to_vec())));
        };
        let split = origin.clamp(range.start, range.end);
        from_base(&mut plan, range.start..split);
        let own = split.saturating_sub(origin)..range.end.saturating_sub(origin);
        for (part, chunk) in self.pending.uploaded_view.slices(own.clone()) {
            let part = part.start + origin..part.end + origin;
            match chunk {
                Some(_) => plan.slices.push(((part, chunk), origin)),
                None => from_base(&mut plan, part),
            }
        }
        plan.patches.extend(
            self.pending
                .buffer
                .within(own)
                .map(|(start, run)| (start + origin, run.to_vec())),
        );
        Ok(plan)
    }
}

/// An entry that only mirrors a cloud bucket has no chunks, and must not read as zeros.
fn require_local_data(entry: &Entry) -> Result<()> {
    let is_absent = entry.chunks.is_empty() && entry.content.is_empty() && entry.size() > 0;
    if is_absent && entry.remote_entry.is_some() {
        Err(Errno::REMOTE)
    } else {
        Ok(())
    }
}

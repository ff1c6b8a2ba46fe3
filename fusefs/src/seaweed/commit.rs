//! Brings a file's changes to the filer: first the data, then, under a lease, the entry.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use super::buffers::CHUNK;
use super::client::Client;
use super::content::Content;
use super::filer::Place;
use super::inode::Inode;
use super::leases::Turn;
use super::proto::{Chunk, Entry};
use super::retry::Attempt;
use super::workers;
use crate::store::{Errno, Result};

/// How long the news of another mount's rename may take to arrive.
const EVENT_LAG: Duration = Duration::from_millis(200);
/// A chunk's worth of file that lies in more pieces than this is rewritten as one.
const MOST_PIECES: usize = 32;
/// Changes to a file that stays open reach other mounts after about this long.
const WRITE_BEHIND: Duration = Duration::from_secs(5);

impl Client {
    /// Runs `work` with the inode's content, which exists only for that long unless it is open.
    /// The caller cannot count on its base being loaded, only on `commit` fetching it.
    pub fn with_content<T>(&self, inode: &Inode, work: impl FnOnce(&mut Content) -> T) -> T {
        let mut slot = inode.content.lock();
        let outcome = work(slot.get_or_insert_default());
        slot.take_if(|content| content.handles == 0);
        outcome
    }

    /// Holds the entry's directory, and with it any record that hard links in others share.
    pub fn hold(turn: &mut Turn, place: &Place) -> Attempt<Option<Entry>> {
        let Some(entry) = turn.find(place)? else {
            return Ok(None);
        };
        if entry.hard_link_id.is_empty() {
            return Ok(Some(entry));
        }
        turn.hold(&format!("link:{:x?}", entry.hard_link_id))?;
        turn.find(place)
    }

    /// Does nothing for a file without changes. If it fails, they are lost, and every descriptor
    /// that is open for writing reports that from then on.
    pub fn commit(&self, inode: &Inode, content: &mut Content, durable: bool) -> Result<()> {
        if content.orphaned || content.dirty_since().is_none() {
            return Ok(());
        }
        let wrote = content.changes_data();
        let mut sent = false;
        let stored = content.upload_all(durable, &self.transfers).and_then(|()| {
            if durable {
                self.transfers.volumes.sync_those_of(content.uploaded())?;
            }
            self.check_locks(inode.node)?;
            self.update(inode, |entry, in_doubt| {
                sent = true;
                let landed = in_doubt && content.has_landed_in(entry, &self.transfers.cache)?;
                if landed {
                    Ok(())
                } else {
                    content.apply_to(entry, &self.transfers)
                }
            })
        });
        let stored = stored.inspect_err(|&error| {
            self.lose_changes(inode, content, error, !sent && error != Errno::IO)
        })?;
        self.filer.discard(content.clear(&self.transfers).1);
        content.rebase(stored);
        if wrote
            && content.base.chunks.len() > MOST_PIECES
            && let Err(error) = self.defragment(inode, content)
        {
            tracing::warn!("cannot defragment {}: {error}", content.base.name);
        }
        inode.publish(content);
        Ok(())
    }

    pub fn lose_changes(
        &self,
        inode: &Inode,
        content: &mut Content,
        error: Errno,
        free_chunks: bool,
    ) {
        let (uploaded, unused) = content.clear(&self.transfers);
        if free_chunks {
            self.filer.discard([uploaded, unused].concat());
        }
        content.losses = (content.losses.0 + 1, Some(error));
        if content.handles > 0 {
            tracing::warn!("changes to {} are lost: {error}", content.base.name);
            inode.publish(content);
        }
        let mut seen = inode.seen.lock();
        (seen.confirmed, seen.cached_version) = (None, 0);
        self.expire(inode.node);
    }

    /// Edits the inode's current entry. `edit` is told whether it may have been stored before.
    pub fn update(
        &self,
        inode: &Inode,
        mut edit: impl FnMut(&mut Entry, bool) -> Result<()>,
    ) -> Result<Entry> {
        let mut attempt = || {
            self.leases.transact(|turn| {
                let find = |place: &_| match turn.recall(place)? {
                    None => Self::hold(turn, place),
                    known => Ok(known),
                };
                let (place, mut entry) = self.locate(inode, find)?;
                entry.claim(inode.node);
                edit(&mut entry, turn.in_doubt)?;
                turn.update(&place.directory, entry)
            })
        };
        match attempt() {
            Err(Errno::STALE) if inode.seen.lock().is_open => {
                thread::sleep(EVENT_LAG);
                attempt()
            }
            outcome => outcome,
        }
    }

    /// Without this, logs and databases would come to need a request for every few bytes, and
    /// each commit would carry a longer list than the one before.
    fn defragment(&self, inode: &Inode, content: &mut Content) -> Result<()> {
        let window = CHUNK as u64;
        let Some(newest) = content
            .base
            .chunks
            .iter()
            .max_by_key(|chunk| chunk.modified_ts_ns)
        else {
            return Ok(());
        };
        let (start, stamp) = (
            newest.start() - newest.start() % window,
            newest.modified_ts_ns,
        );
        let view = content.base_view(&self.transfers.cache)?;
        let pieces: Vec<_> = view
            .slices(start..start + window)
            .filter(|slice| slice.1.is_some())
            .map(|slice| slice.0)
            .collect();
        if pieces.len() <= MOST_PIECES {
            return Ok(());
        }
        let range = pieces[0].start..pieces[pieces.len() - 1].end;
        let data = self
            .gather(content.plan(range.clone(), &self.transfers.cache)?, false)?
            .concat()
            .into();
        // Durable, as what it replaces may have been.
        let joined = Chunk {
            modified_ts_ns: stamp + 1,
            ..self.transfers.volumes.upload(range.start, &data, true)?
        };
        self.transfers.cache.keep(&joined, &data);
        let mut sent = false;
        let stored = self.update(inode, |entry, _| {
            if entry.version() != content.version {
                return Err(Errno::AGAIN);
            }
            sent = true;
            entry.chunks.push(joined.clone());
            Ok(())
        });
        match stored {
            Ok(entry) => content.rebase(entry),
            Err(Errno::AGAIN) if !sent => self.filer.discard(vec![joined]),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Commits every open file, or only those whose changes have waited long enough.
    pub fn commit_all(&self, only_overdue: bool) -> Result<()> {
        let is_due = |since: Instant| !only_overdue || since.elapsed() > WRITE_BEHIND;
        let writers: Vec<_> = self
            .writers
            .lock()
            .values()
            .map(|writers| writers.0.clone())
            .collect();
        let commit = |inode: &Inode| {
            self.with_content(inode, |content| match content.dirty_since() {
                Some(since) if is_due(since) => self.commit(inode, content, false),
                _ => Ok(()),
            })
        };
        let failure = OnceLock::new();
        workers::for_each(&writers, |inode| {
            if let Err(error) = commit(inode) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

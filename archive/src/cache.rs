//! Reads any part of any file of a chain, fetching only the blocks that it lies in.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use bytes::Bytes;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::buffer::Buffer;
use crate::error::Context;
use crate::format::{self, BLOCK};
use crate::tree::Entry;
use crate::{Archive, Error, Progress, Result};

const NAME: &str = "the archive's local copy";
/// Blocks held in memory where there is no local copy.
const RECENT: usize = 32;
/// A request for part of a large file takes this many blocks of it.
const READ_AHEAD: usize = 4;
const DOWNLOAD_RUN: usize = 16;
const DOWNLOADS: usize = 4;

/// An archive's number in the chain, and a block's in that archive.
type Key = (usize, usize);

pub struct Cache {
    archives: Vec<Archive>,
    /// One for each archive, or none at all.
    copies: Vec<Copy>,
    is_downloaded: AtomicBool,
    state: Mutex<State>,
    fetched: Condvar,
}

struct Copy {
    /// They share one file, each from its own start.
    file: Arc<File>,
    start: u64,
    present: Vec<AtomicBool>,
}

#[derive(Default)]
struct State {
    /// The blocks that a reader is waiting for.
    fetching: HashSet<Key>,
    recent: VecDeque<(Key, Bytes)>,
}

impl Cache {
    /// Keeps only the last few blocks.
    pub fn bounded(archives: Vec<Archive>) -> Self {
        Self {
            archives,
            copies: Vec::new(),
            is_downloaded: false.into(),
            state: Mutex::default(),
            fetched: Condvar::new(),
        }
    }

    /// Keeps every block, in memory that can be swapped, as an upper layer on tmpfs is.
    pub fn keeping_all(archives: Vec<Archive>) -> Result<Self> {
        let file = Arc::new(File::from(
            memfd_create("sandkeep-cache", MemfdFlags::CLOEXEC).doing("create", NAME)?,
        ));
        let mut end = 0;
        let copy = |archive: &Archive| {
            let start = end;
            end += archive.layout.blocks() as u64 * BLOCK;
            Copy {
                file: Arc::clone(&file),
                start,
                present: (0..archive.layout.blocks()).map(|_| false.into()).collect(),
            }
        };
        Ok(Self {
            copies: archives.iter().map(copy).collect(),
            ..Self::bounded(archives)
        })
    }

    /// Short only at the end of the file.
    pub fn read(&self, entry: &Entry, offset: u64, len: usize) -> Result<Vec<u8>> {
        let wanted = offset.min(entry.size)..entry.size.min(offset.saturating_add(len as u64));
        let mut bytes = vec![0; (wanted.end - wanted.start) as usize];
        let last_block = format::block_count(entry.data_end());
        for (position, stored) in entry.stored_runs(wanted.clone()) {
            for number in (stored.start / BLOCK) as usize..format::block_count(stored.end) {
                let block_start = number as u64 * BLOCK;
                let (from, to) = (
                    stored.start.max(block_start),
                    stored.end.min(block_start + BLOCK),
                );
                let into = &mut bytes[(position - wanted.start + from - stored.start) as usize..]
                    [..(to - from) as usize];
                // A program that is being started reads here and there, and waits for each read.
                let ahead = if self.copies.is_empty() && position > 0 {
                    READ_AHEAD
                } else {
                    1
                };
                self.copy_out(
                    entry.archive.into(),
                    number..last_block.min(number + ahead),
                    from,
                    into,
                )?;
            }
        }
        Ok(bytes)
    }

    fn is_copied(&self, (archive, block): Key) -> bool {
        self.copies
            .get(archive)
            .is_some_and(|copy| copy.present[block].load(Ordering::Acquire))
    }

    /// Fills `into` from `position` of the archive, which lies in the first of `blocks`.
    fn copy_out(
        &self,
        archive: usize,
        blocks: Range<usize>,
        position: u64,
        into: &mut [u8],
    ) -> Result<()> {
        let key = (archive, blocks.start);
        loop {
            if self.is_copied(key) {
                let copy = &self.copies[archive];
                return copy
                    .file
                    .read_exact_at(into, copy.start + position)
                    .doing("read", NAME);
            }
            let mut state = self.state.lock().expect("no panic");
            if let Some((_, block)) = state.recent.iter().find(|(held, _)| *held == key) {
                into.copy_from_slice(&block[(position % BLOCK) as usize..][..into.len()]);
                return Ok(());
            }
            if state.fetching.contains(&key) {
                drop(self.fetched.wait(state));
                continue;
            }
            let claimed = blocks
                .clone()
                .take_while(|&block| state.fetching.insert((archive, block)))
                .count();
            let claimed = blocks.start..blocks.start + claimed;
            drop(state);
            let keep = |block, bytes: &[u8]| self.keep((archive, block), bytes);
            let fetched =
                self.archives[archive].read_blocks(claimed.clone(), &mut Buffer::default(), keep);
            self.state
                .lock()
                .expect("no panic")
                .fetching
                .retain(|(held, block)| *held != archive || !claimed.contains(block));
            self.fetched.notify_all();
            let is_recent =
                || (self.state.lock().expect("no panic").recent.iter()).any(|it| it.0 == key);
            if fetched.is_err() && !self.is_copied(key) && !is_recent() {
                return fetched;
            }
        }
    }

    fn keep(&self, key: Key, bytes: &[u8]) -> Result<()> {
        match self.copies.get(key.0) {
            Some(_) if self.is_copied(key) => {}
            Some(copy) => {
                copy.file
                    .write_all_at(bytes, copy.start + key.1 as u64 * BLOCK)
                    .doing("write", NAME)?;
                copy.present[key.1].store(true, Ordering::Release);
            }
            None => {
                let recent = &mut self.state.lock().expect("no panic").recent;
                recent.truncate(RECENT - 1);
                recent.push_front((key, Bytes::copy_from_slice(bytes)));
            }
        }
        Ok(())
    }

    /// The stored bytes that have been copied, and all of them.
    pub fn progress(&self) -> (u64, u64) {
        let total: u64 = self.archives.iter().map(Archive::size).sum();
        let missing = self
            .archives
            .iter()
            .enumerate()
            .flat_map(|(number, archive)| {
                let missing = (0..archive.layout.blocks())
                    .filter(move |&block| !self.is_copied((number, block)));
                missing.map(|block| archive.layout.stored_range(block..block + 1))
            });
        (
            total - missing.map(|range| range.end - range.start).sum::<u64>(),
            total,
        )
    }

    /// Copies every block that is still missing, giving way to readers. After a failure it can be
    /// called again.
    pub fn download(&self, progress: &Progress) -> Result<()> {
        let runs: Vec<Key> = (self.archives.iter().enumerate().rev())
            .flat_map(|(number, archive)| {
                (0..archive.layout.blocks())
                    .step_by(DOWNLOAD_RUN)
                    .map(move |block| (number, block))
            })
            .collect();
        let next = AtomicUsize::new(0);
        let work = || {
            // On Linux this reaches the calling thread alone. The workload comes first.
            let _ = rustix::process::nice(19);
            let (mut buffer, mut outcome) = (Buffer::default(), Ok(()));
            while let Some(&(number, first)) = runs.get(next.fetch_add(1, Ordering::Relaxed)) {
                let archive = &self.archives[number];
                let end = archive.layout.blocks().min(first + DOWNLOAD_RUN);
                let missing = |from| (from..end).find(|&block| !self.is_copied((number, block)));
                let mut from = first;
                while let Some(first) = missing(from) {
                    from = first;
                    let fetched = archive.read_blocks(first..end, &mut buffer, |block, bytes| {
                        from = block + 1;
                        let state = self.state.lock().expect("no panic");
                        drop(self.fetched.wait_timeout_while(
                            state,
                            Duration::from_millis(100),
                            |state| !state.fetching.is_empty(),
                        ));
                        progress
                            .check()
                            .and_then(|()| self.keep((number, block), bytes))
                    });
                    match fetched {
                        // One bad block must not keep the others from being saved.
                        Err(Error::Damaged(_)) => (outcome, from) = (fetched, from + 1),
                        other => other?,
                    }
                }
            }
            outcome
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..DOWNLOADS).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("no panic"))
        })?;
        self.is_downloaded.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub fn is_downloaded(&self) -> bool {
        self.is_downloaded.load(Ordering::Relaxed)
    }
}

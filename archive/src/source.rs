//! Opens an archive: by its index where it has one and can be read anywhere, else as a stream.

mod stream;

use std::cell::OnceCell;
use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};

use rayon::prelude::*;
pub(crate) use stream::Stream;

use crate::buffer::Buffer;
use crate::error::Context;
use crate::format::reader::TarReader;
use crate::format::{self, BLOCK, LARGEST_STORED, Layout};
use crate::transfer::{self, Opened, Store};
use crate::{Error, Location, Manifest, Progress, Result, Tree, workers};

pub(crate) enum Source {
    Indexed(Box<Archive>, Tree),
    Stream(Box<Stream>),
}

impl Source {
    pub fn open(location: &Location, progress: &Arc<Progress>) -> Result<Self> {
        let (input, size, lacks_index) = match transfer::open(location, progress)? {
            Opened::Stream(input, size) => (input, size, false),
            Opened::Ranged(store, tail) => match Archive::from_tail(location, &store, &tail)? {
                Some((archive, tree)) => return Ok(Self::Indexed(Box::new(archive), tree)),
                None => (store.reader(0..store.size), store.size, true),
            },
        };
        let stream = Stream::open(input, size, progress)?;
        // Known before anything is written. Someone may have gzipped a whole archive, though.
        if lacks_index && stream.manifest.sandkeep.is_some() && !stream.is_compressed {
            return Err(Error::damaged("the index at its end is missing"));
        }
        Ok(Self::Stream(Box::new(stream)))
    }
}

/// An archive with an index. Every byte that it hands out has matched its checksum.
pub struct Archive {
    pub manifest: Manifest,
    pub processes: Option<Vec<u8>>,
    pub location: Location,
    pub(crate) store: Store,
    pub(crate) layout: Layout,
}

impl Archive {
    /// Opens an archive that must have an index.
    pub fn open(location: &Location, progress: &Arc<Progress>) -> Result<(Self, Tree)> {
        match Source::open(location, progress)? {
            Source::Indexed(archive, tree) => Ok((*archive, tree)),
            Source::Stream(_) => Err(Error::Invalid(format!(
                "{location} cannot be read by its index: that takes an archive made by sandkeep, in a file or in a store that serves ranges"
            ))),
        }
    }

    fn from_tail(location: &Location, store: &Store, tail: &[u8]) -> Result<Option<(Self, Tree)>> {
        let (index, front) = std::thread::scope(|scope| {
            let front = OnceCell::new();
            let index = Layout::read(store.size, tail, |range| {
                // Where the index takes a request of its own, the head need not wait for it.
                if store.is_remote() && !range.is_empty() {
                    front.get_or_init(|| scope.spawn(|| store.read(0..BLOCK.min(store.size))));
                }
                store.read(range)
            });
            (
                index,
                front.into_inner().map(|it| it.join().expect("no panic")),
            )
        });
        let Some((layout, tree)) = index? else {
            return Ok(None);
        };
        let front = front.transpose()?.unwrap_or_default();
        let mut archive = Self {
            manifest: Manifest::default(),
            processes: None,
            location: location.clone(),
            store: store.clone(),
            layout,
        };
        archive.read_head(&front, tree.entries[0].offset)?;
        Ok(Some((archive, tree)))
    }

    /// Reads the members before `end`, where the root's header ends.
    fn read_head(&mut self, front: &[u8], end: u64) -> Result<()> {
        let mut head = Vec::new();
        let blocks = 0..format::block_count(end.min(2 * format::METADATA_LIMIT));
        self.read_blocks_after(front, blocks, &mut Buffer::default(), |number, block| {
            head.extend_from_slice(block);
            let stored = self.layout.stored_range(0..number + 1).end;
            format::check_expansion(end.min(head.len() as u64), stored)
        })?;
        let mut reader = TarReader::new(&head[..]);
        self.manifest = stream::read_manifest(&mut reader)?;
        if reader
            .next()?
            .is_some_and(|member| member.path == format::PROCESSES)
        {
            self.processes = Some(reader.content()?);
        }
        Ok(())
    }

    /// The bytes stored.
    pub fn size(&self) -> u64 {
        self.store.size
    }

    /// What tells it from every other archive, compressed or not.
    pub fn id(&self) -> &str {
        &self.layout.id
    }

    /// How many threads to read it on. A compressed block takes each of them two buffers.
    pub(crate) fn threads(&self) -> usize {
        match self.layout.is_compressed {
            true => self.store.threads().min(8),
            false => self.store.threads(),
        }
    }

    /// Fetches consecutive blocks in one request, and hands each to `sink` with its number.
    pub(crate) fn read_blocks(
        &self,
        blocks: Range<usize>,
        block: &mut Buffer,
        sink: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.read_blocks_after(&[], blocks, block, sink)
    }

    /// The same, where their first stored bytes have been `fetched`.
    fn read_blocks_after(
        &self,
        fetched: &[u8],
        blocks: Range<usize>,
        block: &mut Buffer,
        mut sink: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let from = |first, fetched| {
            let Range { start, end } = self.layout.stored_range(first..blocks.end);
            let rest = end.min(start + <[u8]>::len(fetched) as u64)..end;
            fetched.chain(self.store.reader(rest))
        };
        let mut input = from(blocks.start, fetched);
        for number in blocks.clone() {
            let stored = self.layout.stored_range(number..number + 1);
            let mut fetch = |input: &mut dyn Read| {
                let room = block.room((stored.end - stored.start) as usize);
                input.read_exact(room).doing("read", &self.location)?;
                self.layout.decode(number, block)
            };
            match fetch(&mut input) {
                // The damage may have been done on the way.
                Err(Error::Damaged(_)) if self.store.is_remote() => {
                    input = from(number, &[]);
                    fetch(&mut input)?
                }
                other => other?,
            }
            sink(number, block)?;
        }
        Ok(())
    }

    /// Reads the runs of blocks that are `wanted`, on the caller's workers. Threads take distant
    /// parts of the archive, and so seldom wait for one directory's lock.
    pub(crate) fn for_each_block<S>(
        &self,
        progress: &Progress,
        wanted: impl Fn(Range<u64>) -> bool + Sync,
        state: impl Fn() -> S + Sync,
        sink: impl Fn(&mut S, Range<u64>, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let run = (self.layout.blocks() / self.threads())
            .clamp(1, if self.store.is_remote() { 6 } else { 2 });
        let runs = (0..self.layout.blocks())
            .into_par_iter()
            .step_by(run)
            .with_max_len(1);
        let buffers = Mutex::new(Vec::new());
        // There may be a thread for each connection. More writers than cores only fight over locks.
        let (free_cores, core_freed) = (Mutex::new(workers::cores()), Condvar::new());
        runs.try_for_each(|first| {
            let blocks = first..self.layout.blocks().min(first + run);
            let stored = self.layout.stored_range(blocks.clone());
            if !wanted(first as u64 * BLOCK..blocks.end as u64 * BLOCK) {
                progress.done.add(stored.end - stored.start);
                return Ok(());
            }
            let used = buffers.lock().expect("no panic").pop();
            let mut buffer = used.unwrap_or_else(|| Buffer::with_capacity(LARGEST_STORED));
            let mut state = state();
            self.read_blocks(blocks, &mut buffer, |number, block| {
                progress.check()?;
                *core_freed
                    .wait_while(free_cores.lock().expect("no panic"), |free| *free == 0)
                    .expect("no panic") -= 1;
                let sunk = sink(
                    &mut state,
                    format::block_range(number, self.layout.body_len),
                    block,
                );
                *free_cores.lock().expect("no panic") += 1;
                core_freed.notify_one();
                sunk?;
                let stored = self.layout.stored_range(number..number + 1);
                progress.done.add(stored.end - stored.start);
                Ok(())
            })?;
            buffers.lock().expect("no panic").push(buffer);
            Ok::<_, Error>(())
        })?;
        let body = self.layout.stored_range(0..self.layout.blocks());
        progress.done.add(self.size() - body.end);
        Ok(())
    }
}

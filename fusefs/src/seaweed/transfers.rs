//! Moves data between open files and the volumes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{Receiver, channel};

use super::buffers::{self, CHUNK};
use super::cache::Cache;
use super::proto::{Chunk, Entry};
use super::siblings::Siblings;
use super::volumes::Volumes;
use super::workers::Workers;
use crate::store::Result;

/// What all open files share.
pub struct Transfers {
    pub volumes: Arc<Volumes>,
    pub cache: Cache,
    pub siblings: Siblings,
    uploaders: Workers,
    /// The bytes that have been written and are not on their way yet.
    pub buffered: AtomicUsize,
}

impl Transfers {
    pub fn new(volumes: Volumes) -> Self {
        let volumes = Arc::new(volumes);
        Self {
            cache: Cache::new(volumes.clone()),
            volumes,
            siblings: Siblings::default(),
            uploaders: Workers::new(4, 0),
            buffered: AtomicUsize::new(0),
        }
    }

    /// Waits until an uploader is free.
    pub fn start_upload(&self, offset: u64, data: Vec<u8>) -> Receiver<Result<Chunk>> {
        let (done, outcome) = channel();
        let volumes = self.volumes.clone();
        // Syncing large data as it arrives keeps the disk busy meanwhile, and `fsync` short.
        self.uploaders.run(move || {
            let data = buffers::share(data);
            let _ = done.send(volumes.upload(offset, &data, data.len() == CHUNK));
        });
        outcome
    }

    /// A new chunk with the bytes that `chunk` has for this range of the file.
    pub fn copy(&self, chunk: &Chunk, range: Range<u64>, durable: bool) -> Result<Chunk> {
        let mut parts = Vec::new();
        self.cache.read(chunk, range.clone(), true, &mut parts)?;
        self.volumes
            .upload(range.start, &parts.concat().into(), durable)
    }

    /// Returns the chunks that are no longer needed. One that spans `size` is replaced by a copy of
    /// its start, because the S3 gateway cannot read a chunk that is shorter than its blob.
    pub fn truncate(&self, chunks: &mut Vec<Chunk>, size: u64) -> Result<Vec<Chunk>> {
        let mut dropped: Vec<_> = chunks
            .extract_if(.., |chunk| chunk.start() >= size)
            .collect();
        for chunk in chunks.iter_mut().filter(|chunk| chunk.end() > size) {
            let copy = Chunk {
                modified_ts_ns: chunk.modified_ts_ns,
                ..self.copy(chunk, chunk.start()..size, true)?
            };
            dropped.push(std::mem::replace(chunk, copy));
        }
        Ok(dropped)
    }

    /// Other clients lose inline bytes when the entry has chunks too, or is a hard link.
    pub fn move_inline_to_chunk(&self, entry: &mut Entry) -> Result<()> {
        let inline = entry.inline();
        if !inline.is_empty() {
            entry.chunks.push(Chunk {
                modified_ts_ns: 1,
                ..self.volumes.upload(0, &inline, true)?
            });
        }
        entry.content.clear();
        Ok(())
    }
}

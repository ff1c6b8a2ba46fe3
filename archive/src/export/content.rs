//! Makes the blocks of a planned archive from the live files.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Plan;
use super::members::Members;
use super::payload::Blocks;
use crate::buffer::Buffer;
use crate::error::Context;
use crate::format::{self, BLOCK, Checksum, index};
use crate::path::printable;
use crate::tree::{Digest, Entry, Tree};
use crate::{Error, Layers, Progress, Result, dir};

/// What is learned of a block by making it.
#[derive(Clone, PartialEq)]
pub(super) struct Hashes {
    checksum: Checksum,
    /// Of each file's piece in the block, with the file's entry.
    pieces: Arc<[(usize, Digest)]>,
}

impl Plan {
    pub(super) fn all_hashes(&self, progress: &Progress) -> Result<Vec<Hashes>> {
        let mut scratch = Buffer::default();
        self.hashes.complete(|number| {
            progress
                .check()
                .and_then(|()| self.block(number, &mut scratch))
        })
    }
}

/// Each entry that has data, with its digest, in order.
pub(super) fn digests(blocks: &[Hashes]) -> impl Iterator<Item = (usize, Digest)> {
    let mut pieces = blocks.iter().flat_map(|block| &*block.pieces).peekable();
    std::iter::from_fn(move || {
        let &(at, first) = pieces.next()?;
        let rest = std::iter::from_fn(|| pieces.next_if(|(other, _)| *other == at));
        Some((at, rest.fold(first, |sum, (_, piece)| sum.plus(*piece))))
    })
}

impl Blocks for Plan {
    fn head_len(&self) -> u64 {
        self.tree.entries[0].offset
    }

    fn body_len(&self) -> u64 {
        self.body_len
    }

    fn size(&self) -> u64 {
        self.size()
    }

    fn block(&self, number: usize, block: &mut Buffer) -> Result<()> {
        let window = format::block_range(number, self.body_len);
        // What it held before is not cleared: the head, headers, data and padding cover it.
        let block = block.room((window.end - window.start) as usize);
        copy_overlap(&self.head, 0, block, window.start);
        let entries = &self.tree.entries;
        let end_of = |at: usize| format::padded(entries[at].data_end());
        let first =
            entries.partition_point(|entry| format::padded(entry.data_end()) <= window.start);
        let (mut members, mut files) = (
            Members::new(&self.tree),
            Files::new(&self.layers, &self.tree),
        );
        let (mut headers, mut pieces) = (Vec::new(), Vec::new());
        for (at, entry) in entries
            .iter()
            .enumerate()
            .skip(first)
            .filter(|(_, entry)| entry.exists())
        {
            let start = at.checked_sub(1).map_or(self.head.len() as u64, end_of);
            if start >= window.end {
                break;
            }
            if entry.offset > window.start {
                headers.clear();
                members.headers(at).write(entry, &mut headers);
                copy_overlap(&headers, start, block, window.start);
            }
            if entry.offset < window.end && entry.stored_len() > 0 {
                files.read(at, entry.runs_in(window.clone()), block)?;
                let (from, to) = (
                    entry.offset.max(window.start),
                    entry.data_end().min(window.end),
                );
                let piece = &block[(from - window.start) as usize..(to - window.start) as usize];
                pieces.push((at, Digest::of(from - entry.offset, piece)));
                block[(to - window.start) as usize..(format::padded(to) - window.start) as usize]
                    .fill(0);
            }
        }
        if self.hashes.record(
            number,
            Hashes {
                checksum: format::checksum(block),
                pieces: pieces.into(),
            },
        ) {
            return Ok(());
        }
        Err(Error::Changed(format!(
            "a file at or after {}",
            printable(&self.tree.path(first))
        )))
    }

    /// This is the last chance to fail: an upload is committed by its last byte.
    fn trailer(&self, progress: &Progress) -> Result<Vec<u8>> {
        let blocks = self.all_hashes(progress)?;
        self.mapped.check(self, digests(&blocks))?;
        let checksums: Vec<_> = blocks.iter().map(|block| block.checksum).collect();
        Ok(index::trailer(
            self.body_len,
            &self.tree,
            digests(&blocks).map(|(_, digest)| digest),
            &checksums,
        ))
    }
}

/// Copies what `source` and `block` share of the archive, given where each starts in it.
fn copy_overlap(source: &[u8], source_start: u64, block: &mut [u8], block_start: u64) {
    let source = source
        .get(block_start.saturating_sub(source_start) as usize..)
        .unwrap_or_default();
    let block = &mut block[source_start.saturating_sub(block_start) as usize..];
    let len = source.len().min(block.len());
    block[..len].copy_from_slice(&source[..len]);
}

/// Reads the scanned files, and fails on one that is no longer what was scanned.
pub(super) struct Files<'a> {
    layers: &'a Layers,
    tree: &'a Tree,
    /// The last directory used, by its entry and its layer.
    directory: Option<((u32, bool), OwnedFd)>,
    buffer: Vec<u8>,
}

impl<'a> Files<'a> {
    pub fn new(layers: &'a Layers, tree: &'a Tree) -> Self {
        Self {
            layers,
            tree,
            directory: None,
            buffer: Vec::new(),
        }
    }

    /// The digest that entry `at` would have, were it stored where `stored` is.
    pub fn digest(&mut self, at: usize, stored: &Entry) -> Result<Digest> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.resize(buffer.len().max(stored.stored_len().min(BLOCK) as usize), 0);
        let (mut digest, mut start) = (Digest::default(), stored.offset);
        while start < stored.data_end() {
            let end = (start + 1).next_multiple_of(BLOCK).min(stored.data_end());
            self.read(at, stored.runs_in(start..end), &mut buffer)?;
            digest = digest.plus(Digest::of(
                start - stored.offset,
                &buffer[..(end - start) as usize],
            ));
            start = end;
        }
        self.buffer = buffer;
        Ok(digest)
    }

    /// Reads each run of entry `at` from its place in the file into its range of `buffer`.
    fn read(
        &mut self,
        at: usize,
        mut runs: impl Iterator<Item = (u64, Range<usize>)>,
        buffer: &mut [u8],
    ) -> Result<()> {
        let (tree, entry) = (self.tree, &self.tree.entries[at]);
        let path = || printable(&tree.path(at));
        let status = self.open(at).and_then(|file| {
            runs.try_for_each(|(position, range)| {
                file.read_exact_at(&mut buffer[range], position)
            })?;
            dir::stat(file, b"")
        });
        match status.doing_with("read", path) {
            Ok(status)
                if dir::stamp(&status, entry.stamp.in_upper) == entry.stamp
                    && status.stx_size == entry.size =>
            {
                Ok(())
            }
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::UnexpectedEof => {
                Err(Error::Changed(path()))
            }
            Err(error) if !error.is_vanished() => Err(error),
            _ => Err(Error::Changed(path())),
        }
    }

    fn open(&mut self, at: usize) -> std::io::Result<File> {
        let entry = &self.tree.entries[at];
        let key = (entry.parent, entry.stamp.in_upper);
        let directory = match self.directory.take() {
            Some((cached, directory)) if cached == key => directory,
            _ => dir::locate_dir(
                self.layers.top(key.1),
                &self.tree.path(entry.parent as usize),
            )?,
        };
        dir::open_file(&self.directory.insert((key, directory)).1, &entry.name)
    }
}

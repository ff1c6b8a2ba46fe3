//! An archive that is read from front to back: a pipe, or one of upstream's. A thread reads,
//! decompresses and hashes ahead of the caller. The checksums come last, so only the end of the
//! stream proves what came before.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use crate::buffer::{Piece, Pool};
use crate::error::Context;
use crate::format::index::{self, END_MARKER, Footer, TRAILER_LIMIT};
use crate::format::reader::{Member, TarReader};
use crate::format::{self, BLOCK, Checksum, RECORD, frames};
use crate::path::is_within;
use crate::tree::Entry;
use crate::{Error, Manifest, Progress, Result};

pub(crate) struct Stream {
    pub manifest: Manifest,
    pub processes: Option<Vec<u8>>,
    pub is_compressed: bool,
    /// Known once the index has been read and has matched.
    pub id: Option<String>,
    pub tar: TarReader<Blocks>,
}

pub(super) fn read_manifest(tar: &mut TarReader<impl BufRead>) -> Result<Manifest> {
    let foreign = || {
        Error::Invalid(
            "this is not a sandbox archive: it does not start with .blaxel-archive/manifest.json"
                .into(),
        )
    };
    loop {
        match tar.next() {
            Ok(Some(member)) if member.path == format::MANIFEST => {
                return Manifest::parse(&tar.content()?);
            }
            // An archive made with tar by hand lists the directories first.
            Ok(Some(member))
                if member.entry.is_dir()
                    && matches!(&*member.path, b"" | format::OWN_DIRECTORY) => {}
            Ok(_) => return Err(foreign()),
            Err(Error::Damaged(why)) => {
                return Err(Error::damaged(format!("{why}; is it a sandbox archive?")));
            }
            Err(error) => return Err(error),
        }
    }
}

impl Stream {
    pub fn open(input: Box<dyn Read + Send>, size: u64, progress: &Arc<Progress>) -> Result<Self> {
        progress.total.add(size);
        let mut input = Counted(input, Arc::clone(progress));
        let mut magic = Vec::new();
        (&mut input)
            .take(4)
            .read_to_end(&mut magic)
            .doing("read", "the archive")?;
        let input = io::Cursor::new(magic.clone()).chain(input);
        let buffered = |input| BufReader::with_capacity(128 * 1024, input);
        let (input, is_compressed): (Box<dyn Read + Send>, _) = match &magic[..] {
            [0x1f, 0x8b, ..] => (
                Box::new(flate2::bufread::MultiGzDecoder::new(buffered(input))),
                true,
            ),
            magic if magic == frames::FRAME_MAGIC => (
                Box::new(zstd::Decoder::with_buffer(buffered(input)).doing("read", "the archive")?),
                true,
            ),
            _ => (Box::new(input), false),
        };
        let mut tar = TarReader::new(Blocks::read_ahead(input));
        tar.stored = is_compressed.then(|| Arc::clone(progress));
        Ok(Self {
            manifest: read_manifest(&mut tar)?,
            processes: None,
            is_compressed,
            id: None,
            tar,
        })
    }

    /// The next of the sandbox's own entries. None only once the whole archive has proved sound.
    pub fn next(&mut self) -> Result<Option<Member>> {
        while let Some(mut member) = self.tar.next()? {
            match &*member.path {
                _ if self.id.is_some() => return Err(Error::damaged("it goes on after its index")),
                format::PROCESSES => self.processes = Some(self.tar.content()?),
                format::INDEX => self.id = Some(self.verify(&member.entry)?),
                format::ROOT => {
                    member.path.clear();
                    return Ok(Some(member));
                }
                path if is_within(path, format::OWN_DIRECTORY) => {}
                _ => return Ok(Some(member)),
            }
        }
        // A compressed stream's own checksum is at its very end.
        io::copy(&mut self.tar.input, &mut io::sink()).doing("read", "the archive")?;
        if self.manifest.sandkeep.is_some() && self.id.is_none() {
            return Err(Error::damaged("the index at its end is missing"));
        }
        Ok(None)
    }

    /// Called just after the index's header, which is therefore in the current block. Only the end
    /// of the index is kept, for its entries have been read already.
    fn verify(&mut self, index: &Entry) -> Result<String> {
        let (blocks, body_len) = (&self.tar.input, index.offset - RECORD);
        if index.size > TRAILER_LIMIT {
            return Err(Error::damaged("its index is over the limit of 1 GiB"));
        }
        if index.rare().extents.is_some() {
            return Err(Error::damaged("its index has holes"));
        }
        let (last_block, header) = blocks.current.split_at((body_len % BLOCK) as usize);
        let mut seen = blocks.checksums[..(body_len / BLOCK) as usize].to_vec();
        seen.extend((!last_block.is_empty()).then(|| format::checksum(last_block)));
        let (mut start, mut ending) = (blake3::Hasher::new(), Vec::new());
        start.update(&header[..RECORD as usize]);
        let kept_from = index
            .data_end()
            .saturating_sub(index::ending_len(seen.len()));
        self.tar.data(|at, piece| {
            let passed = piece.len().min(kept_from.saturating_sub(at) as usize);
            start.update(&piece[..passed]);
            ending.extend_from_slice(&piece[passed..]);
            Ok(())
        })?;
        ending.extend([0; END_MARKER]);
        let footer =
            Footer::find(&ending)?.ok_or_else(|| Error::damaged("its index has no footer"))?;
        if footer.checksums_after(start, &ending)? != seen {
            return Err(Error::damaged("its contents do not match their checksums"));
        }
        Ok(footer.id())
    }
}

struct Counted(Box<dyn Read + Send>, Arc<Progress>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Our own error, so that it is told from a decoder's.
        let read = self
            .1
            .check()
            .and_then(|()| self.0.read(buffer).doing("read", "the archive"));
        read.inspect(|&len| self.1.done.add(len as u64))
            .map_err(io::Error::other)
    }
}

pub(crate) struct Blocks {
    ahead: Receiver<Result<(Piece, Checksum)>>,
    current: Piece,
    consumed: usize,
    checksums: Vec<Checksum>,
}

impl Blocks {
    fn read_ahead(mut input: Box<dyn Read + Send>) -> Self {
        let (sender, ahead) = sync_channel(4);
        let pool = Pool::default();
        let current = pool.take();
        std::thread::spawn(move || {
            loop {
                let mut block = pool.take();
                let read = block.fill_from(&mut input, BLOCK as usize);
                let is_last = read.is_err() || block.len() < BLOCK as usize;
                let read = read.map_err(|error| {
                    error
                        .downcast()
                        .unwrap_or_else(|error| Error::damaged(error.to_string()))
                });
                let checksum = format::checksum(&block);
                if sender.send(read.map(|()| (block, checksum))).is_err() || is_last {
                    break;
                }
            }
        });
        Self {
            ahead,
            current,
            consumed: 0,
            checksums: Vec::new(),
        }
    }
}

impl BufRead for Blocks {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.current.len()
            && let Ok(next) = self.ahead.recv()
        {
            let (block, checksum) = next.map_err(io::Error::other)?;
            (self.current, self.consumed) = (block, 0);
            self.checksums.push(checksum);
        }
        Ok(&self.current[self.consumed..])
    }

    fn consume(&mut self, len: usize) {
        self.consumed += len;
    }
}

impl Read for Blocks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

//! Reads a log in the order it was written, at the reader's own pace.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;

use rustix::buffer::spare_capacity;
use rustix::fs::{SeekFrom, seek};

use super::{ENTRY, Lengths, Paths, Source};

const BATCH: u64 = 128 << 10;

pub enum Piece {
    Output(Source, Vec<u8>),
    /// This many bytes were freed before the reader came to them.
    Gap(Source, u64),
}

pub struct Reader {
    stdout: Cursor,
    stderr: Cursor,
    order: Cursor,
    /// Entries of the order file: whether a notice follows, and the lengths at that moment.
    switches: VecDeque<(bool, u64, u64)>,
    in_notice: bool,
}

struct Cursor {
    path: PathBuf,
    file: Option<File>,
    offset: u64,
}

impl Reader {
    pub fn new(paths: &Paths) -> Self {
        let [stdout, stderr, order] = paths.logs().map(|path| Cursor {
            path,
            file: None,
            offset: 0,
        });
        Self {
            stdout,
            stderr,
            order,
            switches: VecDeque::new(),
            in_notice: false,
        }
    }

    /// The next pieces before `end`. None are left when the result is empty.
    pub fn read(&mut self, end: Lengths) -> Vec<Piece> {
        let (mut pieces, mut size) = (Vec::new(), 0);
        while size < BATCH && pieces.len() < 1024 {
            while self.switches.is_empty() && self.order.offset < end.order {
                self.load_switches(end.order);
            }
            let last = (false, end.stdout, end.stderr);
            let (_, stdout_end, stderr_end) = self.switches.front().copied().unwrap_or(last);
            let (source, (lost, bytes)) = if self.stdout.offset < stdout_end {
                let source = match self.in_notice {
                    true => Source::Notice,
                    false => Source::Stdout,
                };
                (source, self.stdout.read(stdout_end, BATCH))
            } else if self.stderr.offset < stderr_end {
                (Source::Stderr, self.stderr.read(stderr_end, BATCH))
            } else if let Some((notice, ..)) = self.switches.pop_front() {
                self.in_notice = notice;
                continue;
            } else {
                break;
            };
            size += bytes.len() as u64;
            pieces.extend((lost > 0).then_some(Piece::Gap(source, lost)));
            pieces.extend((!bytes.is_empty()).then_some(Piece::Output(source, bytes)));
        }
        pieces
    }

    fn load_switches(&mut self, end: u64) {
        let (lost, entries) = self.order.read(end, 512 * ENTRY as u64);
        self.in_notice &= lost == 0;
        for entry in entries.as_chunks::<ENTRY>().0 {
            let word = |index: usize| u64::from_le_bytes(entry.as_chunks().0[index]);
            let notice = word(0) == Source::Notice as u64;
            self.switches.push_back((notice, word(1), word(2)));
        }
    }

    /// The last `limit` bytes of standard output and of standard error, as text. One that was cut
    /// starts with a line that says so.
    pub fn tails(self, end: Lengths, limit: u64) -> [String; 2] {
        [(self.stdout, end.stdout), (self.stderr, end.stderr)].map(|(mut cursor, end)| {
            cursor.offset = end.saturating_sub(limit);
            let (_, mut bytes) = cursor.read(end, limit);
            let cut = end - bytes.len() as u64;
            if cut > 0 {
                let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
                let partial = bytes.iter().take(3).take_while(is_continuation).count();
                let cut = cut + partial as u64;
                let mut marked = format!("[truncated: {cut} earlier bytes]\n").into_bytes();
                marked.extend_from_slice(&bytes[partial..]);
                bytes = marked;
            }
            crate::utf8::decode(bytes)
        })
    }
}

impl Cursor {
    /// Up to `limit` bytes, and the number skipped to reach them. Advances unless at `end`.
    fn read(&mut self, end: u64, limit: u64) -> (u64, Vec<u8>) {
        let start = self.offset;
        while self.offset < end {
            let wanted = (end - self.offset).min(limit) as usize;
            match self.try_read(wanted) {
                Ok((_, kept_from)) if kept_from > self.offset => self.offset = kept_from.min(end),
                Ok((bytes, _)) if bytes.len() == wanted => {
                    let lost = self.offset - start;
                    self.offset += wanted as u64;
                    return (lost, bytes);
                }
                _ => self.offset = end,
            }
        }
        (self.offset - start, Vec::new())
    }

    /// The bytes at the cursor, and where the hole ended after they were read.
    fn try_read(&mut self, wanted: usize) -> std::io::Result<(Vec<u8>, u64)> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(File::open(&self.path)?),
        };
        let mut bytes = Vec::with_capacity(wanted);
        rustix::io::pread(file, spare_capacity(&mut bytes), self.offset)?;
        bytes.truncate(wanted);
        Ok((bytes, seek(file, SeekFrom::Data(0))?))
    }
}

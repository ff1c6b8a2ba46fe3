//! Reads a tar from front to back, as we, Go and GNU tar write it. The tar crate decodes the fixed
//! header; its PAX reader would drop binary xattrs, nanoseconds and sparse maps.

use std::io::{BufRead, ErrorKind, Read};
use std::sync::Arc;

use rustix::fs::FileType;
use tar::EntryType;

use super::header::{self, XATTR_KEY};
use super::{METADATA_LIMIT, RECORD, check_expansion, padded};
use crate::error::Context;
use crate::path::normalize;
use crate::tree::{self, Entry, Extent, Rare, Time};
use crate::{Error, Progress, Result};

pub(crate) struct Member {
    /// Normalized, so it cannot climb out of the root. Empty for the root itself.
    pub path: Vec<u8>,
    /// The path that a hard link points at.
    pub first_name: Option<Vec<u8>>,
    pub entry: Entry,
}

pub(crate) struct TarReader<R> {
    pub input: R,
    position: u64,
    /// Where the current member's data ends.
    data_end: u64,
    /// Counts the stored bytes behind `input`, where those are compressed.
    pub stored: Option<Arc<Progress>>,
}

/// What extended headers say of the next member.
#[derive(Default)]
struct Overrides {
    path: Option<Vec<u8>>,
    sparse_path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    real_size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    mtime: Option<Time>,
    xattrs: tree::Xattrs,
}

fn cut() -> Error {
    Error::damaged("it ends before its last entry does")
}

impl<R: BufRead> TarReader<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            position: 0,
            data_end: 0,
            stored: None,
        }
    }

    /// The next member; none after the end marker. Without that marker the archive is cut.
    pub fn next(&mut self) -> Result<Option<Member>> {
        let start = padded(self.data_end);
        let mut overrides = Overrides::default();
        loop {
            self.data_end = padded(self.data_end);
            self.data(|_, _| Ok(()))?;
            let at = self.position;
            let malformed = || Error::damaged(format!("there is no valid tar header at byte {at}"));
            let record = self.record()?;
            if record == [0; 512] {
                return if at == start && self.record()? == record {
                    Ok(None)
                } else {
                    Err(malformed())
                };
            }
            let header = tar::Header::from_byte_slice(&record);
            let size = header
                .entry_size()
                .ok()
                .filter(|_| header.cksum().ok() == Some(header::sum(&record)));
            let size = size.ok_or_else(malformed)?;
            let kind = header.entry_type();
            let is_extension = matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K');
            let size = overrides.size.filter(|_| !is_extension).unwrap_or(size);
            self.data_end = self
                .position
                .checked_add(size)
                .filter(|end| *end < 1 << 63)
                .ok_or_else(malformed)?;
            if !is_extension {
                return self
                    .member(header, overrides)?
                    .map(Some)
                    .ok_or_else(malformed);
            }
            if self.data_end - start > METADATA_LIMIT {
                return Err(malformed());
            }
            let content = self.content()?;
            Self::check_expansion(&self.stored, self.position - start)?;
            let text = || content.split(|&byte| byte == 0).next().map(<[u8]>::to_vec);
            match kind {
                EntryType::XHeader => overrides.read_records(&content).ok_or_else(malformed)?,
                EntryType::GNULongName => overrides.path = text(),
                EntryType::GNULongLink => overrides.link = text(),
                _ => {}
            }
        }
    }

    /// None if a field is malformed.
    fn member(&mut self, header: &tar::Header, overrides: Overrides) -> Result<Option<Member>> {
        let confine = |path: &[u8]| {
            normalize(path).ok_or_else(|| Error::refuse(path, "points outside the root"))
        };
        let path = overrides.sparse_path.or(overrides.path);
        let path = confine(path.as_deref().unwrap_or(&header.path_bytes()))?;
        let link = overrides
            .link
            .or_else(|| header.link_name_bytes().map(Into::into))
            .unwrap_or_default();
        let mut rare = Rare {
            xattrs: overrides.xattrs,
            ..Rare::default()
        };
        rare.xattrs.sort_unstable();
        let mut first_name = None;
        let kind = match header.entry_type() {
            EntryType::Regular | EntryType::Continuous => FileType::RegularFile,
            EntryType::Directory => FileType::Directory,
            EntryType::Fifo => FileType::Fifo,
            EntryType::Char => FileType::CharacterDevice,
            EntryType::Block => FileType::BlockDevice,
            EntryType::Symlink => {
                rare.symlink_target = link;
                FileType::Symlink
            }
            EntryType::Link => {
                first_name = Some(confine(&link)?);
                FileType::RegularFile
            }
            _ => {
                return Err(Error::refuse(
                    &path,
                    "has a tar type that cannot be restored",
                ));
            }
        };
        if matches!(kind, FileType::CharacterDevice | FileType::BlockDevice) {
            let (Ok(Some(major)), Ok(Some(minor))) = (header.device_major(), header.device_minor())
            else {
                return Ok(None);
            };
            rare.device = (major, minor);
        }
        if overrides.real_size.is_some() {
            rare.extents = Some(self.sparse_map()?);
        }
        let stored = self.data_end - self.position;
        let id = |given: Option<u64>, field: std::io::Result<u64>| {
            u32::try_from(given.or(field.ok())?).ok()
        };
        let seconds = header.mtime().ok().map(|seconds| Time {
            seconds: seconds.cast_signed(),
            nanos: 0,
        });
        let fields = (
            header.mode(),
            id(overrides.uid, header.uid()),
            id(overrides.gid, header.gid()),
            overrides.mtime.or(seconds),
        );
        let (Ok(mode), Some(uid), Some(gid), Some(mtime)) = fields else {
            return Ok(None);
        };
        let (mode, size) = (
            kind.as_raw_mode() | mode & 0o7777,
            overrides.real_size.unwrap_or(stored),
        );
        let mut entry = Entry {
            mode,
            uid,
            gid,
            mtime,
            size,
            offset: self.position,
            ..Entry::default()
        };
        entry.set_rare(rare);
        Ok(
            (entry.is_well_formed() && entry.stored_len() == stored).then_some(Member {
                path,
                first_name,
                entry,
            }),
        )
    }

    fn sparse_map(&mut self) -> Result<Vec<Extent>> {
        let limit = self.data_end.min(self.position + METADATA_LIMIT);
        let malformed = || Error::damaged("a sparse file's map is unreadable");
        let mut number = || {
            let mut line = Vec::new();
            let read = (&mut self.input)
                .take(21.min(limit - self.position))
                .read_until(b'\n', &mut line);
            self.position += read.doing("read", "the archive")? as u64;
            line.strip_suffix(b"\n")
                .and_then(parse::<u64>)
                .ok_or_else(malformed)
        };
        let (mut extents, mut end) = (Vec::new(), 0);
        for _ in 0..number()? {
            let (start, len) = (number()?, number()?);
            if len > 0 {
                let follows = start.checked_add(len).filter(|_| start >= end);
                end = follows.ok_or_else(malformed)?;
                Extent::push(&mut extents, start..end);
            }
        }
        let data_end = self.data_end;
        self.data_end = padded(self.position).min(data_end);
        self.data(|_, _| Ok(()))?;
        self.data_end = data_end;
        Ok(extents)
    }

    /// Hands what is left of the member's data to `sink`, each piece with its place in the archive.
    pub fn data(&mut self, mut sink: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        while self.position < self.data_end {
            let available = self.input.fill_buf().doing("read", "the archive")?;
            let len = (available.len() as u64).min(self.data_end - self.position) as usize;
            if len == 0 {
                return Err(cut());
            }
            sink(self.position, &available[..len])?;
            self.input.consume(len);
            self.position += len as u64;
        }
        Ok(())
    }

    /// The member's data, for one that is read into memory.
    pub fn content(&mut self) -> Result<Vec<u8>> {
        if self.data_end - self.position > METADATA_LIMIT {
            return Err(Error::damaged(
                "a part of its metadata is over the limit of 256 MiB",
            ));
        }
        let (mut content, stored) = (Vec::new(), self.stored.clone());
        self.data(|_, piece| {
            content.extend_from_slice(piece);
            Self::check_expansion(&stored, content.len() as u64)
        })?;
        Ok(content)
    }

    fn check_expansion(stored: &Option<Arc<Progress>>, plain: u64) -> Result<()> {
        (stored.iter()).try_for_each(|stored| check_expansion(plain, stored.done.get()))
    }

    fn record(&mut self) -> Result<[u8; 512]> {
        let mut record = [0; 512];
        match self.input.read_exact(&mut record) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(cut()),
            other => other.doing("read", "the archive")?,
        }
        self.position += RECORD;
        Ok(record)
    }
}

impl Overrides {
    fn read_records(&mut self, mut records: &[u8]) -> Option<()> {
        while !records.is_empty() {
            let space = records.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = records.split_at_checked(parse(&records[..space])?)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            let (key, value) = (&record[..equals], &record[equals + 1..]);
            match key {
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.link = Some(value.into()),
                b"size" => self.size = Some(parse(value)?),
                b"uid" => self.uid = Some(parse(value)?),
                b"gid" => self.gid = Some(parse(value)?),
                b"mtime" => self.mtime = Some(parse_time(value)?),
                b"GNU.sparse.name" => self.sparse_path = Some(value.into()),
                b"GNU.sparse.realsize" => self.real_size = Some(parse(value)?),
                // The sparse formats before 1.0. Passing over them would restore the wrong bytes.
                b"GNU.sparse.size" => return None,
                _ => {
                    let name = key
                        .strip_prefix(XATTR_KEY)
                        .map(percent_encoding::percent_decode);
                    self.xattrs
                        .extend(name.map(|name| (name.collect(), value.into())));
                }
            }
            records = rest;
        }
        Some(())
    }
}

fn parse<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn parse_time(text: &[u8]) -> Option<Time> {
    let mut halves = text.splitn(2, |&byte| byte == b'.');
    let seconds: i64 = parse(halves.next()?)?;
    let fraction = halves
        .next()
        .unwrap_or_default()
        .iter()
        .copied()
        .chain([b'0'; 9])
        .take(9);
    let nanos: u32 = parse(&fraction.collect::<Vec<_>>())?;
    Some(match text {
        [b'-', ..] if nanos > 0 => Time {
            seconds: seconds.checked_sub(1)?,
            nanos: 1_000_000_000 - nanos,
        },
        _ => Time { seconds, nanos },
    })
}

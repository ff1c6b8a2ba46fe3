//! Writes what precedes a member's data: PAX records, the ustar header and a sparse map.

use core::fmt::NumBuffer;

use std::io::Write;
use std::sync::LazyLock;

use rustix::fs::FileType;
use tar::EntryType;

use super::{RECORD, padded};
use crate::tree::{Entry, Time};

pub(crate) const XATTR_KEY: &[u8] = b"SCHILY.xattr.";
const NAME_FIELD: usize = 100;
/// The largest numbers that ustar's 8-byte and 12-byte fields hold.
const SHORT_MAX: u64 = 0o7_777_777;
const LONG_MAX: u64 = 0o77_777_777_777;

/// Holds one member's headers at a time, and reuses its buffers.
#[derive(Default)]
pub(crate) struct Headers {
    name: Vec<u8>,
    link: Vec<u8>,
    records: Vec<u8>,
    sparse_map: Vec<u8>,
}

impl Headers {
    /// `first_name` is the path that a hard link points at.
    pub fn prepare(&mut self, path: &[u8], first_name: Option<&[u8]>, entry: &Entry) -> &Self {
        let Self {
            name,
            link,
            records,
            sparse_map,
        } = self;
        [&mut *name, link, records, sparse_map]
            .into_iter()
            .for_each(Vec::clear);
        name.extend_from_slice(path);
        name.extend(entry.is_dir().then_some(b'/'));
        link.extend_from_slice(first_name.unwrap_or(&entry.rare().symlink_target));
        let number = |records: &mut Vec<u8>, key: &[u8], value: u64| {
            record(
                records,
                key,
                value.format_into(&mut NumBuffer::new()).as_bytes(),
            )
        };

        if entry.owns_data() && entry.rare().extents.is_some() {
            number(records, b"GNU.sparse.major", 1);
            number(records, b"GNU.sparse.minor", 0);
            record(records, b"GNU.sparse.name", path);
            number(records, b"GNU.sparse.realsize", entry.size);
            // A reader that knows no sparse files must not take the packed bytes for the file.
            name.splice(..0, *b"GNUSparseFile.0/");
            // The empty extent at the end tells GNU tar of a final hole.
            let extents: Vec<_> = entry
                .extents()
                .chain(std::iter::once(entry.size..entry.size))
                .collect();
            let lines = extents
                .iter()
                .flat_map(|extent| [extent.start, extent.end - extent.start]);
            for line in [extents.len() as u64].into_iter().chain(lines) {
                writeln!(sparse_map, "{line}").expect("a vector takes any write");
            }
            pad(sparse_map);
        } else if name.len() > NAME_FIELD {
            record(records, b"path", name);
        }
        if link.len() > NAME_FIELD {
            record(records, b"linkpath", link);
        }
        let size = sparse_map.len() as u64 + entry.stored_len();
        let numbers: [(&[u8], _, _); 3] = [
            (b"size", size, LONG_MAX),
            (b"uid", entry.uid.into(), SHORT_MAX),
            (b"gid", entry.gid.into(), SHORT_MAX),
        ];
        for (key, value, _) in numbers.into_iter().filter(|(_, value, max)| value > max) {
            number(records, key, value);
        }
        if entry.mtime.nanos != 0 || entry.mtime.seconds.cast_unsigned() > LONG_MAX {
            record(records, b"mtime", decimal(entry.mtime, &mut [0; 32]));
        }
        for (name, value) in &entry.rare().xattrs {
            // As GNU tar does, since `=` ends a key.
            let mut key = XATTR_KEY.to_vec();
            for byte in name {
                key.extend_from_slice(match byte {
                    b'%' => b"%25",
                    b'=' => b"%3D",
                    other => std::slice::from_ref(other),
                });
            }
            record(records, &key, value);
        }
        self
    }

    pub fn len(&self) -> u64 {
        let extended = if self.records.is_empty() {
            0
        } else {
            RECORD + padded(self.records.len() as u64)
        };
        extended + RECORD + self.sparse_map.len() as u64
    }

    /// Appends the headers of the entry that was prepared.
    pub fn write(&self, entry: &Entry, out: &mut Vec<u8>) {
        if !self.records.is_empty() {
            let extended = Entry {
                mode: 0o600,
                ..Entry::default()
            };
            ustar(
                out,
                b"PaxHeader",
                b"",
                EntryType::XHeader,
                self.records.len() as u64,
                &extended,
            );
            out.extend_from_slice(&self.records);
            pad(out);
        }
        let kind = match entry.kind() {
            _ if entry.rare().link_to.is_some() => EntryType::Link,
            FileType::Directory => EntryType::Directory,
            FileType::Symlink => EntryType::Symlink,
            FileType::Fifo => EntryType::Fifo,
            FileType::CharacterDevice => EntryType::Char,
            FileType::BlockDevice => EntryType::Block,
            _ => EntryType::Regular,
        };
        ustar(
            out,
            &self.name,
            &self.link,
            kind,
            self.sparse_map.len() as u64 + entry.stored_len(),
            entry,
        );
        out.extend_from_slice(&self.sparse_map);
    }
}

/// Appends the header of one of the archive's own members.
pub(crate) fn own_header(out: &mut Vec<u8>, name: &[u8], size: u64) {
    ustar(
        out,
        name,
        b"",
        EntryType::Regular,
        size,
        &Entry {
            mode: 0o600,
            ..Entry::default()
        },
    );
}

pub(crate) fn own_member(out: &mut Vec<u8>, name: &[u8], content: &[u8]) {
    own_header(out, name, content.len() as u64);
    out.extend_from_slice(content);
    pad(out);
}

fn pad(bytes: &mut Vec<u8>) {
    bytes.resize(padded(bytes.len() as u64) as usize, 0);
}

/// What does not fit is cut or zero here, and whole in a PAX record.
fn ustar(out: &mut Vec<u8>, name: &[u8], link: &[u8], kind: EntryType, size: u64, entry: &Entry) {
    static BLANK: LazyLock<tar::Header> = LazyLock::new(tar::Header::new_ustar);
    let mut header = BLANK.clone();
    header.set_entry_type(kind);
    let fields = header.as_ustar_mut().expect("it was made as ustar");
    for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, link)] {
        let len = text.len().min(NAME_FIELD);
        field[..len].copy_from_slice(&text[..len]);
    }
    octal(&mut fields.mode, (entry.mode & 0o7777).into());
    octal(&mut fields.uid, entry.uid.into());
    octal(&mut fields.gid, entry.gid.into());
    octal(&mut fields.size, size);
    octal(&mut fields.mtime, entry.mtime.seconds.cast_unsigned());
    octal(&mut fields.dev_major, entry.rare().device.0.into());
    octal(&mut fields.dev_minor, entry.rare().device.1.into());
    let sum = sum(header.as_bytes());
    octal(&mut header.as_old_mut().cksum, sum.into());
    out.extend_from_slice(header.as_bytes());
}

/// A header's checksum, in which its own field counts as spaces.
pub(crate) fn sum(header: &[u8; 512]) -> u32 {
    let total = |bytes: &[u8]| bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>();
    total(header) - total(&header[148..156]) + 8 * u32::from(b' ')
}

/// The tar crate's setters allocate for each field, which costs a tenth of an export.
fn octal(field: &mut [u8], value: u64) {
    let digits = field.len() - 1;
    let mut rest = if value >> (3 * digits) == 0 { value } else { 0 };
    for digit in field[..digits].iter_mut().rev() {
        *digit = b'0' + (rest & 7) as u8;
        rest >>= 3;
    }
}

/// Appends `LENGTH key=value\n`, where LENGTH counts its own digits.
fn record(records: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let digits = |number: usize| number.ilog10() as usize + 1;
    let rest = key.len() + value.len() + 3;
    let mut text = NumBuffer::new();
    let len = (rest + digits(rest + digits(rest))).format_into(&mut text);
    for part in [len.as_bytes(), b" ", key, b"=", value, b"\n"] {
        records.extend_from_slice(part);
    }
}

/// Nearly every entry has one, and `format!` would take longer than all the rest of its headers.
fn decimal(Time { seconds, nanos }: Time, text: &mut [u8; 32]) -> &[u8] {
    const BILLION: u32 = 1_000_000_000;
    let (whole, fraction) = match seconds < 0 && nanos > 0 {
        true => (seconds + 1, BILLION - nanos),
        false => (seconds, nanos),
    };
    let (mut first, mut second) = (NumBuffer::new(), NumBuffer::new());
    let sign = if seconds < 0 { "-" } else { "" };
    // The leading 1 keeps the fraction's zeros.
    let fraction = &(BILLION + fraction).format_into(&mut second)[1..];
    let whole = whole.unsigned_abs().format_into(&mut first);
    let mut len = 0;
    for part in [sign, whole, ".", fraction] {
        text[len..][..part.len()].copy_from_slice(part.as_bytes());
        len += part.len();
    }
    &text[..len]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::reader::TarReader;
    use crate::tree::Extent;

    /// Sizes that are too costly for the black-box tests to write.
    #[test]
    fn sizes_past_the_ustar_field_read_back() {
        let mut sparse = Vec::new();
        Extent::push(&mut sparse, 4096..4096 + (9 << 30));
        for extents in [None, Some(sparse)] {
            let mut entry = Entry {
                mode: 0o100644,
                size: 10 << 30,
                ..Entry::default()
            };
            entry.rare_mut().extents = extents;
            let (mut headers, mut bytes) = (Headers::default(), Vec::new());
            headers
                .prepare(b"huge", None, &entry)
                .write(&entry, &mut bytes);
            assert_eq!(bytes.len() as u64, headers.len());
            let read = TarReader::new(&bytes[..]).next().unwrap().unwrap();
            assert_eq!(
                (&read.path[..], read.entry.size),
                (&b"huge"[..], entry.size)
            );
            assert_eq!(read.entry.rare().extents, entry.rare().extents);
        }
    }

    #[test]
    fn a_record_counts_its_own_length() {
        for len in 0..1100 {
            let mut bytes = Vec::new();
            record(&mut bytes, b"k", &vec![b'v'; len]);
            assert!(
                bytes.starts_with(format!("{} k=", bytes.len()).as_bytes()),
                "{len}"
            );
        }
    }
}

//! The trailer: the index member, then tar's end marker.
//!
//! ```text
//! header | entries | file digests | block checksums | zeros | footer | 1024 zeros
//! ```

use super::manifest::FORMAT;
use super::{Checksum, INDEX, RECORD, block_count, checksum, header, padded};
use crate::tree::{Digest, Entry, Tree};
use crate::{Error, Result};

const MAGIC: &[u8; 12] = b"sandkeep.idx";
const FOOTER: usize = 64;
pub(crate) const END_MARKER: usize = 1024;
/// Some twenty million entries.
pub(crate) const TRAILER_LIMIT: u64 = 1 << 30;

/// The length of the encoded entries and of their digests, together.
pub(crate) fn table_len(tree: &Tree) -> u64 {
    let entries = postcard::serialized_size(&tree.entries).expect("entries are plain data");
    let files = tree
        .entries
        .iter()
        .filter(|entry| entry.stored_len() > 0)
        .count();
    (entries + files * size_of::<Digest>()) as u64
}

pub(crate) fn trailer_len(body_len: u64, table_len: u64) -> u64 {
    let checksums = (block_count(body_len) * size_of::<Checksum>()) as u64;
    RECORD + padded(table_len + checksums + FOOTER as u64) + END_MARKER as u64
}

pub(crate) fn trailer(
    body_len: u64,
    tree: &Tree,
    digests: impl Iterator<Item = Digest>,
    checksums: &[Checksum],
) -> Vec<u8> {
    let mut out = vec![0; RECORD as usize];
    postcard::to_extend(&tree.entries, &mut out).expect("entries are plain data");
    digests.for_each(|digest| out.extend_from_slice(&digest.0));
    let table_len = out.len() as u64 - RECORD;
    let len = trailer_len(body_len, table_len) as usize;
    let mut header = Vec::new();
    header::own_header(&mut header, INDEX, (len - END_MARKER) as u64 - RECORD);
    out[..header.len()].copy_from_slice(&header);
    out.extend_from_slice(checksums.as_flattened());
    out.resize(len - END_MARKER - FOOTER, 0);
    out.extend_from_slice(MAGIC);
    out.extend(FORMAT.to_le_bytes());
    out.extend(body_len.to_le_bytes());
    out.extend(table_len.to_le_bytes());
    out.extend(checksum(&out));
    out.resize(len, 0);
    out
}

/// The most that the checksums of `blocks` blocks and the footer take of the index's end.
pub(crate) fn ending_len(blocks: usize) -> u64 {
    (blocks * size_of::<Checksum>() + FOOTER) as u64 + RECORD
}

pub(crate) struct Footer {
    pub body_len: u64,
    table_len: u64,
    /// Covers the index, and through its checksums the whole archive.
    digest: Checksum,
}

impl Footer {
    /// Reads the footer from the last bytes of an archive, if it has one.
    pub fn find(tail: &[u8]) -> Result<Option<Self>> {
        let footer = tail
            .strip_suffix(&[0; END_MARKER])
            .and_then(<[u8]>::last_chunk::<FOOTER>);
        let Some(fields) = footer.and_then(|footer| footer.strip_prefix(MAGIC)) else {
            return Ok(None);
        };
        let number = |at: usize, len: usize| {
            fields[at..at + len]
                .iter()
                .rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
        };
        let digest = *fields.last_chunk().expect("the footer ends in its digest");
        let footer = Self {
            body_len: number(4, 8),
            table_len: number(12, 8),
            digest,
        };
        match number(0, 4) as u32 {
            format if format > FORMAT => Err(Error::NewerFormat(format)),
            _ if footer.table_len > TRAILER_LIMIT || footer.trailer_len() > TRAILER_LIMIT => Err(
                Error::damaged("its index claims to be over the limit of 1 GiB"),
            ),
            _ => Ok(Some(footer)),
        }
    }

    pub fn trailer_len(&self) -> u64 {
        trailer_len(self.body_len, self.table_len)
    }

    /// What tells this archive from every other, compressed or not.
    pub fn id(&self) -> String {
        blake3::Hash::from(self.digest).to_hex()[..32].to_owned()
    }

    /// Checks the whole trailer, and returns the checksums of the blocks.
    pub fn checksums(&self, trailer: &[u8]) -> Result<Vec<Checksum>> {
        self.checksums_after(blake3::Hasher::new(), trailer)
    }

    /// The same, where `start` has been given all of the trailer that comes before `rest`.
    pub fn checksums_after(&self, mut start: blake3::Hasher, rest: &[u8]) -> Result<Vec<Checksum>> {
        let skipped = start.count();
        let covered = rest
            .len()
            .saturating_sub(END_MARKER + size_of::<Checksum>());
        let is_sound = skipped + rest.len() as u64 == self.trailer_len()
            && start.update(&rest[..covered]).finalize() == self.digest;
        let place = (RECORD + self.table_len).checked_sub(skipped);
        let place = place
            .filter(|_| is_sound)
            .ok_or_else(|| Error::damaged("its index does not match its checksum"))?;
        Ok(rest[place as usize..].as_chunks().0[..block_count(self.body_len)].to_vec())
    }

    /// Decodes the entries of a trailer that `checksums` has accepted.
    pub fn tree(&self, trailer: &[u8]) -> Result<Tree> {
        let unreadable = |_| Error::damaged("its index is unreadable");
        let encoded = &trailer[RECORD as usize..][..self.table_len as usize];
        let (count, mut rest) = postcard::take_from_bytes::<u64>(encoded).map_err(unreadable)?;
        // The count is untrusted, so it reserves no more than the body could hold.
        let mut entries =
            Vec::with_capacity(count.min(self.body_len / RECORD).min(1 << 20) as usize);
        let mut taken = 0;
        for _ in 0..count {
            let entry: Entry;
            (entry, rest) = postcard::take_from_bytes(rest).map_err(unreadable)?;
            // Data that overlapped would let a small archive fill a disk.
            if !entry.is_well_formed() {
                return Err(Error::damaged("its index does not describe a tree"));
            }
            if entry.offset < taken || entry.data_end() > self.body_len {
                return Err(Error::damaged("its index points outside its entries"));
            }
            taken = entry.data_end();
            entries.push(entry);
        }
        let mut digests = rest.as_chunks().0.iter();
        for entry in entries.iter_mut().filter(|entry| entry.stored_len() > 0) {
            entry.digest = Digest(
                *digests
                    .next()
                    .ok_or_else(|| Error::damaged("its index lacks a digest"))?,
            );
        }
        let tree = Tree { entries };
        tree.validate()?;
        Ok(tree)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::{Change, Extent};

    fn entry(parent: u32, name: &str, mode: u32) -> Entry {
        Entry {
            parent,
            name: name.as_bytes().into(),
            mode,
            change: Change::Added,
            ..Entry::default()
        }
    }

    /// The index of a sound tree after `spoil`, with checksums that match it.
    fn reopen(spoil: impl FnOnce(&mut Vec<Entry>)) -> Result<Tree> {
        let mut entries = vec![
            entry(0, "", 0o40755),
            entry(0, "d", 0o40755),
            entry(1, "a", 0o100644),
            entry(1, "b", 0o100644),
            entry(0, "link", 0o120777),
        ];
        (0..)
            .zip(&mut entries)
            .for_each(|(at, entry)| entry.offset = at * 1024);
        entries[2].size = 100;
        spoil(&mut entries);
        let tree = Tree { entries };
        let with_data = tree.entries.iter().filter(|entry| entry.stored_len() > 0);
        let trailer = trailer(
            8192,
            &tree,
            with_data.map(|_| Digest::default()),
            &[[0; 32]],
        );
        let footer = Footer::find(&trailer)?.expect("it has a footer");
        footer.checksums(&trailer)?;
        footer.tree(&trailer)
    }

    #[test]
    fn a_forged_index_is_refused() {
        assert_eq!(reopen(|_| {}).unwrap().path(3), b"d/b");
        type Forgery = fn(&mut Vec<Entry>);
        let forgeries: [(&str, Forgery); 13] = [
            ("no root", |entries| entries.clear()),
            ("a name that climbs", |entries| {
                entries[1].name = b"..".as_slice().into()
            }),
            ("a name that is a path", |entries| {
                entries[2].name = b"a/../../x".as_slice().into()
            }),
            ("an entry under a symlink", |entries| {
                entries.push(Entry {
                    offset: 8000,
                    ..entry(4, "x", 0o100644)
                })
            }),
            ("a parent that comes later", |entries| entries[1].parent = 3),
            ("one name twice", |entries| {
                entries[3].name = entries[2].name.clone()
            }),
            ("data past the end", |entries| entries[3].size = 1 << 40),
            ("an offset that overflows", |entries| {
                entries[2].offset = u64::MAX
            }),
            ("data that overlaps", |entries| entries[2].size = 2000),
            ("a hard link to a directory", |entries| {
                entries[3].rare_mut().link_to = Some(1)
            }),
            ("a hard link to nothing", |entries| {
                entries[3].rare_mut().link_to = Some(99)
            }),
            ("an extent past the file's end", |entries| {
                entries[2].rare_mut().extents = Some(vec![Extent {
                    start: u64::MAX,
                    packed: 0..9,
                }])
            }),
            ("a deletion that is a directory", |entries| {
                entries[1].change = Change::Deleted
            }),
        ];
        for (what, forgery) in forgeries {
            assert!(reopen(forgery).is_err(), "{what} was accepted");
        }
    }

    #[test]
    fn an_absurd_footer_is_refused_without_reading_more() {
        for field in [16, 24] {
            let mut bytes = trailer(512, &Tree::default(), std::iter::empty(), &[[0; 32]]);
            let at = bytes.len() - END_MARKER - FOOTER + field;
            bytes[at..at + 8].fill(0xff);
            std::assert_matches!(Footer::find(&bytes).err(), Some(Error::Damaged(_)));
        }
    }
}

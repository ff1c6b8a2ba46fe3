//! One name in a tree, with everything that a restore brings back.

use std::ops::Range;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::Digest;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    /// The same as in the image. Such a directory is kept for the changes under it.
    #[default]
    Unchanged,
    Added,
    Modified,
    Deleted,
    /// In an increment: an earlier archive changed this path, and it is the image's again.
    Reverted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

/// Sorted by name.
pub type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

/// The order of the fields, here and in [`Rare`], is the order in an archive's index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub parent: u32,
    #[serde(with = "serde_bytes")]
    pub name: Box<[u8]>,
    pub change: Change,
    /// Type and permission bits, as in `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Time,
    /// A regular file's length, holes included.
    pub size: u64,
    /// Where the entry's headers end in its archive, and its data begins.
    pub offset: u64,
    pub(crate) rare: Option<Box<Rare>>,
    #[serde(skip)]
    pub(crate) stamp: Stamp,
    /// Of a directory: each name that it had at `stamp` is an entry of the tree.
    #[serde(skip)]
    pub(crate) has_all_names: bool,
    /// The index stores it apart, for it is not known until the data has been read.
    #[serde(skip)]
    pub(crate) digest: Digest,
    /// Which archive of a chain holds the data.
    #[serde(skip)]
    pub(crate) archive: u16,
    /// In joined increments, of a directory: one of them removed what earlier archives had under it.
    #[serde(skip)]
    pub(crate) is_renewed: bool,
}

/// What most entries lack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rare {
    pub xattrs: Xattrs,
    pub symlink_target: Vec<u8>,
    /// Major and minor.
    pub device: (u32, u32),
    /// Where the data is, in a file with holes.
    pub extents: Option<Vec<Extent>>,
    /// The earlier entry that this one is a hard link of.
    pub link_to: Option<u32>,
}

/// A run of data in a file with holes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// Where it starts in the file.
    pub start: u64,
    /// Where it lies once the holes are left out.
    pub packed: Range<u64>,
}

impl Extent {
    /// Appends the run at `range` of the file to `extents`.
    pub(crate) fn push(extents: &mut Vec<Self>, range: Range<u64>) {
        let before = extents.last().map_or(0, |last| last.packed.end);
        let packed = before..before.saturating_add(range.end - range.start);
        extents.push(Self {
            start: range.start,
            packed,
        });
    }
}

/// Proves that a live file is still the one that was scanned: no program can set a ctime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    pub inode: u64,
    pub ctime_nanos: i64,
    /// Whether it was read from the upper layer, and not through the overlay.
    pub in_upper: bool,
}

static NOTHING_RARE: Rare = Rare {
    xattrs: Vec::new(),
    symlink_target: Vec::new(),
    device: (0, 0),
    extents: None,
    link_to: None,
};

impl Entry {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// Whether there is something at this path, and so a member in the archive.
    pub fn exists(&self) -> bool {
        !matches!(self.change, Change::Deleted | Change::Reverted)
    }

    /// Whether this is a regular file, and the name under which its data is stored.
    pub fn owns_data(&self) -> bool {
        self.kind() == FileType::RegularFile && self.rare().link_to.is_none()
    }

    pub fn rare(&self) -> &Rare {
        self.rare.as_deref().unwrap_or(&NOTHING_RARE)
    }

    pub(crate) fn rare_mut(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub(crate) fn set_rare(&mut self, rare: Rare) {
        self.rare = (rare != NOTHING_RARE).then(|| Box::new(rare));
    }

    /// Equal in everything that is restored, apart from bytes, holes and hard links.
    pub(crate) fn same_metadata(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.rare(), other.rare());
        (self.mode, self.uid, self.gid, self.mtime, self.size)
            == (other.mode, other.uid, other.gid, other.mtime, other.size)
            && (&ours.xattrs, &ours.symlink_target, ours.device)
                == (&theirs.xattrs, &theirs.symlink_target, theirs.device)
    }

    /// The extents that end after `packed_offset`. A file without holes is one extent.
    fn extents_from(&self, packed_offset: u64) -> impl Iterator<Item = Extent> {
        let sparse = self.rare().extents.as_deref();
        let whole = sparse.is_none().then_some(Extent {
            start: 0,
            packed: 0..self.size,
        });
        let sparse = sparse.unwrap_or_default();
        let first = sparse.partition_point(|extent| extent.packed.end <= packed_offset);
        whole.into_iter().chain(sparse[first..].iter().cloned())
    }

    /// The parts of the file that hold data, in order.
    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.extents_from(0)
            .map(|Extent { start, packed }| start..start + (packed.end - packed.start))
    }

    /// How many bytes of data follow the entry's headers.
    pub fn stored_len(&self) -> u64 {
        match &self.rare().extents {
            _ if !self.owns_data() => 0,
            Some(extents) => extents.last().map_or(0, |last| last.packed.end),
            None => self.size,
        }
    }

    pub(crate) fn data_end(&self) -> u64 {
        self.offset.saturating_add(self.stored_len())
    }

    /// Splits the data that lies within `window` of the archive into runs: for each, its place in
    /// the file and its range in the window.
    pub(crate) fn runs_in(&self, window: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
        let extents = self.extents_from(window.start.saturating_sub(self.offset));
        let placed = extents.map(|Extent { start, packed }| {
            (start, self.offset + packed.start..self.offset + packed.end)
        });
        placed
            .take_while(move |(_, stored)| stored.start < window.end)
            .filter_map(move |(start, stored)| {
                let (from, to) = (stored.start.max(window.start), stored.end.min(window.end));
                let place = || (from - window.start) as usize..(to - window.start) as usize;
                (from < to).then(|| (start + from - stored.start, place()))
            })
    }

    /// The runs of data within `range` of the file: for each, its place there and in the archive.
    pub fn stored_runs(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Range<u64>)> {
        let sparse = self.rare().extents.as_deref().unwrap_or_default();
        let before = sparse
            .partition_point(|extent| extent.start <= range.start)
            .saturating_sub(1);
        let extents = self.extents_from(sparse.get(before).map_or(0, |extent| extent.packed.start));
        extents
            .take_while(move |extent| extent.start < range.end)
            .filter_map(move |Extent { start, packed }| {
                let (from, to) = (
                    start.max(range.start),
                    range.end.min(start + (packed.end - packed.start)),
                );
                let stored = |position| self.offset + packed.start + (position - start);
                (from < to).then(|| (from, stored(from)..stored(to)))
            })
    }

    /// Checks what an untrusted entry says of itself.
    pub(crate) fn is_well_formed(&self) -> bool {
        let (mut end, mut packed_end) = (0, 0);
        let ascending = |Extent { start, packed }: &Extent| {
            let follows = end <= *start && packed_end == packed.start && packed.start < packed.end;
            (end, packed_end) = (
                start.saturating_add(packed.end.saturating_sub(packed.start)),
                packed.end,
            );
            follows && end <= self.size
        };
        let typed = !matches!(self.kind(), FileType::Unknown | FileType::Socket);
        (if self.exists() { typed } else { self.mode == 0 })
            && self.mtime.nanos < 1_000_000_000
            && i64::try_from(self.size).is_ok()
            && self.rare().extents.iter().flatten().all(ascending)
    }
}

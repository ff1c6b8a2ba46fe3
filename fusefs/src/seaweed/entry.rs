//! What a filer entry means as a file, in the way that `weed mount` and the S3 gateway read it.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA256, digest};

use super::proto::{Attributes, Chunk, Entry, Fid};
use crate::store::{
    Attr, Changes, Errno, FileType, New, Node, ROOT, Result, time_from, time_parts,
};

pub const XATTR_PREFIX: &str = "xattr-";
/// SeaweedFS 4.18 keeps one time, in whole seconds. This holds mtime, atime and ctime, each as
/// seconds and nanoseconds, in six decimal numbers. It is void once another client changes mtime.
const TIMES: &str = "Sandkeep-Times";
const S3_ETAG: &str = "Seaweed-X-Amz-ETag";

/// Go's file-mode bits. A character device may carry the block device's bit as well.
const KINDS: [(u32, FileType); 6] = [
    (1 << 31, FileType::Directory),
    (1 << 27, FileType::Symlink),
    (1 << 25, FileType::Fifo),
    (1 << 24, FileType::Socket),
    (1 << 21, FileType::CharacterDevice),
    (1 << 26, FileType::BlockDevice),
];

/// An extended value that differs after each change by a sandkeep mount, and its key.
pub type Stamp = (String, Vec<u8>);

/// The filer's names are UTF-8.
pub fn text(name: &std::ffi::OsStr) -> Result<&str> {
    name.to_str().ok_or(Errno::ILSEQ)
}

impl Entry {
    pub fn new(name: &str, new: &New) -> Result<Self> {
        let now = SystemTime::now();
        let kind = KINDS
            .iter()
            .find(|pair| pair.1 == new.kind)
            .map_or(0, |pair| pair.0);
        let attributes = Attributes {
            file_mode: kind | u32::from(new.permissions),
            uid: new.uid,
            gid: new.gid,
            crtime: time_parts(now).0,
            symlink_target: text(new.target)?.into(),
            rdev: new.device,
            inode: u64::from_le_bytes(crate::random()) >> 1 | 2,
            ..Attributes::default()
        };
        let mut entry = Self {
            name: name.into(),
            is_directory: new.kind == FileType::Directory,
            attributes,
            ..Self::default()
        };
        entry.set_times([now; 3]);
        Ok(entry)
    }

    pub fn kind(&self) -> FileType {
        let found = KINDS
            .iter()
            .find(|pair| self.attributes.file_mode & pair.0 != 0);
        found.map_or(
            if self.is_directory {
                FileType::Directory
            } else {
                FileType::RegularFile
            },
            |pair| pair.1,
        )
    }

    pub fn size(&self) -> u64 {
        self.chunks
            .iter()
            .map(Chunk::end)
            .fold(self.attributes.file_size, u64::max)
    }

    /// The bytes that the entry itself holds. `weed mount` leaves stale ones behind.
    pub fn inline(&self) -> bytes::Bytes {
        let length = if self.chunks.is_empty() {
            self.attributes.file_size
        } else {
            0
        };
        self.content
            .slice(..self.content.len().min(length as usize))
    }

    /// A node number for an entry that has no usable one, which every mount derives alike.
    pub fn derived_node(&self, path: &str) -> Node {
        let key = format!(
            "{path}\0{}\0{}",
            self.attributes.crtime,
            self.kind().as_raw_mode()
        );
        u64::from_le_bytes(
            digest(&SHA256, key.as_bytes()).as_ref()[..8]
                .try_into()
                .expect("sliced to length"),
        ) >> 1
            | 2
    }

    /// Records the node number, so that it survives a rename and `weed mount` can link the file.
    pub fn claim(&mut self, node: Node) {
        if node != ROOT {
            self.attributes.inode = node;
        }
    }

    /// Changes exactly when the data may have: neither size nor mtime tells that.
    pub fn version(&self) -> u64 {
        fn hash(value: impl Hash) -> u64 {
            let mut hasher = DefaultHasher::new();
            value.hash(&mut hasher);
            hasher.finish()
        }
        let chunks = self
            .chunks
            .iter()
            .map(|chunk| hash((chunk.id(), chunk.offset, chunk.size, chunk.modified_ts_ns)));
        chunks.fold(hash((self.size(), self.inline())), u64::wrapping_add)
    }

    pub fn stamp(&self) -> Stamp {
        let times = self.extended.get(TIMES).cloned();
        (TIMES.into(), times.unwrap_or_default())
    }

    /// Modification, access, change.
    fn times(&self) -> [SystemTime; 3] {
        let Attributes {
            mtime, mtime_ns, ..
        } = self.attributes;
        let recorded = self.extended.get(TIMES).and_then(|text| {
            let mut numbers = str::from_utf8(text).ok()?.split(' ');
            let mut time = || {
                Some(time_from(
                    numbers.next()?.parse().ok()?,
                    numbers.next()?.parse().ok()?,
                ))
            };
            Some([time()?, time()?, time()?])
        });
        let is_current = |times: &[SystemTime; 3]| {
            let (seconds, rest) = time_parts(times[0]);
            seconds == mtime && [0, rest].contains(&(mtime_ns as u32))
        };
        recorded
            .filter(is_current)
            .unwrap_or([time_from(mtime, mtime_ns as u32); 3])
    }

    fn set_times(&mut self, times: [SystemTime; 3]) {
        let parts = times.map(time_parts);
        let stored = &mut self.attributes;
        [
            (stored.mtime, stored.mtime_ns),
            (stored.atime, stored.atime_ns),
            (stored.ctime, stored.ctime_ns),
        ] = parts.map(|(seconds, rest)| (seconds, rest as i32));
        self.extended.insert(
            TIMES.into(),
            parts
                .map(|(seconds, rest)| format!("{seconds} {rest}"))
                .join(" ")
                .into(),
        );
    }

    /// All but the size.
    pub fn change(&mut self, changes: &Changes, when: SystemTime) {
        let [mtime, atime, _] = self.times();
        self.set_times([
            changes.mtime.unwrap_or(mtime),
            changes.atime.unwrap_or(atime),
            when,
        ]);
        let stored = &mut self.attributes;
        if let Some(permissions) = changes.permissions {
            stored.file_mode = stored.file_mode & !0o7777 | u32::from(permissions);
        }
        stored.uid = changes.uid.unwrap_or(stored.uid);
        stored.gid = changes.gid.unwrap_or(stored.gid);
    }

    /// Drops what S3 clients would take for a checksum of the new data.
    pub fn resize(&mut self, size: u64) {
        self.attributes.file_size = size;
        self.attributes.md5.clear();
        self.extended.remove(S3_ETAG);
        // The data no longer equals the remote object that it was cached from.
        self.remote_entry = None;
        if let [only] = &mut self.chunks[..]
            && only.size != size
        {
            only.tag_opaquely();
        }
    }

    pub fn xattr_names(&self) -> impl Iterator<Item = &str> {
        self.extended
            .keys()
            .filter_map(|key| key.strip_prefix(XATTR_PREFIX))
    }

    pub fn attr(&self, node: Node) -> Attr {
        let (kind, stored) = (self.kind(), &self.attributes);
        let size = match kind {
            FileType::RegularFile => self.size(),
            FileType::Symlink => stored.symlink_target.len() as u64,
            _ => 0,
        };
        let data = self
            .chunks
            .iter()
            .fold(self.inline().len() as u64, |sum, chunk| {
                sum.saturating_add(chunk.size)
            });
        let [mtime, atime, ctime] = self.times();
        Attr {
            node,
            generation: 0,
            kind,
            permissions: (stored.file_mode & 0o7777) as u16,
            // For a directory, 1 tells programs that subdirectories are not counted.
            links: self.hard_link_counter.max(1) as u32,
            uid: stored.uid,
            gid: stored.gid,
            device: stored.rdev,
            size,
            blocks: data.min(size).div_ceil(512),
            atime,
            mtime,
            ctime,
        }
    }
}

impl Chunk {
    pub fn start(&self) -> u64 {
        self.offset.max(0) as u64
    }

    pub fn end(&self) -> u64 {
        self.start().saturating_add(self.size)
    }

    pub fn id(&self) -> Fid {
        self.fid
            .or_else(|| Fid::parse(&self.file_id))
            .unwrap_or_default()
    }

    /// S3's ETag for a file of one chunk is that chunk's tag. This one is too long to pass for an MD5.
    pub fn tag_opaquely(&mut self) {
        let Fid {
            volume,
            key,
            cookie,
        } = self.id();
        self.e_tag = STANDARD.encode(
            [u64::from(volume) << 32 | u64::from(cookie), key, self.size]
                .map(u64::to_be_bytes)
                .concat(),
        );
    }
}

impl Fid {
    pub fn parse(text: &str) -> Option<Self> {
        let (text, step) = text.split_once('_').unwrap_or((text, "0"));
        let (volume, rest) = text.split_once(',')?;
        let (key, cookie) = rest.split_at_checked(rest.len().checked_sub(8)?)?;
        let key = u64::from_str_radix(key, 16)
            .ok()?
            .checked_add(step.parse().ok()?)?;
        Some(Self {
            volume: volume.parse().ok()?,
            key,
            cookie: u32::from_str_radix(cookie, 16).ok()?,
        })
    }
}

impl fmt::Display for Fid {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let digits = (8 - self.key.leading_zeros() as usize / 8) * 2;
        write!(
            out,
            "{},{:0digits$x}{:08x}",
            self.volume, self.key, self.cookie
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fids_are_spelled_in_whole_bytes() {
        let fid = Fid::parse("1,01cbba9724").unwrap();
        assert_eq!(
            fid,
            Fid {
                volume: 1,
                key: 1,
                cookie: 0xcbba_9724
            }
        );
        assert_eq!(fid.to_string(), "1,01cbba9724");
        assert_eq!(
            Fid::parse("7,ff00000001_1").unwrap().to_string(),
            "7,010000000001"
        );
        assert_eq!(Fid::parse("7,1234"), None);
    }

    #[test]
    fn precise_times_yield_to_another_clients_mtime() {
        let mut entry = Entry::default();
        entry.set_times([time_from(-5, 7), time_from(1, 2), time_from(3, 4)]);
        entry.attributes.mtime_ns = 0;
        assert_eq!(entry.extended[TIMES], b"-5 7 1 2 3 4");
        assert_eq!(entry.attr(2).mtime, time_from(-5, 7));
        entry.attributes.mtime = 9;
        assert_eq!(entry.attr(2).mtime, time_from(9, 0));
    }
}

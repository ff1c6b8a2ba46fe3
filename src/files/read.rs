//! Reading files and directories.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use archive::link_to;
use futures_util::Stream;
use jiff::Timestamp;
use rustix::buffer::spare_capacity;
use rustix::fs::{
    AtFlags, Dir, FileType, OFlags, ResolveFlags, StatxFlags, fstatfs, makedev, statx,
};
use rustix::io::Errno;

use super::scope::LISTING;
use super::temporary::is_temporary;
use super::{At, Error, Files, Reach, Result, Scope};

/// A file up to this size is read whole when it is opened.
const SMALL: u64 = 64 << 10;
/// The files of /proc claim to be empty, and some have no end.
const MAX_UNSIZED: u64 = 32 << 20;
const CHUNK: u64 = 256 << 10;
/// `STATX_MNT_ID_UNIQUE`. An older kernel gives the reusable id instead.
const MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
pub(super) const READING: OFlags = OFlags::NONBLOCK
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

#[derive(Clone, Copy)]
pub struct Meta {
    pub kind: FileType,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub modified: Timestamp,
    pub(super) links: u32,
    /// With the device, since the layers of one overlay may repeat a number.
    pub(super) inode: (u64, u64),
    pub(super) mount: u64,
}

pub struct Entry {
    pub name: OsString,
    pub meta: Meta,
}

pub enum Opened {
    File(OpenFile),
    Directory(Meta),
}

pub struct OpenFile {
    /// `meta.size` is the length of the content.
    pub meta: Meta,
    pub content: Content,
}

pub enum Content {
    Small(Vec<u8>),
    /// On a disk or in memory, so the kernel can be asked for it without a thread to wait on.
    Local(Arc<File>),
    Remote(Arc<File>),
}

impl Meta {
    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub(super) fn of(descriptor: impl AsFd) -> rustix::io::Result<Self> {
        Self::query(descriptor, "".as_ref(), AtFlags::EMPTY_PATH)
    }

    /// Of a symlink itself.
    pub(super) fn named(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<Self> {
        Self::query(dir, name, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn query(dir: impl AsFd, name: &OsStr, flags: AtFlags) -> rustix::io::Result<Self> {
        let stat = statx(dir, name, flags, StatxFlags::BASIC_STATS | MOUNT_ID)?;
        // RFC 3339 has four digits for the year.
        let seconds = (stat.stx_mtime.tv_sec).clamp(-62_135_596_800, Timestamp::MAX.as_second());
        Ok(Self {
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            mode: u32::from(stat.stx_mode) & 0o7777,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            size: stat.stx_size,
            modified: Timestamp::new(seconds, stat.stx_mtime.tv_nsec as i32).unwrap_or_default(),
            links: stat.stx_nlink,
            inode: (
                makedev(stat.stx_dev_major, stat.stx_dev_minor),
                stat.stx_ino,
            ),
            mount: stat.stx_mnt_id,
        })
    }
}

impl Files {
    pub async fn read(self: &Arc<Self>, reach: Reach, path: &Path) -> Result<Opened> {
        if let Some(opened) = self.read_at_once(reach, path) {
            return Ok(opened);
        }
        let path = path.to_path_buf();
        self.inspect(reach, move |scope| scope.read(&path)).await
    }

    /// For a command to start in. It is opened on the spot if the kernel has its path cached.
    pub async fn open_dir(self: &Arc<Self>, reach: Reach, path: PathBuf) -> Result<OwnedFd> {
        if let Ok(dir) =
            (self.scope_with(reach, ResolveFlags::CACHED)).and_then(|it| it.open_dir(&path))
        {
            return Ok(dir);
        }
        self.inspect(reach, move |scope| scope.open_dir(&path))
            .await
    }

    /// Handing work to a thread costs more than reading a small file. So a path that the kernel has
    /// cached, on a mount that no server can stall, is read on the spot.
    fn read_at_once(&self, reach: Reach, path: &Path) -> Option<Opened> {
        let mut resolve = ResolveFlags::CACHED;
        if reach == Reach::RootDir {
            // With no symlink and no `..` in it, a path leads where it says, and that spares opening
            // the root.
            let inner = path.strip_prefix(&self.root_dir).ok()?;
            (inner.components().all(|it| it != Component::ParentDir)).then_some(())?;
            resolve |= ResolveFlags::NO_SYMLINKS;
        }
        let scope = self.scope_with(Reach::Anywhere, resolve).ok()?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let found = Meta::query(scope.open(path, OFlags::PATH).ok()?, "".as_ref(), flags).ok()?;
        let is_local = self.local_mounts.read().unwrap().contains(&found.mount);
        if !is_local || found.kind != FileType::RegularFile {
            return None;
        }
        let file = File::from(scope.open(path, READING).ok()?);
        let meta = Meta::query(&file, "".as_ref(), flags).ok()?;
        let is_same = (meta.mount, meta.kind) == (found.mount, found.kind);
        is_same.then(|| OpenFile::new(file, meta, true).ok().map(Opened::File))?
    }
}

impl Scope<'_> {
    /// Follows symlinks.
    pub fn stat(&self, path: &Path) -> Result<Meta> {
        Meta::of(self.open(path, OFlags::PATH)?).at(path)
    }

    pub(super) fn stat_link(&self, path: &Path) -> Result<Meta> {
        Meta::of(self.open(path, OFlags::PATH | OFlags::NOFOLLOW)?).at(path)
    }

    fn read(&self, path: &Path) -> Result<Opened> {
        if let Some(meta) = self.stat(path).ok().filter(Meta::is_dir) {
            return Ok(Opened::Directory(meta));
        }
        let file = self.open_regular(path)?;
        let (meta, filesystem) = (Meta::of(&file).at(path)?, fstatfs(&file).at(path)?.f_type);
        const EROFS: libc::__fsword_t = 0xe0f5_e1e2;
        let is_local = match filesystem {
            libc::OVERLAYFS_SUPER_MAGIC => !(self.files.is_root_remote)(),
            libc::TMPFS_MAGIC
            | libc::EXT4_SUPER_MAGIC
            | libc::XFS_SUPER_MAGIC
            | libc::BTRFS_SUPER_MAGIC
            | EROFS => true,
            _ => false,
        };
        if is_local && meta.mount != 0 {
            self.files.local_mounts.write().unwrap().insert(meta.mount);
        }
        OpenFile::new(file, meta, is_local)
            .map(Opened::File)
            .at(path)
    }

    /// Never opens a device or a FIFO: that alone can block, or set hardware going.
    pub(super) fn open_regular(&self, path: &Path) -> Result<File> {
        let found = self.open(path, OFlags::PATH)?;
        if self.files.user.is_some() && is_own_proc_entry(&found) {
            return Err(Errno::ACCESS).at(path);
        }
        let reopen = || {
            require_regular(&Meta::of(&found).at(path)?, path)?;
            rustix::fs::open(link_to(&found), READING, 0.into()).at(path)
        };
        match reopen() {
            // Another host has replaced it. Only an open by name makes the kernel look again.
            Err(error) if error.errno() == Some(Errno::STALE) => {
                let file = self.open(path, READING)?;
                require_regular(&Meta::of(&file).at(path)?, path)?;
                match is_own_proc_entry(&file) {
                    true => Err(error),
                    false => Ok(file.into()),
                }
            }
            file => file.map(File::from),
        }
    }

    /// Sorted by name. Symlinks are described, not followed.
    pub fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let dir = self.open(path, LISTING)?;
        let mut entries = Vec::new();
        for name in names(&dir).at(path)? {
            // Of a mount whose server is out of reach, the kernel still has what it last heard.
            let remembered = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
            let meta = Meta::named(&dir, &name).or_else(|error| match error {
                Errno::NOENT | Errno::STALE => Err(error),
                _ => Meta::query(&dir, &name, remembered),
            });
            match meta {
                _ if is_temporary(name.as_bytes()) => {}
                Ok(meta) => entries.push(Entry { name, meta }),
                Err(Errno::NOENT | Errno::STALE) => {}
                Err(error) => return Err(error).at(&path.join(name)),
            }
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }
}

pub(super) fn require_regular(meta: &Meta, path: &Path) -> Result<()> {
    match meta.kind {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(Errno::ISDIR).at(path),
        _ => Err(Error::Unfit(format!(
            "{} is not a regular file",
            path.display()
        ))),
    }
}

pub(super) fn names(dir: impl AsFd) -> rustix::io::Result<Vec<OsString>> {
    let name = |entry: rustix::fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).into();
    let all = Dir::read_from(dir)?.map(|entry| entry.map(name));
    all.filter(|name| !matches!(name, Ok(name) if *name == *"." || *name == *".."))
        .collect()
}

/// A thread may read its own process's entries in /proc, whoever it acts as.
fn is_own_proc_entry(file: &OwnedFd) -> bool {
    let is_own_thread = |name: &OsStr| {
        name.as_bytes().iter().all(u8::is_ascii_digit)
            && Path::new("/proc/self/task").join(name).exists()
    };
    fstatfs(file).is_ok_and(|it| it.f_type == libc::PROC_SUPER_MAGIC)
        && (link_to(file).read_link()).map_or(true, |path: PathBuf| path.iter().any(is_own_thread))
}

impl OpenFile {
    fn new(file: File, mut meta: Meta, is_local: bool) -> io::Result<Self> {
        if meta.size > SMALL {
            let content = if is_local {
                Content::Local
            } else {
                Content::Remote
            };
            let content = content(file.into());
            return Ok(Self { meta, content });
        }
        // A sysctl gives its value to the first read only.
        let expected = if meta.size == 0 { SMALL } else { meta.size };
        let mut bytes = Vec::with_capacity(expected as usize + 1);
        if rustix::io::read(&file, spare_capacity(&mut bytes))? as u64 != meta.size {
            file.take(MAX_UNSIZED).read_to_end(&mut bytes)?;
            if bytes.len() as u64 >= MAX_UNSIZED {
                return Err(Errno::FBIG.into());
            }
        }
        meta.size = bytes.len() as u64;
        let content = Content::Small(bytes);
        Ok(Self { meta, content })
    }
}

impl Content {
    /// Fails if the file has shrunk.
    pub fn stream(self, mut range: Range<u64>) -> impl Stream<Item = io::Result<Vec<u8>>> {
        async_stream::try_stream! {
            match self {
                Self::Small(bytes) => yield bytes[range.start as usize..range.end as usize].to_vec(),
                Self::Local(file) | Self::Remote(file) => {
                    let fetch = |range: Range<u64>| {
                        let file = file.clone();
                        (!range.is_empty()).then(|| tokio::task::spawn_blocking(move || read_chunk(&file, range)))
                    };
                    let mut pending = fetch(range.clone());
                    while let Some(chunk) = pending {
                        let chunk = chunk.await??;
                        range.start += chunk.len() as u64;
                        pending = fetch(range.clone());
                        yield chunk;
                    }
                }
            }
        }
    }
}

fn read_chunk(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let wanted = (range.end - range.start).min(CHUNK) as usize;
    let mut bytes = Vec::with_capacity(wanted);
    if rustix::io::pread(file, spare_capacity(&mut bytes), range.start)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    bytes.truncate(wanted);
    Ok(bytes)
}

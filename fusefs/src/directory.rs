//! The directory store: each drive is a plain directory, which any number of mounts share.

mod listing;
mod locks;
mod reaper;
mod tree;

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use archive::link_to;
use bytes::Bytes;
use nix::libc::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC};
use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, CWD, Gid, Mode, SeekFrom, Timespec, Timestamps, Uid};
use rustix::io::ReadWriteFlags;
use rustix::thread::CapabilitiesSecureBits;

use self::listing::Listing;
use self::reaper::Reaper;
use self::tree::{Tree, beneath, reopen, stat};
use crate::Drive;
use crate::error::{Doing, Error};
use crate::nodes::TRUST;
use crate::store::{
    Attr, Changes, Errno, FallocateFlags, FileType, Lock, New, Node, OFlags, Opened, Profile,
    RenameFlags, Result, Sink, Space, Store, XattrFlags, time_parts,
};

/// The most that Linux allows for one extended attribute, and for a list of them.
const XATTR_LIMIT: usize = 64 << 10;
const SMALL_FILE: u64 = 256 << 10;

pub struct Directory {
    tree: Tree,
    locks: locks::Locks,
    /// Only on a disk: a network filesystem would keep a name for a file that is still held.
    reaper: Option<Reaper>,
}

pub struct File {
    node: Node,
    fd: Arc<OwnedFd>,
}

impl Directory {
    /// Clears the process's umask: the kernel has already applied each caller's.
    pub fn open(store: &Path, drive: &Drive, read_only: bool) -> Result<Self, Error> {
        let opening = || format!("open the store {}", store.display());
        rustix::process::umask(Mode::empty());
        if let Some(parent) = store.parent() {
            std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(parent)
                .doing(opening)?;
        }
        // Private, as sandboxes can put setuid programs and device nodes in it.
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(store)
            .doing(opening)?;
        let mut root = fs::open(
            store,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .doing(opening)?;

        let opening = || format!("open {} in drive {}", drive.subpath(), drive.name);
        let made = fs::mkdirat(&root, &drive.name, Mode::from(0o755));
        // The operator may have put a drive on a filesystem of its own.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        root = fs::openat(&root, &drive.name, flags, Mode::empty())
            .map_err(|error| cause(made, error))
            .doing(opening)?;
        for name in &drive.subpath {
            let made = if read_only {
                Ok(())
            } else {
                fs::mkdirat(&root, name, Mode::from(0o755))
            };
            root = beneath(&root, name.as_bytes(), OFlags::PATH | OFlags::DIRECTORY)
                .map_err(|error| cause(made, error))
                .doing(opening)?;
        }
        let disks = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC];
        let is_on_disk = disks.contains(&fs::fstatfs(&root).doing(opening)?.f_type);
        Ok(Self {
            tree: Tree::new(root).doing(opening)?,
            locks: locks::Locks::default(),
            reaper: is_on_disk.then(Reaper::start),
        })
    }

    /// Before anything that may need the space of removed files.
    fn reclaim(&self) {
        self.reaper.iter().for_each(Reaper::settle);
    }
}

/// Why a directory could not be opened: if it could not be made either, that says more.
fn cause(made: Result<()>, opening: Errno) -> Errno {
    made.err()
        .filter(|&error| error != Errno::EXIST)
        .unwrap_or(opening)
}

/// Makes a file that has its owner from the first instant. The thread keeps its capabilities,
/// because the kernel has checked the caller's rights, with groups that are unknown here.
fn as_owner<T>(new: &New, make: impl FnOnce() -> Result<T>) -> Result<T> {
    use nix::unistd::{setfsgid, setfsuid};
    if (new.uid, new.gid) == (0, 0) || !rustix::process::geteuid().is_root() {
        return make();
    }
    rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let (uid, gid) = (setfsuid(new.uid.into()), setfsgid(new.gid.into()));
    let made = make();
    setfsuid(uid);
    setfsgid(gid);
    made
}

/// Goes the slower way, through `/proc`, for an `O_PATH` descriptor.
fn or_by_link<T>(
    fd: &OwnedFd,
    direct: Result<T>,
    by_link: impl FnOnce(PathBuf) -> Result<T>,
) -> Result<T> {
    match direct {
        Err(Errno::BADF) => by_link(link_to(fd)),
        outcome => outcome,
    }
}

/// Appending is asked for with each write, and direct I/O would need aligned buffers.
fn access(flags: OFlags) -> OFlags {
    flags & OFlags::ACCMODE | OFlags::CLOEXEC
}

fn timespec(time: Option<SystemTime>) -> Timespec {
    let (tv_sec, tv_nsec) = time
        .map(time_parts)
        .map_or((0, fs::UTIME_OMIT), |(seconds, rest)| {
            (seconds, rest.into())
        });
    Timespec { tv_sec, tv_nsec }
}

impl Store for Directory {
    type File = File;
    type Listing = Listing;

    fn profile(&self) -> Profile {
        let stacked = [
            nix::libc::OVERLAYFS_SUPER_MAGIC,
            nix::libc::FUSE_SUPER_MAGIC,
        ];
        let depth =
            fs::fstatfs(self.tree.root()).is_ok_and(|found| stacked.contains(&found.f_type));
        Profile {
            trust: TRUST,
            threads: 8,
            shared: true,
            acls: false,
            backing_depth: Some(depth.into()),
        }
    }

    fn is_local(&self) -> bool {
        true
    }

    fn lookup(&self, parent: Node, name: &OsStr) -> Result<Attr> {
        self.tree
            .refer(&*self.tree.directory(parent)?, parent, name)
    }

    fn forget(&self, node: Node, references: u64) {
        self.tree.nodes.lock().forget(node, references);
    }

    fn surplus(&self) -> Vec<Node> {
        self.tree.nodes.lock().surplus()
    }

    fn has_doubtful_name(&self, node: Node) -> bool {
        self.tree.nodes.lock().has_doubtful_name(node)
    }

    fn getattr(&self, node: Node) -> Result<Attr> {
        self.tree.attr(node)
    }

    fn setattr(&self, node: Node, changes: &Changes, file: Option<&File>) -> Result<Attr> {
        let fd = self.tree.any(node)?;
        if changes.uid.is_some() || changes.gid.is_some() {
            let (uid, gid) = (
                changes.uid.map(Uid::from_raw),
                changes.gid.map(Gid::from_raw),
            );
            fs::chownat(&fd, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(permissions) = changes.permissions {
            let mode = Mode::from(u32::from(permissions));
            or_by_link(&fd, fs::fchmod(&fd, mode), |link| fs::chmod(link, mode))?;
        }
        if let Some(size) = changes.size {
            // `O_TRUNC` also comes with descriptors that cannot write.
            let through_handle =
                file.map_or(Err(Errno::INVAL), |file| fs::ftruncate(&file.fd, size));
            through_handle.or_else(|_| fs::ftruncate(reopen(&fd, OFlags::WRONLY)?, size))?;
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let times = Timestamps {
                last_access: timespec(changes.atime),
                last_modification: timespec(changes.mtime),
            };
            or_by_link(&fd, fs::futimens(&fd, &times), |link| {
                fs::utimensat(CWD, link, &times, AtFlags::empty())
            })?;
        }
        self.tree.tell(node, &stat(&fd, "")?)
    }

    fn readlink(&self, node: Node) -> Result<OsString> {
        Ok(OsString::from_vec(
            fs::readlinkat(self.tree.any(node)?, "", Vec::new())?.into_bytes(),
        ))
    }

    fn make(&self, parent: Node, name: &OsStr, new: &New) -> Result<Attr> {
        self.reclaim();
        let directory = self.tree.directory(parent)?;
        let mode = Mode::from(u32::from(new.permissions));
        as_owner(new, || match new.kind {
            FileType::Directory => fs::mkdirat(&directory, name, mode),
            FileType::Symlink => fs::symlinkat(new.target, &directory, name),
            kind => fs::mknodat(&directory, name, kind, mode, new.device.into()),
        })?;
        Ok(self
            .tree
            .record(parent, name, &stat(&directory, name)?, true))
    }

    fn create(&self, parent: Node, name: &OsStr, new: &New, flags: OFlags) -> Result<(Attr, File)> {
        self.reclaim();
        let directory = self.tree.directory(parent)?;
        let flags = access(flags) | OFlags::CREATE | OFlags::EXCL;
        let fd = Arc::new(as_owner(new, || {
            fs::openat(
                &directory,
                name,
                flags,
                Mode::from(u32::from(new.permissions)),
            )
        })?);
        let attr = self.tree.record(parent, name, &stat(&fd, "")?, true);
        self.tree.opened(attr.node, &fd);
        Ok((
            attr,
            File {
                node: attr.node,
                fd,
            },
        ))
    }

    fn link(&self, node: Node, parent: Node, name: &OsStr) -> Result<Attr> {
        let (fd, directory) = (self.tree.any(node)?, self.tree.directory(parent)?);
        fs::linkat(CWD, link_to(&fd), &directory, name, AtFlags::SYMLINK_FOLLOW)?;
        Ok(self.tree.record(parent, name, &stat(&fd, "")?, false))
    }

    fn remove(&self, parent: Node, name: &OsStr, directory: bool) -> Result<()> {
        let flags = if directory {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        let holder = self.tree.directory(parent)?;
        let hold = |_| beneath(&holder, name.as_encoded_bytes(), OFlags::PATH).ok();
        let last = self.reaper.as_ref().and_then(hold);
        fs::unlinkat(holder, name, flags)?;
        self.tree.removed(parent, name);
        // The space of a large file must be free when the call returns, also for other mounts.
        let is_small = |fd: &_| stat(fd, "").is_ok_and(|it| it.stx_blocks * 512 <= SMALL_FILE);
        if let Some((reaper, last)) = self.reaper.as_ref().zip(last.filter(is_small)) {
            reaper.take(last);
        }
        Ok(())
    }

    fn rename(&self, from: (Node, &OsStr), to: (Node, &OsStr), flags: RenameFlags) -> Result<()> {
        self.tree.rename(from, to, flags)
    }

    fn open(&self, node: Node, flags: OFlags) -> Result<Opened<File>> {
        self.reclaim();
        let (found, same_attr) = self.tree.for_opening(node)?;
        let fd = Arc::new(reopen(&found, access(flags))?);
        self.tree.opened(node, &fd);
        // Timestamps are too coarse to prove the content unchanged.
        Ok(Opened {
            file: File { node, fd },
            same_content: false,
            same_attr,
        })
    }

    fn backing<'a>(&self, file: &'a File) -> Option<BorrowedFd<'a>> {
        Some(file.fd.as_fd())
    }

    fn read(&self, file: &File, offset: u64, size: usize) -> Result<Vec<Bytes>> {
        let mut data = Vec::with_capacity(size);
        while data.len() < size {
            let at = offset + data.len() as u64;
            if rustix::io::pread(&file.fd, spare_capacity(&mut data), at)? == 0 {
                break;
            }
        }
        data.truncate(size);
        Ok(vec![data.into()])
    }

    fn write(&self, file: &File, offset: Option<u64>, data: &[u8]) -> Result<usize> {
        self.reclaim();
        match offset {
            Some(offset) => rustix::io::pwrite(&file.fd, data, offset),
            None => rustix::io::pwritev2(
                &file.fd,
                &[std::io::IoSlice::new(data)],
                0,
                ReadWriteFlags::APPEND,
            ),
        }
    }

    fn seek(&self, file: &File, offset: u64, hole: bool) -> Result<u64> {
        fs::seek(
            &file.fd,
            if hole {
                SeekFrom::Hole(offset)
            } else {
                SeekFrom::Data(offset)
            },
        )
    }

    fn allocate(&self, file: &File, offset: u64, size: u64, mode: FallocateFlags) -> Result<()> {
        self.reclaim();
        fs::fallocate(&file.fd, mode, offset, size)
    }

    fn sync_file(&self, file: &File, data_only: bool) -> Result<()> {
        if data_only {
            fs::fdatasync(&file.fd)
        } else {
            fs::fsync(&file.fd)
        }
    }

    fn sync_directory(&self, node: Node) -> Result<()> {
        fs::fsync(self.open_listing(node)?.fd)
    }

    fn sync_all(&self) -> Result<()> {
        fs::syncfs(reopen(self.tree.root(), OFlags::RDONLY)?)
    }

    fn open_listing(&self, node: Node) -> Result<Listing> {
        Ok(Listing::new(node, self.tree.for_listing(node)?))
    }

    fn list(&self, listing: &mut Listing, offset: u64, sink: &mut Sink) -> Result<()> {
        listing.go_to(offset)?;
        if listing.is_finished() {
            return Ok(());
        }
        // It may have been moved out of the mount since it was opened.
        self.tree.directory(listing.node)?;
        let mut done = 0;
        while done < listing.ahead.len() || listing.read_more()? {
            for (name, next) in listing.ahead.range(done..) {
                match self.tree.refer(&listing.fd, listing.node, name) {
                    Ok(attr) if !sink(name, &attr, *next) => return Ok(()),
                    Ok(_) | Err(Errno::NOENT | Errno::XDEV) => {}
                    Err(error) => return Err(error),
                }
            }
            done = listing.ahead.len();
        }
        Ok(())
    }

    fn xattr(&self, node: Node, name: &OsStr) -> Result<Vec<u8>> {
        let fd = self.tree.any(node)?;
        // Most calls find nothing, and the kernel clears a buffer of the size that it is offered.
        let nothing = &mut [0u8; 0];
        or_by_link(&fd, fs::fgetxattr(&fd, name, &mut *nothing), |link| {
            fs::getxattr(link, name, nothing)
        })?;
        let mut value = Vec::with_capacity(XATTR_LIMIT);
        fs::getxattr(link_to(&fd), name, spare_capacity(&mut value))?;
        Ok(value)
    }

    fn xattr_names(&self, node: Node) -> Result<Vec<u8>> {
        let (fd, mut names) = (self.tree.any(node)?, Vec::with_capacity(XATTR_LIMIT));
        fs::listxattr(link_to(&fd), spare_capacity(&mut names))?;
        Ok(names)
    }

    fn set_xattr(
        &self,
        node: Node,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        let fd = self.tree.any(node)?;
        match value {
            Some(value) => fs::setxattr(link_to(&fd), name, value, flags),
            None => fs::removexattr(link_to(&fd), name),
        }
    }

    fn space(&self) -> Result<Space> {
        self.reclaim();
        let found = fs::fstatvfs(self.tree.root())?;
        let [total, free, available] =
            [found.f_blocks, found.f_bfree, found.f_bavail].map(|blocks| blocks * found.f_frsize);
        Ok(Space {
            total,
            free,
            available,
            files: found.f_files,
            free_files: found.f_ffree,
        })
    }

    fn lock(&self, file: &File, lock: &Lock) -> Result<()> {
        self.locks.set(file, lock)
    }

    fn conflicting_lock(&self, file: &File, lock: &Lock) -> Result<Option<Lock>> {
        self.locks.conflicting(file, lock)
    }
}

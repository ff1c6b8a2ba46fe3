//! What the FUSE adapter asks of the place where files live.
//!
//! Calls block, and come from several threads at once. The kernel has checked permissions before
//! it makes them. A read-only store implements the required methods and no others.
//!
//! Every [`Attr`] that `lookup`, `make`, `create`, `link` or `list` hands out counts as one
//! reference to its node, until `forget` returns it. A node that is no longer at its name yields
//! `ESTALE`, upon which the kernel looks the path up again.

use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
pub use rustix::fs::{FallocateFlags, FileType, OFlags, RenameFlags, XattrFlags};
pub use rustix::io::Errno;

use crate::Kernel;

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// Also the inode number that programs see.
pub type Node = u64;
pub const ROOT: Node = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attr {
    pub node: Node,
    /// Tells apart the files that had this node number in turn.
    pub generation: u64,
    pub kind: FileType,
    pub permissions: u16,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    /// In the kernel's 32-bit encoding.
    pub device: u32,
    pub size: u64,
    /// Of 512 bytes.
    pub blocks: u64,
    pub atime: SystemTime,
    pub mtime: SystemTime,
    pub ctime: SystemTime,
}

/// A file of any kind that is to be made.
#[derive(Clone, Copy)]
pub struct New<'a> {
    pub kind: FileType,
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    /// Empty except for a symlink.
    pub target: &'a OsStr,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Changes {
    pub permissions: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SystemTime>,
    pub mtime: Option<SystemTime>,
}

pub struct Opened<F> {
    pub file: F,
    /// The pages that the kernel cached at earlier opens are still right.
    pub same_content: bool,
    /// So are the attributes that it was last given.
    pub same_attr: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    Shared,
    Exclusive,
    Unlocked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lock {
    /// Made by `flock`. Such locks and those of `fcntl` do not see each other.
    pub whole_file: bool,
    pub owner: u64,
    pub mode: LockMode,
    pub start: u64,
    /// Inclusive; [`Lock::END`] stands for any length.
    pub end: u64,
}

impl Lock {
    pub const END: u64 = i64::MAX as u64;
}

/// In bytes and files.
#[derive(Clone, Copy, Default)]
pub struct Space {
    pub total: u64,
    pub free: u64,
    pub available: u64,
    pub files: u64,
    pub free_files: u64,
}

/// How the kernel should treat a store.
pub struct Profile {
    /// How long it may trust a name or attributes.
    pub trust: Duration,
    pub threads: usize,
    /// Others can change the store, so locks are the store's to grant.
    pub shared: bool,
    /// Files have a [`Store::backing`], on a filesystem that is stacked this many deep.
    pub backing_depth: Option<u32>,
    /// It enforces the POSIX ACLs among the extended attributes. Only for a read-only store.
    pub acls: bool,
}

/// Takes a name, its attributes and the offset of the entry after it. Returns false when it is
/// full, in which case it has not taken the entry, but has returned the reference.
pub type Sink<'a> = dyn FnMut(&OsStr, &Attr, u64) -> bool + 'a;

#[allow(unused_variables)]
pub trait Store: Send + Sync + 'static {
    type File: Send + Sync;
    type Listing: Send;

    fn profile(&self) -> Profile;

    /// Whether it now does the work of a request itself, and waits for no other server.
    fn is_local(&self) -> bool {
        false
    }
    fn lookup(&self, parent: Node, name: &OsStr) -> Result<Attr>;
    fn getattr(&self, node: Node) -> Result<Attr>;
    fn readlink(&self, node: Node) -> Result<OsString>;
    fn open(&self, node: Node, flags: OFlags) -> Result<Opened<Self::File>>;
    /// Short only at the end of the file.
    fn read(&self, file: &Self::File, offset: u64, size: usize) -> Result<Vec<Bytes>>;
    /// The start of the next hole, or of the next data.
    fn seek(&self, file: &Self::File, offset: u64, hole: bool) -> Result<u64>;
    fn open_listing(&self, node: Node) -> Result<Self::Listing>;
    /// Leaves out `.` and `..`. Offset 0 is the start.
    fn list(&self, listing: &mut Self::Listing, offset: u64, sink: &mut Sink) -> Result<()>;
    fn xattr(&self, node: Node, name: &OsStr) -> Result<Vec<u8>>;
    /// Each name ends in a zero byte.
    fn xattr_names(&self, node: Node) -> Result<Vec<u8>>;
    fn space(&self) -> Result<Space>;

    /// Called once, before any request.
    fn attach(&self, kernel: Kernel) {}
    fn forget(&self, node: Node, references: u64) {}
    /// Nodes that the kernel should forget unless they are in use. Asked every second.
    fn surplus(&self) -> Vec<Node> {
        Vec::new()
    }
    /// For a store whose files never change and need no state: the file, without an open. The kernel
    /// is then told to send no open and no close.
    fn unopened(&self, node: Node) -> Option<Self::File> {
        None
    }
    /// Whether the kernel may know this node by a name that is no longer its own.
    fn has_doubtful_name(&self, node: Node) -> bool {
        false
    }
    /// A local file on which the kernel can do this file's I/O without asking.
    fn backing<'a>(&self, file: &'a Self::File) -> Option<BorrowedFd<'a>> {
        None
    }
    /// Shows what was written to other mounts, or reports why not. Called at every `close`.
    fn flush(&self, file: &Self::File) -> Result<()> {
        Ok(())
    }
    fn release(&self, file: &Self::File) {}
    fn sync_file(&self, file: &Self::File, data_only: bool) -> Result<()> {
        Ok(())
    }
    /// For the root, this also flushes every open file.
    fn sync_directory(&self, node: Node) -> Result<()> {
        Ok(())
    }
    fn sync_all(&self) -> Result<()> {
        Ok(())
    }
    /// Called once, after the last request.
    fn detach(&self) -> Result<()> {
        Ok(())
    }

    fn setattr(&self, node: Node, changes: &Changes, file: Option<&Self::File>) -> Result<Attr> {
        Err(Errno::ROFS)
    }
    fn make(&self, parent: Node, name: &OsStr, new: &New) -> Result<Attr> {
        Err(Errno::ROFS)
    }
    /// Always exclusive.
    fn create(
        &self,
        parent: Node,
        name: &OsStr,
        new: &New,
        flags: OFlags,
    ) -> Result<(Attr, Self::File)> {
        Err(Errno::ROFS)
    }
    fn link(&self, node: Node, parent: Node, name: &OsStr) -> Result<Attr> {
        Err(Errno::ROFS)
    }
    fn remove(&self, parent: Node, name: &OsStr, directory: bool) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn rename(&self, from: (Node, &OsStr), to: (Node, &OsStr), flags: RenameFlags) -> Result<()> {
        Err(Errno::ROFS)
    }
    /// Appends if there is no offset.
    fn write(&self, file: &Self::File, offset: Option<u64>, data: &[u8]) -> Result<usize> {
        Err(Errno::ROFS)
    }
    fn allocate(
        &self,
        file: &Self::File,
        offset: u64,
        size: u64,
        mode: FallocateFlags,
    ) -> Result<()> {
        Err(Errno::ROFS)
    }
    /// Removes the attribute if there is no value.
    fn set_xattr(
        &self,
        node: Node,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        Err(Errno::ROFS)
    }
    /// Never waits for another holder: a conflict is `EAGAIN`.
    fn lock(&self, file: &Self::File, lock: &Lock) -> Result<()> {
        Err(Errno::NOLCK)
    }
    fn conflicting_lock(&self, file: &Self::File, lock: &Lock) -> Result<Option<Lock>> {
        Err(Errno::NOLCK)
    }
}

/// A time as the kernel counts it: the nanoseconds go forward also before 1970.
pub fn time_from(seconds: i64, nanoseconds: u32) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let epoch = SystemTime::UNIX_EPOCH;
    let time = if seconds < 0 {
        epoch - whole
    } else {
        epoch + whole
    };
    time.checked_add(Duration::from_nanos(nanoseconds.into()))
        .unwrap_or(time)
}

/// The reverse of [`time_from`].
pub fn time_parts(time: SystemTime) -> (i64, u32) {
    let nanoseconds = match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    (
        nanoseconds.div_euclid(1_000_000_000) as i64,
        nanoseconds.rem_euclid(1_000_000_000) as u32,
    )
}

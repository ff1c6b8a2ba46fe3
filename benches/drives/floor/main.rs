//! The least that a FUSE server can do for the small-file jobs: the bare system calls, with no check
//! of names or inodes, no locks, and the descriptor of every directory kept. It answers the same
//! requests as a drive, on the first core, and frees small files on any other. An error ends it.
//!
//! ```text
//! bare-fuse DIRECTORY MOUNT [FILER_GRPC_PORT VOLUME_PORT BUCKET FIRST_FILE_ID]
//! ```
//!
//! With a cluster it also waits for its servers, and does without passthrough. The answers still
//! come from the directory.

mod seaweed;
mod wire;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use fuser::{
    BackingId, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    LockOwner, OpenFlags, Owner, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, ReplyXattr, Request, SecurityContext, SetAttr, TimeOrNow,
};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RawDir, Stat, Timespec, Timestamps, Uid};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::seaweed::{Place, Seaweed};

const TRUST: &Duration = &Duration::from_secs(1);
const ONLY: Generation = Generation(0);
const NO_FLAGS: FopenFlags = FopenFlags::empty();

struct Bare {
    copies: bool,
    state: Mutex<State>,
    removed: Arc<Mutex<Vec<OwnedFd>>>,
}

/// A node's number is its inode's. Each is open once at most, so it also stands for the handle.
#[derive(Default)]
struct State {
    names: HashMap<INodeNo, (INodeNo, OsString)>,
    /// Directories, and the files that are open.
    open: HashMap<INodeNo, (OwnedFd, Option<BackingId>)>,
    listing: Vec<OsString>,
    seaweed: Option<Seaweed>,
}

fn attr(ino: INodeNo, stat: &Stat) -> FileAttr {
    let since = Duration::new(stat.st_mtime as u64, stat.st_mtime_nsec as u32);
    let time = SystemTime::UNIX_EPOCH + since;
    FileAttr {
        ino,
        size: stat.st_size as u64,
        blocks: stat.st_blocks as u64,
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: match fs::FileType::from_raw_mode(stat.st_mode) {
            fs::FileType::Directory => FileType::Directory,
            fs::FileType::Symlink => FileType::Symlink,
            _ => FileType::RegularFile,
        },
        perm: stat.st_mode as u16 & 0o7777,
        nlink: stat.st_nlink as u32,
        uid: stat.st_uid,
        gid: stat.st_gid,
        rdev: 0,
        blksize: 128 << 10,
        flags: 0,
    }
}

impl State {
    fn fd(&self, node: INodeNo) -> &OwnedFd {
        &self.open[&node].0
    }

    fn path(&self, node: INodeNo, bucket: &str) -> String {
        match self.names.get(&node) {
            Some((parent, name)) => format!("{}/{}", self.path(*parent, bucket), name.display()),
            None => bucket.into(),
        }
    }

    /// Makes a call about a name, if there is a cluster.
    fn tell(&mut self, parent: INodeNo, name: &OsStr, call: impl FnOnce(&mut Seaweed, &Place)) {
        let directory = (self.seaweed.as_ref()).map(|it| self.path(parent, &it.bucket));
        if let Some((seaweed, directory)) = self.seaweed.as_mut().zip(directory) {
            call(seaweed, &(directory, name.display().to_string()));
        }
    }

    fn tell_of(&mut self, node: INodeNo, call: impl FnOnce(&mut Seaweed, &Place)) {
        if let Some((parent, name)) = self.seaweed.as_ref().and_then(|_| self.names.get(&node)) {
            self.tell(*parent, &name.clone(), call);
        }
    }

    fn open_at(&self, parent: INodeNo, name: &OsStr, flags: OFlags) -> OwnedFd {
        fs::openat(self.fd(parent), name, flags, Mode::RUSR | Mode::WUSR).unwrap()
    }

    fn find(&mut self, parent: INodeNo, name: &OsStr) -> Option<FileAttr> {
        let stat = fs::statat(self.fd(parent), name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let found = attr(INodeNo(stat.st_ino), &stat);
        let is_new = (self.names.insert(found.ino, (parent, name.into()))).is_none();
        if let Some(seaweed) = &mut self.seaweed
            && is_new
            && found.kind == FileType::RegularFile
        {
            seaweed.fetch(found.ino.0, found.size);
        }
        if found.kind == FileType::Directory && !self.open.contains_key(&found.ino) {
            let directory = self.open_at(parent, name, OFlags::DIRECTORY);
            self.open.insert(found.ino, (directory, None));
        }
        Some(found)
    }

    fn entry(&mut self, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.find(parent, name) {
            Some(found) => reply.entry(TRUST, &found, ONLY),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn attributes(&self, node: INodeNo, reply: ReplyAttr) {
        let stat = match (self.open.get(&node), self.names.get(&node)) {
            (None, Some((parent, name))) => {
                fs::statat(self.fd(*parent), name, AtFlags::SYMLINK_NOFOLLOW)
            }
            _ => fs::fstat(self.fd(node)),
        };
        reply.attr(TRUST, &attr(node, &stat.unwrap()));
    }
}

impl Bare {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

#[rustfmt::skip]
impl fuser::Filesystem for Bare {
    fn init(&mut self, _: &Request, config: &mut fuser::KernelConfig) -> std::io::Result<()> {
        let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_HAS_SYNCFS
            | InitFlags::FUSE_PASSTHROUGH;
        wanted &= config.capabilities();
        self.copies |= !wanted.contains(InitFlags::FUSE_PASSTHROUGH);
        config.add_capabilities(wanted).unwrap();
        config.set_max_stack_depth(1).unwrap();
        config.set_max_write(1 << 20).unwrap();
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.state().entry(parent, name, reply);
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.state().attributes(node, reply);
    }

    fn setattr(
        &self, _: &Request, node: INodeNo, wanted: SetAttr, _: Option<FileHandle>, _: bool,
        reply: ReplyAttr,
    ) {
        let mut state = self.state();
        // Only a symlink is changed while it is closed, and they are too few to count.
        if state.open.contains_key(&node) {
            state.tell_of(node, Seaweed::change);
        }
        if let Some((fd, _)) = state.open.get(&node) {
            if wanted.uid.is_some() {
                fs::fchown(fd, wanted.uid.map(Uid::from_raw), wanted.gid.map(Gid::from_raw)).unwrap();
            }
            if let Some(mode) = wanted.mode {
                fs::fchmod(fd, Mode::from_raw_mode(mode.bits().into())).unwrap();
            }
            if let Some(TimeOrNow::SpecificTime(time)) = wanted.mtime {
                let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap();
                let time = Timespec::try_from(since).unwrap();
                fs::futimens(fd, &Timestamps { last_access: time, last_modification: time }).unwrap();
            }
        }
        state.attributes(node, reply);
    }

    fn mkdir(
        &self, _: &Request, parent: INodeNo, name: &OsStr, _: fuser::Mode, _: fuser::Mode, _: Owner,
        _: &[SecurityContext], reply: ReplyEntry,
    ) {
        let mut state = self.state();
        fs::mkdirat(state.fd(parent), name, Mode::RWXU).unwrap();
        state.tell(parent, name, |it, place| it.make(place, true, Vec::new()));
        state.entry(parent, name, reply);
    }

    fn symlink(
        &self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner,
        _: &[SecurityContext], reply: ReplyEntry,
    ) {
        let mut state = self.state();
        fs::symlinkat(target, state.fd(parent), name).unwrap();
        state.tell(parent, name, |it, place| it.make(place, false, Vec::new()));
        state.entry(parent, name, reply);
    }

    fn link(&self, _: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let mut state = self.state();
        let (from, first) = &state.names[&node];
        fs::linkat(state.fd(*from), first, state.fd(parent), name, AtFlags::empty()).unwrap();
        state.tell(parent, name, |it, place| it.make(place, false, Vec::new()));
        state.entry(parent, name, reply);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let mut state = self.state();
        state.tell(parent, name, Seaweed::remove);
        let last = state.open_at(parent, name, OFlags::PATH | OFlags::NOFOLLOW);
        fs::unlinkat(state.fd(parent), name, AtFlags::empty()).unwrap();
        // The space of a large file has to be free when the call returns.
        let small = Some(last).filter(|it| fs::fstat(it).unwrap().st_size <= 256 << 10);
        self.removed.lock().unwrap().extend(small);
        reply.ok();
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let mut state = self.state();
        state.tell(parent, name, Seaweed::remove);
        fs::unlinkat(state.fd(parent), name, AtFlags::REMOVEDIR).unwrap();
        reply.ok();
    }

    fn forget(&self, _: &Request, node: INodeNo, _: u64) {
        let directory = self.state().open.remove(&node);
        self.removed.lock().unwrap().extend(directory.map(|it| it.0));
    }

    fn open(&self, _: &Request, node: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let mut state = self.state();
        state.tell_of(node, Seaweed::open);
        let (parent, name) = &state.names[&node];
        let file = state.open_at(*parent, name, OFlags::RDONLY);
        // Close-to-open has to know whether the kernel's size is current.
        fs::fstat(&file).unwrap();
        let backing = (!self.copies).then(|| reply.open_backing(&file).unwrap());
        match &backing {
            Some(backing) => reply.opened_passthrough(FileHandle(0), NO_FLAGS, backing),
            None => reply.opened(FileHandle(0), NO_FLAGS),
        }
        state.open.insert(node, (file, backing));
    }

    fn create(
        &self, _: &Request, parent: INodeNo, name: &OsStr, _: fuser::Mode, _: fuser::Mode,
        _: OpenFlags, _: bool, _: Owner, _: &[SecurityContext], reply: ReplyCreate,
    ) {
        let mut state = self.state();
        state.seaweed.as_mut().map(Seaweed::begin_file);
        let file = state.open_at(parent, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
        let stat = fs::fstat(&file).unwrap();
        let (new, handle) = (attr(INodeNo(stat.st_ino), &stat), FileHandle(0));
        let backing = (!self.copies).then(|| reply.open_backing(&file).unwrap());
        match &backing {
            Some(it) => reply.created_passthrough(TRUST, &new, ONLY, handle, NO_FLAGS, it),
            None => reply.created(TRUST, &new, ONLY, handle, FopenFlags::FOPEN_DIRECT_IO),
        }
        state.names.insert(new.ino, (parent, name.into()));
        state.open.insert(new.ino, (file, backing));
    }

    fn read(
        &self, _: &Request, node: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        let mut room = Box::new_uninit_slice(size as usize);
        reply.data(rustix::io::pread(self.state().fd(node), &mut *room, offset).unwrap().0);
    }

    fn write(
        &self, _: &Request, node: INodeNo, _: FileHandle, offset: u64, data: &[u8],
        _: fuser::WriteFlags, _: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let mut state = self.state();
        if let Some(seaweed) = &mut state.seaweed {
            seaweed.write(node.0, offset + data.len() as u64);
        }
        reply.written(rustix::io::pwrite(state.fd(node), data, offset).unwrap() as u32);
    }

    /// It has to be answered, for it is what releases `fcntl` locks.
    fn flush(&self, _: &Request, node: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.state().tell_of(node, |it, place| it.close(node.0, place));
        reply.ok();
    }

    fn release(
        &self, _: &Request, node: INodeNo, _: FileHandle, _: OpenFlags, _: Option<LockOwner>,
        _: bool, reply: ReplyEmpty,
    ) {
        self.state().open.remove(&node);
        reply.ok();
    }

    /// The jobs read one directory at a time.
    fn readdirplus(
        &self, _: &Request, node: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus,
    ) {
        let mut state = self.state();
        if offset == 0 {
            state.tell(node, "".as_ref(), Seaweed::list);
            let directory = state.open_at(node, ".".as_ref(), OFlags::DIRECTORY);
            let mut buffer = [MaybeUninit::uninit(); 32 << 10];
            let mut entries = RawDir::new(directory, &mut buffer);
            state.listing.clear();
            while let Some(entry) = entries.next() {
                let name = OsStr::from_bytes(entry.unwrap().file_name().to_bytes()).to_owned();
                state.listing.extend((name != "." && name != "..").then_some(name));
            }
        }
        let listing = std::mem::take(&mut state.listing);
        for (name, next) in listing.iter().zip(1..).skip(offset as usize) {
            if reply.add(next, name, TRUST, &state.find(node, name).unwrap(), ONLY) {
                break;
            }
        }
        state.listing = listing;
        reply.ok();
    }

    /// Refusing the request would spare the later ones, and with them all xattrs.
    fn getxattr(&self, _: &Request, node: INodeNo, name: &OsStr, _: u32, reply: ReplyXattr) {
        if let Some((fd, _)) = self.state().open.get(&node) {
            fs::fgetxattr(fd, name, &mut [0u8; 0]).unwrap_err();
        }
        reply.error(Errno::ENODATA);
    }

    fn syncfs(&self, _: &Request, root: INodeNo, reply: ReplyEmpty) {
        fs::syncfs(self.state().fd(root)).unwrap();
        reply.ok();
    }
}

fn main() -> std::io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files)?;
    let mut state = State {
        seaweed: arguments[2..].as_array().cloned().map(Seaweed::connect),
        ..State::default()
    };
    let root = fs::open(&arguments[0], OFlags::DIRECTORY, Mode::empty())?;
    state.open.insert(INodeNo::ROOT, (root, None));
    let bare = Bare {
        copies: state.seaweed.is_some(),
        state: state.into(),
        removed: Arc::default(),
    };
    let removed = bare.removed.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_millis(1));
            let taken = std::mem::take(&mut *removed.lock().unwrap());
            drop(taken);
        }
    });
    let (given, mut first) = (sched_getaffinity(None)?, CpuSet::new());
    first.set((0..).find(|&core| given.is_set(core)).unwrap());
    sched_setaffinity(None, &first)?;
    let mut config = fuser::Config::default();
    config.mount_options = vec![fuser::MountOption::DefaultPermissions];
    fuser::mount(bare, &arguments[1], &config)
}

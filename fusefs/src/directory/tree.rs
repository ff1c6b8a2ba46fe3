//! Finds the file behind a node.
//!
//! Every request walks down from the mount's root again, never through a symlink or into another
//! mount, and checks that it has arrived at the same inode. No descriptor of a directory is kept,
//! so one that another mount moves out of reach is out of reach at once.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{
    self, AtFlags, Mode, ResolveFlags, Statx, StatxAttributes, StatxFlags, StatxTimestamp,
};
use rustix::path::DecInt;

use crate::nodes::Nodes;
use crate::store::{Attr, Errno, FileType, Node, OFlags, ROOT, RenameFlags, Result, time_from};

pub struct Known {
    identity: Identity,
    /// As the kernel last heard them.
    attr: Attr,
    open: Vec<Weak<OwnedFd>>,
}

/// Filesystems reuse inode numbers at once, so the time of birth is part of it.
#[derive(Clone, Copy, PartialEq)]
struct Identity {
    device: (u32, u32),
    inode: u64,
    born: (i64, u32),
    kind: FileType,
}

impl Identity {
    fn of(stat: &Statx) -> Self {
        Self {
            device: (stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            born: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
        }
    }
}

pub struct Tree {
    root: Arc<OwnedFd>,
    root_identity: Identity,
    pub nodes: Mutex<Nodes<Known>>,
    /// Keeps this mount's renames from falling between reading a path and walking it.
    renaming: RwLock<()>,
}

pub fn stat(directory: impl AsFd, name: impl AsRef<OsStr>) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH
        | AtFlags::SYMLINK_NOFOLLOW
        | AtFlags::NO_AUTOMOUNT
        | AtFlags::STATX_DONT_SYNC;
    fs::statx(
        directory,
        name.as_ref(),
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME,
    )
}

/// The path may be longer than the kernel takes at once.
pub fn beneath(directory: &OwnedFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    if let Some(stretch) = path.get(..4000)
        && let Some(slash) = stretch.iter().rposition(|&byte| byte == b'/')
    {
        let midway = beneath(directory, &path[..slash], OFlags::PATH)?;
        return beneath(&midway, &path[slash + 1..], flags);
    }
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    fs::openat2(directory, path, flags, Mode::empty(), confined)
}

pub fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    // Walking to this directory is half the cost of the open.
    static DESCRIPTORS: OnceLock<OwnedFd> = OnceLock::new();
    let descriptors = match DESCRIPTORS.get() {
        Some(descriptors) => descriptors,
        None => {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let opened = fs::open("/proc/self/fd", flags, Mode::empty())?;
            DESCRIPTORS.get_or_init(|| opened)
        }
    };
    fs::openat(
        descriptors,
        DecInt::from_fd(&fd),
        flags | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

fn attr(node: Node, generation: u64, stat: &Statx) -> Attr {
    let time = |time: StatxTimestamp| time_from(time.tv_sec, time.tv_nsec);
    Attr {
        node,
        generation,
        kind: FileType::from_raw_mode(stat.stx_mode.into()),
        permissions: stat.stx_mode & 0o7777,
        links: stat.stx_nlink,
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        device: fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor) as u32,
        size: stat.stx_size,
        blocks: stat.stx_blocks,
        atime: time(stat.stx_atime),
        mtime: time(stat.stx_mtime),
        ctime: time(stat.stx_ctime),
    }
}

impl Tree {
    pub fn new(root: OwnedFd) -> Result<Self> {
        let found = stat(&root, "")?;
        let known = Known {
            identity: Identity::of(&found),
            attr: attr(ROOT, 0, &found),
            open: Vec::new(),
        };
        Ok(Self {
            root: root.into(),
            root_identity: known.identity,
            nodes: Nodes::new(known).into(),
            renaming: RwLock::default(),
        })
    }

    pub fn root(&self) -> &OwnedFd {
        &self.root
    }

    /// The backing inode number, so that all mounts agree on it: git's index records it.
    fn number(&self, identity: &Identity) -> Node {
        let inode = if identity.inode == ROOT {
            self.root_identity.inode
        } else {
            identity.inode
        };
        // Overlays and btrfs show several devices within one mount.
        let (major, minor) = identity.device;
        match identity.device == self.root_identity.device {
            true => inode,
            false => inode ^ (u64::from(major << 12 ^ minor) + 1) << 42,
        }
    }

    /// Looks a name up, and counts a reference to what it finds.
    pub fn refer(&self, directory: &OwnedFd, parent: Node, name: &OsStr) -> Result<Attr> {
        match stat(directory, name) {
            Ok(found) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
                Err(Errno::XDEV)
            }
            Ok(found) => Ok(self.record(parent, name, &found, false)),
            Err(error) => {
                self.nodes.lock().lose(parent, name);
                Err(error)
            }
        }
    }

    pub fn record(&self, parent: Node, name: &OsStr, found: &Statx, just_made: bool) -> Attr {
        let identity = Identity::of(found);
        let node = self.number(&identity);
        let mut nodes = self.nodes.lock();
        let mut generation = 0;
        if let Some(known) = nodes.get(node) {
            let is_open = known.open.iter().any(|fd| fd.strong_count() > 0);
            let reused =
                known.identity != identity || !is_open && (just_made || known.attr.links == 0);
            generation = known.attr.generation + u64::from(reused);
            while reused && let Some((parent, name)) = nodes.name(node) {
                nodes.disown(node, parent, &name);
            }
        }
        let attr = attr(node, generation, found);
        let known = nodes.refer(node, parent, name, || Known {
            identity,
            attr,
            open: Vec::new(),
        });
        (known.identity, known.attr) = (identity, attr);
        attr
    }

    /// Attributes that are about to go to the kernel.
    pub fn tell(&self, node: Node, found: &Statx) -> Result<Attr> {
        let mut nodes = self.nodes.lock();
        let known = nodes.get_mut(node).ok_or(Errno::STALE)?;
        known.attr = attr(node, known.attr.generation, found);
        Ok(known.attr)
    }

    pub fn opened(&self, node: Node, fd: &Arc<OwnedFd>) {
        if let Some(known) = self.nodes.lock().get_mut(node) {
            known.open.retain(|fd| fd.strong_count() > 0);
            known.open.push(Arc::downgrade(fd));
        }
    }

    pub fn removed(&self, parent: Node, name: &OsStr) {
        let mut nodes = self.nodes.lock();
        if let Some(known) = nodes
            .unbind(parent, name)
            .and_then(|node| nodes.get_mut(node))
        {
            let is_directory = known.attr.kind == FileType::Directory;
            known.attr.links = if is_directory {
                0
            } else {
                known.attr.links.saturating_sub(1)
            };
        }
    }

    pub fn rename(
        &self,
        from: (Node, &OsStr),
        to: (Node, &OsStr),
        flags: RenameFlags,
    ) -> Result<()> {
        let (source, target) = (self.directory(from.0)?, self.directory(to.0)?);
        let _renaming = self.renaming.write();
        fs::renameat_with(source, from.1, target, to.1, flags)?;
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        if !exchange {
            self.removed(to.0, to.1);
        }
        self.nodes.lock().rename(from, to, exchange);
        Ok(())
    }

    /// Fails with `EEXIST` if another file has taken the node's name, else with `ESTALE`.
    /// Not for the root, which has no name.
    /// The `flags` must not be able to open a device, for one may be there instead.
    fn by_name(&self, node: Node, flags: OFlags) -> Result<(OwnedFd, Statx)> {
        let _renaming = self.renaming.read();
        loop {
            let nodes = self.nodes.lock();
            let identity = nodes.get(node).ok_or(Errno::STALE)?.identity;
            let (parent, name) = nodes.name_to_try(node)?;
            let path = nodes.path(node);
            drop(nodes);
            match path.map_or(Err(Errno::NOENT), |path| {
                beneath(&self.root, &path[1..], flags)
            }) {
                Ok(fd) => {
                    let found = stat(&fd, "")?;
                    if Identity::of(&found) == identity {
                        return Ok((fd, found));
                    }
                    self.nodes.lock().note_replacement(node);
                }
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => {}
                Err(error) => return Err(error),
            }
            self.nodes.lock().disown(node, parent, &name);
        }
    }

    fn open_descriptor(&self, node: Node) -> Option<Arc<OwnedFd>> {
        self.nodes
            .lock()
            .get(node)?
            .open
            .iter()
            .find_map(Weak::upgrade)
    }

    pub fn directory(&self, node: Node) -> Result<Arc<OwnedFd>> {
        if node == ROOT {
            return Ok(self.root.clone());
        }
        Ok(self.by_name(node, OFlags::PATH).map_err(stale)?.0.into())
    }

    pub fn for_listing(&self, node: Node) -> Result<OwnedFd> {
        if node == ROOT {
            return beneath(&self.root, b".", OFlags::DIRECTORY);
        }
        Ok(self.by_name(node, OFlags::DIRECTORY).map_err(stale)?.0)
    }

    /// The file wherever it now is, if it is open; else the file at its name.
    pub fn any(&self, node: Node) -> Result<Arc<OwnedFd>> {
        self.open_descriptor(node)
            .map_or_else(|| self.directory(node), Ok)
    }

    /// Also says whether the kernel's attributes are current.
    pub fn for_opening(&self, node: Node) -> Result<(Arc<OwnedFd>, bool)> {
        // With no name left, the open has come through /proc.
        if self.nodes.lock().name(node).is_none() {
            return Ok((self.open_descriptor(node).ok_or(Errno::STALE)?, false));
        }
        let (fd, found) = self.by_name(node, OFlags::PATH).map_err(stale)?;
        let told = self.nodes.lock().get(node).ok_or(Errno::STALE)?.attr;
        Ok((
            fd.into(),
            told == Attr {
                atime: told.atime,
                ..attr(node, told.generation, &found)
            },
        ))
    }

    pub fn attr(&self, node: Node) -> Result<Attr> {
        let found = match self.open_descriptor(node) {
            Some(fd) => stat(fd, ""),
            None if node == ROOT => stat(&self.root, ""),
            None => self.by_name(node, OFlags::PATH).map(|(_, found)| found),
        };
        match found {
            Ok(found) => self.tell(node, &found),
            Err(error) => {
                let told = self.nodes.lock().get(node).ok_or(Errno::STALE)?.attr;
                // An open asks this first, and needs the kernel's single retry for itself.
                let replaced = error == Errno::EXIST && told.kind == FileType::RegularFile;
                if replaced || told.links == 0 {
                    Ok(told)
                } else {
                    Err(stale(error))
                }
            }
        }
    }
}

fn stale(error: Errno) -> Errno {
    if error == Errno::EXIST {
        Errno::STALE
    } else {
        error
    }
}

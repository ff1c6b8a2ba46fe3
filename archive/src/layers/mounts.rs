//! Looks mounts up, and makes ones that are in no table.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags, open_tree};

use super::mountinfo::Mount;
use crate::error::Context;
use crate::{Error, Result};

impl Mount {
    pub fn all() -> Result<Vec<Self>> {
        let path = "/proc/thread-self/mountinfo";
        let table = std::fs::read(path).doing("read", path)?;
        Ok(table
            .split(|&byte| byte == b'\n')
            .filter_map(Self::parse)
            .collect())
    }

    /// The mount whose root is `path`.
    pub fn at(path: &Path) -> Result<Option<Self>> {
        let status = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID);
        let status = status.doing("open", path.display())?;
        if !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Ok(None);
        }
        Ok(Self::all()?
            .into_iter()
            .find(|mount| mount.id == status.stx_mnt_id && mount.is_whole))
    }
}

/// Where the whole of the filesystem on `device` is mounted.
pub fn mount_points(device: (u32, u32)) -> impl Iterator<Item = PathBuf> {
    let mounts = Mount::all().into_iter().flatten();
    let own = mounts.filter(move |mount| mount.device == device && mount.is_whole);
    own.map(|mount| mount.point)
}

/// Mounts a filesystem nowhere. It lasts as long as the handle, and can be attached later.
pub fn new_mount(filesystem: &str, options: &[(&str, &OsStr)]) -> io::Result<OwnedFd> {
    let context = mount::fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        if value.is_empty() {
            mount::fsconfig_set_flag(&context, *key)?;
        } else {
            mount::fsconfig_set_string(&context, *key, *value)?;
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::empty(),
    )?)
}

/// A private mount of the directory at `path`, without the mounts under it.
pub fn isolate(path: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    // The trailing slash makes the kernel insist on a directory.
    match open_tree(CWD, PathBuf::from(path).join(""), flags) {
        Err(Errno::PERM) => Err(Error::NotRoot),
        Err(Errno::INVAL) => Err(Error::Invalid(format!(
            "{} is unbindable, or in another mount namespace: run this inside that one, with nsenter",
            path.display()
        ))),
        other => other.doing("open", path.display()),
    }
}

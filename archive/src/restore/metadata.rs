//! Gives a file its owner, xattrs, mode and time, in the one order in which none undoes another:
//! a change of owner clears setuid bits and capabilities.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Timespec, Timestamps, UTIME_OMIT, Uid};
use rustix::io::Errno;

use crate::tree::Entry;
use crate::xattrs::{RESTORE_MARK, escape_nested};
use crate::{dir, link_to};

/// What is known of a file's metadata before it is set. Most calls can be left out for a new file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prior {
    /// Owned by root, with `first_mode` and no xattrs.
    Plain,
    /// A directory that is the same, but has mode 0700. It passes nothing on.
    Private,
    Unknown,
}

impl Prior {
    /// A directory can pass its group and its default ACL on to new files.
    pub fn of_children(directory: &OwnedFd) -> io::Result<Self> {
        let acl = fs::fgetxattr(directory, "system.posix_acl_default", &mut [0u8; 0][..]);
        let plain = matches!(acl, Err(Errno::NODATA | Errno::OPNOTSUPP))
            && dir::stat(directory, b"")?.stx_gid == 0
            && rustix::process::getegid().is_root()
            && rustix::process::geteuid().is_root();
        Ok(if plain { Self::Plain } else { Self::Unknown })
    }
}

/// Without setuid and setgid, which must wait for the right owner.
pub(super) fn first_mode(entry: &Entry) -> Mode {
    Mode::from_raw_mode(entry.mode & 0o777)
}

/// `handle` is an `O_PATH` one, except for a regular file or a directory.
pub(super) fn apply(
    handle: impl AsFd,
    entry: &Entry,
    prior: Prior,
    in_upper_layer: bool,
) -> io::Result<()> {
    let handle = handle.as_fd();
    // This reaches the inode itself, even a symlink's, where no call takes an `O_PATH` handle.
    let path = || link_to(handle);
    if prior == Prior::Unknown || (entry.uid, entry.gid) != (0, 0) {
        let (owner, group) = (
            Uid::from_raw_unchecked(entry.uid),
            Gid::from_raw_unchecked(entry.gid),
        );
        fs::chownat(handle, "", Some(owner), Some(group), AtFlags::EMPTY_PATH)?;
    }
    let xattrs = &entry.rare().xattrs;
    if prior == Prior::Unknown {
        let present = match xattr::list_deref(path()) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => None,
            other => Some(other?),
        };
        // SELinux labels every file, and lets no label be removed.
        let is_stale = |name: &OsStr| {
            name != "security.selinux"
                && name != RESTORE_MARK
                && xattrs.iter().all(|(kept, _)| kept != name.as_bytes())
        };
        for name in present.into_iter().flatten().filter(|name| is_stale(name)) {
            xattr::remove_deref(path(), name)?;
        }
    }
    for (name, value) in xattrs
        .iter()
        .filter(|(name, _)| name != RESTORE_MARK.as_bytes())
    {
        let stored = if in_upper_layer {
            escape_nested(name)
        } else {
            name.clone()
        };
        xattr::set_deref(path(), OsStr::from_bytes(&stored), value).map_err(|error| {
            let reason = match error.raw_os_error() {
                Some(libc::EOPNOTSUPP) => super::support::refusal(name),
                _ => format!("xattr {}: {error}", name.escape_ascii()),
            };
            io::Error::new(error.kind(), reason)
        })?;
    }
    let is_open = matches!(entry.kind(), FileType::RegularFile | FileType::Directory);
    if entry.kind() != FileType::Symlink
        && (prior != Prior::Plain || entry.mode & 0o7000 != 0 || !xattrs.is_empty())
    {
        let mode = Mode::from_raw_mode(entry.mode & 0o7777);
        match is_open {
            true => fs::fchmod(handle, mode),
            false => fs::chmod(path(), mode),
        }?;
    }
    let times = Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec {
            tv_sec: entry.mtime.seconds,
            tv_nsec: entry.mtime.nanos.into(),
        },
    };
    Ok(match is_open {
        true => fs::futimens(handle, &times),
        false => fs::utimensat(handle, "", &times, AtFlags::EMPTY_PATH),
    }?)
}

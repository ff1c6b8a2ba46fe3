//! Descriptor-relative reading of a tree. Nothing here follows a symlink or enters another mount.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, Statx, StatxFlags, openat2,
};
use rustix::io::Errno;

use crate::tree::{Entry, Extent, Rare, Stamp, Time, Xattrs};

const PATH_MAX: usize = 4096;

/// Opens `path` under `root`, however long it is. The empty path is `root` itself.
pub(crate) fn open_beneath(root: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let mut rest = if path.is_empty() { b"." } else { path };
    let mut reached: Option<OwnedFd> = None;
    loop {
        let base = reached.as_ref().map_or(root.as_fd(), AsFd::as_fd);
        if rest.len() < PATH_MAX {
            return Ok(openat2(
                base,
                rest,
                flags | OFlags::CLOEXEC,
                Mode::empty(),
                confined,
            )?);
        }
        let cut = rest[..PATH_MAX]
            .iter()
            .rposition(|&byte| byte == b'/')
            .ok_or(Errno::NAMETOOLONG)?;
        let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        reached = Some(openat2(base, &rest[..cut], step, Mode::empty(), confined)?);
        rest = &rest[cut + 1..];
    }
}

pub(crate) fn open_dir(root: impl AsFd, path: &[u8]) -> io::Result<OwnedFd> {
    open_beneath(root, path, OFlags::DIRECTORY | OFlags::NOATIME)
}

/// For a directory that is only a way to the names in it. That spares an overlay opening its layers.
pub(crate) fn locate_dir(root: impl AsFd, path: &[u8]) -> io::Result<OwnedFd> {
    open_beneath(root, path, OFlags::DIRECTORY | OFlags::PATH)
}

/// Opens a file to read. A FIFO that has taken its place does not block the caller.
pub(crate) fn open_file(dir: impl AsFd, name: &[u8]) -> io::Result<File> {
    let flags =
        OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(dir, name, flags, Mode::empty())?.into())
}

pub(crate) struct Listed {
    pub name: Vec<u8>,
    pub inode: u64,
}

/// Lists a freshly opened directory by name, without `..`, and with `.` only if asked.
pub(crate) fn list(dir: impl AsFd, with_self: bool) -> io::Result<Vec<Listed>> {
    let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
    let mut reader = RawDir::new(dir, &mut buffer);
    let mut names = Vec::new();
    while let Some(entry) = reader.next() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b".." && (with_self || name != b".") {
            names.push(Listed {
                name: name.into(),
                inode: entry.ino(),
            });
        }
    }
    names.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(names)
}

/// The status of `name` in `dir`, or of `dir` itself for the empty name.
pub(crate) fn stat(dir: impl AsFd, name: &[u8]) -> io::Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    Ok(rustix::fs::statx(
        dir,
        name,
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::BTIME,
    )?)
}

/// Turns "no such file" into none.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn kind(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

pub(crate) fn is_whiteout(status: &Statx) -> bool {
    kind(status) == FileType::CharacterDevice
        && (status.stx_rdev_major, status.stx_rdev_minor) == (0, 0)
}

pub(crate) fn stamp(status: &Statx, in_upper: bool) -> Stamp {
    let seconds = status.stx_ctime.tv_sec.wrapping_mul(1_000_000_000);
    let ctime_nanos = seconds.wrapping_add(status.stx_ctime.tv_nsec.into());
    Stamp {
        inode: status.stx_ino,
        ctime_nanos,
        in_upper,
    }
}

/// Everything about `name` in `dir` but its bytes and its hard links. A file that `may_be_copied_up`
/// can have more than `xattrs`, since an overlay hides its own.
pub(crate) fn describe(
    dir: impl AsFd,
    name: &[u8],
    status: &Statx,
    xattrs: Xattrs,
    may_be_copied_up: bool,
) -> io::Result<Entry> {
    let mut rare = Rare {
        xattrs,
        ..Rare::default()
    };
    let mut size = 0;
    match kind(status) {
        FileType::RegularFile => {
            size = status.stx_size;
            // Holes can hide behind a block of xattrs, or those set aside past a large file's end.
            let may_have_xattrs = may_be_copied_up || !rare.xattrs.is_empty();
            let may_hide_holes = (size > 0 && may_have_xattrs) || size >= 256 * 1024;
            if status.stx_blocks.saturating_mul(512) < size || may_hide_holes {
                rare.extents = extents(&open_file(dir, name)?, size)?;
            }
        }
        FileType::Symlink => {
            rare.symlink_target = rustix::fs::readlinkat(dir, name, Vec::new())?.into_bytes()
        }
        FileType::BlockDevice | FileType::CharacterDevice => {
            rare.device = (status.stx_rdev_major, status.stx_rdev_minor);
        }
        _ => {}
    }
    let mut entry = Entry {
        mode: status.stx_mode.into(),
        uid: status.stx_uid,
        gid: status.stx_gid,
        mtime: Time {
            seconds: status.stx_mtime.tv_sec,
            nanos: status.stx_mtime.tv_nsec,
        },
        size,
        stamp: stamp(status, false),
        ..Entry::default()
    };
    entry.set_rare(rare);
    Ok(entry)
}

/// Where the data is, if the file has holes.
pub fn extents(file: &File, size: u64) -> io::Result<Option<Vec<Extent>>> {
    let seek = |to| match rustix::fs::seek(file, to) {
        Err(Errno::NXIO) => Ok(size),
        other => other.map(|position| position.min(size)),
    };
    let mut found = Vec::new();
    let mut start = seek(SeekFrom::Data(0))?;
    while start < size {
        let end = seek(SeekFrom::Hole(start))?.max(start + 1);
        if (start, end) == (0, size) {
            return Ok(None);
        }
        Extent::push(&mut found, start..end);
        start = seek(SeekFrom::Data(end))?;
    }
    Ok(Some(found))
}

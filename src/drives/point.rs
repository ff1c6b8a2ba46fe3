//! A mount point, held by descriptor so that no symlink can redirect what is done to it.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use archive::link_to;
use rustix::fs::{
    Access, AtFlags, CWD, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags,
};

use super::Error;
use crate::directories::create_passable;
use crate::user::User;

/// The servers themselves need these.
const RESERVED: [&str; 3] = ["/proc", "/sys", "/dev"];

pub struct Point {
    pub fd: OwnedFd,
    /// Free of symlinks.
    pub path: PathBuf,
    stat: Statx,
}

impl Point {
    /// Asks nothing of a filesystem that is mounted there, which may be dead.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_at(CWD, path)
    }

    /// The directory that the mounts at `path` cover. `path` is free of symlinks.
    pub fn under_mounts(path: &Path) -> anyhow::Result<Self> {
        let (parent, name) =
            (path.parent().zip(path.file_name())).context("/ is no mount point")?;
        let point = Self::open_at(archive::layers::isolate(parent)?, name.as_ref())?;
        Ok(Self {
            path: path.into(),
            ..point
        })
    }

    fn open_at(directory: impl AsFd, path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = rustix::fs::openat2(
            directory,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::NO_MAGICLINKS,
        )?;
        let stat = rustix::fs::statx(
            &fd,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            StatxFlags::MODE | StatxFlags::UID,
        )?;
        Ok(Self {
            path: fs::read_link(link_to(&fd))?,
            fd,
            stat,
        })
    }

    pub fn create(path: &str) -> Result<Self, Error> {
        let point = match Self::open(Path::new(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                create_passable(path.as_ref()).and_then(|()| Self::open(Path::new(path)))
            }
            opened => opened,
        };
        let point = point.map_err(|error| {
            let message = format!("cannot use {path} as a mount point: {error}");
            match error.kind() {
                io::ErrorKind::PermissionDenied => Error::Forbidden(message),
                io::ErrorKind::StorageFull | io::ErrorKind::NotConnected => {
                    Error::Failed(anyhow::anyhow!(message))
                }
                _ => Error::Invalid(message),
            }
        })?;
        if point.path == Path::new("/")
            || RESERVED
                .iter()
                .any(|reserved| point.path == Path::new(reserved))
        {
            return Err(Error::Invalid(format!(
                "a drive cannot be mounted on {}",
                point.path.display()
            )));
        }
        Ok(point)
    }

    /// The thread must be acting as that user. A sticky directory such as `/tmp` is writable,
    /// but a mount on it would hide what belongs to others.
    pub fn check_rights_of(&self, user: &User) -> Result<(), Error> {
        let may_write = rustix::fs::accessat(
            CWD,
            link_to(&self.fd),
            Access::WRITE_OK | Access::EXEC_OK,
            AtFlags::EACCESS,
        )
        .is_ok();
        let is_shared =
            u32::from(self.stat.stx_mode) & Mode::SVTX.bits() != 0 && self.stat.stx_uid != user.uid;
        if may_write && !is_shared {
            return Ok(());
        }
        Err(Error::Forbidden(format!(
            "user {} may not change what is mounted on {}",
            user.name,
            self.path.display()
        )))
    }

    pub fn device(&self) -> (u32, u32) {
        (self.stat.stx_dev_major, self.stat.stx_dev_minor)
    }

    pub fn is_mount(&self) -> bool {
        self.stat
            .stx_attributes
            .contains(StatxAttributes::MOUNT_ROOT)
    }

    pub fn is_dead(&self) -> bool {
        fusefs::is_dead_mount(&self.fd)
    }
}

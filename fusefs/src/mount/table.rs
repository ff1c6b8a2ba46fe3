//! Root's changes to the mount table.
//!
//! A mount whose server has died fails every call, which keeps programs from writing to the
//! directory that it covers. So that directory never shows while such a mount is replaced.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use archive::link_to;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, unmount,
};

/// The mount table shows `fuse.` and this.
pub const SUBTYPE: &str = "sandkeep";

/// A FUSE mount that is at no path yet.
pub struct Detached(OwnedFd);

pub struct Attached {
    path: PathBuf,
    device: (u32, u32),
}

/// A dead mount that lies under a live one. Dropping this removes it, if it shows again by then.
pub struct Covered(Attached);

impl Drop for Covered {
    fn drop(&mut self) {
        if self.0.root().is_ok_and(|root| root.is_some()) {
            remove_dead_mounts(&self.0.path);
        }
    }
}

impl Detached {
    /// Its requests will arrive on `device`.
    pub fn new(device: &OwnedFd, source: &str, read_only: bool) -> io::Result<Self> {
        let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC).map_err(|cause| match cause {
            Errno::PERM => io::Error::other(format!("it takes CAP_SYS_ADMIN: {cause}")),
            _ => cause.into(),
        })?;
        for (key, value) in [
            // The most that the kernel takes.
            ("source", &source[..source.floor_char_boundary(255)]),
            ("subtype", SUBTYPE),
            ("fd", &device.as_raw_fd().to_string()),
            ("rootmode", "40000"),
            ("user_id", "0"),
            ("group_id", &rustix::process::getegid().as_raw().to_string()),
        ] {
            fsconfig_set_string(&context, key, value)?;
        }
        let access = if read_only { "ro" } else { "rw" };
        for flag in ["allow_other", "default_permissions", access] {
            fsconfig_set_flag(&context, flag)?;
        }
        fsconfig_create(&context)?;
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, read_only);
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        Ok(Self(mount))
    }

    pub fn attach(self, target: &Path) -> io::Result<(Attached, Option<Covered>)> {
        // By descriptor, so that nobody can redirect the mount with a symlink.
        let point = locate(target, OFlags::empty())?;
        let (path, device) = (fs::read_link(link_to(&point))?, device_of(&self.0)?);
        // Only sysfs can raise the default of 128 KiB. Where it is closed, reads are merely smaller.
        let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", device.0, device.1);
        let _ = fs::write(setting, "1024");

        let on_top =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        let beneath = on_top | MoveMountFlags::MOVE_MOUNT_BENEATH;
        let mut covered = None;
        if !is_dead_mount(&point) {
            move_mount(&self.0, "", &point, "", on_top)?;
        } else if move_mount(&self.0, "", &point, "", beneath).is_ok() {
            unmount(link_to(&point), UnmountFlags::DETACH)?;
        } else {
            // Linux has had the other way since 6.5.
            let (path, device) = (path.clone(), device_of(&point)?);
            move_mount(&self.0, "", &point, "", on_top)?;
            covered = Some(Covered(Attached { path, device }));
        }
        Ok((Attached { path, device }, covered))
    }
}

impl Attached {
    /// None if something else is at its path by now.
    fn root(&self) -> io::Result<Option<OwnedFd>> {
        let point = locate(&self.path, OFlags::NOFOLLOW)?;
        Ok((device_of(&point)? == self.device).then_some(point))
    }

    pub fn detach(&self) -> io::Result<()> {
        if let Some(root) = self.root()? {
            unmount(link_to(&root), UnmountFlags::DETACH)?;
        }
        Ok(())
    }
}

/// Whether this is in a FUSE mount whose server has gone, or is just going.
pub fn is_dead_mount(fd: impl AsFd) -> bool {
    let answer = rustix::fs::fstatfs(fd);
    matches!(answer, Err(Errno::NOTCONN | Errno::CONNABORTED))
}

pub fn is_dead_at(path: &Path) -> bool {
    locate(path, OFlags::empty()).is_ok_and(is_dead_mount)
}

/// Uncovers what lies under the dead mounts at a path.
pub fn remove_dead_mounts(path: &Path) {
    while let Ok(point) = locate(path, OFlags::NOFOLLOW)
        && is_dead_mount(&point)
        && unmount(link_to(&point), UnmountFlags::DETACH).is_ok()
    {}
}

/// For messages: a daemon names the mount point by a descriptor.
pub fn real_path(path: &Path) -> PathBuf {
    let point = locate(path, OFlags::empty()).ok();
    let real = point.and_then(|point| fs::read_link(link_to(&point)).ok());
    real.unwrap_or_else(|| path.into())
}

fn locate(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty())
}

/// Asks nothing of the server, which must never wait for itself.
fn device_of(fd: impl AsFd) -> io::Result<(u32, u32)> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat = rustix::fs::statx(fd, "", flags, StatxFlags::empty())?;
    Ok((stat.stx_dev_major, stat.stx_dev_minor))
}

//! The directory for logs and state. It lies on a tmpfs, so that nothing in it is archived or keeps
//! the root from becoming read-only, and it outlives the daemon for the next one to find.

use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::mount::{MountFlags, mount};
use rustix::process::geteuid;

pub struct RuntimeDir {
    pub path: PathBuf,
    _lock: File,
}

impl RuntimeDir {
    pub fn open(chosen: Option<PathBuf>, port: u16) -> anyhow::Result<Self> {
        let path = match chosen {
            Some(path) => prepare(&std::path::absolute(path)?)?,
            None => {
                let [usual, spare] = defaults(port);
                (prepare(&usual).or_else(|_| prepare(&spare)))
                    .context("no place for logs and state; name one with --runtime-dir")?
            }
        };
        let lock = crate::claim::folder(&path)?.with_context(|| {
            let path = path.display();
            format!("another daemon is using {path}; give this one its own --runtime-dir")
        })?;
        Ok(Self { path, _lock: lock })
    }

    /// Whether a daemon on `port` has left its state in the default place.
    pub fn exists_for(port: u16) -> bool {
        defaults(port).iter().any(|path| path.exists())
    }
}

/// A pod may give the daemon neither root nor a writable /run.
fn defaults(port: u16) -> [PathBuf; 2] {
    let spare = format!("/dev/shm/sandkeep-{}-{port}", geteuid().as_raw());
    [format!("/run/sandkeep/{port}").into(), spare.into()]
}

fn prepare(path: &Path) -> anyhow::Result<PathBuf> {
    let create = || {
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        path.symlink_metadata()
    };
    let metadata = create().with_context(|| format!("cannot create {}", path.display()))?;
    ensure!(
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o1000 == 0,
        "{} is not a directory of this user's own",
        path.display()
    );
    std::fs::set_permissions(path, Permissions::from_mode(0o700))?;
    // A mount would hide whatever an earlier daemon, or anyone else, has left there.
    if rustix::fs::statfs(path)?.f_type != libc::TMPFS_MAGIC && path.read_dir()?.next().is_none() {
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        if let Err(error) = mount("sandkeep", path, "tmpfs", flags, c"mode=700") {
            tracing::warn!("logs stay on disk: no tmpfs on {}: {error}", path.display());
        }
    }
    Ok(path.into())
}

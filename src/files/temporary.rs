//! The names that new content has until it is whole. Each is noted in the runtime directory for as
//! long as it is in use, so that what a crash leaves behind is removed by the next daemon.

use std::ffi::OsString;
use std::fs::Permissions;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::link_to;
use rustix::fs::{AtFlags, OFlags, symlinkat, unlinkat};

use super::scope::DIRECTORY;
use super::{Files, Reach};

const PREFIX: &str = ".sandkeep-tmp-";

/// A directory with a symlink for each name, which leads to the directory that has that name.
#[derive(Clone)]
pub(super) struct Notes(Arc<OwnedFd>);

/// Drop it once nothing has this name any more.
pub(super) struct Temporary {
    pub name: OsString,
    notes: Notes,
}

pub(super) fn is_temporary(name: &[u8]) -> bool {
    name.len() == PREFIX.len() + 17 && name.starts_with(PREFIX.as_bytes())
}

pub(super) fn is_replacement(name: &[u8]) -> bool {
    is_temporary(name) && name[PREFIX.len()] == b'r'
}

impl Notes {
    /// Also returns what an earlier daemon had noted: each name, and its directory.
    pub fn open(path: &Path) -> io::Result<(Self, Vec<(OsString, PathBuf)>)> {
        std::fs::create_dir_all(path)?;
        // Threads write here as the workload user, who has no way in but this descriptor.
        std::fs::set_permissions(path, Permissions::from_mode(0o777))?;
        let dir = rustix::fs::open(path, DIRECTORY | OFlags::CLOEXEC, 0.into())?;
        let notes = path.read_dir()?.flatten();
        let left = notes.filter_map(|it| Some((it.file_name(), it.path().read_link().ok()?)));
        Ok((Self(dir.into()), left.collect()))
    }

    /// A name to use in `dir`. It tells watchers whether a file is being replaced.
    pub fn new_name(&self, dir: &OwnedFd, replaces: bool) -> Temporary {
        let kind = if replaces { 'r' } else { 'n' };
        let name = OsString::from(format!("{PREFIX}{kind}{:016x}", fastrand::u64(..)));
        // A full runtime directory is no reason to refuse the write.
        if let Ok(dir) = link_to(dir).read_link() {
            symlinkat(dir, &self.0, &name).ok();
        }
        let notes = self.clone();
        Temporary { name, notes }
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        unlinkat(&self.notes.0, &self.name, AtFlags::empty()).ok();
    }
}

impl Files {
    pub(super) async fn remove_leftover(self: Arc<Self>, name: OsString, dir: PathBuf) {
        self.gate.opened().await;
        let notes = self.notes.clone();
        let removal = self.change(Reach::Anywhere, move |scope| {
            let leftover = Temporary { name, notes };
            scope.remove(&dir.join(&leftover.name), true)
        });
        match removal.await {
            Err(error) if !error.is_missing() => tracing::warn!("cannot clean up {error}"),
            _ => {}
        }
    }
}

//! What of a sandbox is never saved or restored.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use archive::Excludes;

use super::{ROOT, Result, freeze};

/// The archive's own defaults, and the daemon's state.
pub(super) fn usual() -> archive::Result<Excludes> {
    let mut excludes = Excludes::default();
    excludes.add(b"var/lib/sandkeep/uploads")?;
    Ok(excludes)
}

/// Those, and `more` of `root`.
pub fn excludes(root: &Path, more: &[impl AsRef<std::ffi::OsStr>]) -> archive::Result<Excludes> {
    let mut excludes = usual()?;
    more.iter()
        .try_for_each(|path| excludes.add_within(root, path.as_ref().as_bytes()))?;
    Ok(excludes)
}

/// Those, and this program where it lies on the root: an archive must not bring back an old daemon.
pub(super) fn daemon_excludes(more: &[String]) -> Result<Excludes> {
    let mut excludes = excludes(ROOT.as_ref(), more)?;
    if let Some(path) = installed_program() {
        let path = path.as_os_str().as_bytes();
        excludes.add(path.strip_suffix(b" (deleted)").unwrap_or(path))?;
    }
    Ok(excludes)
}

/// An upgraded daemon runs from memory, and learns this from the one before it.
pub static INSTALLED_PROGRAM: OnceLock<Option<PathBuf>> = OnceLock::new();

/// Where the daemon's binary lies, if that is on the root.
pub fn installed_program() -> Option<&'static Path> {
    let is_on_root = || freeze::mount_id("/proc/self/exe") == freeze::mount_id(ROOT);
    INSTALLED_PROGRAM
        .get_or_init(|| std::env::current_exe().ok().filter(|_| is_on_root()))
        .as_deref()
}

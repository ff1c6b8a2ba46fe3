//! Directories that the daemon makes on the way to something for the workload.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Every user can get through the new ones, whatever the umask.
pub fn create_passable(path: &Path) -> io::Result<()> {
    let mut missing = Vec::from_iter(path.ancestors().take_while(|it| !it.exists())).into_iter();
    fs::create_dir_all(path)?;
    missing.try_for_each(|made| fs::set_permissions(made, Permissions::from_mode(0o755)))
}

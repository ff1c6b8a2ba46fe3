//! The sandbox's `/run`: a tmpfs with what it needs to know of the host.

use std::fs::Permissions;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use archive::layers::{Image, new_mount};
use archive::link_to;

use crate::sandbox::host::Host;

/// The sandbox shares the host's network, so it gets copies of these.
pub const NETWORK_FILES: [&str; 3] = ["hostname", "hosts", "resolv.conf"];

pub fn make(image: &Image) -> anyhow::Result<(OwnedFd, Host)> {
    let run = new_mount("tmpfs", &[("mode", "755".as_ref())])?;
    let host = Host::create(&link_to(&run), image)?;
    for name in NETWORK_FILES {
        if let Ok(content) = std::fs::read(Path::new("/etc").join(name)) {
            std::fs::write(host.path(name), content)?;
            // Whatever the umask, every user resolves names.
            std::fs::set_permissions(host.path(name), Permissions::from_mode(0o644))?;
        }
    }
    copy_directories(link_to(image).join("run"), link_to(&run))?;
    Ok((run, host))
}

/// Programs expect those that their image has, such as `/run/lock`. Ours stay as they are.
fn copy_directories(from: PathBuf, to: PathBuf) -> std::io::Result<()> {
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
    let mut pending = Vec::from_iter(is_directory(&from).then_some((from, to)));
    while let Some((from, to)) = pending.pop() {
        for entry in from.read_dir()?.flatten() {
            let (source, copy) = (entry.path(), to.join(entry.file_name()));
            if is_directory(&source) && !copy.exists() {
                let status = entry.metadata()?;
                std::fs::create_dir(&copy)?;
                chown(&copy, Some(status.uid()), Some(status.gid()))?;
                std::fs::set_permissions(&copy, status.permissions())?;
                pending.push((source, copy));
            }
        }
    }
    Ok(())
}

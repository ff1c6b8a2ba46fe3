//! The kernel's filesystems, which an image that holds only this program lacks.

use std::ffi::CStr;
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::mount::{MountFlags, mount};

struct Filesystem {
    kind: &'static str,
    point: &'static str,
    options: &'static CStr,
    /// A path that exists once it is mounted.
    witness: &'static str,
}

const fn filesystem(
    kind: &'static str,
    point: &'static str,
    options: &'static CStr,
    witness: &'static str,
) -> Filesystem {
    Filesystem {
        kind,
        point,
        options,
        witness,
    }
}

const PROC: Filesystem = filesystem("proc", "/proc", c"", "/proc/self");
const DEV: Filesystem = filesystem("devtmpfs", "/dev", c"", "/dev/null");
const OTHERS: [Filesystem; 2] = [
    filesystem("sysfs", "/sys", c"", "/sys/kernel"),
    filesystem("devpts", "/dev/pts", c"mode=620", "/dev/pts/ptmx"),
];
/// Elsewhere udev or the container engine adds these.
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "fd/0"),
    ("stdout", "fd/1"),
    ("stderr", "fd/2"),
];

impl Filesystem {
    fn is_mounted(&self) -> bool {
        Path::new(self.witness).exists()
    }

    fn mount(&self) -> anyhow::Result<()> {
        let (kind, point) = (self.kind, self.point);
        let mounted = std::fs::create_dir_all(point)
            .and_then(|()| Ok(mount(kind, point, kind, MountFlags::NOSUID, self.options)?));
        mounted
            .with_context(|| format!("{point} is not mounted, and mounting it takes CAP_SYS_ADMIN"))
    }

    fn require(&self) -> anyhow::Result<()> {
        ensure!(
            self.is_mounted(),
            "there is no {}: mount {} first",
            self.witness,
            self.point
        );
        Ok(())
    }
}

/// For a command that starts sandboxes or processes. As PID 1 with no `/proc`, it is the first
/// program of a machine, and nothing else will mount them.
pub fn prepare() -> anyhow::Result<()> {
    if std::process::id() == 1 && !PROC.is_mounted() {
        let all = [PROC, DEV].into_iter().chain(OTHERS);
        all.filter(|it| !it.is_mounted())
            .try_for_each(|it| it.mount())?;
        for (name, target) in DEVICE_LINKS {
            // Someone may have made it already, or have made `/dev` read-only.
            std::os::unix::fs::symlink(target, Path::new("/dev").join(name)).ok();
        }
    }
    PROC.require().and_then(|()| DEV.require())
}

/// For a command that reaches files through `/proc/self/fd`.
pub fn require_proc() -> anyhow::Result<()> {
    PROC.require()
}

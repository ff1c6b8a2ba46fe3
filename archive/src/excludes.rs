//! The paths that are neither saved nor restored, with everything under them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

use crate::path::{is_within, normalize, split};
use crate::{Error, Result, link_to};

/// What the platform supplies to each sandbox, and the archive's own members.
const DEFAULT: &[&str] = &[
    ".blaxel-archive",
    "bl",
    "dev",
    "etc/hostname",
    "etc/hosts",
    "etc/resolv.conf",
    "proc",
    "run",
    "sys",
    "uk",
    "var/run/secrets",
];

#[derive(Clone, Debug)]
pub struct Excludes(BTreeSet<Vec<u8>>);

impl Default for Excludes {
    fn default() -> Self {
        Self(
            DEFAULT
                .iter()
                .map(|path| path.as_bytes().to_vec())
                .collect(),
        )
    }
}

impl Excludes {
    /// Adds a path under the root, with or without a leading slash.
    pub fn add(&mut self, path: &[u8]) -> Result<()> {
        let clean = normalize(path)
            .filter(|clean| !clean.is_empty())
            .ok_or_else(|| {
                let path = String::from_utf8_lossy(path);
                Error::Invalid(format!(
                    "cannot exclude {path:?}: name a path under the root, without .."
                ))
            })?;
        self.0.insert(clean);
        Ok(())
    }

    /// The same, and also the path that it comes to where it leads through symlinks of `root`.
    /// Its last name is not followed.
    pub fn add_within(&mut self, root: &Path, path: &[u8]) -> Result<()> {
        self.add(path)?;
        let path = Path::new(OsStr::from_bytes(path));
        let resolved = |above| Some(real_path(root, above)?.join(path.strip_prefix(above).ok()?));
        match path.ancestors().skip(1).find_map(resolved) {
            Some(real) => self.add(real.as_os_str().as_bytes()),
            None => Ok(()),
        }
    }

    /// The names excluded directly in the directory `parent`.
    pub(crate) fn names_in<'a>(&'a self, parent: &[u8]) -> Vec<&'a [u8]> {
        let split = self.0.iter().map(|path| split(path));
        split
            .filter(|(dir, _)| *dir == parent)
            .map(|(_, name)| name)
            .collect()
    }

    pub(crate) fn covers(&self, path: &[u8]) -> bool {
        self.0.iter().any(|excluded| is_within(path, excluded))
    }

    /// Whether `path` or anything under it is excluded.
    pub(crate) fn touches(&self, path: &[u8]) -> bool {
        self.covers(path) || self.0.iter().any(|excluded| is_within(excluded, path))
    }

    pub(crate) fn to_strings(&self) -> Vec<String> {
        self.0
            .iter()
            .map(|path| String::from_utf8_lossy(path).into_owned())
            .collect()
    }
}

/// Of a directory under `root`, as a program whose root that is would find it.
fn real_path(root: &Path, directory: &Path) -> Option<PathBuf> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let root = open(root, flags, Mode::empty()).ok()?;
    let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
    let found = openat2(&root, directory, flags, Mode::empty(), within).ok()?;
    let [root, found] = [root, found].map(|it| link_to(&it).read_link().ok());
    Some(found?.strip_prefix(root?).ok()?.into())
}

//! Turns paths into descriptors. This is where confinement happens: under the root directory every
//! path is opened with `RESOLVE_BENEATH`, and all later steps use the descriptor and a single name.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use archive::link_to;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, mkdirat, openat2};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::{At, Error, Files, Result};
use crate::user::{Acting, User};

pub(super) const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);
pub(super) const LISTING: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Anywhere,
    RootDir,
}

/// While this lives, its thread is the workload user.
pub struct Scope<'a> {
    pub(super) files: &'a Files,
    root: Option<OwnedFd>,
    resolve: ResolveFlags,
    pub(super) abandoned: Option<CancellationToken>,
    _acting: Option<Acting>,
}

impl Files {
    pub(super) fn scope(&self, reach: Reach) -> Result<Scope<'_>> {
        match self.scope_with(reach, ResolveFlags::empty()) {
            Err(error) if error.is_missing() => {
                self.create_root()?;
                self.scope_with(reach, ResolveFlags::empty())
            }
            scope => scope,
        }
    }

    pub(super) fn scope_with(&self, reach: Reach, resolve: ResolveFlags) -> Result<Scope<'_>> {
        let acting = self.user.as_ref().map(User::act).transpose();
        let mut scope = Scope {
            files: self,
            root: None,
            resolve,
            abandoned: None,
            _acting: acting.at("the workload user".as_ref())?,
        };
        if self.user.is_some() {
            // The kernel lets a thread into its own process's /proc/self/fd, whoever it acts as.
            scope.resolve |= ResolveFlags::NO_MAGICLINKS;
        }
        if reach == Reach::RootDir {
            scope.root = Some(scope.open(&self.root_dir, DIRECTORY)?);
        }
        Ok(scope)
    }

    fn create_root(&self) -> Result<()> {
        let (_permit, root) = (self.gate.admit()?, &self.root_dir);
        let as_user = self
            .scope_with(Reach::Anywhere, ResolveFlags::empty())?
            .ensure_dir(root);
        match (as_user, &self.user) {
            (Err(error), Some(user)) if error.errno() == Some(Errno::ACCESS) => {
                crate::directories::create_passable(root).at(root)?;
                std::os::unix::fs::lchown(root, Some(user.uid), Some(user.gid)).at(root)
            }
            (outcome, _) => outcome.map(drop),
        }
    }
}

impl Scope<'_> {
    pub(super) fn until(mut self, abandoned: CancellationToken) -> Self {
        self.abandoned = Some(abandoned);
        self
    }

    pub fn open_dir(&self, path: &Path) -> Result<OwnedFd> {
        self.open(path, DIRECTORY)
    }

    /// `path` is absolute.
    pub(super) fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        let Some(root) = &self.root else {
            return openat2(CWD, path, flags, Mode::empty(), self.resolve).at(path);
        };
        let resolve = self.resolve | ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let is_hurried = resolve.contains(ResolveFlags::CACHED);
        let beneath = |inner: Option<&Path>| {
            let inner = Path::new(".").join(inner.ok_or(Errno::XDEV)?);
            // The kernel gives up on a `..` that races with any rename.
            let mut attempts =
                (0..64).map(|_| openat2(root, &inner, flags, Mode::empty(), resolve));
            let settled = attempts.find(|it| is_hurried || !matches!(it, Err(Errno::AGAIN)));
            settled.unwrap_or(Err(Errno::AGAIN))
        };
        let opened = match beneath(path.strip_prefix(&self.files.root_dir).ok()) {
            // The kernel refuses every absolute symlink, also one that stays inside. Where it
            // leads is only a hint, which goes through the same check.
            Err(Errno::XDEV) if !is_hurried => {
                let root = std::fs::read_link(link_to(root)).at(path)?;
                let follow = !flags.contains(OFlags::NOFOLLOW);
                beneath(resolve_links(path, follow).strip_prefix(root).ok())
            }
            opened => opened,
        };
        match opened {
            Err(Errno::XDEV) => Err(Error::Escapes(path.into())),
            opened => opened.at(path),
        }
    }

    /// The directory that holds `path`, and its name there.
    pub(super) fn parent<'p>(&self, path: &'p Path, create: bool) -> Result<(OwnedFd, &'p OsStr)> {
        let split = path.parent().zip(path.file_name());
        let Some((parent, name)) = split.filter(|_| !self.is_root(path)) else {
            return Err(Errno::ISDIR).at(path);
        };
        match create {
            true => Ok((self.ensure_dir(parent)?, name)),
            false => Ok((self.open(parent, DIRECTORY)?, name)),
        }
    }

    pub(super) fn is_root(&self, path: &Path) -> bool {
        self.root.is_some() && path == self.files.root_dir
    }

    /// Opens a directory, after creating whatever of it is missing.
    pub(super) fn ensure_dir(&self, path: &Path) -> Result<OwnedFd> {
        let (mut existing, mut missing) = (path, Vec::new());
        let mut dir = loop {
            match (
                self.open(existing, DIRECTORY),
                existing.parent(),
                existing.file_name(),
            ) {
                (Err(error), Some(parent), Some(name)) if error.errno() == Some(Errno::NOENT) => {
                    missing.push((std::mem::replace(&mut existing, parent), name));
                }
                (opened, ..) => break opened?,
            }
        };
        for (path, name) in missing.into_iter().rev() {
            match mkdirat(&dir, name, Mode::from(0o755)) {
                Ok(()) | Err(Errno::EXIST) => dir = self.open(path, DIRECTORY)?,
                Err(error) => return Err(error).at(path),
            }
        }
        Ok(dir)
    }
}

/// Where `path` leads, as far as it exists. `follow` applies to its last name.
fn resolve_links(path: &Path, follow: bool) -> PathBuf {
    let mut path = path.to_path_buf();
    // Each round steps over one dangling link. The kernel's limit is the same.
    for _ in 0..40 {
        let resolve = |existing: &Path| {
            let rest = path.strip_prefix(existing).ok()?;
            Some((existing.canonicalize().ok()?, rest.to_path_buf()))
        };
        let mut ancestors = path.ancestors().skip(usize::from(!follow));
        let Some((real, rest)) = ancestors.find_map(resolve) else {
            break;
        };
        let mut names = rest.iter();
        let link = names
            .next()
            .filter(|_| follow || names.clone().next().is_some());
        match link.and_then(|name| real.join(name).read_link().ok()) {
            Some(target) => path = real.join(target).iter().chain(names).collect(),
            None => return real.iter().chain(&rest).collect(),
        }
    }
    path
}

//! The only code that changes a root's names. It runs on workers, which have no umask.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::metadata::{self, Prior};
use crate::error::Context;
use crate::layers::{self, Image};
use crate::path::{join, printable, split};
use crate::tree::Entry;
use crate::{Error, Excludes, Result, dir, workers, xattrs};

pub struct Target {
    pub(super) root: OwnedFd,
    pub(super) excludes: Excludes,
    pub(super) is_upper_layer: bool,
    skipped: Mutex<Vec<String>>,
}

/// An open directory of the target.
pub(super) struct Directory<'a> {
    target: &'a Target,
    handle: OwnedFd,
    pub path: Vec<u8>,
    /// What a new file in it starts with.
    prior: Prior,
}

/// A file whose data is being written.
pub(super) struct NewFile {
    file: File,
    prior: Prior,
}

impl NewFile {
    /// Writes whatever of the entry's data is in `bytes`, which start at `offset` of the archive.
    pub fn write(&self, entry: &Entry, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut runs = entry.runs_in(offset..offset + bytes.len() as u64);
        runs.try_for_each(|(position, range)| self.file.write_all_at(&bytes[range], position))
    }
}

impl Target {
    /// Any directory: a mounted overlay, or a plain copy of the image.
    pub fn at(root: &Path, excludes: Excludes) -> Result<Self> {
        Ok(Self::mounted(layers::isolate(root)?, excludes))
    }

    pub fn mounted(root: OwnedFd, excludes: Excludes) -> Self {
        Self {
            root,
            excludes,
            is_upper_layer: false,
            skipped: Mutex::default(),
        }
    }

    /// The empty upper layer of an overlay that is yet to be mounted, which is faster to fill.
    pub fn upper_layer(upper: OwnedFd, excludes: Excludes) -> Self {
        Self {
            is_upper_layer: true,
            ..Self::mounted(upper, excludes)
        }
    }

    /// Gives an empty upper layer the metadata of the image's root, since an overlay shows its own.
    pub fn copy_root_of(&self, image: &Image) -> Result<()> {
        workers::run(1, || {
            let describe = || {
                rustix::process::fchdir(image)?;
                let mut xattrs = xattrs::here(b".")?;
                xattrs.retain(|(name, _)| !name.starts_with(xattrs::TRUSTED_OVERLAY));
                dir::describe(image, b".", &dir::stat(image, b"")?, xattrs, false)
            };
            self.finish_directory(b"", &describe().doing("read", &image.name)?, Prior::Unknown)
        })
    }

    pub(super) fn take_skipped(&self) -> Vec<String> {
        std::mem::take(&mut self.skipped.lock().expect("no panic"))
    }

    fn skip(&self, path: &[u8]) {
        const MOST_NAMED: usize = 1000;
        let mut skipped = self.skipped.lock().expect("no panic");
        if skipped.len() < MOST_NAMED {
            skipped.push(printable(path));
        }
    }

    /// False for an excluded path, which is noted as skipped.
    pub(super) fn admits(&self, path: &[u8]) -> bool {
        let excluded = self.excludes.covers(path);
        if excluded {
            self.skip(path);
        }
        !excluded
    }

    pub(super) fn enter(&self, path: &[u8]) -> Result<Directory<'_>> {
        self.enter_knowing(path, Prior::Unknown)
    }

    /// `own` is what [`Directory::make_directory`] said of it.
    pub(super) fn enter_knowing(&self, path: &[u8], own: Prior) -> Result<Directory<'_>> {
        let opened = match own {
            Prior::Private => dir::locate_dir(&self.root, path).map(|it| (it, Prior::Plain)),
            _ => dir::open_dir(&self.root, path)
                .and_then(|it| Prior::of_children(&it).map(|prior| (it, prior))),
        };
        let (handle, prior) = match opened {
            Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
                return Err(Error::refuse(path, "is reached through a symlink"));
            }
            other => other.doing_at("open", path)?,
        };
        Ok(Directory {
            target: self,
            handle,
            path: path.into(),
            prior,
        })
    }

    /// Gives a directory its metadata, once nothing more will be put in it.
    pub(super) fn finish_directory(&self, path: &[u8], entry: &Entry, prior: Prior) -> Result<()> {
        let handle = dir::open_dir(&self.root, path).doing_at("open", path)?;
        metadata::apply(&handle, entry, prior, self.is_upper_layer).doing_at("restore", path)
    }

    pub(super) fn finish_file(&self, new: &NewFile, entry: &Entry) -> io::Result<()> {
        metadata::apply(&new.file, entry, new.prior, self.is_upper_layer)
    }

    /// Removes whatever is at `path`, to any depth. False if some of it has to stay: an excluded
    /// path, or a mount point.
    fn remove(&self, parent: &OwnedFd, path: &[u8]) -> io::Result<bool> {
        let unlink = |dir: &OwnedFd, name: &[u8], flags| match fs::unlinkat(dir, name, flags) {
            Err(Errno::BUSY | Errno::NOTEMPTY) => Ok(false),
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(errno) => Err(errno),
        };
        match unlink(parent, split(path).1, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            other => return Ok(other?),
        }
        // Each directory comes up twice: to be emptied, then to be removed.
        let mut pending = vec![(path.to_vec(), false)];
        let mut removed = false;
        while let Some((path, is_emptied)) = pending.pop() {
            if is_emptied {
                let (parent, name) = split(&path);
                removed = unlink(
                    &dir::open_dir(&self.root, parent)?,
                    name,
                    AtFlags::REMOVEDIR,
                )?;
                continue;
            }
            let (handle, excluded) = (
                dir::open_dir(&self.root, &path)?,
                self.excludes.names_in(&path),
            );
            pending.push((path.clone(), true));
            for child in dir::list(&handle, false)?
                .iter()
                .filter(|child| !excluded.contains(&&*child.name))
            {
                match unlink(&handle, &child.name, AtFlags::empty()) {
                    Err(Errno::ISDIR) => pending.push((join(&path, &child.name), false)),
                    other => drop(other?),
                }
            }
        }
        Ok(removed)
    }
}

impl Directory<'_> {
    fn failed<T>(&self, name: &[u8], result: Result<T, impl Into<io::Error>>) -> Result<T> {
        result.doing_with("restore", || printable(&join(&self.path, name)))
    }

    /// Runs `create`, first clearing the name if it is taken. What was there is never written to,
    /// so a program that is running from it, or another link to it, is unharmed.
    fn replace<T>(&self, name: &[u8], create: impl Fn() -> rustix::io::Result<T>) -> Result<T> {
        match create() {
            Err(Errno::EXIST) => {}
            other => return self.failed(name, other),
        }
        let path = join(&self.path, name);
        if !self.failed(name, self.target.remove(&self.handle, &path))? {
            return Err(Error::refuse(
                &path,
                "would replace a mount point, or a directory that holds an excluded path",
            ));
        }
        self.failed(name, create())
    }

    pub fn delete(&self, name: &[u8]) -> Result<()> {
        if self.target.is_upper_layer {
            return self.replace(name, || {
                fs::mknodat(
                    &self.handle,
                    name,
                    FileType::CharacterDevice,
                    Mode::empty(),
                    0,
                )
            });
        }
        let path = join(&self.path, name);
        if !self.failed(name, self.target.remove(&self.handle, &path))? {
            self.target.skip(&path);
        }
        Ok(())
    }

    /// Keeps a directory that is already there.
    pub fn make_directory(&self, name: &[u8], mode: u32) -> Result<Prior> {
        let is_directory = || {
            dir::stat(&self.handle, name)
                .is_ok_and(|status| dir::kind(&status) == FileType::Directory)
        };
        self.replace(name, || {
            match fs::mkdirat(&self.handle, name, Mode::from_raw_mode(mode)) {
                Err(Errno::EXIST) if is_directory() => Ok(Prior::Unknown),
                Ok(()) if self.prior == Prior::Plain && mode == 0o700 => Ok(Prior::Private),
                other => other.map(|()| Prior::Unknown),
            }
        })
    }

    pub fn create_file(&self, name: &[u8], entry: &Entry) -> Result<NewFile> {
        let open = |flags| {
            fs::openat(
                &self.handle,
                name,
                flags | OFlags::WRONLY | OFlags::CLOEXEC,
                metadata::first_mode(entry),
            )
        };
        let new = match self.replace(name, || open(OFlags::CREATE | OFlags::EXCL)) {
            // A mount covers the file, so it cannot be unlinked. Its bytes go under the mount.
            Err(Error::Unsafe { .. }) if self.is_lone_file(name) => {
                let flags = OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
                NewFile {
                    file: self.failed(name, open(flags))?.into(),
                    prior: Prior::Unknown,
                }
            }
            other => NewFile {
                file: other?.into(),
                prior: self.prior,
            },
        };
        if entry.rare().extents.is_some() {
            self.failed(name, new.file.set_len(entry.size))?;
        }
        Ok(new)
    }

    fn is_lone_file(&self, name: &[u8]) -> bool {
        dir::stat(&self.handle, name).is_ok_and(|status| {
            dir::kind(&status) == FileType::RegularFile && status.stx_nlink == 1
        })
    }

    /// Makes an entry that has no data to write: anything but a directory or a hard link.
    pub fn make_node(&self, name: &[u8], entry: &Entry) -> Result<()> {
        let (kind, rare) = (entry.kind(), entry.rare());
        match kind {
            FileType::RegularFile => {
                return self.failed(
                    name,
                    self.target
                        .finish_file(&self.create_file(name, entry)?, entry),
                );
            }
            FileType::Symlink => self.replace(name, || {
                fs::symlinkat(&*rare.symlink_target, &self.handle, name)
            })?,
            FileType::CharacterDevice if rare.device == (0, 0) && self.target.is_upper_layer => {
                return Err(Error::refuse(
                    &join(&self.path, name),
                    "is a whiteout, which an overlay cannot hold",
                ));
            }
            _ => {
                let device = fs::makedev(rare.device.0, rare.device.1);
                self.replace(name, || {
                    fs::mknodat(
                        &self.handle,
                        name,
                        kind,
                        metadata::first_mode(entry),
                        device,
                    )
                })?;
            }
        }
        let handle = fs::openat(
            &self.handle,
            name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let handle = self.failed(name, handle)?;
        self.failed(
            name,
            metadata::apply(&handle, entry, self.prior, self.target.is_upper_layer),
        )
    }

    /// Makes `name` another name of the file at `first`.
    pub fn link(&self, name: &[u8], first: &[u8]) -> Result<()> {
        if self.target.excludes.covers(first) || first == join(&self.path, name) {
            return Err(Error::refuse(
                &join(&self.path, name),
                "is a hard link to an excluded path, or to itself",
            ));
        }
        let (parent, first_name) = split(first);
        let parent = self.target.enter(parent)?;
        self.replace(name, || {
            fs::linkat(
                &parent.handle,
                first_name,
                &self.handle,
                name,
                AtFlags::empty(),
            )
        })
    }
}

//! Writing a file all at once: the content is complete before the file changes.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use archive::link_to;
use rustix::fs::{
    Access, AtFlags, CWD, FallocateFlags, Gid, OFlags, RenameFlags, Uid, accessat, chmod,
    fallocate, fchmod, fchown, linkat, mkdirat, openat, readlinkat, renameat_with, unlinkat,
};
use rustix::io::Errno;

use super::read::require_regular;
use super::scope::DIRECTORY;
use super::sparse::{copy_ranges, data_ranges};
use super::temporary::{Notes, Temporary};
use super::{At, Error, Meta, Result, Scope};

const FILE_MODE: u32 = 0o644;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    Replace,
    CreateOnly,
    Append,
}

#[derive(Clone, Copy, Default)]
pub enum Mode {
    /// 0644 for a new file; an existing one keeps its own.
    #[default]
    Usual,
    IfNew(u32),
    Always(u32),
}

/// New content for a file. Dropping it leaves no trace.
pub(super) struct Draft {
    pub file: File,
    path: PathBuf,
    dir: OwnedFd,
    name: OsString,
    existing: Option<(OwnedFd, Meta)>,
    disposition: Disposition,
    /// What `file` is called in `dir`, once it has a name.
    temporary: Option<Temporary>,
    notes: Notes,
    /// Whether `file` is in `dir` at all.
    is_beside: bool,
}

impl Scope<'_> {
    pub fn write(&self, path: &Path, content: &[u8], mode: Mode) -> Result<()> {
        let mut draft = self.draft(path, Disposition::Replace)?;
        draft.file.write_all(content).at(path)?;
        draft.commit(mode)
    }

    /// For a request that names no content. That is more likely a misspelt field than a wish to
    /// empty a file.
    pub fn write_nothing(&self, path: &Path, mode: Mode) -> Result<()> {
        match self.stat(path) {
            Ok(old) if !old.is_dir() && old.size > 0 => Err(Error::Invalid(format!(
                "content is missing; to empty {}, send an empty string",
                path.display()
            ))),
            _ => self.write(path, b"", mode),
        }
    }

    /// An existing directory is left as it is.
    pub fn make_dir(&self, path: &Path, mode: Option<u32>, parents: bool) -> Result<()> {
        match self.open(path, DIRECTORY) {
            Err(error) if error.is_missing() => {}
            opened => return opened.map(drop),
        }
        let (dir, name) = self.parent(path, parents)?;
        match mkdirat(&dir, name, mode.unwrap_or(0o755).into()) {
            Err(Errno::EXIST) if self.open(path, DIRECTORY).is_ok() => return Ok(()),
            made => made.at(path)?,
        }
        // The umask has had its say, which an explicit mode overrules.
        let made = self.open(path, DIRECTORY | OFlags::NOFOLLOW)?;
        let inherited = Meta::of(&made).at(path)?.mode & 0o2000;
        mode.map_or(Ok(()), |mode| {
            chmod(link_to(&made), (mode | inherited).into()).at(path)
        })
    }

    pub(super) fn draft(&self, path: &Path, disposition: Disposition) -> Result<Draft> {
        if disposition == Disposition::Append {
            // On a shared drive, only an open finds out that another host has replaced the file.
            self.open_regular(path).ok();
        }
        // Asked of the kernel first, so that its rules on following links apply.
        let existing = match self.open(path, OFlags::PATH) {
            Ok(_) if disposition == Disposition::CreateOnly => return Err(Errno::EXIST).at(path),
            Ok(found) => {
                let meta = Meta::of(&found).at(path)?;
                require_regular(&meta, path)?;
                Some((found, meta))
            }
            Err(error) if error.is_missing() => None,
            Err(error) => return Err(error),
        };
        let (dir, name) = self.follow_links(path)?;
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        let (mut temporary, mut is_beside, notes) = (None, true, self.files.notes.clone());
        let beside = openat(&dir, ".", flags | OFlags::TMPFILE, 0o600.into()).or_else(|_| {
            let named = notes.new_name(&dir, existing.is_some());
            let flags = flags | OFlags::CREATE | OFlags::EXCL;
            openat(&dir, &named.name, flags, 0o600.into()).inspect(|_| temporary = Some(named))
        });
        let file = match beside {
            // A file may be writable though its directory is not.
            Err(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::NOENT) if existing.is_some() => {
                is_beside = false;
                tempfile::tempfile().at(path)?
            }
            beside => beside.at(path)?.into(),
        };
        Ok(Draft {
            file,
            path: path.into(),
            dir,
            name,
            existing,
            disposition,
            temporary,
            notes,
            is_beside,
        })
    }

    /// The directory and name that `path` ends at, even through a dangling link.
    fn follow_links(&self, path: &Path) -> Result<(OwnedFd, OsString)> {
        let mut current = path.to_path_buf();
        for _ in 0..40 {
            let (dir, name) = self.parent(&current, true)?;
            let Ok(target) = readlinkat(&dir, name, []) else {
                return Ok((dir, name.into()));
            };
            current.set_file_name(OsString::from_vec(target.into_bytes()));
        }
        Err(Errno::LOOP).at(path)
    }
}

impl Draft {
    /// Call it as the workload user.
    pub fn commit(mut self, mode: Mode) -> Result<()> {
        self.try_commit(mode).at(&self.path)
    }

    fn try_commit(&mut self, mode: Mode) -> io::Result<()> {
        let (new_mode, forced) = match mode {
            Mode::Usual => (FILE_MODE, None),
            Mode::IfNew(mode) => (mode, None),
            Mode::Always(mode) => (mode, Some(mode)),
        };
        let Some((old, meta)) = self.existing.take() else {
            fchmod(&self.file, new_mode.into())?;
            return match self.rename(false) {
                // Another writer has made it meanwhile.
                Err(Errno::EXIST) if self.disposition == Disposition::Append => {
                    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    self.copy_into(&openat(&self.dir, &self.name, flags, 0.into())?, forced)
                }
                renamed => Ok(renamed?),
            };
        };
        // Whoever may set the mode could also make the file writable.
        if forced.is_none() || meta.uid != rustix::process::geteuid().as_raw() {
            accessat(CWD, link_to(&old), Access::WRITE_OK, AtFlags::EACCESS)?;
        }
        // A rename would part the file from its other names, or change what could not be copied.
        let can_rename =
            self.disposition == Disposition::Replace && self.is_beside && meta.links <= 1;
        if can_rename && self.imitate(&old, &meta, forced).is_ok() {
            match self.rename(true) {
                // It is a mount point, like a container's /etc/hosts.
                Err(Errno::BUSY | Errno::PERM) => {}
                renamed => return Ok(renamed?),
            }
        }
        self.copy_into(&old, forced)
    }

    fn imitate(&self, old: &OwnedFd, meta: &Meta, mode: Option<u32>) -> io::Result<()> {
        use xattr::FileExt;
        fchown(
            &self.file,
            Some(Uid::from_raw(meta.uid)),
            Some(Gid::from_raw(meta.gid)),
        )?;
        // One inherited from the directory might grant what the old file did not.
        self.file.remove_xattr("system.posix_acl_access").ok();
        for (name, value) in xattrs_of(old)? {
            // Any write drops capabilities.
            if name != "security.capability" {
                self.file.set_xattr(name, &value)?;
            }
        }
        Ok(fchmod(&self.file, mode.unwrap_or(meta.mode).into())?)
    }

    fn rename(&mut self, replaces: bool) -> rustix::io::Result<()> {
        close(self.file.try_clone().map_err(|_| Errno::MFILE)?)?;
        let temporary = match &self.temporary {
            Some(named) => named,
            None => {
                let named = self.notes.new_name(&self.dir, replaces);
                let file = link_to(&self.file);
                linkat(CWD, file, &self.dir, &named.name, AtFlags::SYMLINK_FOLLOW)?;
                self.temporary.insert(named)
            }
        };
        let flags = match self.disposition {
            Disposition::Replace => RenameFlags::empty(),
            Disposition::CreateOnly | Disposition::Append => RenameFlags::NOREPLACE,
        };
        renameat_with(&self.dir, &temporary.name, &self.dir, &self.name, flags)?;
        self.temporary = None;
        Ok(())
    }

    fn copy_into(&mut self, old: &OwnedFd, mode: Option<u32>) -> io::Result<()> {
        // Keeps the bodies of concurrent calls on one file apart.
        static TURNS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
        let appends = self.disposition == Disposition::Append;
        let mut options = File::options();
        let target = options.write(true).append(appends).open(link_to(old))?;
        let turn = TURNS[target.metadata()?.ino() as usize % TURNS.len()].lock();
        let (old_length, length) = (target.metadata()?.len(), self.file.metadata()?.len());
        let (start, occupied) = if appends {
            (old_length, length)
        } else {
            (0, old_length)
        };
        let ranges = data_ranges(&self.file, occupied)?;
        // A full disk must show before the first byte changes.
        for range in ranges
            .as_deref()
            .unwrap_or(std::slice::from_ref(&(0..length)))
        {
            let (offset, size) = (start + range.start, range.end - range.start);
            if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
                fallocate(&target, FallocateFlags::KEEP_SIZE, offset, size)
            {
                return Err(full.into());
            }
        }
        copy_ranges(&self.file, &target, ranges)?;
        if !appends && old_length > length {
            target.set_len(length)?;
        }
        drop(turn);
        mode.map_or(Ok(()), |mode| fchmod(&target, mode.into()))?;
        Ok(close(target)?)
    }
}

/// Empty where they cannot be listed.
pub(super) fn xattrs_of(file: &OwnedFd) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let path = link_to(file);
    let with_value = |name| {
        let value = xattr::get_deref(&path, &name)?;
        Ok((name, value.unwrap_or_default()))
    };
    xattr::list_deref(&path)
        .into_iter()
        .flatten()
        .map(with_value)
        .collect()
}

/// A network filesystem reports a failed write only here.
pub(super) fn close(file: File) -> rustix::io::Result<()> {
    nix::unistd::close(file).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            unlinkat(&self.dir, &temporary.name, AtFlags::empty()).ok();
        }
    }
}

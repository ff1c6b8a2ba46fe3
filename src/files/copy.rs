//! Copying and moving. A copy is built under a temporary name, so it appears whole or not at all.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use archive::link_to;
use rustix::fs::{
    AtFlags, FileType, Gid, OFlags, RenameFlags, Timespec, Timestamps, Uid, XattrFlags, chmod,
    chownat, linkat, mkdirat, mknodat, openat, readlinkat, renameat_with, setxattr, symlinkat,
    utimensat,
};
use rustix::io::Errno;

use super::sparse::copy_content;
use super::write::{close, xattrs_of};
use super::{At, Disposition, Error, Meta, Mode, Result, Scope};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overwrite {
    Never,
    /// Anything but a directory is replaced.
    Files,
    /// As `cp -r` does: directories are merged, and files are written to.
    Merge,
}

impl Scope<'_> {
    /// Where `cp -r` would put `source`: inside `destination` if that is a directory.
    pub fn placement(&self, source: &Path, destination: PathBuf, has_slash: bool) -> PathBuf {
        match (self.open_dir(&destination), source.file_name()) {
            (Ok(_), Some(name)) => destination.join(name),
            _ => self.target(source, destination, has_slash),
        }
    }

    /// A destination that was written with a final slash is a directory, so a file goes inside it.
    pub fn target(&self, source: &Path, destination: PathBuf, has_slash: bool) -> PathBuf {
        match (self.stat_link(source), source.file_name()) {
            (Ok(meta), Some(name)) if has_slash && !meta.is_dir() => destination.join(name),
            _ => destination,
        }
    }

    /// Symlinks are copied as links. Missing parents are created.
    pub fn copy(&self, source: &Path, target: &Path, overwrite: Overwrite) -> Result<()> {
        let mut pending = vec![(source.to_path_buf(), target.to_path_buf())];
        self.check_apart(source, target)?;
        while let Some((source, target)) = pending.pop() {
            let meta = self.stat_link(&source)?;
            let merges = overwrite == Overwrite::Merge;
            match (meta.kind, self.stat(&target).map(|it| it.kind)) {
                (FileType::Directory, Ok(FileType::Directory)) if merges => {
                    let children = self.list(&source)?.into_iter();
                    pending
                        .extend(children.map(|it| (source.join(&it.name), target.join(it.name))));
                }
                (FileType::RegularFile, Ok(FileType::RegularFile)) if merges => {
                    let draft = self.draft(&target, Disposition::Replace)?;
                    copy_content(&self.open_regular(&source)?, &draft.file).at(&target)?;
                    draft.commit(Mode::Usual)?;
                }
                _ => self.place_copy(&source, meta, &target, overwrite, false)?,
            }
        }
        Ok(())
    }

    /// As `cp -r source/. target` does, so `source` may be a symlink to the directory.
    pub fn copy_contents(&self, source: &Path, target: &Path, overwrite: Overwrite) -> Result<()> {
        self.copy(
            &self.real_path(source, OFlags::DIRECTORY)?,
            target,
            overwrite,
        )
    }

    pub fn rename(&self, source: &Path, target: &Path, overwrite: Overwrite) -> Result<()> {
        self.check_apart(source, target)?;
        let meta = self.stat_link(source)?;
        let flags = self.rename_flags(&meta, target, overwrite)?;
        let (from, to) = (self.parent(source, false)?, self.parent(target, true)?);
        match renameat_with(from.0, from.1, to.0, to.1, flags) {
            // Another mount, or a directory that an overlay's image holds.
            Err(Errno::XDEV) => {
                self.place_copy(source, meta, target, overwrite, true)?;
                self.remove(source, true)
            }
            renamed => renamed.at(target),
        }
    }

    fn real_path(&self, path: &Path, flags: OFlags) -> Result<PathBuf> {
        let found = self.open(path, OFlags::PATH | flags)?;
        link_to(&found).read_link().at(path)
    }

    fn check_apart(&self, source: &Path, target: &Path) -> Result<()> {
        let real_source = self.real_path(source, OFlags::NOFOLLOW)?;
        let followed = |path| self.real_path(path, OFlags::empty()).ok();
        let is_inside =
            (target.ancestors().find_map(followed)).is_some_and(|it| it.starts_with(real_source));
        // A symlink would take the place of the file that it leads to.
        let is_pointed_at = (self.real_path(target, OFlags::NOFOLLOW).ok())
            .is_some_and(|it| Some(it) == followed(source));
        match target == source || is_inside || is_pointed_at {
            true => Err(Error::Invalid(format!(
                "cannot put {} into or onto itself",
                source.display()
            ))),
            false => Ok(()),
        }
    }

    fn rename_flags(
        &self,
        source: &Meta,
        target: &Path,
        overwrite: Overwrite,
    ) -> Result<RenameFlags> {
        match self.stat_link(target) {
            Ok(old) if overwrite == Overwrite::Never || old.is_dir() || source.is_dir() => {
                Err(Errno::EXIST).at(target)
            }
            Ok(_) => Ok(RenameFlags::empty()),
            Err(error) if error.is_missing() => Ok(RenameFlags::NOREPLACE),
            Err(error) => Err(error),
        }
    }

    /// `is_move` keeps owners, times, xattrs, hard links and the whole mode.
    fn place_copy(
        &self,
        source: &Path,
        meta: Meta,
        target: &Path,
        overwrite: Overwrite,
        is_move: bool,
    ) -> Result<()> {
        let flags = self.rename_flags(&meta, target, overwrite)?;
        let (dir, name) = self.parent(target, true)?;
        let temporary = self.files.notes.new_name(&dir, flags.is_empty());
        let staged = target.with_file_name(&temporary.name);
        let outcome = (self.copy_tree(source, meta, &staged, is_move))
            .and_then(|()| renameat_with(&dir, &temporary.name, &dir, name, flags).at(target));
        outcome.inspect_err(|_| drop(self.remove(&staged, true)))
    }

    fn copy_tree(&self, source: &Path, meta: Meta, target: &Path, is_move: bool) -> Result<()> {
        let mut pending = vec![(source.to_path_buf(), meta, target.to_path_buf())];
        let (mut directories, mut first_names) = (Vec::new(), HashMap::new());
        while let Some((source, meta, target)) = pending.pop() {
            if is_move && !meta.is_dir() && meta.links > 1 {
                let first = first_names.entry(meta.inode);
                let first = first.or_insert_with(|| target.clone());
                if *first != target {
                    let (from, to) = (self.parent(first, false)?, self.parent(&target, false)?);
                    match linkat(from.0, from.1, to.0, to.1, AtFlags::empty()) {
                        Ok(()) => continue,
                        // Where there can be no further link, as on some drives, a copy does.
                        Err(Errno::PERM | Errno::OPNOTSUPP | Errno::MLINK) => {}
                        Err(error) => return Err(error).at(&source),
                    }
                }
            }
            self.copy_entry(&source, &meta, &target)?;
            if !meta.is_dir() {
                self.copy_attributes(&source, &meta, &target, is_move)?;
                continue;
            }
            let children = self.list(&source)?.into_iter();
            pending
                .extend(children.map(|it| (source.join(&it.name), it.meta, target.join(it.name))));
            directories.push((source, meta, target));
        }
        // Last, and deepest first, since a directory may be read-only.
        (directories.iter().rev()).try_for_each(|(source, meta, target)| {
            self.copy_attributes(source, meta, target, is_move)
        })
    }

    fn copy_entry(&self, source: &Path, meta: &Meta, target: &Path) -> Result<()> {
        let (dir, name) = self.parent(target, false)?;
        // Errors name the source: the target's temporary name would mean nothing to the caller.
        match meta.kind {
            FileType::Directory => mkdirat(dir, name, 0o700.into()).at(source),
            FileType::Fifo | FileType::Socket => {
                mknodat(dir, name, meta.kind, 0o600.into(), 0).at(source)
            }
            FileType::Symlink => {
                let link = self.open(source, OFlags::PATH | OFlags::NOFOLLOW)?;
                symlinkat(readlinkat(link, "", []).at(source)?, dir, name.as_bytes()).at(source)
            }
            _ => {
                let original = self.open_regular(source)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let copy = File::from(openat(dir, name, flags, 0o600.into()).at(source)?);
                copy_content(&original, &copy).at(source)?;
                close(copy).at(source)
            }
        }
    }

    fn copy_attributes(
        &self,
        source: &Path,
        meta: &Meta,
        target: &Path,
        is_move: bool,
    ) -> Result<()> {
        let copy = self.open(target, OFlags::PATH | OFlags::NOFOLLOW)?;
        let mut mode = meta.mode & 0o1777;
        if meta.is_dir() {
            // It has the setgid bit if the directory above it passes its group on.
            mode |= Meta::of(&copy).at(target)?.mode & 0o2000;
        }
        if is_move {
            let (uid, gid) = (Uid::from_raw(meta.uid), Gid::from_raw(meta.gid));
            if chownat(&copy, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH).is_ok() {
                mode = meta.mode;
            }
            let original = self.open(source, OFlags::PATH | OFlags::NOFOLLOW)?;
            for (name, value) in xattrs_of(&original).at(source)? {
                match setxattr(link_to(&copy), name, &value, XattrFlags::empty()) {
                    // Like `mv`, it does without those that the target or the user cannot have.
                    Err(Errno::OPNOTSUPP | Errno::PERM | Errno::ACCESS) => {}
                    set => set.at(source)?,
                }
            }
            let nanoseconds = meta.modified.as_nanosecond();
            let time = Timespec {
                tv_sec: nanoseconds.div_euclid(1_000_000_000) as _,
                tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as _,
            };
            let times = Timestamps {
                last_access: time,
                last_modification: time,
            };
            utimensat(&copy, "", &times, AtFlags::EMPTY_PATH).ok();
        }
        match meta.kind {
            FileType::Symlink => Ok(()),
            _ => chmod(link_to(&copy), mode.into()).at(target),
        }
    }
}

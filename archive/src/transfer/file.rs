//! Writes an archive to a path. What was there stays until the new archive is whole and on disk.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tempfile::TempPath;

use crate::error::Context;
use crate::export::Payload;
use crate::{Error, Result, link_to};

/// A private file that is to replace `target`.
struct Draft {
    file: File,
    /// None where the filesystem has files without a name, of which a crash leaves nothing.
    name: Option<TempPath>,
    directory: PathBuf,
    target: PathBuf,
}

fn namer() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".sandkeep-");
    builder
}

impl Draft {
    fn beside(path: &Path) -> Result<Self> {
        let target = path.canonicalize().or_else(|_| std::path::absolute(path));
        let target = target.doing("write", path.display())?;
        let directory = target.parent().filter(|_| !target.is_dir());
        let directory = directory.map(Path::to_owned).ok_or_else(|| {
            Error::Invalid(format!("{} is a directory: name a file", path.display()))
        })?;
        let unnamed = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let opened = match rustix::fs::open(&directory, unnamed, Mode::RUSR | Mode::WUSR) {
            Err(Errno::OPNOTSUPP) => namer().tempfile_in(&directory).map(|named| {
                let (file, name) = named.into_parts();
                (file, Some(name))
            }),
            other => other.map(|file| (file.into(), None)).map_err(Into::into),
        };
        let (file, name) = opened.doing("write", path.display())?;
        Ok(Self {
            file,
            name,
            directory,
            target,
        })
    }

    fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        // A link cannot replace a name, so it takes a name of its own first.
        let link = |name: &Path| {
            let file = link_to(&self.file);
            Ok(rustix::fs::linkat(
                CWD,
                file,
                CWD,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        let name = match self.name {
            Some(name) => name,
            None => namer().make_in(&self.directory, link)?.into_temp_path(),
        };
        name.persist(&self.target)?;
        File::open(&self.directory)?.sync_all()
    }
}

/// A device or a FIFO is written to, never replaced.
fn is_stream(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|status| !status.is_file() && !status.is_dir())
}

pub(super) fn check(path: &Path) -> Result<()> {
    if is_stream(path) {
        Ok(())
    } else {
        Draft::beside(path).map(drop)
    }
}

pub(super) fn write(payload: &Arc<Payload>, path: &Path) -> Result<u64> {
    let name = path.display().to_string();
    if is_stream(path) {
        let output = File::options().write(true).open(path);
        return payload.stream(&output.doing("write", &name)?, &name);
    }
    let draft = Draft::beside(path)?;
    let size = payload.fill(&draft.file, &name)?;
    draft.commit().doing("write", &name)?;
    Ok(size)
}

//! The file service, under every protocol. Work runs on a blocking thread, as the workload user,
//! and reaches files only through a [`Scope`].

mod copy;
mod edit;
mod grep;
mod incoming;
mod read;
mod remove;
mod scope;
mod search;
mod sources;
mod sparse;
mod temporary;
mod uploads;
mod walk;
mod watch;
mod write;

use std::collections::HashSet;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::Context;
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

pub use copy::Overwrite;
pub use edit::with_line_ends_of;
pub use grep::Grep;
pub use incoming::{BODY_PATIENCE, Chunk};
pub use read::{Content, Entry, Meta, OpenFile, Opened};
pub use scope::{Reach, Scope};
pub use sources::SourceFile;
pub use uploads::{Part, Upload};
pub use walk::Filter;
pub use watch::{Change, OVERFLOW, Operation};
pub use write::{Disposition, Mode};

use crate::gate::{Frozen, Gate};
use crate::process::Environment;
use crate::turns::Turns;
use crate::user::User;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {}", path.display(), describe(source))]
    Io { path: PathBuf, source: io::Error },
    #[error("{} leads outside the sandbox root", .0.display())]
    Escapes(PathBuf),
    /// The request makes no sense, whatever the files are like.
    #[error("{0}")]
    Invalid(String),
    /// The files are such that it cannot be done.
    #[error("{0}")]
    Unfit(String),
    #[error("upload {0} not found")]
    UnknownUpload(String),
    #[error("the client has left")]
    Abandoned,
    #[error(transparent)]
    Frozen(#[from] Frozen),
}

fn describe(error: &io::Error) -> String {
    let text = error.to_string().to_lowercase();
    match error.kind() {
        io::ErrorKind::NotFound => "not found (no such file or directory)".into(),
        _ => text.split(" (os error").next().unwrap_or_default().into(),
    }
}

impl Error {
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Io { source, .. } => Errno::from_io_error(source),
            _ => None,
        }
    }

    pub fn is_missing(&self) -> bool {
        matches!(self.errno(), Some(Errno::NOENT | Errno::NOTDIR))
    }
}

/// Names the path that a system call failed on.
trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io {
            path: path.into(),
            source: error.into(),
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Files")]
#[group(skip)]
pub struct Options {
    /// The directory that /v1 and gRPC are confined to [default: /workspace, made on first use]
    #[arg(long, value_name = "DIR")]
    root_dir: Option<PathBuf>,
    /// Where the parts of multipart uploads wait [default: /var/lib/sandkeep/uploads/PORT]
    #[arg(long, value_name = "DIR")]
    pub upload_dir: Option<PathBuf>,
    /// How long a multipart upload may go without a new part before it is discarded
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = crate::duration::parse)]
    upload_expiry: Duration,
}

pub struct Files {
    /// What Blaxel's relative paths start from.
    pub workdir: PathBuf,
    pub root_dir: PathBuf,
    home: PathBuf,
    upload_dir: PathBuf,
    upload_expiry: Duration,
    user: Option<User>,
    gate: Gate,
    notes: temporary::Notes,
    edits: Turns,
    /// The mounts known to answer without waiting for a server.
    local_mounts: RwLock<HashSet<u64>>,
    /// Whether a read of the root's overlay may have to wait for a store.
    is_root_remote: fn() -> bool,
}

impl Files {
    pub fn open(
        options: Options,
        runtime_dir: &Path,
        default_upload_dir: PathBuf,
        environment: &Environment,
        gate: Gate,
        user: Option<User>,
        is_root_remote: fn() -> bool,
    ) -> anyhow::Result<Arc<Self>> {
        let absolute = |path: &Path| normalize(&environment.cwd.join(path));
        let variable = |name, default| {
            absolute(
                environment
                    .at_boot(name)
                    .as_deref()
                    .unwrap_or(default)
                    .as_ref(),
            )
        };
        let notes = runtime_dir.join("temporary");
        let (notes, leftovers) = temporary::Notes::open(&notes).at(&notes)?;
        let files = Arc::new(Self {
            workdir: variable("WORKDIR", "."),
            home: variable("HOME", "/"),
            root_dir: absolute(options.root_dir.as_deref().unwrap_or("/workspace".as_ref())),
            upload_dir: absolute(&options.upload_dir.unwrap_or(default_upload_dir)),
            upload_expiry: options.upload_expiry,
            user,
            gate,
            notes,
            edits: Turns::default(),
            local_mounts: RwLock::default(),
            is_root_remote,
        });
        if options.root_dir.is_some() && files.gate.admit().is_ok() {
            files.scope(Reach::RootDir).context("--root-dir")?;
        }
        // In the background, since one may be a large tree, or lie on a mount that does not answer.
        for (name, dir) in leftovers {
            tokio::spawn(files.clone().remove_leftover(name, dir));
        }
        files.discard_unfinished();
        tokio::spawn(files.clone().expire_uploads());
        Ok(files)
    }

    /// The absolute form of a path that may be relative to the working directory.
    pub fn locate(&self, path: &Path) -> PathBuf {
        normalize(&self.workdir.join(path))
    }

    /// The same, where it may also start with `~`.
    pub fn resolve(&self, path: PathBuf) -> PathBuf {
        self.locate(&self.expand_home(path))
    }

    /// The same, for a path that is to be deleted. A client whose variable was unset sends one
    /// that names nothing.
    pub fn resolve_doomed(&self, path: PathBuf) -> Result<PathBuf> {
        if path.is_relative() && path.file_name().is_none() || path == Path::new("~") {
            let refusal = "refusing to delete the working directory, or another, without its name";
            return Err(Error::Unfit(refusal.into()));
        }
        Ok(self.resolve(path))
    }

    pub fn expand_home(&self, path: PathBuf) -> PathBuf {
        match path.strip_prefix("~") {
            Ok(rest) => self.home.join(rest),
            Err(_) => path,
        }
    }

    /// The absolute form of a path that is meant to lie under the root directory, whether or not it
    /// starts with that. The kernel has the last word, when the path is opened.
    pub fn locate_in_root(&self, path: &Path) -> Result<PathBuf> {
        let inner = path
            .strip_prefix(&self.root_dir)
            .or_else(|_| path.strip_prefix("/"));
        let located = normalize(&self.root_dir.join(inner.unwrap_or(path)));
        match located.starts_with(&self.root_dir) {
            true => Ok(located),
            false => Err(Error::Escapes(path.into())),
        }
    }

    /// Runs work that changes nothing. It is told to stop if the caller goes away.
    pub async fn inspect<T: Send + 'static>(
        self: &Arc<Self>,
        reach: Reach,
        work: impl FnOnce(&Scope) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let abandoned = CancellationToken::new();
        let _on_leaving = abandoned.clone().drop_guard();
        (self.blocking(move |files| work(&files.scope(reach)?.until(abandoned)))).await
    }

    /// Runs work that changes files, to its end. A freeze waits for it.
    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        reach: Reach,
        work: impl FnOnce(&Scope) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.admitted(move |files| work(&files.scope(reach)?)).await
    }

    async fn admitted<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.gate.admit()?;
        (self.blocking(move |files| (work(files), permit).0)).await
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let files = self.clone();
        match tokio::task::spawn_blocking(move || work(&files)).await {
            Ok(outcome) => outcome,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Err(Error::Abandoned),
        }
    }
}

/// Resolves `.` and `..` in an absolute path, without looking at any file.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normal.pop()),
            _ => normal.push(component),
        }
    }
    normal
}

//! The parallel walk under every search. It opens each name relative to its directory, follows no
//! symlink, takes types from the directory itself, and skips what it may not read.

use std::ffi::{CStr, CString, OsStr};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, LazyLock, Mutex};

use globset::{Glob, GlobSet};
use rustix::fs::{FileType, OFlags, RawDir, ResolveFlags, fstatfs, openat2};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::scope::LISTING;
use super::temporary::is_temporary;
use super::{At, Error, Meta, Result, Scope};

/// A walk that needs no more tasks than this starts no thread.
const SOLO_TASKS: usize = 8;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |it| it.get().min(12)));

#[derive(Default)]
pub struct Filter {
    /// Names of directories to skip.
    pub exclude_dirs: Vec<String>,
    pub exclude_hidden: bool,
    /// Globs for the names of files. With none, every file passes.
    pub patterns: Vec<String>,
}

impl Filter {
    pub fn usual_exclusions() -> Vec<String> {
        let names = "node_modules vendor .git dist build target __pycache__ .venv .next coverage";
        names.split(' ').map(String::from).collect()
    }
}

pub(super) struct Found<'a> {
    pub dir: &'a OwnedFd,
    pub name: &'a CStr,
    /// Relative to the root of the walk.
    pub path: &'a [u8],
    pub kind: FileType,
    pub abandoned: &'a CancellationToken,
}

/// Each thread has its own.
pub(super) trait Visitor: Send {
    /// Whether a visit is slow enough to share one directory's files among the threads.
    const READS_FILES: bool = false;

    fn visit(&mut self, found: &Found) -> Result<()>;

    /// Whether anything in the directory at `path` could still matter.
    fn wants(&self, _path: &[u8]) -> bool {
        true
    }
}

struct Task {
    dir: Arc<OwnedFd>,
    /// The path of `dir`, with a slash after it unless it is empty.
    prefix: Arc<[u8]>,
    work: Work,
}

enum Work {
    Enter(CString),
    /// Names, and how many are taken. Several threads may share them, so that none is left alone
    /// with all the large files.
    Files(Arc<(Vec<CString>, AtomicUsize)>),
}

struct Walk<'a> {
    root: &'a Path,
    filter: &'a Filter,
    globs: GlobSet,
    abandoned: CancellationToken,
    queue: Mutex<Queue>,
    wake: Condvar,
}

#[derive(Default)]
struct Queue {
    tasks: Vec<Task>,
    busy: usize,
    waiting: usize,
    failure: Option<Error>,
}

impl Scope<'_> {
    pub(super) fn walk<V: Visitor>(
        &self,
        root: &Path,
        filter: &Filter,
        new_visitor: impl Fn() -> V,
    ) -> Result<Vec<V>> {
        let globs: std::result::Result<Vec<_>, _> =
            filter.patterns.iter().map(|it| Glob::new(it)).collect();
        let globs = (globs.and_then(GlobSet::new)).map_err(|it| Error::Invalid(it.to_string()))?;
        let dir = Arc::new(self.open(root, LISTING)?);
        if is_kernel_interface(&dir) {
            return Err(Error::Unfit("/proc and /sys cannot be searched".into()));
        }
        let walk = Walk {
            root,
            filter,
            globs,
            abandoned: self.abandoned.clone().unwrap_or_default(),
            queue: Mutex::default(),
            wake: Condvar::new(),
        };
        let (mut first, mut tasks) = (new_visitor(), Vec::new());
        walk.scan(dir, [].into(), &mut first, &mut tasks)?;
        walk.queue.lock().unwrap().tasks = tasks;
        walk.work(&mut first, if V::READS_FILES { 0 } else { SOLO_TASKS });
        let backlog = walk.queue.lock().unwrap().tasks.len();
        let mut visitors: Vec<V> = (1..*THREADS)
            .filter(|_| backlog > 0)
            .map(|_| new_visitor())
            .collect();
        // The helpers inherit this thread's credentials.
        std::thread::scope(|threads| {
            for visitor in &mut visitors {
                let help = || walk.work(visitor, usize::MAX);
                std::thread::Builder::new().spawn_scoped(threads, help).ok();
            }
            walk.work(&mut first, usize::MAX);
        });
        visitors.push(first);
        walk.queue
            .into_inner()
            .unwrap()
            .failure
            .map_or(Ok(visitors), Err)
    }
}

impl Walk<'_> {
    fn work(&self, visitor: &mut impl Visitor, mut allowance: usize) {
        let mut found = Vec::new();
        let mut queue = self.queue.lock().unwrap();
        while allowance > 0 && queue.failure.is_none() {
            let Some(task) = queue.tasks.pop() else {
                if queue.busy == 0 {
                    break;
                }
                queue.waiting += 1;
                queue = self.wake.wait(queue).unwrap();
                queue.waiting -= 1;
                continue;
            };
            (queue.busy, allowance) = (queue.busy + 1, allowance - 1);
            drop(queue);
            let outcome = self.perform(task, visitor, &mut found);
            queue = self.queue.lock().unwrap();
            queue.busy -= 1;
            queue.tasks.append(&mut found);
            queue.failure = queue.failure.take().or(outcome.err());
            if queue.waiting > 0 && queue.tasks.len() > 1 {
                self.wake.notify_all();
            }
        }
        self.wake.notify_all();
    }

    fn perform(&self, task: Task, visitor: &mut impl Visitor, more: &mut Vec<Task>) -> Result<()> {
        let mut path = task.prefix.to_vec();
        match &task.work {
            Work::Files(files) => {
                let (names, taken) = &**files;
                while let Some(name) = names.get(taken.fetch_add(1, Relaxed)) {
                    self.check_wanted()?;
                    path.truncate(task.prefix.len());
                    path.extend_from_slice(name.to_bytes());
                    self.visit(visitor, &task.dir, name, &path, FileType::RegularFile)?;
                }
                Ok(())
            }
            Work::Enter(name) => {
                self.check_wanted()?;
                path.extend_from_slice(name.to_bytes());
                let entered = visitor.wants(&path).then(|| enter(&task.dir, name));
                let Some(dir) = tolerate(entered.transpose(), self.root)?
                    .flatten()
                    .flatten()
                else {
                    return Ok(());
                };
                path.push(b'/');
                self.scan(Arc::new(dir), path.into(), visitor, more)
            }
        }
    }

    fn check_wanted(&self) -> Result<()> {
        match self.abandoned.is_cancelled() {
            true => Err(Error::Abandoned),
            false => Ok(()),
        }
    }

    fn scan<V: Visitor>(
        &self,
        dir: Arc<OwnedFd>,
        prefix: Arc<[u8]>,
        visitor: &mut V,
        more: &mut Vec<Task>,
    ) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut entries = RawDir::new(&*dir, &mut buffer);
        let (mut path, mut dirs, mut files) = (prefix.to_vec(), Vec::new(), Vec::new());
        while let Some(entry) = tolerate(entries.next().transpose(), self.root)?.flatten() {
            let (name, bytes) = (entry.file_name(), entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                FileType::Unknown => Meta::named(&*dir, OsStr::from_bytes(bytes))
                    .map_or(FileType::Unknown, |it| it.kind),
                kind => kind,
            };
            if !self.admits(bytes, kind) {
                continue;
            }
            match kind {
                FileType::Directory => dirs.push(CString::from(name)),
                FileType::RegularFile if V::READS_FILES => {
                    files.push(CString::from(name));
                    continue;
                }
                _ => {}
            }
            path.truncate(prefix.len());
            path.extend_from_slice(bytes);
            self.visit(visitor, &dir, name, &path, kind)?;
        }
        // The queue is a stack. Going roughly in order lets a limited search stop early.
        dirs.sort_unstable_by(|a, b| b.cmp(a));
        let (sharers, files) = (files.len().min(*THREADS), Arc::new((files, 0.into())));
        let shares = (0..sharers).map(|_| Work::Files(files.clone()));
        more.extend(
            dirs.into_iter()
                .map(Work::Enter)
                .chain(shares)
                .map(|work| Task {
                    dir: dir.clone(),
                    prefix: prefix.clone(),
                    work,
                }),
        );
        Ok(())
    }

    fn visit(
        &self,
        visitor: &mut impl Visitor,
        dir: &OwnedFd,
        name: &CStr,
        path: &[u8],
        kind: FileType,
    ) -> Result<()> {
        visitor.visit(&Found {
            dir,
            name,
            path,
            kind,
            abandoned: &self.abandoned,
        })
    }

    fn admits(&self, name: &[u8], kind: FileType) -> bool {
        let is_dot = matches!(name, b"." | b"..");
        if name[0] == b'.' && (self.filter.exclude_hidden || is_dot || is_temporary(name)) {
            return false;
        }
        match kind {
            FileType::Directory => !self
                .filter
                .exclude_dirs
                .iter()
                .any(|it| it.as_bytes() == name),
            _ => self.globs.is_empty() || self.globs.is_match(OsStr::from_bytes(name)),
        }
    }
}

fn enter(parent: &OwnedFd, name: &CStr) -> rustix::io::Result<Option<OwnedFd>> {
    let flags = LISTING | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let open = |resolve| openat2(parent, name, flags, 0.into(), resolve);
    match open(ResolveFlags::NO_XDEV) {
        Err(Errno::XDEV) => {
            Ok(Some(open(ResolveFlags::empty())?).filter(|it| !is_kernel_interface(it)))
        }
        opened => opened.map(Some),
    }
}

/// Files there can be endless, or lose what is read from them.
fn is_kernel_interface(dir: &OwnedFd) -> bool {
    fstatfs(dir).is_ok_and(|it| matches!(it.f_type, libc::PROC_SUPER_MAGIC | libc::SYSFS_MAGIC))
}

/// An entry that is unreadable, or has gone, is skipped. Any other failure would leave a hole in the
/// results that the caller could not know of.
pub(super) fn tolerate<T>(outcome: rustix::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match outcome {
        Err(
            Errno::ACCESS
            | Errno::PERM
            | Errno::NOENT
            | Errno::NOTDIR
            | Errno::LOOP
            | Errno::NOTCONN,
        ) => Ok(None),
        outcome => outcome.map(Some).at(path),
    }
}

//! Watching a directory, with inotify. Events are read only as fast as the client takes them, so the
//! kernel's queue is the only buffer, and its overflow is reported.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::link_to;
use futures_util::Stream;
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;

use super::scope::DIRECTORY;
use super::temporary::{is_replacement, is_temporary};
use super::{At, Error, Files, Reach, Result, Scope};

pub const OVERFLOW: &str = "event queue overflow: changes were lost, so list the directory again";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Create,
    Write,
    Remove,
    /// Of the old name. The new one gets `Create`.
    Rename,
    Chmod,
    /// Events were lost here. The watch goes on.
    Overflow,
}

#[derive(PartialEq, Eq)]
pub struct Change {
    pub operation: Operation,
    pub path: PathBuf,
}

pub struct Watcher {
    root: PathBuf,
    reach: Reach,
    recursive: bool,
    ignore: Vec<String>,
    inotify: AsyncFd<OwnedFd>,
    paths: HashMap<i32, PathBuf>,
    watches: BTreeMap<PathBuf, i32>,
    /// The watch on the root's parent, and the root's name there. The root itself tells of its
    /// removal only once no process stands in it.
    above: Option<(i32, Vec<u8>)>,
    /// The cookie of the rename by which a write is replacing a file.
    replacing: Option<u32>,
    changes: Vec<Change>,
}

impl Files {
    /// Paths that contain one of `ignore` are not reported.
    pub async fn watch(
        self: &Arc<Self>,
        reach: Reach,
        root: PathBuf,
        recursive: bool,
        ignore: Vec<String>,
    ) -> Result<Watcher> {
        let inotify = inotify::init(CreateFlags::CLOEXEC).map_err(|error| {
            Error::Unfit(format!(
                "too many watches: {error}; see fs.inotify.max_user_instances"
            ))
        })?;
        let mut watcher = Watcher {
            inotify: crate::sys::into_async(inotify).at(&root)?,
            root,
            reach,
            recursive,
            ignore,
            paths: HashMap::new(),
            watches: BTreeMap::new(),
            above: None,
            replacing: None,
            changes: Vec::new(),
        };
        let start = move |scope: &Scope| {
            watcher.add_root(scope)?;
            Ok(watcher)
        };
        self.inspect(reach, start).await
    }
}

impl Watcher {
    /// Ends when the directory is gone, and after an error.
    pub fn changes(self, files: Arc<Files>) -> impl Stream<Item = Result<Vec<Change>>> {
        async_stream::try_stream! {
            let mut watcher = self;
            while !watcher.paths.is_empty() {
                watcher.inotify.readable().await.at(&watcher.root)?.clear_ready();
                let mut has_more = true;
                while has_more {
                    let reach = watcher.reach;
                    let read = move |scope: &Scope| Ok((watcher.read(scope), watcher));
                    let outcome;
                    (outcome, watcher) = files.inspect(reach, read).await?;
                    if !watcher.changes.is_empty() {
                        yield std::mem::take(&mut watcher.changes);
                    }
                    has_more = outcome?;
                }
            }
        }
    }

    /// Returns whether the kernel may have more.
    fn read(&mut self, scope: &Scope) -> Result<bool> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = inotify::Reader::new(self.inotify.get_ref(), &mut buffer);
        let mut events = Vec::new();
        let has_more = loop {
            match reader.next() {
                Ok(event) => {
                    let name = event.file_name().map(|name| name.to_bytes().to_vec());
                    events.push((event.wd(), event.events(), event.cookie(), name));
                }
                Err(Errno::AGAIN) => break false,
                Err(error) => return Err(error).at(&self.root),
            }
            if events.len() >= 1024 && reader.is_buffer_empty() {
                break true;
            }
        };
        for (watch, flags, cookie, name) in events {
            match (self.paths.get(&watch), name) {
                _ if flags.contains(ReadFlags::QUEUE_OVERFLOW) => self.recover(scope)?,
                (Some(dir), Some(name)) => {
                    let path = dir.join(OsStr::from_bytes(&name));
                    self.on_entry(scope, path, &name, flags, cookie)?;
                }
                (Some(dir), None) => self.on_directory(dir.clone(), flags),
                (None, Some(name)) if self.is_root(watch, &name) => {
                    self.on_directory(self.root.clone(), ReadFlags::IGNORED)
                }
                (None, _) => {}
            }
        }
        Ok(has_more)
    }

    fn on_entry(
        &mut self,
        scope: &Scope,
        path: PathBuf,
        name: &[u8],
        flags: ReadFlags,
        cookie: u32,
    ) -> Result<()> {
        if flags.contains(ReadFlags::MOVED_FROM) && is_replacement(name) {
            self.replacing = Some(cookie);
        }
        let operation = match flags - ReadFlags::ISDIR {
            _ if is_temporary(name) => return Ok(()),
            ReadFlags::MOVED_TO if self.replacing == Some(cookie) => Operation::Write,
            ReadFlags::CREATE | ReadFlags::MOVED_TO => Operation::Create,
            ReadFlags::MOVED_FROM => Operation::Rename,
            ReadFlags::DELETE => Operation::Remove,
            // The kernel's name for a file that has none yet is `#` and its inode.
            _ if name.starts_with(b"#") && scope.stat_link(&path).is_err() => return Ok(()),
            flags if flags.contains(ReadFlags::MODIFY) => Operation::Write,
            _ => Operation::Chmod,
        };
        self.report(operation, &path);
        match operation {
            _ if !(self.recursive && flags.contains(ReadFlags::ISDIR)) => {}
            Operation::Create => self.add_tree(scope, path, true)?,
            Operation::Rename => self.forget_tree(&path),
            _ => {}
        }
        Ok(())
    }

    /// A parent reports on every directory but the root.
    fn on_directory(&mut self, dir: PathBuf, flags: ReadFlags) {
        let is_moved = flags.contains(ReadFlags::MOVE_SELF);
        if dir == self.root && (is_moved || flags.contains(ReadFlags::IGNORED)) {
            self.report(
                if is_moved {
                    Operation::Rename
                } else {
                    Operation::Remove
                },
                &dir,
            );
            self.forget_tree(&dir);
        } else if flags.contains(ReadFlags::IGNORED) {
            self.forget_tree(&dir);
        }
    }

    /// Directories may have come and gone unseen.
    fn recover(&mut self, scope: &Scope) -> Result<()> {
        let path = self.root.clone();
        let operation = Operation::Overflow;
        self.changes.push(Change { operation, path });
        let stale = std::mem::take(&mut self.paths);
        self.watches.clear();
        self.add_root(scope)?;
        for watch in stale.keys().filter(|watch| !self.paths.contains_key(watch)) {
            inotify::remove_watch(&self.inotify, *watch).ok();
        }
        Ok(())
    }

    fn is_root(&self, watch: i32, name: &[u8]) -> bool {
        let above = self.above.as_ref().filter(|_| !self.paths.is_empty());
        above.is_some_and(|above| above.0 == watch && above.1 == name)
    }

    fn is_ignored(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        (self.ignore.iter()).any(|part| memchr::memmem::find(path, part.as_bytes()).is_some())
    }

    fn report(&mut self, operation: Operation, path: &Path) {
        let path = path.into();
        let change = Change { operation, path };
        if !self.is_ignored(&change.path) && self.changes.last() != Some(&change) {
            self.changes.push(change);
        }
    }

    fn add_root(&mut self, scope: &Scope) -> Result<()> {
        self.add_tree(scope, self.root.clone(), false)?;
        self.above = self.watch_above(&scope.open(&self.root, DIRECTORY)?);
        Ok(())
    }

    /// None for `/`, or if the user may not read the parent.
    fn watch_above(&self, root: &OwnedFd) -> Option<(i32, Vec<u8>)> {
        let (link, flags) = (link_to(root), WatchFlags::DELETE | WatchFlags::MASK_ADD);
        let name = link.read_link().ok()?.file_name()?.as_bytes().into();
        let watch = inotify::add_watch(&self.inotify, link.join(".."), flags).ok()?;
        Some((watch, name))
    }

    /// `announce` reports what a new directory already held when its watch began.
    fn add_tree(&mut self, scope: &Scope, top: PathBuf, announce: bool) -> Result<()> {
        let mut pending = vec![top];
        while let Some(dir) = pending.pop() {
            let is_root = dir == self.root;
            if !is_root && self.is_ignored(&dir) {
                continue;
            }
            let entries = self
                .add(scope, &dir, is_root)
                .and_then(|()| match self.recursive {
                    true => scope.list(&dir),
                    false => Ok(Vec::new()),
                });
            let entries = match entries {
                Err(error) if !is_root && is_out_of_reach(&error) => continue,
                entries => entries?,
            };
            for entry in entries {
                let path = dir.join(entry.name);
                if announce {
                    self.report(Operation::Create, &path);
                }
                pending.extend(entry.meta.is_dir().then_some(path));
            }
        }
        Ok(())
    }

    fn add(&mut self, scope: &Scope, dir: &Path, follow: bool) -> Result<()> {
        let nofollow = if follow {
            OFlags::empty()
        } else {
            OFlags::NOFOLLOW
        };
        let opened = scope.open(dir, DIRECTORY | nofollow)?;
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF
            | WatchFlags::EXCL_UNLINK;
        let watch = match inotify::add_watch(&self.inotify, link_to(&opened), flags) {
            Err(Errno::NOSPC) => Err(Error::Unfit(format!(
                "cannot watch {}: too many directories; see fs.inotify.max_user_watches",
                dir.display()
            ))),
            watch => watch.at(dir),
        }?;
        // A client that lags may find a directory moved, or replaced, before it hears of that.
        if let Some(old_path) = self.paths.insert(watch, dir.into()) {
            self.watches.remove(&old_path);
        }
        if let Some(old_watch) = self.watches.insert(dir.into(), watch) {
            self.paths.remove(&old_watch);
        }
        Ok(())
    }

    fn forget_tree(&mut self, top: &Path) {
        while let Some((path, watch)) = self.watches.range(top.to_path_buf()..).next()
            && path.starts_with(top)
        {
            inotify::remove_watch(&self.inotify, *watch).ok();
            self.paths.remove(watch);
            self.watches.remove(&path.clone());
        }
    }
}

/// Gone, forbidden, or a mount that has lost its server. The rest of a tree can still be watched.
fn is_out_of_reach(error: &Error) -> bool {
    use Errno as E;
    let others = [E::ACCESS, E::NOTCONN, E::CONNABORTED, E::STALE, E::IO];
    error.is_missing() || error.errno().is_some_and(|it| others.contains(&it))
}

//! Waiting for locks, and releasing them when their files are closed.
//!
//! A waiter has a thread of its own, so that the threads which serve requests stay free for the
//! holder. It polls: the holder may be on another host.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use fuser::{FileHandle, LockType, ReplyEmpty, ReplyLock};
use parking_lot::Mutex;

use super::Adapter;
use super::convert::{attempt, done, errno};
use super::files::OpenFile;
use crate::escort;
use crate::store::{Errno, Lock, LockMode, Node, Result, Store};

const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// `close` returns before the kernel reports it, so a `flock` that looks held may be on its way out.
const RELEASE_LAG: Duration = Duration::from_millis(30);
const MOST_WAITERS: usize = 1024;

#[derive(Default)]
pub struct Locks {
    /// For each waiting request, whether a signal has interrupted it.
    waiting: Mutex<HashMap<u64, bool>>,
    /// Who may hold locks on each node.
    holders: Mutex<HashMap<Node, Vec<Holder>>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Holder {
    owner: u64,
    whole_file: bool,
    handle: FileHandle,
}

impl Locks {
    pub fn interrupt(&self, request: u64) -> bool {
        self.waiting
            .lock()
            .get_mut(&request)
            .map(|interrupted| *interrupted = true)
            .is_some()
    }

    fn record(&self, node: Node, handle: FileHandle, lock: &Lock) {
        let holder = Holder {
            owner: lock.owner,
            whole_file: lock.whole_file,
            handle,
        };
        let mut holders = self.holders.lock();
        let holders = holders.entry(node).or_default();
        if !holders.contains(&holder) {
            holders.push(holder);
        }
    }
}

pub fn describe(owner: u64, kind: LockType, range: Option<(u64, u64)>) -> Lock {
    let mode = match kind {
        LockType::Read => LockMode::Shared,
        LockType::Write => LockMode::Exclusive,
        LockType::Unlock => LockMode::Unlocked,
    };
    let (start, end) = range.unwrap_or((0, Lock::END));
    Lock {
        whole_file: range.is_none(),
        owner,
        mode,
        start,
        end,
    }
}

impl<S: Store> Adapter<S> {
    pub(super) fn set_lock(
        &self,
        request: u64,
        handle: FileHandle,
        lock: Lock,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let open = attempt!(reply, self.files.get(handle));
        if lock.mode == LockMode::Unlocked {
            return done(reply, self.store.lock(&open.file, &lock));
        }
        self.locks.record(open.node, handle, &lock);
        let mut outcome = self.store.lock(&open.file, &lock);
        // A holder expects to see what the one before it wrote. The mtime of a local file is too
        // coarse to show that.
        let drop_pages = open.cached && self.store.backing(&open.file).is_some();
        let refused = outcome == Err(Errno::AGAIN);
        if !(refused && (wait || lock.whole_file) || outcome.is_ok() && drop_pages) {
            self.kernel.expire_attr(open.node);
            return done(reply, outcome);
        }
        if refused && self.locks.waiting.lock().len() >= MOST_WAITERS {
            return done(reply, Err(Errno::NOLCK));
        }

        self.locks.waiting.lock().insert(request, false);
        let (store, locks, kernel) = (self.store.clone(), Arc::clone(&self.locks), self.kernel());
        escort::spawn(move || {
            let started = Instant::now();
            while outcome == Err(Errno::AGAIN) && (wait || started.elapsed() < RELEASE_LAG) {
                thread::sleep(
                    (started.elapsed() / 2).clamp(Duration::from_millis(1), LONGEST_PAUSE),
                );
                let interrupted = locks.waiting.lock()[&request];
                outcome = if interrupted {
                    Err(Errno::INTR)
                } else {
                    store.lock(&open.file, &lock)
                };
            }
            locks.waiting.lock().remove(&request);
            match outcome {
                Ok(()) if drop_pages => kernel.drop_pages(open.node),
                _ => kernel.expire_attr(open.node),
            }
            done(reply, outcome);
        });
    }

    /// The holder may be on another host, so no process is named.
    pub(super) fn test_lock(&self, handle: FileHandle, lock: Lock, reply: ReplyLock) {
        match self
            .files
            .get(handle)
            .and_then(|open| self.store.conflicting_lock(&open.file, &lock))
        {
            Ok(Some(held)) if held.mode == LockMode::Shared => {
                reply.locked(held.start, held.end, LockType::Read, 0)
            }
            Ok(Some(held)) => reply.locked(held.start, held.end, LockType::Write, 0),
            Ok(None) => reply.locked(lock.start, lock.end, LockType::Unlock, 0),
            Err(error) => reply.error(errno(error)),
        }
    }

    /// Closing any descriptor releases the process's `fcntl` locks on that file.
    pub(super) fn unlock_process(&self, open: &OpenFile<S>, owner: u64) -> Result<()> {
        self.unlock(open, |holder| holder.owner == owner && !holder.whole_file)
    }

    /// What is left at the last close belonged to the open file itself.
    pub(super) fn unlock_handle(&self, open: &OpenFile<S>, handle: FileHandle) -> Result<()> {
        self.unlock(open, |holder| holder.handle == handle)
    }

    fn unlock(&self, open: &OpenFile<S>, leaves: impl Fn(&Holder) -> bool) -> Result<()> {
        let mut all = self.locks.holders.lock();
        let Some(holders) = all.get_mut(&open.node) else {
            return Ok(());
        };
        let leaving: Vec<_> = holders.extract_if(.., |holder| leaves(holder)).collect();
        if holders.is_empty() {
            all.remove(&open.node);
        }
        drop(all);
        let mut outcome = Ok(());
        for holder in leaving {
            let range = (!holder.whole_file).then_some((0, Lock::END));
            outcome = outcome.and(
                self.store
                    .lock(&open.file, &describe(holder.owner, LockType::Unlock, range)),
            );
        }
        outcome
    }
}

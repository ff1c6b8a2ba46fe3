//! Threads for calls that run beside one another, or beside the request that caused them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

pub struct Workers {
    threads: usize,
    backlog: usize,
    queue: OnceLock<SyncSender<Job>>,
}

impl Workers {
    /// The threads start with the first job.
    pub fn new(threads: usize, backlog: usize) -> Self {
        Self {
            threads,
            backlog,
            queue: OnceLock::new(),
        }
    }

    fn queue(&self) -> &SyncSender<Job> {
        self.queue.get_or_init(|| {
            let (queue, jobs) = sync_channel::<Job>(self.backlog);
            let jobs = Arc::new(Mutex::new(jobs));
            for jobs in std::iter::repeat_n(jobs, self.threads) {
                let next = move || jobs.lock().recv().ok();
                thread::spawn(move || std::iter::from_fn(next).for_each(|job| job()));
            }
            queue
        })
    }

    /// Waits for room, which is what bounds the memory that jobs hold.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.queue().send(Box::new(job));
    }

    /// Drops the job if there is no room.
    pub fn offer(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.queue().try_send(Box::new(job));
    }
}

/// For work that waits on the network and has a deadline: one call after the other, a large number
/// would miss it. A few are done on the caller's thread alone.
pub fn for_each<T: Sync>(items: &[T], work: impl Fn(&T) + Sync) {
    const ITEMS_PER_THREAD: usize = 16;
    const MOST_THREADS: usize = 32;
    let next = AtomicUsize::new(0);
    let work = || std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed))).for_each(&work);
    thread::scope(|scope| {
        for _ in 1..MOST_THREADS.min(items.len() / ITEMS_PER_THREAD) {
            scope.spawn(work);
        }
        work();
    });
}

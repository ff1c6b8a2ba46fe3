//! The threads that work on a tree.

use std::sync::mpsc::sync_channel;

use rustix::fs::Mode;

use crate::error::Context;
use crate::{Result, sys};

/// Each thread holds a block or two, so the cap keeps memory small on large hosts.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(8)
}

/// Runs `work` on a rayon pool whose threads each have a private working directory and no umask.
/// The xattr calls have no directory-relative form before Linux 6.13, and `fchdir` stands in.
pub(crate) fn run<T: Send>(threads: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    let pool = pool
        .map_err(std::io::Error::other)
        .doing("start", "worker threads")?;
    let unshared = pool.broadcast(|_| {
        sys::unshare_working_directory()?;
        rustix::process::umask(Mode::empty());
        std::io::Result::Ok(())
    });
    unshared
        .into_iter()
        .try_for_each(|result| result.doing("start", "worker threads"))?;
    pool.install(work)
}

/// Makes the items of `range` on all cores, a few ahead of the caller, and yields them in order.
pub(crate) fn in_order<T: Send + 'static>(
    range: std::ops::Range<usize>,
    make: impl Fn(usize) -> Result<T> + Clone + Send + 'static,
) -> impl Iterator<Item = Result<T>> + Send {
    // Some take several times as long as others, and a thread that is far enough ahead has to wait.
    const AHEAD: usize = 8;
    let threads = cores().min(range.len());
    let lanes: Vec<_> = (0..threads)
        .map(|lane| {
            let (sender, receiver) = sync_channel(AHEAD.div_ceil(threads));
            let (numbers, make) = (range.clone().skip(lane).step_by(threads), make.clone());
            std::thread::spawn(move || {
                numbers
                    .map(make)
                    .try_for_each(|item| sender.send(item).ok())
            });
            receiver
        })
        .collect();
    (0..range.len()).map(move |turn| {
        lanes[turn % threads]
            .recv()
            .map_err(std::io::Error::other)
            .doing("hear from", "a worker")?
    })
}

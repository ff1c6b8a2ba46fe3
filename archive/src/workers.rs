//! The threads that work on a tree.

use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex};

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
    let (queue, promised) = sync_channel(AHEAD + threads);
    let numbers = Arc::new(Mutex::new(range));
    for _ in 0..threads {
        let (numbers, queue, make) = (Arc::clone(&numbers), queue.clone(), make.clone());
        let promise = move || {
            let (mut numbers, (sender, item)) =
                (numbers.lock().expect("no panic"), sync_channel(1));
            // Queued under the lock, and so in order.
            (numbers.next()).and_then(|number| queue.send(item).ok().map(|()| (number, sender)))
        };
        std::thread::spawn(move || {
            std::iter::from_fn(promise).try_for_each(|(number, to)| to.send(make(number)).ok())
        });
    }
    promised.into_iter().map(|item| {
        item.recv()
            .map_err(std::io::Error::other)
            .doing("hear from", "a worker")?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_come_in_order_however_long_each_takes() {
        let make = |number: usize| {
            std::thread::sleep(std::time::Duration::from_micros(
                number as u64 * 7 % 5 * 100,
            ));
            Ok(number)
        };
        let made: Result<Vec<_>> = in_order(3..200, make).collect();
        assert_eq!(made.unwrap(), Vec::from_iter(3..200));
    }

    #[test]
    fn an_item_whose_thread_dies_is_an_error_and_no_gap() {
        let make = |number| Ok([0, 1][number]);
        let made: Vec<_> = in_order(0..3, make).map(Result::ok).collect();
        assert_eq!(made, [Some(0), Some(1), None]);
    }
}

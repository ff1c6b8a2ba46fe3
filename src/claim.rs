//! Takes what only one process may hold: a folder's lock, or a port.
//!
//! A predecessor that was killed holds on to these while it is torn down, and so does a child that
//! it was just starting. So a claim waits a moment before it gives up.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(5);

pub fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(error) if is_taken(&error) && Instant::now() < deadline => {
                std::thread::sleep(PAUSE)
            }
            outcome => return outcome,
        }
    }
}

/// The lock lasts while the file is open. None if another process keeps it.
pub fn folder(path: &Path) -> io::Result<Option<File>> {
    let lock = File::open(path)?;
    match patiently(|| Ok(lock.try_lock()?)) {
        Err(error) if is_taken(&error) => Ok(None),
        outcome => outcome.map(|()| Some(lock)),
    }
}

fn is_taken(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::AddrInUse)
}

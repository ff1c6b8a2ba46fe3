//! Locks on paths, so that work on one waits only for work on the same, or above or below it.

use std::path::PathBuf;
use std::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct Turns {
    taken: Mutex<Vec<PathBuf>>,
    ended: Condvar,
}

pub struct Turn<'a> {
    turns: &'a Turns,
    pub path: PathBuf,
}

impl Turns {
    /// `path` is absolute, and free of symlinks.
    pub fn take(&self, path: PathBuf) -> Turn<'_> {
        let overlaps = |other: &PathBuf| other.starts_with(&path) || path.starts_with(other);
        let is_busy = |taken: &mut Vec<PathBuf>| taken.iter().any(overlaps);
        let taken = self.ended.wait_while(self.taken.lock().unwrap(), is_busy);
        taken.unwrap().push(path.clone());
        Turn { turns: self, path }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        (self.turns.taken.lock().unwrap()).retain(|it| *it != self.path);
        self.turns.ended.notify_all();
    }
}

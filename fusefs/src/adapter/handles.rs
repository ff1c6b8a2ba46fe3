//! The numbers by which the kernel refers to open files and directories.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use fuser::FileHandle;
use parking_lot::Mutex;

use crate::store::{Errno, Result};

pub struct Handles<T> {
    next: AtomicU64,
    open: Mutex<HashMap<u64, Arc<T>>>,
}

impl<T> Handles<T> {
    pub fn new() -> Self {
        Self {
            next: AtomicU64::new(1),
            open: Mutex::default(),
        }
    }

    pub fn insert(&self, value: T) -> FileHandle {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.open.lock().insert(number, Arc::new(value));
        FileHandle(number)
    }

    pub fn get(&self, handle: FileHandle) -> Result<Arc<T>> {
        self.open.lock().get(&handle.0).cloned().ok_or(Errno::BADF)
    }

    pub fn remove(&self, handle: FileHandle) -> Option<Arc<T>> {
        self.open.lock().remove(&handle.0)
    }
}

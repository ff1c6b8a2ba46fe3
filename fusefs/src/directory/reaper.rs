//! Frees removed files beside the caller.
//!
//! On a disk, freeing a file takes longer than unlinking it, and happens when its last descriptor
//! is closed. So a removal holds one, and leaves the closing to a thread.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

/// Waking the thread for each file would cost as much as it saves.
const GATHER: Duration = Duration::from_micros(500);
const MOST_WAITING: usize = 128;

pub struct Reaper {
    files: Arc<Files>,
    bell: SyncSender<()>,
}

#[derive(Default)]
struct Files {
    waiting: Mutex<Vec<OwnedFd>>,
    closing: Mutex<()>,
}

impl Files {
    fn close(&self) {
        let _closing = self.closing.lock();
        let taken = std::mem::take(&mut *self.waiting.lock());
        drop(taken);
    }
}

impl Reaper {
    pub fn start() -> Self {
        let (files, (bell, rung)) = (Arc::<Files>::default(), sync_channel(1));
        let theirs = files.clone();
        thread::spawn(move || {
            for () in rung {
                thread::sleep(GATHER);
                theirs.close();
            }
        });
        Self { files, bell }
    }

    pub fn take(&self, last: OwnedFd) {
        let mut waiting = self.files.waiting.lock();
        if waiting.len() < MOST_WAITING {
            waiting.push(last);
        }
        if waiting.len() == 1 {
            self.bell.try_send(()).ok();
        }
    }

    /// Returns once the space of all that was removed is free.
    pub fn settle(&self) {
        self.files.close();
    }
}

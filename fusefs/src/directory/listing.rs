//! A directory that is being read.
//!
//! Each request names the offset to go on from, which often lies within the previous reply. Before
//! Linux 6.6 a tmpfs counts entries to seek, and so skips as many as were removed meanwhile. So the
//! names that were read ahead are kept, and only a program's own seek becomes one.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, RawDir, SeekFrom};

use crate::store::{Node, Result};

pub struct Listing {
    pub node: Node,
    pub fd: OwnedFd,
    /// The offset of the first of `ahead`.
    start: u64,
    /// Names, each with the offset after it. The descriptor stands after the last.
    pub ahead: VecDeque<(OsString, u64)>,
    /// The descriptor stands at the end.
    has_ended: bool,
}

impl Listing {
    pub fn new(node: Node, fd: OwnedFd) -> Self {
        Self {
            node,
            fd,
            start: 0,
            ahead: VecDeque::new(),
            has_ended: false,
        }
    }

    /// Going back to the beginning reads the directory afresh.
    pub fn go_to(&mut self, offset: u64) -> Result<()> {
        let is_unread = self.ahead.is_empty() && !self.has_ended;
        if offset == self.start && (offset != 0 || is_unread) {
            return Ok(());
        }
        match self.ahead.iter().position(|(_, next)| *next == offset) {
            Some(last_seen) => drop(self.ahead.drain(..=last_seen)),
            None => {
                fs::seek(&self.fd, SeekFrom::Start(offset))?;
                self.ahead.clear();
                self.has_ended = false;
            }
        }
        self.start = offset;
        Ok(())
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended && self.ahead.is_empty()
    }

    /// Adds to `ahead`. False at the end of the directory.
    pub fn read_more(&mut self) -> Result<bool> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut entries = RawDir::new(&self.fd, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                (self.ahead).push_back((name.into(), entry.next_entry_cookie()));
            }
            if entries.is_buffer_empty() {
                return Ok(true);
            }
        }
        self.has_ended = true;
        Ok(false)
    }
}

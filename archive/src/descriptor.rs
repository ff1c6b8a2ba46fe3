//! Paths to open descriptors.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

/// A path to exactly this inode, for the calls that take no `O_PATH` descriptor.
pub fn link_to(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

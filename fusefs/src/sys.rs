//! The system calls that no library offers safely.
#![allow(unsafe_code)]

use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::libc::{self, c_int};
use rustix::thread::Pid;
use tokio::io::ReadBuf;

/// The scheduling policy of the calling thread.
pub fn policy() -> c_int {
    // SAFETY: it touches no memory.
    unsafe { libc::sched_getscheduler(0) }
}

/// For the policies that have no priorities. The thread keeps its nice value.
pub fn set_policy(thread: Pid, policy: c_int) -> nix::Result<()> {
    let none = libc::sched_param { sched_priority: 0 };
    // SAFETY: it reads one `sched_param`, which outlives the call.
    Errno::result(unsafe { libc::sched_setscheduler(thread.as_raw_pid(), policy, &none) }).map(drop)
}

/// Keeps a thread's disk priority from following its policy.
pub fn fix_disk_priority(thread: Pid) -> nix::Result<()> {
    const OF_THREAD: c_int = 1;
    const CLASS_SHIFT: u32 = 13;
    const USUAL: libc::c_long = 2 << CLASS_SHIFT | 4;
    let thread = thread.as_raw_pid();
    // SAFETY: it touches no memory.
    let now = Errno::result(unsafe { libc::syscall(libc::SYS_ioprio_get, OF_THREAD, thread) })?;
    let fixed = if now >> CLASS_SHIFT == 0 { USUAL } else { now };
    // SAFETY: it touches no memory.
    Errno::result(unsafe { libc::syscall(libc::SYS_ioprio_set, OF_THREAD, thread, fixed) })
        .map(drop)
}

/// Reads into the unfilled part without clearing it first.
pub fn read_into(fd: impl AsFd, buffer: &mut ReadBuf) -> std::io::Result<()> {
    // SAFETY: the call writes only initialized bytes.
    let room = unsafe { buffer.unfilled_mut() };
    let length = rustix::io::read(fd, room)?.0.len();
    // SAFETY: it has initialized that many.
    unsafe { buffer.assume_init(length) };
    buffer.advance(length);
    Ok(())
}

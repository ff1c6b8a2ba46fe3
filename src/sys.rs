//! Every `unsafe` block of the binary.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_char, c_int};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use tokio::io::unix::AsyncFd;

/// Keeps the static C library from loading the name-service modules that the image's
/// `nsswitch.conf` lists: they were built for another C library, and can crash this one.
pub fn use_builtin_resolver() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both arguments are NUL-terminated strings that live for ever.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

/// Makes the child a session leader, with its standard input as its controlling terminal.
pub fn start_on_terminal(command: &mut Command) {
    let take_terminal = || -> io::Result<()> {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
    };
    // SAFETY: the closure makes system calls only; it neither allocates nor locks.
    unsafe { command.pre_exec(take_terminal) };
}

/// Makes the child `user` for good.
pub fn start_as(command: &mut Command, user: &crate::user::User) {
    let (uid, gid, groups) = user.ids();
    let drop_privileges = move || -> io::Result<()> {
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        Ok(rustix::thread::set_thread_res_uid(uid, uid, uid)?)
    };
    // SAFETY: the closure makes system calls only; it neither allocates nor locks.
    unsafe { command.pre_exec(drop_privileges) };
}

/// Makes this process survive every signal that can be caught, but for those of its own faults.
/// Unlike ignoring or blocking them, this does not pass on to its children.
pub fn catch_signals() -> nix::Result<()> {
    use nix::sys::signal::Signal::{SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGSTOP};
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
    extern "C" fn do_nothing(_: c_int) {}
    let handler = SigHandler::Handler(do_nothing);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in Signal::iterator() {
        if ![SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGILL, SIGFPE].contains(&signal) {
            // SAFETY: the handler does nothing.
            unsafe { sigaction(signal, &action) }?;
        }
    }
    Ok(())
}

/// Has the kernel kill the child when the thread that starts it ends.
pub fn end_with_this_thread(command: &mut Command) {
    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
    let parent = getpid();
    let bind = move || -> io::Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        match getppid() == Some(parent) {
            true => Ok(()),
            false => Err(rustix::io::Errno::SRCH.into()),
        }
    };
    // SAFETY: the closure makes system calls only; it neither allocates nor locks.
    unsafe { command.pre_exec(bind) };
}

pub fn is_ignored(signal: nix::sys::signal::Signal) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills `action`, which is valid as zeros too.
    unsafe {
        libc::sigaction(signal as c_int, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Fits the allocator to a daemon. Call it before any thread starts.
pub fn tune_allocator() {
    let cores = std::thread::available_parallelism().map_or(1, |it| it.get());
    for (setting, value) in [
        // It would make eight arenas for each core, and each keeps some of what is freed.
        (libc::M_ARENA_MAX, cores as c_int),
        // An upload's buffers would go back to the kernel, and be faulted in again, all the time.
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
    ] {
        // SAFETY: no other thread is allocating, and the values are within their ranges.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Makes `descriptor` non-blocking, and lets tasks wait for it.
pub fn into_async(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    // SAFETY: the result owns the descriptor, and nothing here replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// Only for start-up, while the process has one thread.
pub fn set_variable(name: &OsStr, value: &OsStr) {
    // SAFETY: there is no other thread that could read the environment meanwhile.
    unsafe { std::env::set_var(name, value) };
}

/// Takes a descriptor that the previous program of this process left open.
pub fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: these calls touch no memory, and fail for a number that is not open.
    let is_left_open = number > 2
        && unsafe {
            libc::fcntl(number, libc::F_GETFD) == 0
                && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0
        };
    if !is_left_open {
        return Err(io::Error::other(format!(
            "descriptor {number} was not passed on"
        )));
    }
    // SAFETY: it has no owner, since all that this program opens or takes is marked close-on-exec.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

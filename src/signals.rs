//! Signals as events to be read, with their sender known.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{
    self, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTTOU, SIGUSR1, SIGUSR2, SIGWINCH,
};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};

pub struct Signals(SignalFd);

pub struct Received {
    pub signal: Signal,
    /// The terminal signals a whole process group, so nobody needs to pass this one on.
    pub from_terminal: bool,
}

impl Received {
    pub fn asks_to_end(&self) -> bool {
        matches!(self.signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM)
    }
}

/// Leaves out a hang-up under `nohup`. Once blocked, it would arrive although it is ignored.
pub fn heeded(signals: impl IntoIterator<Item = Signal>) -> SigSet {
    let is_heeded = |&signal: &Signal| signal != SIGHUP || !crate::sys::is_ignored(signal);
    signals.into_iter().filter(is_heeded).collect()
}

impl Signals {
    /// Call before any thread starts, since each inherits the mask.
    pub fn catch() -> nix::Result<Self> {
        let caught = heeded([
            SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
        ]);
        // With SIGTTOU blocked, a process in the background may take the terminal.
        (caught | SIGTTOU).thread_block()?;
        SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK).map(Self)
    }

    pub fn next(&self, limit: Option<Duration>) -> std::io::Result<Option<Received>> {
        self.next_unless(self.0.as_fd(), limit)
    }

    /// Also returns, with none, once `wake` can be read.
    pub fn next_unless(
        &self,
        wake: BorrowedFd,
        limit: Option<Duration>,
    ) -> std::io::Result<Option<Received>> {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let mut sources =
            [self.0.as_fd(), wake].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut sources, limit.as_ref()))?;
        let Some(info) = self.0.read_signal()? else {
            return Ok(None);
        };
        Ok(Some(Received {
            signal: Signal::try_from(info.ssi_signo as i32)?,
            from_terminal: info.ssi_code == libc::SI_KERNEL,
        }))
    }
}

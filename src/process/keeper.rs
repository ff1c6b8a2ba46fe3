//! A keeper: the small process that stands between the daemon and one command at a time.
//!
//! It is the command's parent and the subreaper of all its descendants, so none can escape it. It
//! drains their output into the log and records how the command ended. None of that needs the
//! daemon, which may crash or be replaced, and then finds the keeper again by its socket. When the
//! last descendant is gone the keeper takes the next command, so a start seldom pays for it.

mod job;

use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::getpid;

use super::record::{Order, Report, to_line};
use job::Job;

/// The first argument that makes the binary a keeper.
pub const COMMAND: &str = "keep";

struct Keeper {
    dir: PathBuf,
    listener: UnixListener,
    signals: SignalFd,
    daemon: Option<UnixStream>,
    /// What has arrived of the next order.
    inbox: (Vec<u8>, Vec<OwnedFd>),
    job: Option<Job>,
    /// Whether the job was told to outlast the daemon.
    outlasts: bool,
    buffer: Vec<u8>,
}

pub fn socket_name(pid: i32) -> String {
    format!("{pid}.sock")
}

/// Runs until there is neither a daemon nor a command. Standard input is the link to the daemon.
pub fn main(dir: &Path, open_files: Option<u64>) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(getpid()))?;
    rustix::thread::set_name(c"keeper")?;
    // The daemon raised its own limit, which would break commands that use select().
    crate::open_files::set(open_files)?;
    // A stray `pkill` must not take the keeper from under its command, so every signal only wakes it.
    SigSet::all().thread_block()?;
    // For the moment of a start, when they are unblocked for the command to inherit.
    crate::sys::catch_signals()?;
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = SignalFd::with_flags(&SigSet::all(), flags)?;

    // A socket's address is too short for some directories, so it is bound by a relative name.
    let name = socket_name(getpid().as_raw_pid());
    std::env::set_current_dir(dir)?;
    std::fs::remove_file(&name).ok();
    let listener = UnixListener::bind(&name)?;
    std::env::set_current_dir("/")?;

    let link = io::stdin().as_fd().try_clone_to_owned()?;
    // Leaves `link` the only copy, so that dropping it hangs up.
    rustix::stdio::dup2_stdin(io::stdout())?;
    // If the daemon died before the socket was there, its successor may have missed it. A command
    // that it had ordered would then run unseen.
    let mut hangup = [PollFd::new(&link, PollFlags::RDHUP)];
    let is_orphan = poll(&mut hangup, Some(&Timespec::default()))? > 0;
    let mut keeper = Keeper {
        dir: dir.into(),
        listener,
        signals,
        daemon: (!is_orphan).then(|| link.into()),
        inbox: Default::default(),
        job: None,
        outlasts: false,
        buffer: vec![0; 64 << 10],
    };
    while keeper.daemon.is_some() || keeper.job.is_some() {
        keeper.turn()?;
    }
    std::fs::remove_file(dir.join(name))
}

impl Keeper {
    fn turn(&mut self) -> io::Result<()> {
        let [newcomer, signalled, ordered, stdout, stderr] = self.wait()?;
        if signalled {
            self.signals.read_signal()?;
        }
        if ordered {
            self.receive();
        }
        if let Some(job) = &mut self.job {
            job.advance([stdout, stderr], &mut self.buffer);
        }
        self.publish();
        if newcomer && let Ok((daemon, _)) = self.listener.accept() {
            self.lose_daemon();
            if let Some(job) = &self.job {
                let greeting = Report::Keeping(Box::new(job.record().clone()));
                self.daemon = Some(daemon);
                self.report(&greeting);
            }
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<[bool; 5]> {
        let [stdout, stderr] = self.job.as_ref().map_or([None; 2], Job::outputs);
        let sources = [
            Some(self.listener.as_fd()),
            Some(self.signals.as_fd()),
            self.daemon.as_ref().map(AsFd::as_fd),
            stdout,
            stderr,
        ];
        let present = sources.iter().flatten();
        let mut polled: Vec<_> = present.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let timeout = (self.job.as_ref().and_then(Job::next_deadline))
            .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
        let mut ready = polled.iter().map(|fd| !fd.revents().is_empty());
        Ok(sources.map(|source| source.is_some() && ready.next() == Some(true)))
    }

    fn receive(&mut self) {
        let Some(daemon) = &self.daemon else { return };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(&mut self.buffer)];
        let size = match recvmsg(daemon, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) if received.bytes > 0 => received.bytes,
            _ => return self.lose_daemon(),
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.inbox.1.extend(descriptors);
            }
        }
        self.inbox.0.extend_from_slice(&self.buffer[..size]);
        while let Some(end) = memchr::memchr(b'\n', &self.inbox.0) {
            let order = serde_json::from_slice(&self.inbox.0[..end]);
            self.inbox.0.drain(..=end);
            // An order that only a later release knows is ignored.
            if let Ok(order) = order {
                self.obey(order);
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match (order, &mut self.job) {
            (Order::Run(launch), None) => {
                match Job::start(*launch, std::mem::take(&mut self.inbox.1), &self.dir) {
                    Ok(job) => (self.job, self.outlasts) = (Some(job), false),
                    Err(refusal) => self.report(&Report::Refused(refusal)),
                }
            }
            (Order::Signal(signal), Some(job)) => job.signal(signal),
            (Order::Stop, Some(job)) => job.stop(),
            (Order::Kill, Some(job)) => job.kill(),
            (Order::GroupOnly, Some(job)) => job.is_group_only = true,
            (Order::Outlast, Some(_)) => self.outlasts = true,
            // It crossed the report that its process had ended.
            _ => {}
        }
    }

    /// Tells the daemon first, since a client may be waiting, and then saves.
    fn publish(&mut self) {
        let Some(state) = self.job.as_mut().and_then(Job::take_news) else {
            return;
        };
        self.report(&Report::Changed(state));
        if let Some(job) = &mut self.job {
            job.save();
        }
        self.job.take_if(|_| state.released);
    }

    fn report(&mut self, report: &Report) {
        let Some(daemon) = &mut self.daemon else {
            return;
        };
        if (to_line(report).and_then(|line| daemon.write_all(&line))).is_err() {
            self.lose_daemon();
        }
    }

    fn lose_daemon(&mut self) {
        self.daemon = None;
        self.inbox = Default::default();
        // Nobody can reach the streams of an attached process any more.
        if let Some(job) = &mut self.job
            && !job.record().streams.is_logged()
            && !self.outlasts
            && job.record().state.is_running()
        {
            job.kill();
        }
    }
}

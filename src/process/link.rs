//! The daemon's end of its connections to keepers.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, send, sendmsg};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::io::{AsyncBufReadExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use super::environment::Environment;
use super::keeper;
use super::record::{Order, Report, to_line};
use crate::variables::{self, Reloaded};

pub struct Link {
    reports: BufReader<OwnedReadHalf>,
    pub orders: Arc<Orders>,
    /// The reload that the keeper was started with. `None` for an earlier daemon's keeper.
    reloaded: Option<Reloaded>,
}

pub struct Orders {
    socket: OwnedWriteHalf,
    pub keeper_pid: i32,
}

impl Link {
    /// Starts a keeper. Its commands inherit its environment.
    pub fn spawn(dir: &Path, environment: &Environment) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let ours = UnixStream::from_std(ours)?;
        let reloaded = variables::reloaded();
        let keeper = Command::new("/proc/self/exe")
            .arg0("sandkeep")
            .arg(keeper::COMMAND)
            .arg(dir)
            .args(environment.open_files.map(|limit| limit.to_string()))
            .env_clear()
            .envs(environment.variables(&reloaded))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self {
            reloaded: Some(reloaded),
            ..Self::new(ours, keeper.id() as i32)
        })
    }

    /// Whether the keeper's variables are those that a new one would get.
    pub fn is_current(&self) -> bool {
        self.reloaded
            .as_ref()
            .is_some_and(|it| Arc::ptr_eq(it, &variables::reloaded()))
    }

    /// Connects to the keeper whose socket in `dir` is called `name`.
    pub async fn connect(dir: &std::fs::File, name: &str) -> io::Result<Self> {
        let socket = UnixStream::connect(archive::link_to(dir).join(name)).await?;
        let pid = socket.peer_cred()?.pid().filter(|pid| *pid > 0);
        let pid = pid.ok_or_else(|| io::Error::other("it is in another PID namespace"))?;
        Ok(Self::new(socket, pid))
    }

    fn new(socket: UnixStream, keeper_pid: i32) -> Self {
        let (reports, socket) = socket.into_split();
        Self {
            reports: BufReader::new(reports),
            reloaded: None,
            orders: Arc::new(Orders { socket, keeper_pid }),
        }
    }

    pub async fn send(&self, line: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
        let socket = self.orders.socket.as_ref();
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut sent = 0;
        while sent < line.len() {
            let attempt = || {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                if sent == 0 && !descriptors.is_empty() {
                    control.push(SendAncillaryMessage::ScmRights(&descriptors));
                }
                let rest = [IoSlice::new(&line[sent..])];
                Ok(sendmsg(socket, &rest, &mut control, SendFlags::NOSIGNAL)?)
            };
            sent += socket.async_io(Interest::WRITABLE, attempt).await?;
        }
        Ok(())
    }

    /// `None` once the keeper is gone.
    pub async fn receive(&mut self) -> Option<Report> {
        self.answer().await.ok()?
    }

    /// The same, but fails if the keeper died before it had read all of the last order, and so
    /// cannot have acted on it. Only then does the kernel reset the connection.
    pub async fn answer(&mut self) -> io::Result<Option<Report>> {
        let mut line = Vec::new();
        self.reports.read_until(b'\n', &mut line).await?;
        Ok(serde_json::from_slice(&line).ok())
    }

    /// Hangs up, which ends an idle keeper, and reaps it if it is this process's child.
    pub fn dismiss(self) {
        let pid = Pid::from_raw(self.orders.keeper_pid);
        rustix::net::shutdown(self.orders.socket.as_ref(), rustix::net::Shutdown::Both).ok();
        if let Some(pid) = pid {
            tokio::task::spawn_blocking(move || waitpid(Some(pid), WaitOptions::empty()));
        }
    }

    /// For a keeper that does not answer.
    pub fn destroy(self) {
        Pid::from_raw(self.orders.keeper_pid).map(|pid| kill_process(pid, Signal::KILL));
        self.dismiss();
    }
}

impl Orders {
    /// For short orders, which the socket takes whole. It is full only when thousands are unread.
    pub fn give(&self, order: &Order) {
        if let Ok(line) = to_line(order) {
            send(self.socket.as_ref(), &line, SendFlags::NOSIGNAL).ok();
        }
    }
}

//! A socket for the async protocol libraries, without a runtime. It wakes nobody: whoever polls
//! them waits on it, and then polls again.

use std::io::{self, IoSlice, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sys;

/// For finding a server and connecting to it, and between keep-alive probes.
pub const REACH_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Socket(Arc<Shared>);

struct Shared {
    stream: TcpStream,
    /// The directions that have been found blocked, and not ready since.
    awaited: Mutex<PollFlags>,
}

/// On a thread, since the resolver takes no timeout.
fn resolve(authority: &str) -> io::Result<Vec<SocketAddr>> {
    let (authority, (tell, told)) = (authority.to_owned(), channel());
    std::thread::spawn(move || tell.send(authority.to_socket_addrs().map(Vec::from_iter)));
    told.recv_timeout(REACH_LIMIT).map_err(io::Error::other)?
}

impl Socket {
    pub fn connect(authority: &str) -> io::Result<Self> {
        let (started, addresses) = (Instant::now(), resolve(authority)?);
        let left = REACH_LIMIT.saturating_sub(started.elapsed());
        let mut stream = Err(io::ErrorKind::NotFound.into());
        for address in &addresses {
            let share = left / addresses.len() as u32;
            stream = stream.or_else(|_| TcpStream::connect_timeout(address, share));
        }
        let stream = stream?;
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        // Or the kernel would deliver an abandoned mutation once the network is back.
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        // A subscription sends nothing, so only probes can tell that its peer has gone.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, REACH_LIMIT)?;
        sockopt::set_tcp_keepintvl(&stream, REACH_LIMIT)?;
        sockopt::set_tcp_keepcnt(&stream, 2)?;
        let awaited = PollFlags::empty().into();
        Ok(Self(Shared { stream, awaited }.into()))
    }

    pub fn is_full(&self) -> bool {
        self.0.awaited.lock().contains(PollFlags::OUT)
    }

    pub fn is_closed(&self) -> bool {
        let mut watched = [PollFd::new(&self.0.stream, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) != Ok(0)
    }

    /// Whether it is worth polling again.
    pub fn is_ready_within(&self, span: Duration) -> io::Result<bool> {
        let mut awaited = self.0.awaited.lock();
        let mut watched = [PollFd::new(&self.0.stream, *awaited)];
        match poll(&mut watched, Timespec::try_from(span).ok().as_ref()) {
            Err(Errno::INTR) => Ok(true),
            ready => {
                awaited.remove(watched[0].revents());
                Ok(ready? > 0)
            }
        }
    }

    fn polled<T>(&self, direction: PollFlags, outcome: io::Result<T>) -> Poll<io::Result<T>> {
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.0.awaited.lock().insert(direction);
                Poll::Pending
            }
            outcome => Poll::Ready(outcome),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.polled(PollFlags::IN, sys::read_into(&self.0.stream, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.polled(PollFlags::OUT, (&self.0.stream).write_vectored(parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

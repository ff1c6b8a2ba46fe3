//! An HTTP/1 connection's socket, which can send a file without copying it.
//!
//! hyper writes only from memory. So a download's body is swapped for slices of one placeholder
//! buffer, and when hyper asks the socket to write those, it calls `sendfile` for as many bytes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::Response;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

/// Never read or written, so it occupies no memory.
static PLACEHOLDER: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 2 << 20]);
/// How long a closed connection goes on taking what the client still sends.
const LINGER: Duration = Duration::from_secs(5);

/// As an extension of a response, says that its body is this part of a file on a local disk.
#[derive(Clone)]
pub struct FilePart(pub Arc<File>, pub Range<u64>);

/// The parts that the placeholders in hyper's buffer stand for, in order.
#[derive(Clone, Default)]
pub struct FileQueue(Arc<Mutex<VecDeque<FilePart>>>);

pub struct Socket {
    /// `None` only while being dropped.
    stream: Option<TcpStream>,
    files: FileQueue,
}

impl FileQueue {
    pub fn send_directly(&self, mut response: Response) -> Response {
        if let Some(part) = response.extensions_mut().remove::<FilePart>() {
            let Range { start, end } = part.1;
            let slices = (start..end).step_by(PLACEHOLDER.len()).map(move |offset| {
                let length = (end - offset).min(PLACEHOLDER.len() as u64) as usize;
                Ok::<_, !>(Bytes::from_static(&PLACEHOLDER[..length]))
            });
            *response.body_mut() = Body::from_stream(futures_util::stream::iter(slices));
            self.0.lock().unwrap().push_back(part);
        }
        response
    }

    fn send(&self, stream: &TcpStream, count: usize) -> io::Result<usize> {
        let mut queue = self.0.lock().unwrap();
        let FilePart(file, range) = queue.front_mut().ok_or(io::ErrorKind::InvalidInput)?;
        // Returns 0 if the file has shrunk, upon which hyper breaks the connection.
        let sent = rustix::fs::sendfile(stream, &**file, Some(&mut range.start), count)?;
        if range.is_empty() {
            queue.pop_front();
        }
        Ok(sent)
    }
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self {
            stream: Some(stream),
            files: FileQueue::default(),
        }
    }

    pub fn files(&self) -> FileQueue {
        self.files.clone()
    }

    fn stream(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(self.stream.as_mut().expect("taken only by drop"))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let is_placeholder = |slice: &IoSlice| PLACEHOLDER.as_ptr_range().contains(&slice.as_ptr());
        match slices.iter().position(is_placeholder) {
            Some(0) => loop {
                let (files, stream) = (self.files(), self.stream());
                ready!(stream.poll_write_ready(cx))?;
                match stream.try_io(Interest::WRITABLE, || files.send(&stream, slices[0].len())) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    sent => return Poll::Ready(sent),
                }
            },
            first => {
                (self.stream()).poll_write_vectored(cx, &slices[..first.unwrap_or(slices.len())])
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(cx)
    }
}

impl Drop for Socket {
    /// Closing with data unread would reset the connection, and a client that is refused in the
    /// middle of an upload would never learn why.
    fn drop(&mut self) {
        if let Some(mut stream) = self.stream.take() {
            rustix::net::shutdown(&stream, rustix::net::Shutdown::Write).ok();
            tokio::spawn(tokio::time::timeout(LINGER, async move {
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
            }));
        }
    }
}

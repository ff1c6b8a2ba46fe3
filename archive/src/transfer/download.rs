//! Reads ranges of a stored archive. A broken download goes on from the byte that it had reached.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use reqwest::header::{CONTENT_RANGE, ETAG, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode};

use super::http::{self, Connection};
use super::retry::{Attempt, Failure, retry};
use super::{Location, Presigned};
use crate::error::Context;
use crate::{Error, Progress, Result, workers};

/// The first request takes this much of the end, which is often the whole index.
const TAIL: u64 = 256 * 1024;

pub(crate) enum Opened {
    /// With its last bytes.
    Ranged(Store, Vec<u8>),
    /// It can only be read from front to back. With its size, or zero.
    Stream(Box<dyn Read + Send>, u64),
}

/// An archive that can be read anywhere.
#[derive(Clone)]
pub(crate) struct Store {
    pub size: u64,
    medium: Medium,
}

#[derive(Clone)]
enum Medium {
    File(Arc<File>),
    Remote(Arc<Remote>),
}

pub(crate) fn open(location: &Location, progress: &Arc<Progress>) -> Result<Opened> {
    let file = match location {
        Location::File(path) => File::open(path).doing("open", location)?,
        Location::Pipe if rustix::termios::isatty(io::stdin()) => {
            return Err(Error::Invalid(
                "standard input is a terminal: pipe an archive in, or name a file".into(),
            ));
        }
        Location::Pipe => io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .doing("read", "standard input")?
            .into(),
        Location::Url(url) => {
            let url = url.clone();
            return Remote::open(Box::new(move || url.clone()), progress);
        }
        Location::S3(object) => {
            let signer = Arc::clone(object);
            let url = Box::new(move || signer.sign(rusty_s3::Method::Get, &[]));
            return Remote::open(url, progress).map_err(|error| object.explain(error));
        }
    };
    let status = file.metadata().doing("open", location)?;
    if !status.is_file() {
        // Fewer wake-ups for whoever feeds a pipe. Anything else refuses, harmlessly.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, crate::format::BLOCK as usize);
        return Ok(Opened::Stream(Box::new(file), 0));
    }
    let store = Store::of_file(file, status.len());
    let tail = store.read(store.size.saturating_sub(TAIL)..store.size)?;
    Ok(Opened::Ranged(store, tail))
}

impl Store {
    pub fn of_file(file: File, size: u64) -> Self {
        Self {
            size,
            medium: Medium::File(Arc::new(file)),
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.medium, Medium::Remote(_))
    }

    /// How many threads it takes to read at full speed.
    pub fn threads(&self) -> usize {
        if self.is_remote() {
            http::CONNECTIONS
        } else {
            workers::cores()
        }
    }

    pub fn reader(&self, range: Range<u64>) -> Box<dyn Read + Send> {
        match &self.medium {
            Medium::File(file) => Box::new(FileRange {
                file: Arc::clone(file),
                range,
            }),
            Medium::Remote(remote) => Box::new(Download::new(Arc::clone(remote), range)),
        }
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.reader(range)
            .read_exact(&mut bytes)
            .doing("read", "the archive")?;
        Ok(bytes)
    }
}

struct FileRange {
    file: Arc<File>,
    range: Range<u64>,
}

impl Read for FileRange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (buffer.len() as u64).min(self.range.end - self.range.start) as usize;
        let read = self.file.read_at(&mut buffer[..len], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}

struct Remote {
    url: Box<dyn Fn() -> Presigned + Send + Sync>,
    /// What the first reply said of the object. Every later reply must agree.
    version: (Option<HeaderValue>, Option<u64>),
    progress: Arc<Progress>,
}

/// Where a reply's body starts in the object, and the object's size.
fn placement(response: &Response) -> Attempt<(u64, Option<u64>)> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok((0, response.content_length()));
    }
    let parse = || {
        let range = response
            .headers()
            .get(CONTENT_RANGE)?
            .to_str()
            .ok()?
            .strip_prefix("bytes ")?;
        Some((
            range.split_once('-')?.0.parse().ok()?,
            Some(range.split_once('/')?.1.parse().ok()?),
        ))
    };
    parse().ok_or_else(|| Failure::Passing("the store sent a range without saying which".into()))
}

impl Remote {
    fn open(
        url: Box<dyn Fn() -> Presigned + Send + Sync>,
        progress: &Arc<Progress>,
    ) -> Result<Opened> {
        let connection = Connection::idle_or_new()?;
        let (response, (start, size)) = retry("downloading", &url(), progress, || {
            let whole = || connection.request(Method::GET, &url());
            let tail = whole().header(RANGE, format!("bytes=-{TAIL}"));
            let mut response = connection.wait(progress, async || tail.send().await)?;
            // S3 says this of an empty object, and some servers of any that is shorter than the range.
            if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
                response = connection.wait(progress, async || whole().send().await)?;
            }
            let response = connection.accept(progress, response)?;
            placement(&response).map(|placement| (response, placement))
        })?;
        if size == Some(0) {
            return Err(Error::damaged("it is empty"));
        }
        let is_ranged = response.status() == StatusCode::PARTIAL_CONTENT;
        let version = (response.headers().get(ETAG).cloned(), size);
        let remote = Arc::new(Self {
            url,
            version,
            progress: Arc::clone(progress),
        });
        let mut download = Download::new(
            Arc::clone(&remote),
            start..size.unwrap_or(u64::MAX).max(start),
        );
        (download.connection, download.response) = (Some(connection), Some(response));
        // Some stores answer a range that is larger than the object with all of it.
        match size.filter(|size| is_ranged || *size <= TAIL) {
            Some(size) => {
                let mut tail = Vec::new();
                download
                    .take(TAIL)
                    .read_to_end(&mut tail)
                    .doing("read", "the archive")?;
                if start + tail.len() as u64 != size {
                    return Err(Error::damaged(
                        "the store sent another range than was asked for",
                    ));
                }
                Ok(Opened::Ranged(
                    Store {
                        size,
                        medium: Medium::Remote(remote),
                    },
                    tail,
                ))
            }
            None => Ok(Opened::Stream(Box::new(download), size.unwrap_or(0))),
        }
    }
}

struct Download {
    remote: Arc<Remote>,
    /// What has yet to be received. It ends at `u64::MAX` where the size is unknown.
    range: Range<u64>,
    connection: Option<Connection>,
    response: Option<Response>,
    /// Bytes of the reply to pass over, from a store that ignores ranges.
    surplus: u64,
    received: Bytes,
}

impl Download {
    fn new(remote: Arc<Remote>, range: Range<u64>) -> Self {
        Self {
            remote,
            range,
            connection: None,
            response: None,
            surplus: 0,
            received: Bytes::new(),
        }
    }

    fn receive(&mut self) -> Result<()> {
        let remote = Arc::clone(&self.remote);
        let url = (remote.url)();
        let mut connection = self
            .connection
            .take()
            .map_or_else(Connection::idle_or_new, Ok)?;
        let received = retry("downloading", &url, &remote.progress, || {
            let received = self.attempt(&connection);
            if received.is_err() {
                self.response = None;
                connection = Connection::new()?;
            }
            received
        });
        self.connection = Some(connection);
        received
    }

    fn attempt(&mut self, connection: &Connection) -> Attempt<()> {
        let progress = &self.remote.progress;
        let response = match &mut self.response {
            Some(response) => response,
            idle => {
                let last = if self.range.end == u64::MAX {
                    String::new()
                } else {
                    (self.range.end - 1).to_string()
                };
                let request = connection.request(Method::GET, &(self.remote.url)());
                let request = request.header(RANGE, format!("bytes={}-{last}", self.range.start));
                let response = connection.accept(
                    progress,
                    connection.wait(progress, async || request.send().await)?,
                )?;
                let (start, size) = placement(&response)?;
                if (response.headers().get(ETAG).cloned(), size) != self.remote.version {
                    return Err(Failure::Refused(
                        "the archive was replaced while it was being read".into(),
                    ));
                }
                let wrong =
                    || Failure::Passing("the store sent another range than was asked for".into());
                self.surplus = self.range.start.checked_sub(start).ok_or_else(wrong)?;
                idle.insert(response)
            }
        };
        while self.received.is_empty() && !self.range.is_empty() {
            match connection.wait(progress, async || response.chunk().await)? {
                Some(mut chunk) => {
                    let surplus = self.surplus.min(chunk.len() as u64);
                    self.surplus -= surplus;
                    chunk.advance(surplus as usize);
                    chunk.truncate(
                        (self.range.end - self.range.start).min(chunk.len() as u64) as usize
                    );
                    self.range.start += chunk.len() as u64;
                    self.received = chunk;
                }
                None if self.range.end == u64::MAX => self.range.end = self.range.start,
                None => return Err(Failure::Passing("the reply ended early".into())),
            }
        }
        Ok(())
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.received.is_empty() && !self.range.is_empty() {
            self.receive().map_err(io::Error::other)?;
        }
        let len = buffer.len().min(self.received.len());
        self.received.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| self.range.is_empty()) {
            connection.set_aside();
        }
    }
}

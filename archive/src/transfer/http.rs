//! A connection to a store, on which every wait is bounded and can be cancelled.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use reqwest::{Method, RequestBuilder, Response};
use tokio::runtime::Runtime;

use super::retry::{Attempt, Failure, Reply};
use super::{Client, Presigned};
use crate::error::Context;
use crate::{Progress, Result};

/// Requests under way at once. S3 gives a connection some 85 MB/s, and each rests between requests.
pub(super) const CONNECTIONS: usize = 12;
/// A connection that moves nothing for this long is dropped.
pub(super) const STALL: Duration = Duration::from_secs(30);

/// One connection, driven by the thread that holds it, so that no byte crosses threads.
pub(super) struct Connection {
    client: Client,
    /// Only `drop` takes it.
    runtime: Option<Runtime>,
}

impl Connection {
    pub fn new() -> Result<Self> {
        let client = Client::new(|builder| {
            builder
                .referer(false)
                .connect_timeout(STALL / 3)
                // S3 closes idle connections after a few seconds.
                .pool_idle_timeout(Duration::from_secs(3))
        });
        let runtime = tokio::runtime::Builder::new_current_thread()
            // A thread that has resolved a name lingers, and would take the program's signals.
            .on_thread_start(|| _ = nix::sys::signal::SigSet::all().thread_block())
            .enable_all()
            .build()
            .doing("set up", "a connection")?;
        Ok(Self {
            client,
            runtime: Some(runtime),
        })
    }

    pub fn request(&self, method: Method, url: &Presigned) -> RequestBuilder {
        self.client.request(method, url.0.clone())
    }

    /// Waits for one step of a request, for as long as `check` passes.
    pub fn wait_while<T>(
        &self,
        check: impl Fn() -> Attempt<()>,
        step: impl AsyncFnOnce() -> reqwest::Result<T>,
    ) -> Attempt<T> {
        let runtime = self.runtime.as_ref().expect("not yet dropped");
        runtime.block_on(async {
            let mut step = std::pin::pin!(step());
            loop {
                match tokio::time::timeout(Duration::from_millis(200), &mut step).await {
                    Ok(outcome) => return outcome.map_err(Failure::from),
                    Err(_) => check()?,
                }
            }
        })
    }

    pub fn wait<T>(
        &self,
        progress: &Progress,
        step: impl AsyncFnOnce() -> reqwest::Result<T>,
    ) -> Attempt<T> {
        let start = Instant::now();
        let check = || {
            progress.check()?;
            check_silence(start, STALL)
        };
        self.wait_while(check, step)
    }

    /// The start of a reply's body. Stores pad a slow reply with whitespace to keep it alive.
    pub fn text(&self, progress: &Progress, mut response: Response) -> Attempt<String> {
        let (mut body, start) = (Vec::new(), Instant::now());
        while body.len() < 64 * 1024 && start.elapsed() < 60 * STALL {
            match self.wait(progress, async || response.chunk().await)? {
                Some(chunk) if body.is_empty() => body.extend_from_slice(chunk.trim_ascii_start()),
                Some(chunk) => body.extend_from_slice(&chunk),
                None => break,
            }
        }
        Ok(String::from_utf8_lossy_owned(body))
    }

    /// Passes a 2xx reply, and explains any other.
    pub fn accept(&self, progress: &Progress, response: Response) -> Attempt<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(Reply::parse(&self.text(progress, response).unwrap_or_default()).into_failure(status))
    }
}

pub(super) fn check_silence(since: Instant, limit: Duration) -> Attempt<()> {
    match since.elapsed() > limit {
        true => Err(Failure::Passing("the store stopped responding".into())),
        false => Ok(()),
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A plain drop would panic inside the caller's own runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Shared by all transfers, so that a long chain of archives takes no more connections than one.
static IDLE: Mutex<Vec<Connection>> = Mutex::new(Vec::new());

impl Connection {
    pub fn idle_or_new() -> Result<Self> {
        let idle = IDLE.lock().expect("no panic").pop();
        idle.map_or_else(Self::new, Ok)
    }

    pub fn set_aside(self) {
        let mut idle = IDLE.lock().expect("no panic");
        if idle.len() < CONNECTIONS {
            idle.push(self);
        }
    }
}

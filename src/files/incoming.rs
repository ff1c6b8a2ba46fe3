//! Carries a request's body to the thread that writes it, a few chunks at a time.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;

use super::{At, Disposition, Error, Files, Mode, Reach, Result};

/// How long a body may stall. It holds a thread or its memory meanwhile.
pub const BODY_PATIENCE: Duration = Duration::from_secs(120);

pub enum Chunk {
    Data(Bytes),
    /// A form may name the mode after the content.
    Mode(Mode),
}

/// `Ok(None)` marks the end of a complete body.
pub(super) struct Incoming(mpsc::Receiver<Result<Option<Chunk>>>);

impl Incoming {
    /// Returns the last mode that the body named.
    pub fn for_each(
        mut self,
        path: &Path,
        mut write: impl FnMut(&[u8]) -> std::io::Result<()>,
    ) -> Result<Option<Mode>> {
        let mut mode = None;
        while let Some(chunk) = self.0.blocking_recv().ok_or(Error::Abandoned)?? {
            match chunk {
                Chunk::Data(bytes) => write(&bytes).at(path)?,
                Chunk::Mode(named) => mode = Some(named),
            }
        }
        Ok(mode)
    }
}

impl Files {
    pub async fn upload(
        self: &Arc<Self>,
        reach: Reach,
        path: PathBuf,
        (disposition, mode): (Disposition, Mode),
        body: impl Stream<Item = Result<Chunk>>,
    ) -> Result<()> {
        let store = move |files: &Self, incoming: Incoming| {
            let scope = files.scope(reach)?;
            let mut draft = scope.draft(&path, disposition)?;
            let named = incoming.for_each(&path, |bytes| draft.file.write_all(bytes))?;
            draft.commit(named.unwrap_or(mode))
        };
        self.receive(body, store).await
    }

    /// A freeze breaks the body off, so that a slow client cannot hold it up.
    pub(super) async fn receive<T: Send + 'static>(
        self: &Arc<Self>,
        body: impl Stream<Item = Result<Chunk>>,
        store: impl FnOnce(&Self, Incoming) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // Few, so that a chunk is still in the CPU's cache when it is written.
        let (sender, receiver) = mpsc::channel(2);
        let feed = async {
            let (mut body, mut frozen) = (pin!(body), pin!(self.gate.closed()));
            loop {
                let next = tokio::select! {
                    biased;
                    frozen = &mut frozen => Err(frozen.into()),
                    next = tokio::time::timeout(BODY_PATIENCE, body.next()) => match next {
                        Ok(next) => next.transpose(),
                        Err(_) => Err(Error::Invalid("the request body stalled".into())),
                    },
                };
                let is_last = !matches!(next, Ok(Some(_)));
                if sender.send(next).await.is_err() || is_last {
                    return std::future::pending().await;
                }
            }
        };
        tokio::select! {
            outcome = self.admitted(|files| store(files, Incoming(receiver))) => outcome,
            never = feed => never,
        }
    }
}

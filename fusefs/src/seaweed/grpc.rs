//! Blocking gRPC calls to the filer.

use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};

use super::address::Address;
use super::call::{Call, Failure, Status};
use super::connection::{Broken, Driver, Limit, Link, Pool, Tls, Wait};

/// Well under a lease, so that no call is still on its way when the lease passes to another.
pub const CALL_LIMIT: Duration = Duration::from_secs(5);

struct Http2 {
    sender: SendRequest<Bytes>,
    conversation: Option<Call>,
}

impl Link for Http2 {
    /// After a minute the filer sends a ping, which nobody would answer.
    const IDLE_LIFE: Duration = Duration::from_secs(45);

    async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(Self, Driver), Broken> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(4 << 20)
            .initial_connection_window_size(4 << 20)
            .handshake(stream)
            .await?;
        let link = Self {
            sender,
            conversation: None,
        };
        Ok((link, Box::pin(async { drop(connection.await) })))
    }
}

pub struct Channel {
    authority: String,
    pool: Pool<Http2>,
}

impl Channel {
    pub fn new(address: &Address, tls: Tls) -> Self {
        Self {
            authority: format!("{}:{}", address.host, address.grpc_port),
            pool: Pool::new(tls),
        }
    }

    pub fn call<R: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Result<R, Failure> {
        let mut answer = None;
        self.stream(method, request, CALL_LIMIT, |message| {
            answer = Some(message);
            true
        })?;
        answered(method, answer)
    }

    /// Like `call`, on a stream that the connection keeps open for the next request. There is one
    /// such stream, so `method` is always the same.
    pub fn converse<R: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Result<R, Failure> {
        let mut answer = None;
        self.exchange(CALL_LIMIT, async |link| {
            let mut call = match link.conversation.take() {
                Some(mut call) => call.send(request).map(|()| call)?,
                None => Call::start(&mut link.sender, self.uri(method), request, false).await?,
            };
            answer = call.next().await?;
            if answer.is_none() {
                return call.end().await;
            }
            link.conversation = Some(call);
            Ok(Ok(()))
        })?;
        answered(method, answer)
    }

    /// Hands over each answer until `take` returns false. `limit` is for the whole call.
    pub fn stream<R: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
        limit: Duration,
        mut take: impl FnMut(R) -> bool,
    ) -> Result<(), Failure> {
        self.exchange(limit, async |link| {
            let mut call = Call::start(&mut link.sender, self.uri(method), request, true).await?;
            while let Some(answer) = call.next().await? {
                if !take(answer) {
                    return Ok(Ok(()));
                }
            }
            call.end().await
        })
    }

    fn uri(&self, method: &str) -> String {
        let (scheme, filer) = (self.pool.scheme(), &self.authority);
        format!("{scheme}://{filer}/filer_pb.SeaweedFiler/{method}")
    }

    fn exchange(
        &self,
        limit: Duration,
        talk: impl AsyncFnOnce(&mut Http2) -> Result<Status, Broken>,
    ) -> Result<(), Failure> {
        let wait = Wait {
            limit: Limit::Total(limit),
            is_urgent: true,
            meanwhile: None,
        };
        let outcome = self.pool.exchange(&self.authority, wait, talk);
        outcome.map_err(|cause| Failure::Transport(format!("filer {}: {cause}", self.authority)))?
    }
}

/// An empty message would read as "no such entry", or as success.
fn answered<R>(method: &str, answer: Option<R>) -> Result<R, Failure> {
    answer.ok_or_else(|| Failure::Transport(format!("the filer did not answer {method}")))
}

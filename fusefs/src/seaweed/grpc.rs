//! Blocking gRPC calls to the filer.
//!
//! Each connection has its own single-threaded runtime, which the calling thread drives. Handing
//! a call to another thread and back would take longer than the filer needs to answer it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::SendRequest;
use parking_lot::Mutex;
use prost::Message;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::address::Address;
use super::call::{Broken, Call, Failure, Status};
use crate::vigil::Vigil;

/// Well under a lease, so that no call is still on its way when the lease passes to another.
pub const CALL_LIMIT: Duration = Duration::from_secs(5);
/// How long to watch for an answer before sleeping, if the filer is near enough for that.
const VIGIL: Duration = Duration::from_micros(300);

struct Connection {
    link: Link,
    runtime: Runtime,
    /// Of its calls so far.
    quickest: Duration,
}

struct Link {
    sender: SendRequest<Bytes>,
    conversation: Option<Call>,
}

pub struct Channel {
    authority: String,
    tls: Option<(Arc<rustls::ClientConfig>, String)>,
    idle: Mutex<Vec<Connection>>,
}

impl Channel {
    pub fn new(address: &Address, tls: Option<Arc<rustls::ClientConfig>>) -> Self {
        let tls = tls.map(|config| (config, address.host.trim_matches(['[', ']']).to_owned()));
        Self {
            authority: format!("{}:{}", address.host, address.grpc_port),
            tls,
            idle: Mutex::default(),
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
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!(
            "{scheme}://{}/filer_pb.SeaweedFiler/{method}",
            self.authority
        )
    }

    fn exchange(
        &self,
        limit: Duration,
        talk: impl AsyncFnOnce(&mut Link) -> Result<Status, Broken>,
    ) -> Result<(), Failure> {
        let idle = self.idle.lock().pop();
        let outcome = idle
            .map_or_else(|| self.connect(), Ok)
            .and_then(|mut connection| {
                let is_near = connection.quickest < VIGIL;
                let vigil = Vigil::new(if is_near { VIGIL } else { Duration::ZERO });
                let (call, started) = (eagerly(talk(&mut connection.link), vigil), Instant::now());
                let status = connection
                    .runtime
                    .block_on(async { timeout(limit, call).await })??;
                connection.quickest = connection.quickest.min(started.elapsed());
                self.idle.lock().push(connection);
                Ok(status)
            });
        match outcome {
            Ok(status) => status,
            Err(cause) => {
                // Whatever broke this connection has most likely broken them all.
                drop(std::mem::take(&mut *self.idle.lock()));
                Err(Failure::Transport(format!(
                    "filer {}: {cause}",
                    self.authority
                )))
            }
        }
    }

    fn connect(&self) -> Result<Connection, Broken> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let connecting = async {
            let socket = TcpStream::connect(&self.authority).await?;
            socket.set_nodelay(true)?;
            // Or the kernel would deliver an abandoned mutation once the network is back.
            sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
            // A subscription sends nothing, so only probes can tell that its peer has gone.
            sockopt::set_socket_keepalive(&socket, true)?;
            sockopt::set_tcp_keepidle(&socket, CALL_LIMIT)?;
            sockopt::set_tcp_keepintvl(&socket, CALL_LIMIT)?;
            sockopt::set_tcp_keepcnt(&socket, 2)?;
            let Some((config, host)) = &self.tls else {
                return handshake(socket).await;
            };
            handshake(
                tokio_rustls::TlsConnector::from(config.clone())
                    .connect(host.clone().try_into()?, socket)
                    .await?,
            )
            .await
        };
        let sender = runtime.block_on(async { timeout(CALL_LIMIT, connecting).await });
        match sender.map_err(Broken::from).flatten() {
            Ok(sender) => Ok(Connection {
                link: Link {
                    sender,
                    conversation: None,
                },
                runtime,
                quickest: Duration::MAX,
            }),
            Err(cause) => {
                // A name lookup may still be running.
                runtime.shutdown_background();
                Err(cause)
            }
        }
    }
}

/// An empty message would read as "no such entry", or as success.
fn answered<R>(method: &str, answer: Option<R>) -> Result<R, Failure> {
    answer.ok_or_else(|| Failure::Transport(format!("the filer did not answer {method}")))
}

/// Has the runtime look for the answer again and again, for as long as the vigil lasts.
async fn eagerly<T>(call: impl Future<Output = T>, vigil: Vigil) -> T {
    let watch = async {
        // The first turn sends the request.
        tokio::task::yield_now().await;
        while vigil.pause() {
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        answer = call => answer,
        never = watch => never,
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<SendRequest<Bytes>, Broken> {
    let (sender, connection) = h2::client::Builder::new()
        .initial_window_size(4 << 20)
        .initial_connection_window_size(4 << 20)
        .handshake(stream)
        .await?;
    tokio::spawn(connection);
    Ok(sender)
}

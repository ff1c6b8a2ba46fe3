//! Accepts connections, and drains them at shutdown.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, header};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::Access;
use super::grpc;
use super::routing::Routes;
use super::socket::Socket;
use crate::daemon::Daemon;

/// How long an open connection gets to send one more request before an upgrade.
const LAST_CALL: Duration = Duration::from_millis(200);

pub struct Server {
    access: Access,
    routes: Routes,
    grpc: Arc<grpc::Services>,
    idle_timeout: Option<Duration>,
    /// Cancelled when no more connections are accepted.
    leaving: CancellationToken,
    closing: CancellationToken,
    /// The requests that have no reply yet.
    answering: TaskTracker,
    connections: TaskTracker,
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // Accepted connections inherit these.
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

impl Server {
    /// gRPC's process ids go on from those of an `earlier` server, whose clients may still use them.
    pub fn new(
        daemon: Arc<Daemon>,
        access: Access,
        idle_timeout: Duration,
        earlier: Option<&Self>,
    ) -> Arc<Self> {
        Arc::new(Self {
            access,
            routes: Routes::new(daemon.clone()),
            grpc: earlier.map_or_else(|| grpc::Services::new(daemon).into(), |it| it.grpc.clone()),
            idle_timeout: Some(idle_timeout).filter(|timeout| !timeout.is_zero()),
            leaving: CancellationToken::new(),
            closing: CancellationToken::new(),
            answering: TaskTracker::new(),
            connections: TaskTracker::new(),
        })
    }

    pub fn serve_http(self: &Arc<Self>, listener: TcpListener) {
        self.connections
            .spawn(self.clone().accept(listener, Self::http_connection));
    }

    pub fn serve_grpc(self: &Arc<Self>, listener: TcpListener) {
        self.connections
            .spawn(self.clone().accept(listener, Self::grpc_connection));
    }

    pub fn token_digest(&self) -> Option<[u8; 32]> {
        self.access.token_digest()
    }

    pub fn is_accepting(&self) -> bool {
        !self.leaving.is_cancelled()
    }

    pub fn is_answering(&self) -> bool {
        !self.answering.is_empty()
    }

    /// Like `drain`, for a server that has a successor. Hanging up at once would lose the requests
    /// that are on their way, so for a moment each reply tells its client to connect again.
    pub async fn step_aside(&self, patience: Duration) {
        self.leaving.cancel();
        self.connections.close();
        tokio::time::timeout(LAST_CALL, self.connections.wait())
            .await
            .ok();
        self.drain(patience).await;
    }

    /// Stops accepting, and gives the requests under way `patience` to finish.
    pub async fn drain(&self, patience: Duration) {
        self.leaving.cancel();
        self.closing.cancel();
        self.connections.close();
        tokio::time::timeout(patience, self.connections.wait())
            .await
            .ok();
    }

    async fn accept<F>(
        self: Arc<Self>,
        listener: TcpListener,
        serve: fn(Arc<Self>, TcpStream, bool) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        while let Some(accepted) = self.leaving.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    let local = stream.local_addr().ok();
                    let on_loopback = local.is_none_or(|it| it.ip().to_canonical().is_loopback());
                    self.connections
                        .spawn(serve(self.clone(), stream, on_loopback));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn http_connection(self: Arc<Self>, stream: TcpStream, on_loopback: bool) {
        let socket = Socket::new(stream);
        let (this, files) = (&*self, &socket.files());
        let service = service_fn(|request: hyper::Request<Incoming>| async move {
            let has_body = request.method() != hyper::Method::HEAD;
            let request = request.map(Body::new);
            let _answering = this.answering.token();
            let mut response = this
                .routes
                .respond(request, &this.access, on_loopback)
                .await;
            if this.leaving.is_cancelled() && !response.status().is_informational() {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, !>(if has_body {
                files.send_directly(response)
            } else {
                response
            })
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.idle_timeout)
            // `Socket` must see the body's own buffers, not copies.
            .writev(true)
            .serve_connection(TokioIo::new(socket), service)
            .with_upgrades();
        self.finish(connection, |it| it.graceful_shutdown()).await;
    }

    async fn grpc_connection(self: Arc<Self>, stream: TcpStream, _on_loopback: bool) {
        let this = self.clone();
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let this = this.clone();
            async move {
                Ok::<_, !>(
                    this.grpc
                        .respond(request.map(Body::new), &this.access)
                        .await,
                )
            }
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            // Each running process holds a stream.
            .max_concurrent_streams(4096)
            .serve_connection(TokioIo::new(stream), service);
        self.finish(connection, |it| it.graceful_shutdown()).await;
    }

    async fn finish<C: Future>(&self, connection: C, wind_down: fn(Pin<&mut C>)) {
        let mut connection = pin!(connection);
        if (self
            .closing
            .child_token()
            .run_until_cancelled(&mut connection)
            .await)
            .is_none()
        {
            wind_down(connection.as_mut());
            connection.await;
        }
    }
}

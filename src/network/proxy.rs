//! Passes a request on to a port of the sandbox's own loopback. Bodies stream both ways, and an
//! upgraded connection, such as a WebSocket, is joined end to end.

use std::future::{Ready, ready};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::anyhow;
use axum::body::{Body, HttpBody};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

/// Only a listener whose queue is full takes any time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Short, because a server that takes one connection at a time serves nobody else meanwhile.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

/// Resolves `localhost` in an image that may have no `/etc/hosts`.
#[derive(Clone)]
struct Loopbacks;

impl tower_service::Service<Name> for Loopbacks {
    type Response = std::array::IntoIter<SocketAddr, 2>;
    type Error = !;
    type Future = Ready<Result<Self::Response, !>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Name) -> Self::Future {
        let addresses = [
            (Ipv4Addr::LOCALHOST, 0).into(),
            (Ipv6Addr::LOCALHOST, 0).into(),
        ];
        ready(Ok(addresses.into_iter()))
    }
}

fn client(idle_connections: usize) -> Client<HttpConnector<Loopbacks>, Body> {
    let mut connector = HttpConnector::new_with_resolver(Loopbacks);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(idle_connections)
        .build(connector)
}

/// A server may close an idle connection just as it is used again. So only a request that is safe
/// to repeat takes one.
async fn send(request: Request<Body>) -> Result<Response<Incoming>, legacy::Error> {
    type Shared = LazyLock<Client<HttpConnector<Loopbacks>, Body>>;
    static REUSING: Shared = LazyLock::new(|| client(64));
    static FRESH: Shared = LazyLock::new(|| client(0));
    let (head, body) = request.into_parts();
    if head.method.is_safe() && body.is_end_stream() {
        match REUSING
            .request(Request::from_parts(head.clone(), Body::empty()))
            .await
        {
            Err(error) if !error.is_connect() => {}
            outcome => return outcome,
        }
    }
    FRESH.request(Request::from_parts(head, body)).await
}

/// `target` is the path and query that the server is to see.
pub async fn forward(
    port: u16,
    target: &str,
    mut request: Request<Body>,
) -> anyhow::Result<Response<Body>> {
    *request.uri_mut() = format!("http://localhost:{port}{target}").try_into()?;
    let client = request
        .headers()
        .contains_key(header::UPGRADE)
        .then(|| hyper::upgrade::on(&mut request));
    let headers = request.headers_mut();
    drop_hop_headers(headers, client.is_some());
    // Development servers answer only to their own name.
    if let Some(host) = headers.insert(header::HOST, format!("localhost:{port}").try_into()?) {
        // A WebSocket's server compares these two. Others compare with the forwarded host.
        let origin = headers.get(header::ORIGIN).and_then(|it| it.to_str().ok());
        let is_own = origin
            .and_then(|it| it.split_once("://"))
            .is_some_and(|it| host == it.1);
        if is_own && client.is_some() {
            headers.insert(
                header::ORIGIN,
                format!("http://localhost:{port}").try_into()?,
            );
        }
        headers.insert("x-forwarded-host", host);
    }
    let mut response = send(request)
        .await
        .map_err(|error| match error.is_connect() {
            true => anyhow!("nothing accepts connections on port {port}"),
            false => anyhow!(error).context(format!("the server on port {port} did not answer")),
        })?;
    let client = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    drop_hop_headers(response.headers_mut(), client.is_some());
    if let Some(client) = client {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let (client, server) = tokio::try_join!(client, server).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                .await
                .ok()
        });
    }
    Ok(response.map(Body::new))
}

/// These describe one connection, not the message.
fn drop_hop_headers(headers: &mut HeaderMap, is_upgrade: bool) {
    const ALWAYS: [HeaderName; 6] = [
        header::CONNECTION,
        HeaderName::from_static("keep-alive"),
        header::PROXY_AUTHORIZATION,
        HeaderName::from_static("proxy-connection"),
        header::TE,
        header::UPGRADE,
    ];
    let listed = headers.get_all(header::CONNECTION).iter();
    let listed = listed.flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let listed = listed.filter_map(|name| name.trim().parse().ok());
    let names: Vec<HeaderName> = listed.chain(ALWAYS).collect();
    for name in names
        .iter()
        .filter(|name| !is_upgrade || **name != header::UPGRADE)
    {
        headers.remove(name);
    }
    if is_upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    }
}

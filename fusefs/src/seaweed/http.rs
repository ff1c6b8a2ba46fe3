//! Single transfers of a blob, to a volume server or through the filer's proxy.
//!
//! A volume server's `ETag` is the CRC-32C of the blob as it holds it. No upload counts as stored,
//! and no whole blob as read, unless that matches. A part can only be checked for its position.

use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_TYPE, HOST, RANGE};
use http::{Request, Response, request};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use ring::hmac;
use tokio::io::{AsyncRead, AsyncWrite};

use super::address::Address;
use super::connection::{Broken, Driver, Limit, Link, Pool, Wait};
use super::proto::Fid;
use super::retry::{Attempt, Fault};
use super::security::{self, Security};
use super::slots::Slot;
use super::{blob, buffers};
use crate::store::Errno;

const STALL_LIMIT: Limit = Limit::Stall(Duration::from_secs(10));
/// How much of a server's complaint is kept.
const MOST_WORDS: usize = 4096;

type Http1 = SendRequest<Full<Bytes>>;

impl Link for Http1 {
    const IDLE_LIFE: Duration = Duration::from_secs(8);

    async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(Self, Driver), Broken> {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        Ok((sender, Box::pin(async { drop(connection.await) })))
    }
}

pub struct Http {
    pool: Pool<Http1>,
    proxy: Option<String>,
    read_key: Option<hmac::Key>,
}

/// Where a request for a blob goes.
struct Url<'a> {
    server: &'a str,
    target: String,
}

impl Url<'_> {
    fn says(&self, cause: impl Display) -> String {
        format!("{}{}: {cause}", self.server, self.target)
    }
}

impl Http {
    pub fn new(address: &Address, security: Security) -> Self {
        let filer = format!("{}:{}", address.host, address.http_port);
        Self {
            pool: Pool::new(security.https),
            proxy: address.proxy.then_some(filer),
            read_key: security.read_key,
        }
    }

    pub fn is_proxied(&self) -> bool {
        self.proxy.is_some()
    }

    /// The proxy takes a second `?` as the start of the query to pass on.
    fn url<'a>(&'a self, server: &'a str, fid: &str, query: Option<&str>) -> Url<'a> {
        let (server, prefix) = match &self.proxy {
            Some(filer) => (&**filer, "/?proxyChunkId="),
            None => (server, "/"),
        };
        let target = [prefix, fid, query.unwrap_or_default()].concat();
        Url { server, target }
    }

    fn send(
        &self,
        url: &Url,
        head: request::Builder,
        body: Bytes,
        wait: Wait,
    ) -> Attempt<Response<Vec<u8>>> {
        let talk = async |sender: &mut Http1| {
            let request = head.uri(&url.target).header(HOST, url.server);
            sender.ready().await?;
            let response = sender.send_request(request.body(body.into())?).await?;
            let (head, body) = response.into_parts();
            Ok(Response::from_parts(head, read(body).await?))
        };
        let outcome = self.pool.exchange(url.server, wait, talk);
        outcome.map_err(|cause| Fault::Transient(url.says(cause)))
    }

    /// `meanwhile` may be called while the server stores the blob.
    pub fn put(
        &self,
        slot: &Slot,
        blob: &Bytes,
        durable: bool,
        meanwhile: &dyn Fn(),
    ) -> Attempt<()> {
        // The token is good only for this spelling, and the filer deletes only the other.
        let fid = match slot.step {
            0 => slot.base.to_string(),
            step => format!("{}_{step}", slot.base),
        };
        let url = self.url(&slot.server, &fid, durable.then_some("?fsync=true"));
        let mut request = Request::put("/").header(CONTENT_TYPE, "application/octet-stream");
        if !slot.token.is_empty() {
            request = request.header(AUTHORIZATION, format!("Bearer {}", slot.token));
        }
        let wait = Wait {
            limit: STALL_LIMIT,
            is_urgent: !durable,
            meanwhile: Some(meanwhile),
        };
        let response = self.send(&url, request, blob.clone(), wait)?;
        let said = String::from_utf8_lossy(response.body());
        let complaint = || {
            url.says(format_args!(
                "{} {:.MOST_WORDS$}",
                response.status(),
                said.trim()
            ))
        };
        match response.status().as_u16() {
            200 | 201 | 204 if confirms(&response, blob) => Ok(()),
            200 | 201 | 204 => Err(Fault::Transient(
                url.says("the server's checksum is not that of the upload"),
            )),
            400 | 403 | 413 => Err(Fault::logged(Errno::IO, complaint())),
            507 => Err(Fault::logged(Errno::NOSPC, complaint())),
            _ => Err(Fault::Transient(complaint())),
        }
    }

    /// All of the blob or a part, in either case without the server's compression.
    pub fn get(
        &self,
        server: &str,
        fid: Fid,
        part: Option<&Range<u64>>,
        even_deleted: bool,
    ) -> Attempt<Vec<u8>> {
        let fid = fid.to_string();
        let url = self.url(server, &fid, even_deleted.then_some("?readDeleted=true"));
        let broken = |cause: &dyn Display| Fault::Transient(url.says(cause));
        let refused = |error, cause| Err(Fault::logged(error, url.says(cause)));
        let span = part.map(|part| format!("{}-{}", part.start, part.end - 1));
        let mut request = match &span {
            Some(span) => Request::get("/")
                .header(ACCEPT_ENCODING, "identity")
                .header(RANGE, format!("bytes={span}")),
            None => Request::get("/").header(ACCEPT_ENCODING, "gzip"),
        };
        if let Some(key) = &self.read_key {
            let token = security::read_token(key, &fid);
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let wait = Wait {
            limit: STALL_LIMIT,
            is_urgent: false,
            meanwhile: None,
        };
        let mut response = self.send(&url, request, Bytes::new(), wait)?;
        let is_asked_part = span.is_some_and(|span| {
            header(&response, "content-range").starts_with(&format!("bytes {span}/"))
        });
        match response.status().as_u16() {
            200 if part.is_none() => {}
            206 if is_asked_part => {}
            404 => return Err(Errno::STALE.into()),
            401 | 403 => return refused(Errno::ACCESS, "refused; is jwt.signing.read.key set?"),
            416 => return refused(Errno::IO, "the blob is shorter than its chunk"),
            status => return Err(broken(&format_args!("unexpected answer {status}"))),
        }
        let data = std::mem::take(response.body_mut());
        let sound = match part {
            Some(part) => blob::cut(data, 0..part.end - part.start),
            None if !confirms(&response, &data) => None,
            None if header(&response, "content-encoding") == "gzip" => blob::inflate(&data),
            None => Some(data),
        };
        sound.ok_or_else(|| broken(&"the answer is damaged"))
    }
}

fn header<'a>(response: &'a Response<Vec<u8>>, name: &str) -> &'a str {
    let value = response.headers().get(name);
    value.and_then(|it| it.to_str().ok()).unwrap_or_default()
}

fn confirms(response: &Response<Vec<u8>>, blob: &[u8]) -> bool {
    let tag = header(response, "etag").trim_matches('"');
    u32::from_str_radix(tag, 16) == Ok(crc32c::crc32c(blob))
}

async fn read(mut body: Incoming) -> Result<Vec<u8>, Broken> {
    let fits = |length| (length <= blob::LARGEST).ok_or("the answer is too long");
    let announced = body.size_hint().lower();
    fits(announced)?;
    let mut data = buffers::take(announced as usize);
    while let Some(frame) = body.frame().await {
        data.extend_from_slice(&frame?.into_data().unwrap_or_default());
        fits(data.len() as u64)?;
    }
    Ok(data)
}

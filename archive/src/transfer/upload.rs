//! Sends an archive, or a part of one, in one PUT.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use reqwest::header::{CONTENT_LENGTH, ETAG, HeaderMap, HeaderName, HeaderValue};

use super::Presigned;
use super::body::{Body, Measured};
use super::http::{self, Connection};
use super::retry::{Attempt, Failure, Reply, retry};
use crate::export::Payload;
use crate::{Error, Progress, Result};

/// The most that S3 takes in one request.
pub(super) const PUT_LIMIT: u64 = 5 << 30;

/// How long a cancelled upload waits for the reply to a request that it has sent whole.
const LAST_WORD: Duration = Duration::from_secs(5);

pub(super) fn check(
    url: &Presigned,
    headers: &BTreeMap<String, String>,
    size: Option<u64>,
) -> Result<()> {
    url.check_expiry()?;
    let given = header_map(headers)?;
    let signed = url.signing("SignedHeaders").unwrap_or_default();
    let mut signed = signed
        .split(';')
        .filter(|name| !matches!(*name, "" | "host" | "content-length"));
    if let Some(missing) = signed.find(|name| !given.contains_key(*name)) {
        return Err(Error::Invalid(format!(
            "the URL was signed for the header {missing:?}: give its value too"
        )));
    }
    match size {
        Some(size) if size > PUT_LIMIT => Err(Error::Invalid(format!(
            "the archive takes {size} bytes, and one PUT holds 5 GiB: use a multipart upload, or s3://"
        ))),
        _ => Ok(()),
    }
}

fn header_map(headers: &BTreeMap<String, String>) -> Result<HeaderMap> {
    let parse = |(name, value): (&String, &String)| {
        let header = HeaderName::try_from(name)
            .ok()
            .zip(HeaderValue::try_from(value).ok());
        header.ok_or_else(|| {
            Error::Invalid(format!("the header {name:?} has an invalid name or value"))
        })
    };
    headers.iter().map(parse).collect()
}

pub(super) fn whole(
    payload: &Arc<Payload>,
    url: &Presigned,
    headers: &BTreeMap<String, String>,
) -> Result<u64> {
    let archive = Measured::new(payload)?;
    check(url, headers, Some(archive.size()))?;
    put(
        &Connection::new()?,
        || url.clone(),
        &header_map(headers)?,
        &archive.whole(),
        &payload.progress,
    )?;
    Ok(archive.size())
}

/// What a request's body tells the thread that waits for its reply.
struct Feed {
    last_piece: Instant,
    unsent: u64,
    failure: Option<Error>,
}

/// Returns the ETag, if the store gave one.
pub(super) fn put(
    connection: &Connection,
    url: impl Fn() -> Presigned,
    headers: &HeaderMap,
    body: &Body,
    progress: &Progress,
) -> Result<Option<String>> {
    retry("uploading to", &url(), progress, || {
        attempt(connection, url(), headers.clone(), body, progress)
    })
}

fn attempt(
    connection: &Connection,
    url: Presigned,
    mut headers: HeaderMap,
    body: &Body,
    progress: &Progress,
) -> Attempt<Option<String>> {
    let feed = Arc::new(Mutex::new(Feed {
        last_piece: Instant::now(),
        unsent: body.len(),
        failure: None,
    }));
    let reporter = Arc::clone(&feed);
    let chunks = body.chunks().map(move |piece| {
        let mut feed = reporter.lock().expect("no panic");
        feed.last_piece = Instant::now();
        feed.unsent -= piece.as_ref().map_or(0, |piece| piece.len() as u64);
        piece.map_err(|error| {
            feed.failure = Some(error);
            "the archive could not be made"
        })
    });
    headers.insert(CONTENT_LENGTH, body.len().into());
    let body = reqwest::Body::wrap_stream(futures_util::stream::iter(chunks));
    let request = connection
        .request(reqwest::Method::PUT, &url)
        .headers(headers)
        .body(body);
    let check = || {
        let feed = feed.lock().expect("no panic");
        // A part that is still being stored would outlive the abort that follows a cancellation.
        if feed.unsent > 0 || feed.last_piece.elapsed() > LAST_WORD {
            progress.check()?;
        }
        // The socket's buffer has to drain after the last piece, so this is more patient than a read.
        http::check_silence(feed.last_piece, 2 * http::STALL)
    };
    let response = connection.wait_while(check, async || request.send().await);
    if let Some(error) = feed.lock().expect("no panic").failure.take() {
        return Err(error.into());
    }
    let response = connection.accept(progress, response?)?;
    if !url.is_at(response.url()) {
        return Err(Failure::Refused("it was redirected".into()));
    }
    if feed.lock().expect("no panic").unsent > 0 {
        return Err(Failure::Passing("the reply came before the end".into()));
    }
    let etag = response.headers().get(ETAG);
    let etag = etag.and_then(|etag| Some(etag.to_str().ok()?.to_owned()));
    // S3 answers with an ETag and no text. A gateway's page, or a late error, is the reverse.
    if etag.is_none() && url.is_signed() {
        let (status, text) = (response.status(), connection.text(progress, response)?);
        if !text.is_empty() {
            return Err(Reply::parse(&text).into_failure(status));
        }
    }
    Ok(etag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_put_takes_five_gibibytes_and_no_more() {
        let url = Presigned::parse("http://127.0.0.1/bucket/key?secret").unwrap();
        let verdict =
            |size| check(&url, &BTreeMap::new(), Some(size)).map_err(|error| error.to_string());
        assert_eq!(verdict(5 << 30), Ok(()));
        assert!(
            verdict((5 << 30) + 1)
                .unwrap_err()
                .contains("use a multipart upload")
        );
    }
}

//! Uploads the parts of an archive in parallel, then commits or discards them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex, OnceLock};

use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};

use super::Presigned;
use super::body::{Body, Measured};
use super::http::{CONNECTIONS, Connection};
use super::retry::{Failure, Reply, retry};
use super::upload::{self, PUT_LIMIT};
use crate::export::Payload;
use crate::{Error, Progress, Result};

pub(super) const SMALLEST_PART: u64 = 5 << 20;
pub(super) const MOST_PARTS: u64 = 10_000;
const UNKNOWN_OUTCOME: &str = "the outcome is unknown: a reply was lost, and the store no longer has the upload; export again";

/// The URLs of an upload that has been created.
pub(super) trait Urls: Sync {
    /// Parts count from zero here.
    fn part(&self, number: usize) -> Presigned;
    fn complete(&self) -> Presigned;
    fn abort(&self) -> Option<Presigned>;
}

/// An upload that the caller created and presigned.
pub struct Multipart {
    pub part_size: u64,
    pub part_urls: Vec<Presigned>,
    pub complete_url: Presigned,
    pub abort_url: Option<Presigned>,
}

impl Urls for Multipart {
    fn part(&self, number: usize) -> Presigned {
        self.part_urls[number].clone()
    }

    fn complete(&self) -> Presigned {
        self.complete_url.clone()
    }

    fn abort(&self) -> Option<Presigned> {
        self.abort_url.clone()
    }
}

impl Multipart {
    pub(super) fn check(&self, size: Option<u64>) -> Result<()> {
        let (part_size, urls) = (self.part_size, self.part_urls.len() as u64);
        if !(SMALLEST_PART..=PUT_LIMIT).contains(&part_size) {
            return Err(Error::Invalid(format!(
                "partSize is {part_size}, and S3 takes parts of 5 MiB to 5 GiB"
            )));
        }
        let needed = size.map_or(1, |size| size.div_ceil(part_size));
        if needed > urls.min(MOST_PARTS) {
            let size = size
                .map(|size| format!(" of {size} bytes"))
                .unwrap_or_default();
            return Err(Error::Invalid(format!(
                "the archive{size} needs {needed} parts of {part_size} bytes, and partUrls has {urls} (S3 takes {MOST_PARTS}): presign more or larger parts"
            )));
        }
        self.part_urls[..needed as usize]
            .iter()
            .chain([&self.complete_url])
            .try_for_each(Presigned::check_expiry)
    }

    pub(super) fn upload(&self, payload: &Arc<Payload>) -> Result<u64> {
        let archive = Measured::new(payload)
            .and_then(|archive| self.check(Some(archive.size())).map(|()| archive))
            .inspect_err(|_| self.abandon())?;
        let parts = archive.parts(self.part_size);
        send(parts, CONNECTIONS, self, &payload.progress)
    }

    pub(super) fn abandon(&self) {
        abort(self);
    }
}

/// Returns the bytes stored. Each of the `connections` takes a part when it is free.
pub(super) fn send(
    parts: impl Iterator<Item = Result<Body>> + Send,
    connections: usize,
    urls: &impl Urls,
    progress: &Progress,
) -> Result<u64> {
    let sent = send_parts(parts, connections, urls, progress)
        .and_then(|(etags, size)| complete(urls, &etags, progress).map(|()| size));
    sent.inspect_err(|_| abort(urls))
}

/// Returns their ETags, and the sum of their sizes.
fn send_parts(
    parts: impl Iterator<Item = Result<Body>> + Send,
    connections: usize,
    urls: &impl Urls,
    progress: &Progress,
) -> Result<(Vec<String>, u64)> {
    let connections = connections.min(parts.size_hint().1.unwrap_or(usize::MAX));
    let (parts, sent) = (Mutex::new(parts.enumerate()), Mutex::new(BTreeMap::new()));
    let (next, failure) = (|| parts.lock().expect("no panic").next(), OnceLock::new());
    let last = Mutex::new(None);
    let work = || {
        let connection = Connection::new()?;
        while let Some((number, part)) = next() {
            let (part, url) = (part?, || urls.part(number));
            let etag = upload::put(&connection, url, &HeaderMap::new(), &part, progress)?;
            let etag = etag.ok_or_else(|| Error::Transfer {
                action: "uploading to",
                location: url().to_string(),
                reason: "the store gave no ETag for a part".into(),
            })?;
            (sent.lock().expect("no panic")).insert(number, (etag, part.len()));
        }
        *last.lock().expect("no panic") = Some(connection);
        Ok(())
    };
    std::thread::scope(|scope| {
        for _ in 0..connections {
            scope.spawn(|| {
                if let Err(error) = work() {
                    failure.get_or_init(|| error);
                    progress.cancel();
                }
            });
        }
    });
    failure.into_inner().map_or(Ok(()), Err)?;
    // For the completion: a new one would cost up to three round trips.
    if let Some(connection) = last.into_inner().expect("no panic") {
        connection.set_aside();
    }
    let (etags, sizes): (_, Vec<u64>) = sent.into_inner().expect("no panic").into_values().unzip();
    Ok((etags, sizes.iter().sum()))
}

fn complete(urls: &impl Urls, etags: &[String], progress: &Progress) -> Result<()> {
    let mut body = String::from(
        r#"<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">"#,
    );
    for (number, etag) in (1..).zip(etags) {
        let etag = quick_xml::escape::partial_escape(etag.as_str());
        write!(
            body,
            "<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>"
        )
        .expect("a string takes any write");
    }
    body += "</CompleteMultipartUpload>";
    let connection = Connection::idle_or_new()?;
    let mut attempts = 0;
    let attempt = || {
        attempts += 1;
        // With no content type, which a URL of signature version 2 would have had to sign.
        let request = connection.request(Method::POST, &urls.complete());
        let response =
            connection.wait(progress, async || request.body(body.clone()).send().await)?;
        let status = response.status();
        // The status is sent before the work is done, so a 200 proves nothing without the result.
        let reply = Reply::parse(&connection.text(progress, response)?);
        let has_result = reply.code.is_none() && (reply.e_tag.is_some() || reply.key.is_some());
        match status {
            _ if status.is_success() && has_result => Ok(()),
            StatusCode::NOT_FOUND if attempts > 1 => Err(Failure::Refused(UNKNOWN_OUTCOME.into())),
            _ => Err(reply.into_failure(status)),
        }
    };
    retry(
        "completing the upload to",
        &urls.complete(),
        progress,
        attempt,
    )
}

/// Parts that are left behind are billed. A failure here is logged: the caller has a better one to tell.
fn abort(urls: &impl Urls) {
    let Some(url) = urls.abort() else { return };
    // The export's own progress may be cancelled by now.
    let progress = Progress::default();
    let aborted = Connection::new().and_then(|connection| {
        retry("aborting the upload to", &url, &progress, || {
            let response = connection.wait(&progress, async || {
                connection.request(Method::DELETE, &url).send().await
            })?;
            if response.status() == StatusCode::NOT_FOUND {
                Ok(())
            } else {
                connection.accept(&progress, response).map(drop)
            }
        })
    });
    if let Err(error) = aborted {
        tracing::warn!("{error}");
    }
}

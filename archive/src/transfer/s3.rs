//! `s3://bucket/key`. Each request is presigned here, and then sent like any other.

use std::fmt;
use std::sync::{Arc, OnceLock};

use reqwest::Url;
use reqwest::header::{CONTENT_LENGTH, HeaderMap};
use rusty_s3::{Bucket, Credentials, Method, UrlStyle};

use super::Presigned;
use super::body::{self, Body, Measured};
use super::http::{CONNECTIONS, Connection};
use super::multipart::{self, MOST_PARTS, SMALLEST_PART, Urls};
use super::retry::{Reply, retry};
use super::upload;
use crate::export::Payload;
use crate::format::BLOCK;
use crate::{Error, Progress, Result};

/// Of a compressed archive, this many parts are in memory, each with a connection.
const GATHERED_AT_ONCE: usize = 4;
/// A larger one might need more of the smallest parts than S3 takes.
const LARGEST_GATHERED: u64 = 48 << 30;
const _: () = assert!(LARGEST_GATHERED + LARGEST_GATHERED / 100 < SMALLEST_PART * MOST_PARTS);

pub struct Object {
    name: String,
    url: Url,
    region: String,
    /// A public bucket can be read without.
    credentials: Option<Credentials>,
}

/// Where the `AWS_*` settings are looked up, for a program whose environment can be reloaded.
pub static VARIABLES: OnceLock<fn(&str) -> Option<String>> = OnceLock::new();

/// The first of these variables that is set, without the line ending that a file may leave on it.
fn setting(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| {
        VARIABLES
            .get()
            .map_or_else(|| std::env::var(name).ok(), |look_up| look_up(name))
    });
    values
        .map(|value| value.trim().to_owned())
        .find(|value| !value.is_empty())
}

impl Object {
    pub(super) fn from_environment(name: &str) -> Result<Self> {
        let invalid =
            |why: &dyn fmt::Display| Error::Invalid(format!("cannot use s3://{name}: {why}"));
        let parts = name
            .split_once('/')
            .filter(|(bucket, key)| !bucket.is_empty() && !key.is_empty() && !key.ends_with('/'));
        let (bucket, key) = parts.ok_or_else(|| invalid(&"expected s3://BUCKET/KEY"))?;
        // A URL would resolve these, and so name another object.
        if key.split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err(invalid(&"the key has a . or .. segment"));
        }
        let region =
            setting(&["AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or_else(|| "us-east-1".into());
        let custom = setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]);
        // A dotted bucket name does not match Amazon's wildcard certificate.
        let style = if custom.is_some() || bucket.contains('.') {
            UrlStyle::Path
        } else {
            UrlStyle::VirtualHost
        };
        let country = if region.starts_with("cn-") { ".cn" } else { "" };
        let endpoint =
            custom.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com{country}"));
        let endpoint = Url::parse(&endpoint)
            .map_err(|error| invalid(&format_args!("AWS_ENDPOINT_URL: {error}")))?;
        let bucket = Bucket::new(endpoint, style, bucket.to_owned(), region.clone())
            .map_err(|error| invalid(&error))?;
        let keys = setting(&["AWS_ACCESS_KEY_ID"]).zip(setting(&["AWS_SECRET_ACCESS_KEY"]));
        let credentials = keys.map(|(key, secret)| match setting(&["AWS_SESSION_TOKEN"]) {
            Some(token) => Credentials::new_with_token(key, secret, token),
            None => Credentials::new(key, secret),
        });
        Ok(Self {
            name: name.into(),
            url: bucket.object_url(key),
            region,
            credentials,
        })
    }

    pub(super) fn check_credentials(&self) -> Result<()> {
        let missing = || {
            Error::Invalid(format!(
                "cannot write {self}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            ))
        };
        self.credentials.as_ref().map(drop).ok_or_else(missing)
    }

    /// Only a public bucket can be read without keys, which is seldom what was meant.
    pub(super) fn explain(&self, mut error: Error) -> Error {
        if let Error::Transfer { reason, .. } = &mut error
            && self.credentials.is_none()
        {
            *reason += "; the request was unsigned, for want of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        }
        error
    }

    /// `query` is sorted by name.
    pub(super) fn sign(&self, method: Method, query: &[(&str, &str)]) -> Presigned {
        const LIFETIME_SECONDS: u64 = 3600;
        let Some(keys) = &self.credentials else {
            return Presigned(self.url.clone());
        };
        Presigned(rusty_s3::signing::sign(
            &jiff::Timestamp::now(),
            method,
            self.url.clone(),
            keys.key(),
            keys.secret(),
            keys.token(),
            &self.region,
            LIFETIME_SECONDS,
            query.iter().copied(),
            std::iter::empty(),
        ))
    }

    pub(super) fn upload(&self, payload: &Arc<Payload>) -> Result<u64> {
        self.check_credentials()?;
        let progress = &payload.progress;
        if payload.is_compressed() && payload.plain_size() <= LARGEST_GATHERED {
            let parts = body::gather(payload, SMALLEST_PART as usize);
            return self.send(parts, GATHERED_AT_ONCE, progress);
        }
        let archive = Measured::new(payload)?;
        let size = archive.size();
        // Two rounds of parts keep every connection busy, and a retry stays cheap.
        let part_size = (size / (2 * CONNECTIONS as u64)).clamp(8 * BLOCK, 64 * BLOCK);
        let part_size = part_size
            .max(size.div_ceil(MOST_PARTS))
            .next_multiple_of(BLOCK);
        self.send(archive.parts(part_size), CONNECTIONS, progress)
    }

    fn send(
        &self,
        mut parts: impl Iterator<Item = Result<Body>> + Send,
        connections: usize,
        progress: &Progress,
    ) -> Result<u64> {
        let url = || self.sign(Method::Put, &[]);
        let connection = Connection::new()?;
        let first: Vec<Body> = parts.by_ref().take(2).collect::<Result<_>>()?;
        if let [whole] = &first[..] {
            upload::put(&connection, url, &HeaderMap::new(), whole, progress)?;
            return Ok(whole.len());
        }
        let create = self.sign(Method::Post, &[("uploads", "")]);
        let id = retry("starting an upload to", &create, progress, || {
            let request = connection
                .request(reqwest::Method::POST, &create)
                .header(CONTENT_LENGTH, 0);
            let response = connection.wait(progress, async || request.send().await)?;
            let status = response.status();
            let mut reply = Reply::parse(&connection.text(progress, response)?);
            reply
                .upload_id
                .take()
                .filter(|_| status.is_success())
                .ok_or_else(|| reply.into_failure(status))
        })?;
        let parts = first.into_iter().map(Ok).chain(parts);
        multipart::send(parts, connections, &Created { object: self, id }, progress)
    }
}

struct Created<'a> {
    object: &'a Object,
    id: String,
}

impl Urls for Created<'_> {
    fn part(&self, number: usize) -> Presigned {
        self.object.sign(
            Method::Put,
            &[
                ("partNumber", &(number + 1).to_string()),
                ("uploadId", &self.id),
            ],
        )
    }

    fn complete(&self) -> Presigned {
        self.object.sign(Method::Post, &[("uploadId", &self.id)])
    }

    fn abort(&self) -> Option<Presigned> {
        Some(self.object.sign(Method::Delete, &[("uploadId", &self.id)]))
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}", self.name)
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! Where archives are kept: files, pipes, presigned URLs and `s3://`.

mod body;
mod client;
mod download;
mod file;
mod http;
mod multipart;
mod presigned;
mod retry;
mod s3;
mod tls;
mod upload;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use client::{Client, host, is_loopback};
pub(crate) use download::{Opened, Store, open};
pub use multipart::Multipart;
pub use presigned::Presigned;
pub use s3::{Object, VARIABLES};
pub use tls::{MORE_AUTHORITIES, system_authorities};

use crate::error::Context;
use crate::export::{Compression, Payload};
use crate::{Error, Result};

/// Displays without credentials.
#[derive(Clone, Debug)]
pub enum Location {
    File(PathBuf),
    /// Standard input, or standard output.
    Pipe,
    Url(Presigned),
    S3(Arc<Object>),
}

impl Location {
    /// Reads an ARCHIVE argument.
    pub fn parse(text: &OsStr) -> Result<Self> {
        let scheme = text.to_str().and_then(|text| text.trim().split_once("://"));
        match scheme.filter(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            Some(("s3", rest)) => Ok(Self::S3(Arc::new(Object::from_environment(rest)?))),
            Some(_) => Presigned::parse(&text.to_string_lossy()).map(Self::Url),
            None if text == "-" => Ok(Self::Pipe),
            None => Ok(Self::File(text.into())),
        }
    }

    pub fn parse_all(texts: &[impl AsRef<OsStr>]) -> Result<Vec<Self>> {
        texts
            .iter()
            .map(|text| Self::parse(text.as_ref()))
            .collect()
    }

    /// Where an archive that was once at `recorded` may be: beside this one, or still there.
    pub(crate) fn neighbours(&self, recorded: &str) -> Vec<Self> {
        let name = Path::new(recorded).file_name().unwrap_or_default();
        let guesses = |own: &Path| [own.with_file_name(name), recorded.into()].into_iter();
        match self {
            Self::File(path) => guesses(path)
                .filter(|it| it.is_file())
                .map(Self::File)
                .collect(),
            Self::S3(_) => guesses(self.to_string().as_ref())
                .filter_map(|guess| Self::parse(guess.as_os_str()).ok())
                .filter(|guess| matches!(guess, Self::S3(_)))
                .collect(),
            Self::Pipe | Self::Url(_) => Vec::new(),
        }
    }

    /// The compression that the name asks for.
    pub fn compression(&self) -> Compression {
        let name = self.to_string();
        if name.ends_with(".zst") || name.ends_with(".tzst") {
            Compression::Zstd
        } else {
            Compression::None
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Pipe => f.write_str("-"),
            Self::Url(url) => url.fmt(f),
            Self::S3(object) => object.fmt(f),
        }
    }
}

/// Where an archive goes. What was there stays until the new archive is whole.
pub enum Destination {
    /// With the headers that a presigned PUT was signed for.
    Whole(Location, BTreeMap<String, String>),
    Parts(Multipart),
}

impl From<Location> for Destination {
    fn from(location: Location) -> Self {
        Self::Whole(location, BTreeMap::new())
    }
}

impl Destination {
    /// Finds what is sure to fail, without sending anything: an expired URL, a directory that
    /// cannot be written, or too little room for an archive of `size`.
    pub fn check(&self, size: Option<u64>) -> Result<()> {
        match self {
            Self::Whole(Location::Url(url), headers) => upload::check(url, headers, size),
            Self::Whole(other, headers) if !headers.is_empty() => Err(Error::Invalid(format!(
                "headers are sent only to a presigned URL, which {other} is not"
            ))),
            Self::Whole(Location::File(path), _) => file::check(path),
            Self::Whole(Location::Pipe, _) if rustix::termios::isatty(std::io::stdout()) => Err(
                Error::Invalid("standard output is a terminal: redirect it, or name a file".into()),
            ),
            Self::Whole(Location::Pipe, _) => Ok(()),
            Self::Whole(Location::S3(object), _) => object.check_credentials(),
            Self::Parts(parts) => parts.check(size),
        }
    }

    /// Whether `check` can find an archive too large.
    pub fn is_limited(&self) -> bool {
        matches!(self, Self::Whole(Location::Url(_), _) | Self::Parts(_))
    }

    pub fn location(&self) -> Location {
        match self {
            Self::Whole(location, _) => location.clone(),
            Self::Parts(parts) => Location::Url(parts.complete_url.clone()),
        }
    }

    /// Returns the bytes stored.
    pub fn send(&self, payload: &Arc<Payload>) -> Result<u64> {
        match self {
            Self::Whole(Location::File(path), _) => file::write(payload, path),
            Self::Whole(Location::Pipe, _) => {
                let stdout = std::io::stdout()
                    .as_fd()
                    .try_clone_to_owned()
                    .doing("write", "standard output")?;
                payload.stream(&stdout.into(), "standard output")
            }
            Self::Whole(Location::Url(url), headers) => upload::whole(payload, url, headers),
            Self::Whole(Location::S3(object), _) => object.upload(payload),
            Self::Parts(parts) => parts.upload(payload),
        }
    }

    /// Discards a multipart upload that will not be sent. A failed `send` has done so itself.
    pub fn abandon(&self) {
        if let Self::Parts(parts) = self {
            parts.abandon();
        }
    }
}

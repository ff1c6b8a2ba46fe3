//! A URL whose query string is a credential.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use reqwest::Url;

use crate::{Error, Result};

/// Displays without its query string.
#[derive(Clone)]
pub struct Presigned(pub(super) Url);

impl Presigned {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why: &dyn fmt::Display| {
            Error::Invalid(format!("the archive's URL is not valid: {why}"))
        };
        match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            Ok(_) => Err(invalid(&"it must start with https:// or http://")),
            Err(error) => Err(invalid(&error)),
        }
    }

    fn parameter(&self, name: &str) -> Option<String> {
        self.0
            .query_pairs()
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.into())
    }

    /// A parameter of signature version 4, which Google's storage spells its own way.
    pub(super) fn signing(&self, name: &str) -> Option<String> {
        let spelt = |vendor| self.parameter(&format!("X-{vendor}-{name}"));
        spelt("Amz").or_else(|| spelt("Goog"))
    }

    /// Whether a reply came from here. Its URL lacks any password and fragment.
    pub(super) fn is_at(&self, url: &Url) -> bool {
        (self.0.origin(), self.0.path(), self.0.query()) == (url.origin(), url.path(), url.query())
    }

    /// Whether it is S3 that stands behind it, and not just any server.
    pub(super) fn is_signed(&self) -> bool {
        self.signing("Signature")
            .or(self.parameter("Signature"))
            .is_some()
    }

    fn expiry(&self) -> Option<Timestamp> {
        let Some(lifetime) = self.signing("Expires") else {
            return Timestamp::from_second(self.parameter("Expires")?.parse().ok()?).ok();
        };
        let signed: Timestamp = self.signing("Date")?.parse().ok()?;
        signed
            .checked_add(SignedDuration::from_secs(lifetime.parse().ok()?))
            .ok()
    }

    pub(super) fn check_expiry(&self) -> Result<()> {
        match self.expiry() {
            Some(expiry) if expiry < Timestamp::now() => {
                Err(Error::Expired(format!("the URL of {self}")))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Presigned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            self.0.origin().ascii_serialization(),
            self.0.path()
        )
    }
}

impl fmt::Debug for Presigned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

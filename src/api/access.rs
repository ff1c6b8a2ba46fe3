//! Who may call. The API runs commands, so every request on every protocol passes here first.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Request, StatusCode};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::error::ApiError;
use super::pages;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct AccessOptions {
    /// Require the bearer token in this file
    #[arg(long, value_name = "FILE", conflicts_with = "auth_token_sha256")]
    auth_token_file: Option<PathBuf>,
    /// Require the bearer token that has this SHA-256
    #[arg(long, value_name = "HEX")]
    auth_token_sha256: Option<String>,
    /// Let pages from this origin call the API, e.g. https://app.example.com
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Without a token, also answer to this host name on loopback, e.g. behind a proxy
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
}

#[derive(Clone)]
pub struct Access {
    token_digest: Option<[u8; 32]>,
    origins: Vec<String>,
    hosts: Vec<String>,
}

impl Access {
    /// `inherited` is the digest of the token that an earlier daemon read from the file.
    pub fn new(options: &AccessOptions, inherited: Option<[u8; 32]>) -> anyhow::Result<Self> {
        let mut token_digest = inherited;
        if let Some(path) = options
            .auth_token_file
            .as_ref()
            .filter(|_| inherited.is_none())
        {
            let token = std::fs::read_to_string(path)
                .with_context(|| format!("cannot read the token in {}", path.display()))?;
            let token = token.trim_start_matches('\u{feff}').trim();
            ensure!(!token.is_empty(), "{} holds no token", path.display());
            token_digest = Some(Sha256::digest(token).into());
        }
        if let Some(digits) = &options.auth_token_sha256 {
            hex::decode_to_slice(digits.trim(), token_digest.insert([0; 32]))
                .context("--auth-token-sha256 takes 64 hexadecimal digits")?;
            let of_nothing = Some(Sha256::digest("").into());
            ensure!(
                token_digest != of_nothing,
                "--auth-token-sha256 is that of an empty token"
            );
        }
        ensure!(
            options.allow_origin.iter().all(|it| it.contains("://")),
            "--allow-origin takes a scheme and a host, such as https://app.example.com"
        );
        Ok(Self {
            token_digest,
            origins: options.allow_origin.clone(),
            hosts: options.allow_host.clone(),
        })
    }

    pub fn token_digest(&self) -> Option<[u8; 32]> {
        self.token_digest
    }

    pub fn has_token(&self) -> bool {
        self.token_digest.is_some()
    }

    /// `on_loopback` tells whether the connection arrived at a loopback address.
    pub fn check<B>(&self, request: &Request<B>, on_loopback: bool) -> Result<(), ApiError> {
        let headers = request.headers();
        let Some(digest) = &self.token_digest else {
            return self.keep_web_pages_out(request, on_loopback);
        };
        let bearer = text(headers, AUTHORIZATION.as_str())
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let query = request
            .uri()
            .query()
            .filter(|_| pages::takes_token_in_query(request.uri().path()));
        let in_query = form_urlencoded::parse(query.unwrap_or_default().as_bytes())
            .find(|(name, _)| name == "token");
        let mut offered = [
            bearer.map(|it| it.1),
            text(headers, "x-sandboxd-token"),
            in_query.as_ref().map(|it| &*it.1),
        ]
        .into_iter();
        let is_right = |token: &str| Sha256::digest(token.trim()).as_slice().ct_eq(digest).into();
        match offered.any(|token| token.is_some_and(is_right)) {
            true => Ok(()),
            false => Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "missing or wrong token; send it as Authorization: Bearer TOKEN",
            )),
        }
    }

    fn keep_web_pages_out<B>(
        &self,
        request: &Request<B>,
        on_loopback: bool,
    ) -> Result<(), ApiError> {
        let refuse = |message: String| Err(ApiError::new(StatusCode::FORBIDDEN, message));
        let headers = request.headers();
        let authority = request.uri().authority().map(Authority::as_str);
        let host = headers.get(HOST).map(|it| it.to_str().unwrap_or("?"));
        let host = host.or(authority);
        // A page can point its own name at loopback, and is then of the same origin.
        if let Some(host) = host.filter(|host| on_loopback && !self.answers_to(host)) {
            return refuse(format!(
                "host {host} is not this machine; set a token, or name it with --allow-host"
            ));
        }
        if self.allowed_origin(headers).is_some() {
            return Ok(());
        }
        let is_foreign = match headers.get(ORIGIN).map(|it| it.to_str().unwrap_or("?")) {
            Some(origin) => origin.split_once("://").is_none_or(|it| Some(it.1) != host),
            // Links, images and scripts carry no origin.
            None => text(headers, "sec-fetch-site").is_some_and(|site| site.ends_with("-site")),
        };
        match is_foreign {
            true => refuse("a foreign origin may not call this API; see --allow-origin".into()),
            false => Ok(()),
        }
    }

    fn answers_to(&self, host: &str) -> bool {
        let name = match host.strip_prefix('[') {
            Some(bracketed) => bracketed.split(']').next(),
            None => host.split(':').next(),
        };
        let name = name.unwrap_or_default();
        let mut names = ["localhost"]
            .into_iter()
            .chain(self.hosts.iter().map(String::as_str));
        name.parse::<IpAddr>().is_ok() || names.any(|it| it.eq_ignore_ascii_case(name))
    }

    /// The request's origin, if `--allow-origin` names it.
    pub fn allowed_origin(&self, headers: &HeaderMap) -> Option<HeaderValue> {
        let mut allowed = self.origins.iter().map(|it| it.trim_end_matches('/'));
        let origin = headers.get(ORIGIN)?;
        allowed.any(|it| origin == it).then(|| origin.clone())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

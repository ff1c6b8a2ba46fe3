//! Finds a release on a server that is laid out like GitHub's, and downloads it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::header::LOCATION;
use reqwest::{Method, Response, Url};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use crate::outbound;

const LARGEST_PROGRAM: u64 = 256 << 20;
const LARGEST_CHECKSUM: u64 = 4 << 10;
const MOST_REDIRECTS: usize = 10;
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(600);

type Checksum = [u8; 32];

#[derive(Clone)]
pub struct Release {
    base: Url,
    pub version: String,
}

impl Release {
    pub fn new(base_url: &str, version: &str) -> anyhow::Result<Self> {
        let base = Url::parse(base_url).context("baseUrl is not a URL")?;
        check_transport(&base).context("baseUrl")?;
        let version = Some(version.trim())
            .filter(|it| !it.is_empty())
            .unwrap_or("latest");
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "._+-".contains(it);
        ensure!(
            version.len() <= 128 && version.chars().all(is_plain) && !version.starts_with('.'),
            "version must be latest, or a tag such as v1.2.0"
        );
        Ok(Self {
            base,
            version: version.into(),
        })
    }

    pub fn shown_base(&self) -> String {
        without_secrets(&self.base)
    }

    pub fn shown_url(&self) -> String {
        without_secrets(&self.url(""))
    }

    fn url(&self, suffix: &str) -> Url {
        let folder = match &*self.version {
            "latest" => "latest/download".into(),
            tag => format!("download/{tag}"),
        };
        let (mut url, base) = (self.base.clone(), self.base.path().trim_end_matches('/'));
        url.set_path(&format!(
            "{base}/{folder}/sandkeep-linux-{}{suffix}",
            architecture()
        ));
        url
    }

    /// Reads what `sha256sum` writes, or the digits alone.
    pub(super) async fn checksum(&self) -> anyhow::Result<Checksum> {
        let (url, mut text) = (self.url(".sha256"), Vec::new());
        fetch(&url, LARGEST_CHECKSUM, |bytes| {
            Write::write_all(&mut text, bytes)
        })
        .await?;
        let (text, mut checksum) = (String::from_utf8_lossy(&text), Checksum::default());
        let digits = text
            .trim_start_matches('\u{feff}')
            .split_whitespace()
            .next();
        hex::decode_to_slice(digits.unwrap_or_default(), &mut checksum)
            .map_err(|_| anyhow!("{} holds no SHA-256", without_secrets(&url)))?;
        Ok(checksum)
    }

    /// Returns the program in memory that can no longer change. `count` hears the bytes so far.
    pub(super) async fn download(
        &self,
        expected: Checksum,
        count: impl Fn(u64),
    ) -> anyhow::Result<File> {
        let mut program = File::from(memfd_create(
            "sandkeep",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        let (mut hasher, mut size) = (Sha256::new(), 0);
        let keep = |bytes: &[u8]| {
            hasher.update(bytes);
            size += bytes.len() as u64;
            count(size);
            program.write_all(bytes)
        };
        fetch(&self.url(""), LARGEST_PROGRAM, keep).await?;
        let found: Checksum = hasher.finalize().into();
        ensure!(
            found == expected,
            "the download's SHA-256 is {}, but its .sha256 file says {}",
            hex::encode(found),
            hex::encode(expected)
        );
        fcntl_add_seals(
            &program,
            SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
        )?;
        Ok(program)
    }
}

/// As Go names it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub(super) fn own_checksum() -> io::Result<Checksum> {
    let mut program = BufReader::with_capacity(256 << 10, File::open("/proc/self/exe")?);
    let mut hasher = Sha256::new();
    while let bytes @ [_, ..] = program.fill_buf()? {
        hasher.update(bytes);
        let size = bytes.len();
        program.consume(size);
    }
    Ok(hasher.finalize().into())
}

/// The checksum comes the same way as the program, so only TLS keeps both from being swapped.
fn check_transport(url: &Url) -> anyhow::Result<()> {
    ensure!(
        url.scheme() == "https" || (url.scheme() == "http" && outbound::is_loopback(url)),
        "it must be https, or http on loopback"
    );
    Ok(())
}

/// `/health` needs no token.
fn without_secrets(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path()
}

async fn fetch(
    url: &Url,
    limit: u64,
    mut keep: impl FnMut(&[u8]) -> io::Result<()>,
) -> anyhow::Result<()> {
    let transfer = async {
        let mut response = open(url.clone()).await?;
        let (announced, mut size) = (response.content_length().unwrap_or(0), 0);
        while let Some(chunk) = patiently(response.chunk()).await? {
            size += chunk.len() as u64;
            ensure!(
                size.max(announced) <= limit,
                "it is larger than {limit} bytes"
            );
            keep(&chunk)?;
        }
        Ok(())
    };
    transfer
        .await
        .with_context(|| format!("cannot download {}", without_secrets(url)))
}

async fn open(mut url: Url) -> anyhow::Result<Response> {
    for _ in 0..=MOST_REDIRECTS {
        let response = patiently(
            outbound::CLIENT
                .request(Method::GET, url.clone())
                .timeout(LONGEST_DOWNLOAD)
                .send(),
        )
        .await?;
        let status = response.status();
        let Some(target) = response
            .headers()
            .get(LOCATION)
            .filter(|_| status.is_redirection())
        else {
            ensure!(status.is_success(), "the server answered {status}");
            return Ok(response);
        };
        let target = url.join(target.to_str()?)?;
        ensure!(
            url.scheme() == "http" || target.scheme() == "https",
            "a redirect leaves https"
        );
        check_transport(&target).context("a redirect")?;
        url = target;
    }
    bail!("it is redirected more than {MOST_REDIRECTS} times")
}

async fn patiently<T>(step: impl Future<Output = reqwest::Result<T>>) -> anyhow::Result<T> {
    let outcome = timeout(LONGEST_SILENCE, step)
        .await
        .context("the server has gone silent")?;
    outcome.map_err(|error| anyhow!(outbound::cause(error)))
}

//! The client's share of SeaweedFS's `security.toml`, and the ciphers that a cluster may use.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::connection::Tls;
use crate::error::{Doing, Error};
use crate::random;
use crate::store::time_parts;

#[derive(Default)]
pub struct Security {
    pub grpc: Tls,
    pub https: Tls,
    pub read_key: Option<hmac::Key>,
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds statically"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

struct Settings<'a> {
    file: &'a Path,
    table: toml::Value,
}

impl Settings<'_> {
    fn get(&self, key: &str) -> Option<&toml::Value> {
        key.split('.')
            .try_fold(&self.table, |value, part| value.get(part))
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str().filter(|text| !text.is_empty())
    }

    fn read(&self, key: &str) -> io::Result<Vec<u8>> {
        let name = self
            .text(key)
            .ok_or_else(|| io::Error::other(format!("{key} is not set")))?;
        let path: PathBuf = self.file.with_file_name(name);
        fs::read(&path)
            .map_err(|error| io::Error::other(format!("{key}, {}: {error}", path.display())))
    }

    fn certificates(&self, key: &str) -> io::Result<Vec<CertificateDer<'static>>> {
        let found: Vec<_> = CertificateDer::pem_slice_iter(&self.read(key)?)
            .flatten()
            .collect();
        if found.is_empty() {
            Err(io::Error::other(format!("{key} holds no certificate")))
        } else {
            Ok(found)
        }
    }

    /// The client has a certificate if its section names one.
    fn tls(
        &self,
        ca: &str,
        client: &str,
        protocol: &[u8],
    ) -> io::Result<Arc<rustls::ClientConfig>> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(self.certificates(ca)?);
        let builder = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots);
        let [cert, key] = ["cert", "key"].map(|name| format!("{client}.{name}"));
        let mut config = if self.text(&cert).is_some() {
            let chain = self.certificates(&cert)?;
            let key = PrivateKeyDer::from_pem_slice(&self.read(&key)?).map_err(io::Error::other)?;
            (builder.with_client_auth_cert(chain, key)).map_err(io::Error::other)?
        } else {
            builder.with_no_client_auth()
        };
        config.alpn_protocols = vec![protocol.into()];
        Ok(config.into())
    }
}

impl Security {
    pub fn load(file: &Path) -> Result<Self, Error> {
        let load = || {
            // The parser's full message would quote the line, which may hold a key.
            let table = toml::from_str(&fs::read_to_string(file)?)
                .map_err(|error| io::Error::other(error.message()))?;
            let settings = Settings { file, table };
            let https = settings
                .get("https.client.enabled")
                .and_then(toml::Value::as_bool)
                == Some(true);
            Ok::<_, io::Error>(Self {
                grpc: settings
                    .text("grpc.client.cert")
                    .map(|_| settings.tls("grpc.ca", "grpc.client", b"h2"))
                    .transpose()?,
                https: https
                    .then(|| settings.tls("https.client.ca", "https.client", b"http/1.1"))
                    .transpose()?,
                read_key: settings
                    .text("jwt.signing.read.key")
                    .map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes())),
            })
        };
        load().doing(|| format!("use {}", file.display()))
    }
}

/// A JWT that admits reading one blob.
pub fn read_token(key: &hmac::Key, fid: &str) -> String {
    let claims = format!(
        r#"{{"fid":"{fid}","exp":{}}}"#,
        time_parts(SystemTime::now()).0 + 300
    );
    let signed = [r#"{"alg":"HS256","typ":"JWT"}"#, &claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part))
        .join(".");
    format!(
        "{signed}.{}",
        URL_SAFE_NO_PAD.encode(hmac::sign(key, signed.as_bytes()))
    )
}

fn cipher(key: &[u8]) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, key)
        .ok()
        .map(LessSafeKey::new)
}

/// A fresh key, and the blob: nonce, ciphertext and tag.
pub fn encrypt(data: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let key = random::<32>();
    let nonce: [u8; NONCE_LEN] = random();
    let mut blob = Vec::with_capacity(NONCE_LEN + data.len() + AES_256_GCM.tag_len());
    blob.extend_from_slice(&nonce);
    blob.extend_from_slice(data);
    let tag = cipher(&key)
        .and_then(|cipher| {
            cipher
                .seal_in_place_separate_tag(
                    Nonce::assume_unique_for_key(nonce),
                    Aad::empty(),
                    &mut blob[NONCE_LEN..],
                )
                .ok()
        })
        .expect("the key and the chunk are of valid sizes");
    blob.extend_from_slice(tag.as_ref());
    (key.into(), blob)
}

pub fn decrypt(key: &[u8], mut blob: Vec<u8>) -> Option<Vec<u8>> {
    let nonce = Nonce::try_assume_unique_for_key(blob.get(..NONCE_LEN)?).ok()?;
    let length = cipher(key)?
        .open_within(nonce, Aad::empty(), &mut blob, NONCE_LEN..)
        .ok()?
        .len();
    blob.truncate(length);
    Some(blob)
}

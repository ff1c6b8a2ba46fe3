//! Whom a connection trusts.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// For a program that no longer sees the root on which it was configured.
pub static MORE_AUTHORITIES: OnceLock<fn() -> Vec<Vec<u8>>> = OnceLock::new();

/// Trusts the system's authorities, and Mozilla's for images that have none.
pub(super) fn tls_config() -> ClientConfig {
    static CONFIG: LazyLock<ClientConfig> = LazyLock::new(|| {
        ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Deferred(LazyLock::new(verifier))))
            .with_no_client_auth()
    });
    CONFIG.clone()
}

#[expect(
    deprecated,
    reason = "the other provider takes minutes to build, for key exchanges that stores seldom offer"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// In DER, with those of `SSL_CERT_FILE` and `AWS_CA_BUNDLE`.
pub fn system_authorities() -> Vec<Vec<u8>> {
    let bundle = std::env::var_os("AWS_CA_BUNDLE").map(PathBuf::from);
    let named = rustls_native_certs::load_certs_from_paths(bundle.as_deref(), None).certs;
    let usual = rustls_native_certs::load_native_certs().certs;
    usual.iter().chain(&named).map(|it| it.to_vec()).collect()
}

fn verifier() -> Arc<WebPkiServerVerifier> {
    let mut roots = RootCertStore {
        roots: webpki_roots::TLS_SERVER_ROOTS.to_vec(),
    };
    let more = MORE_AUTHORITIES.get().into_iter().flat_map(|load| load());
    let authorities = system_authorities().into_iter().chain(more);
    roots.add_parsable_certificates(authorities.map(Into::into));
    let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
    builder.build().expect("Mozilla's list is not empty")
}

/// The library's verifier, made at the first handshake. Reading the authorities takes longer than a
/// small transfer, and a URL does not tell whether a redirect or a proxy will need them.
#[derive(Debug)]
struct Deferred(LazyLock<Arc<WebPkiServerVerifier>>);

impl ServerCertVerifier for Deferred {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        (self.0).verify_server_cert(own, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, signer, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, signer, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

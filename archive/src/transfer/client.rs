//! What all HTTP requests share: whom they trust, and when they take a proxy.

use std::net::IpAddr;
use std::sync::OnceLock;

use reqwest::{ClientBuilder, Method, RequestBuilder, Url};

use super::tls::tls_config;

/// Honours the proxy variables, except for loopback: a proxy's is not ours.
pub struct Client {
    configure: fn(ClientBuilder) -> ClientBuilder,
    near: OnceLock<reqwest::Client>,
    far: OnceLock<reqwest::Client>,
}

impl Client {
    pub const fn new(configure: fn(ClientBuilder) -> ClientBuilder) -> Self {
        Self {
            configure,
            near: OnceLock::new(),
            far: OnceLock::new(),
        }
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        let build = |builder: ClientBuilder| {
            let builder = (self.configure)(builder.use_preconfigured_tls(tls_config()));
            builder.build().expect("the TLS settings are given")
        };
        let client = match is_loopback(&url) {
            true => (self.near).get_or_init(|| build(ClientBuilder::new().no_proxy())),
            false => self.far.get_or_init(|| build(ClientBuilder::new())),
        };
        client.request(method, url)
    }
}

/// The host's name or address, without brackets.
pub fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn is_loopback(url: &Url) -> bool {
    host(url) == "localhost" || host(url).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

//! The daemon's own requests to others.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::{Client, Url};

/// It follows no redirect, which could lead a key, or a request that was checked, somewhere else.
pub fn client() -> &'static Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        let builder = Client::builder().use_preconfigured_tls(archive::transfer::tls_config());
        let builder = builder
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10));
        builder.build().expect("the TLS settings are given")
    });
    &CLIENT
}

/// What went wrong, without the URL.
pub fn cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url())
        .root_cause()
        .to_string()
}

/// The host's name or address, without brackets.
pub fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn is_loopback(url: &Url) -> bool {
    host(url) == "localhost" || host(url).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

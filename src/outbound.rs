//! The daemon's own requests to others.

use std::time::Duration;

use archive::transfer::Client;
pub use archive::transfer::{host, is_loopback};
use reqwest::redirect::Policy;

/// It follows no redirect, which could lead a key, or a request that was checked, somewhere else.
pub static CLIENT: Client = Client::new(|builder| {
    builder
        .redirect(Policy::none())
        .connect_timeout(Duration::from_secs(10))
});

/// What went wrong, without the URL.
pub fn cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url())
        .root_cause()
        .to_string()
}

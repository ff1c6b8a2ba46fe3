//! `keepAlive`: a counter in a platform file, which keeps the sandbox from being scaled to zero
//! while it is positive. Where the platform has no such file there is nothing to do.

use std::fs::File;
use std::io::Write;

pub fn is_disabled() -> bool {
    crate::variables::get("BL_DISABLE_KEEPALIVE").is_some_and(|value| value == "true")
}

/// Keeps the sandbox awake until it is dropped.
pub struct Awake(());

impl Awake {
    pub fn hold() -> Self {
        send("+");
        Self(())
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        release();
    }
}

/// Also for a holder that was killed.
pub fn release() {
    send("-");
}

pub fn reset(holders: usize) {
    send(&format!("={holders}"));
}

fn send(change: &str) {
    let path = std::env::var_os("BLAXEL_SCALE_FILE");
    let path = path.unwrap_or_else(|| "/uk/libukp/scale_to_zero_disable".into());
    if let Ok(mut file) = File::options().append(true).create(true).open(path) {
        file.lock().ok();
        file.write_all(change.as_bytes()).ok();
    }
}

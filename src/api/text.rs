//! Turns values and times into the text that replies carry.

/// Appends a value that cannot fail to serialize.
pub fn push_json(out: &mut Vec<u8>, value: &impl serde::Serialize) {
    serde_json::to_writer(out, value).expect("plain data serializes into memory");
}

/// HTTP has no dates before 1970 or after 9999, but files do.
pub fn http_date(time: jiff::Timestamp) -> String {
    let seconds = std::time::Duration::from_secs(time.as_second().max(0) as u64);
    httpdate::fmt_http_date(std::time::UNIX_EPOCH + seconds)
}

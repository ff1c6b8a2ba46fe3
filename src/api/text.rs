//! Turns bytes and times into the text that replies carry.

/// Decodes UTF-8 across pieces, replacing what is invalid.
#[derive(Default)]
pub struct Decoder {
    /// The start of a character that the next piece may complete.
    pending: Vec<u8>,
}

impl Decoder {
    pub fn push(&mut self, mut bytes: Vec<u8>) -> String {
        if !self.pending.is_empty() {
            bytes.splice(..0, self.pending.drain(..));
        }
        let is_incomplete = |at: &usize| {
            str::from_utf8(&bytes[*at..])
                .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        if let Some(at) = (bytes.len().saturating_sub(3)..bytes.len()).find(is_incomplete) {
            self.pending = bytes.split_off(at);
        }
        String::from_utf8_lossy_owned(bytes)
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy_owned(std::mem::take(&mut self.pending))
    }
}

/// Appends a value that cannot fail to serialize.
pub fn push_json(out: &mut Vec<u8>, value: &impl serde::Serialize) {
    serde_json::to_writer(out, value).expect("plain data serializes into memory");
}

/// HTTP has no dates before 1970 or after 9999, but files do.
pub fn http_date(time: jiff::Timestamp) -> String {
    let seconds = std::time::Duration::from_secs(time.as_second().max(0) as u64);
    httpdate::fmt_http_date(std::time::UNIX_EPOCH + seconds)
}

//! Turns file contents and output into text, replacing what is not UTF-8.

/// Checks the whole first, since the standard lossy conversion goes a byte at a time.
pub fn decode(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| error.into_utf8_lossy())
}

/// The same across pieces.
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
        decode(bytes)
    }

    pub fn finish(&mut self) -> String {
        decode(std::mem::take(&mut self.pending))
    }
}

//! Room for a block. The kernel copies a quarter faster to and from memory that starts on a page
//! than it does with the allocator's, which starts just after one.

mod pool;

use std::io::{self, Read};
use std::ops::Deref;

pub(crate) use pool::{Piece, Pool};

const PAGE: usize = 4096;

#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    pub fn with_capacity(len: usize) -> Self {
        let bytes = Vec::with_capacity(len + PAGE);
        Self { bytes, start: 0 }
    }

    /// Its new contents, all of which the caller must overwrite.
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        let lacking = (len + PAGE).saturating_sub(self.bytes.len());
        self.bytes.reserve_exact(lacking);
        self.start = self.bytes.as_ptr().addr().wrapping_neg() % PAGE;
        self.bytes.resize(self.start + len, 0);
        &mut self.bytes[self.start..]
    }

    /// Its new contents are the next `len` bytes of `input`, or as many as that has left.
    pub fn fill_from(&mut self, mut input: impl Read, len: usize) -> io::Result<()> {
        let mut rest = self.room(len);
        while !rest.is_empty() {
            match input.read(rest) {
                Ok(0) => break,
                Ok(read) => rest = &mut rest[read..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let unfilled = rest.len();
        self.bytes.truncate(self.bytes.len() - unfilled);
        Ok(())
    }

    /// Emptied, for contents of a length that is not known beforehand. They may start anywhere.
    pub fn growing(&mut self) -> &mut Vec<u8> {
        self.start = 0;
        self.bytes.clear();
        &mut self.bytes
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_starts_on_a_page_whatever_came_before() {
        let mut buffer = Buffer::default();
        for len in [0, 1, 1 << 20, 5000, 3 << 20] {
            buffer.room(len).fill(7);
            assert_eq!(buffer.as_ptr().addr() % PAGE, 0);
            assert_eq!(*buffer, vec![7; len]);
            buffer.growing().push(1);
            assert_eq!(*buffer, [1]);
        }
    }

    #[test]
    fn filling_goes_on_after_a_short_read_and_keeps_nothing_stale() {
        let (mut buffer, mut input) = (Buffer::default(), b"ab".chain(&b"cdef"[..]));
        for expected in [&b"abcd"[..], b"ef", b""] {
            buffer.fill_from(&mut input, 4).unwrap();
            assert_eq!(&*buffer, expected);
        }
    }
}

//! Buffers that are used again, since a fresh mebibyte costs 256 page faults.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use super::Buffer;

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Vec<Buffer>>>);

/// A part of an archive. Its buffer returns to the pool when it is dropped.
pub(crate) struct Piece {
    bytes: Buffer,
    pool: Pool,
}

impl Pool {
    /// It holds whatever it held last.
    pub fn take(&self) -> Piece {
        Piece {
            bytes: self.0.lock().expect("no panic").pop().unwrap_or_default(),
            pool: self.clone(),
        }
    }
}

impl Deref for Piece {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.bytes
    }
}

impl DerefMut for Piece {
    fn deref_mut(&mut self) -> &mut Buffer {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let bytes = std::mem::take(&mut self.bytes);
        self.pool.0.lock().expect("no panic").push(bytes);
    }
}

//! Buffers for whole chunks, reused so that their pages are not faulted in anew each time.

use bytes::Bytes;
use parking_lot::Mutex;

pub const CHUNK: usize = 4 << 20;
/// Smaller data is left to the allocator.
pub const LARGE: usize = CHUNK / 8;
/// Only the part in use is resident. glibc returns an allocation this large to the kernel when
/// it is freed, whereas it would keep smaller ones in each thread's arena.
const RESERVED: usize = 33 << 20;
const MOST_SPARE: usize = 6;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// An empty buffer with room for `size` bytes.
pub fn take(size: usize) -> Vec<u8> {
    if size <= LARGE {
        return Vec::with_capacity(size);
    }
    let spare = SPARE.lock().pop();
    let mut buffer = spare.unwrap_or_else(|| Vec::with_capacity(RESERVED));
    buffer.clear();
    buffer
}

fn give_back(buffer: Vec<u8>) {
    let mut spare = SPARE.lock();
    if buffer.capacity() == RESERVED && spare.len() < MOST_SPARE {
        spare.push(buffer);
    }
}

/// Called now and then, so that an idle mount holds none.
pub fn free_one() {
    SPARE.lock().pop();
}

/// Gives the buffer back when the last reader is done with it.
pub fn share(buffer: Vec<u8>) -> Bytes {
    struct Shared(Vec<u8>);

    impl AsRef<[u8]> for Shared {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Shared {
        fn drop(&mut self) {
            give_back(std::mem::take(&mut self.0));
        }
    }

    Bytes::from_owner(Shared(buffer))
}

/// The same for the cache, which counts lengths: a reused buffer may have far more resident.
pub fn share_tightly(mut buffer: Vec<u8>) -> Bytes {
    if buffer.len() < CHUNK / 2 && buffer.capacity() == RESERVED {
        let copy = Bytes::copy_from_slice(&buffer);
        give_back(buffer);
        return copy;
    }
    if buffer.capacity() != RESERVED {
        buffer.shrink_to_fit();
    }
    share(buffer)
}

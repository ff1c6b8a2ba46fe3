//! The bytes of an archive, as docs/format.md specifies them. Nothing here touches a filesystem.

pub(crate) mod frames;
pub(crate) mod header;
pub(crate) mod index;
mod layout;
pub mod manifest;
pub(crate) mod reader;

pub(crate) use layout::LARGEST_STORED;
pub use layout::Layout;

use crate::{Error, Result};

/// The unit of checksums, of compression and of parallel work.
pub const BLOCK: u64 = 1 << 20;
/// The unit of tar.
pub(crate) const RECORD: u64 = 512;
/// The most that a manifest, a process list or one entry's headers may take.
pub(crate) const METADATA_LIMIT: u64 = 256 << 20;

pub(crate) const OWN_DIRECTORY: &[u8] = b".blaxel-archive";
pub(crate) const MANIFEST: &[u8] = b".blaxel-archive/manifest.json";
pub(crate) const PROCESSES: &[u8] = b".blaxel-archive/processes.json";
/// Carries the root directory's own metadata: upstream refuses a member named `.`.
pub(crate) const ROOT: &[u8] = b".blaxel-archive/root";
pub(crate) const INDEX: &[u8] = b".blaxel-archive/index";

pub(crate) type Checksum = [u8; 32];

pub(crate) fn checksum(bytes: &[u8]) -> Checksum {
    blake3::hash(bytes).into()
}

/// Metadata is held in memory, so a small archive must not unpack to much of it. Past the first
/// `FREE_METADATA` bytes, it may take `EXPANSION` times its stored size.
pub(crate) const FREE_METADATA: u64 = 4 << 20;
pub(crate) const EXPANSION: u64 = 64;

pub(crate) fn check_expansion(plain: u64, stored: u64) -> Result<()> {
    if plain
        <= stored
            .saturating_mul(EXPANSION)
            .saturating_add(FREE_METADATA)
    {
        return Ok(());
    }
    Err(Error::damaged(format!(
        "its metadata unpacks to over {EXPANSION} times its size; if you trust it, decompress it first"
    )))
}

pub(crate) fn padded(len: u64) -> u64 {
    len.next_multiple_of(RECORD)
}

/// The bytes that block `number` covers, of a body of `body_len`.
pub(crate) fn block_range(number: usize, body_len: u64) -> std::ops::Range<u64> {
    let start = number as u64 * BLOCK;
    start.min(body_len)..(start + BLOCK).min(body_len)
}

pub(crate) fn block_count(body_len: u64) -> usize {
    body_len.div_ceil(BLOCK) as usize
}

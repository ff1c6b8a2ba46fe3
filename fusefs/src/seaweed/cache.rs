//! Recently read blocks of blobs, and reading ahead. A blob never changes, so nothing here goes stale.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;

use super::buffers::{self, CHUNK};
use super::proto::{Chunk, Fid, Manifest};
use super::volumes::Volumes;
use super::workers::Workers;
use crate::store::{Errno, Result};

/// What is fetched for a read at a random place. Reading from the start, or ahead, fetches whole
/// chunks: they come with a checksum, and a volume server does no more work for them.
const BLOCK: u64 = 256 << 10;
const MANIFEST_BYTES: u64 = 1 << 20;
const CAPACITY: u64 = 32 << 20;
/// What a block costs beyond its bytes.
const OVERHEAD: u64 = 256;
pub const SMALL_FILE: u64 = 256 << 10;
const DEEPEST_MANIFEST: usize = 4;

type Key = (Fid, Range<u64>);
type Block = Arc<OnceLock<Result<Bytes>>>;

#[derive(Default)]
struct Blocks {
    by_key: HashMap<Key, Block>,
    oldest_first: VecDeque<Key>,
    bytes: u64,
}

pub struct Cache {
    volumes: Arc<Volumes>,
    blocks: Mutex<Blocks>,
    fetchers: Workers,
}

/// The block of this size that holds a position of the chunk's data.
fn block_at(chunk: &Chunk, position: u64, size: u64) -> Range<u64> {
    if chunk.is_compressed || !chunk.cipher_key.is_empty() {
        return 0..chunk.size;
    }
    let start = position - position % size;
    start..chunk.size.min(start + size)
}

/// Whoever first needs a block fetches it, and others wait.
fn fill(block: &Block, fetch: impl FnOnce() -> Result<Vec<u8>>) -> Result<Bytes> {
    let shared = || fetch().map(buffers::share_tightly);
    block.get_or_init(shared).clone()
}

impl Cache {
    pub fn new(volumes: Arc<Volumes>) -> Self {
        Self {
            volumes,
            blocks: Mutex::default(),
            fetchers: Workers::new(4, 64),
        }
    }

    /// Also says whether the block is new.
    fn block(&self, key: &Key, weight: u64) -> (Block, bool) {
        let mut blocks = self.blocks.lock();
        if let Some(block) = blocks.by_key.get_mut(key) {
            let failed = matches!(block.get(), Some(Err(_)));
            if failed {
                *block = Block::default();
            }
            return (block.clone(), failed);
        }
        blocks.bytes += weight + OVERHEAD;
        while blocks.bytes > CAPACITY
            && let Some(oldest) = blocks.oldest_first.pop_front()
        {
            blocks.bytes -= oldest.1.end - oldest.1.start + OVERHEAD;
            blocks.by_key.remove(&oldest);
        }
        blocks.oldest_first.push_back(key.clone());
        (blocks.by_key.entry(key.clone()).or_default().clone(), true)
    }

    fn block_of(&self, chunk: &Chunk, range: &Range<u64>) -> (Block, bool) {
        self.block(&(chunk.id(), range.clone()), range.end - range.start)
    }

    /// The blocks that hold a range of the file: large ones if they are wanted or at hand.
    fn blocks_of(
        &self,
        chunk: &Chunk,
        range: &Range<u64>,
        large: bool,
    ) -> impl Iterator<Item = Range<u64>> {
        let at = move |position| {
            let block = block_at(chunk, position, CHUNK as u64);
            let is_at_hand = || {
                self.blocks
                    .lock()
                    .by_key
                    .contains_key(&(chunk.id(), block.clone()))
            };
            if large || is_at_hand() {
                block
            } else {
                block_at(chunk, position, BLOCK)
            }
        };
        let end = range.end - chunk.start();
        std::iter::successors(Some(at(range.start - chunk.start())), move |block| {
            (block.end < end).then(|| at(block.end))
        })
    }

    /// Appends the chunk's bytes for a range of the file.
    pub fn read(
        &self,
        chunk: &Chunk,
        range: Range<u64>,
        even_deleted: bool,
        parts: &mut Vec<Bytes>,
    ) -> Result<()> {
        let large = range.start == 0 || range.end - range.start > 2 * BLOCK;
        for held in self.blocks_of(chunk, &range, large) {
            let (block, _) = self.block_of(chunk, &held);
            let data = fill(&block, || {
                self.volumes.fetch(chunk, held.clone(), even_deleted)
            })?;
            let origin = chunk.start() + held.start;
            parts.push(data.slice(
                range.start.saturating_sub(origin) as usize
                    ..data.len().min((range.end - origin) as usize),
            ));
        }
        Ok(())
    }

    pub fn prefetch(&self, chunk: &Arc<Chunk>, range: Range<u64>, large: bool) {
        for held in self.blocks_of(chunk, &range, large) {
            self.fetch_in_turn([(held, chunk.clone())]);
        }
    }

    /// Has one thread fetch those of the blocks that are new.
    pub fn fetch_in_turn(&self, blocks: impl IntoIterator<Item = (Range<u64>, Arc<Chunk>)>) {
        let new = blocks.into_iter().filter_map(|(held, chunk)| {
            let (block, is_new) = self.block_of(&chunk, &held);
            is_new.then_some((block, chunk, held))
        });
        let (new, volumes): (Vec<_>, _) = (new.collect(), self.volumes.clone());
        if !new.is_empty() {
            self.fetchers.offer(move || {
                for (block, chunk, held) in new {
                    // Whoever reads a block that has failed fetches it again.
                    fill(&block, || volumes.fetch(&chunk, held, false)).ok();
                }
            });
        }
    }

    /// Keeps a small chunk that was just uploaded.
    pub fn keep(&self, chunk: &Chunk, data: &[u8]) {
        if chunk.size <= SMALL_FILE {
            let (block, _) = self.block_of(chunk, &(0..chunk.size));
            let _ = block.set(Ok(Bytes::copy_from_slice(data)));
        }
    }

    /// The chunks with each manifest replaced by what it lists.
    pub fn resolve(&self, chunks: &[Chunk]) -> Result<Vec<Chunk>> {
        let mut chunks = chunks.to_vec();
        for _ in 0..=DEEPEST_MANIFEST {
            let manifests: Vec<_> = chunks
                .extract_if(.., |chunk| chunk.is_chunk_manifest)
                .collect();
            if manifests.is_empty() {
                return Ok(chunks);
            }
            for manifest in manifests {
                // Its length is not known beforehand; 10,000 chunks take about this much.
                let (block, _) =
                    self.block(&(manifest.id(), 1..1 + MANIFEST_BYTES), MANIFEST_BYTES);
                let blob = fill(&block, || self.volumes.fetch(&manifest, 0..0, true))?;
                chunks.extend(Manifest::decode(blob).map_err(|_| Errno::IO)?.chunks);
            }
        }
        Err(Errno::IO)
    }
}

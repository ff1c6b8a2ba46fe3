//! An archive as it is sent: numbered pieces, each a block or the trailer, compressed or not.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Plan;
use super::ledger::Ledger;
use crate::buffer::{Buffer, Piece, Pool};
use crate::format::index::Footer;
use crate::format::{self, frames};
use crate::{Progress, Result, workers};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    #[default]
    None,
    Zstd,
}

/// Where the bytes of the plain archive come from.
pub(crate) trait Blocks: Send + Sync {
    /// Where the headers of the root end, and with them all that a reader holds of the body.
    fn head_len(&self) -> u64;
    fn body_len(&self) -> u64;
    fn size(&self) -> u64;
    /// Replaces the contents of `block`.
    fn block(&self, number: usize, block: &mut Buffer) -> Result<()>;
    fn trailer(&self, progress: &Progress) -> Result<Vec<u8>>;
}

pub struct Payload {
    blocks: Arc<dyn Blocks>,
    /// Present when compressing.
    frames: Option<Ledger<frames::Sizes>>,
    pub(crate) progress: Arc<Progress>,
    /// Which pieces the progress has counted, so that a retry does not count twice.
    counted: Vec<AtomicBool>,
    id: OnceLock<String>,
    pool: Pool,
}

impl Payload {
    pub fn new(plan: Arc<Plan>, compression: Compression, progress: Arc<Progress>) -> Arc<Self> {
        Self::of(plan, compression, progress)
    }

    pub(crate) fn of(
        blocks: Arc<dyn Blocks>,
        compression: Compression,
        progress: Arc<Progress>,
    ) -> Arc<Self> {
        let count = format::block_count(blocks.body_len());
        progress.total.add(blocks.size());
        let frames = (compression == Compression::Zstd).then(|| Ledger::new(count));
        let counted = (0..=count).map(|_| false.into()).collect();
        Arc::new(Self {
            blocks,
            frames,
            progress,
            counted,
            id: OnceLock::new(),
            pool: Pool::default(),
        })
    }

    /// The archive's identity, once it has been sent.
    pub fn id(&self) -> Option<&str> {
        self.id.get().map(String::as_str)
    }

    pub(crate) fn is_compressed(&self) -> bool {
        self.frames.is_some()
    }

    /// Before compression.
    pub(crate) fn plain_size(&self) -> u64 {
        self.blocks.size()
    }

    pub(crate) fn pieces(&self) -> usize {
        self.counted.len()
    }

    /// Makes a piece, and counts it as done.
    pub(crate) fn piece(&self, number: usize) -> Result<Piece> {
        let (piece, plain_len) = self.make(number)?;
        if !self.counted[number].swap(true, Relaxed) {
            self.progress.done.add(plain_len as u64);
        }
        Ok(piece)
    }

    /// All the pieces, made on all cores.
    pub(crate) fn in_order(self: &Arc<Self>) -> impl Iterator<Item = Result<Piece>> + Send + use<> {
        let payload = Arc::clone(self);
        workers::in_order(0..self.pieces(), move |number| payload.piece(number))
    }

    /// Where each piece starts, and last where the archive ends. To learn that, a compressed
    /// archive is compressed once here, and then again as it is sent.
    pub(crate) fn offsets(self: &Arc<Self>) -> Result<Vec<u64>> {
        if !self.is_compressed() {
            let starts = (0..self.pieces())
                .map(|number| format::block_range(number, self.blocks.body_len()).start);
            return Ok(starts.chain([self.blocks.size()]).collect());
        }
        let payload = Arc::clone(self);
        let lengths = workers::in_order(0..self.pieces(), move |number| {
            payload.make(number).map(|(piece, _)| piece.len() as u64)
        });
        let mut offsets = vec![0];
        for len in lengths {
            offsets.push(offsets[offsets.len() - 1] + len?);
        }
        Ok(offsets)
    }

    /// Returns the piece with its length before compression.
    fn make(&self, number: usize) -> Result<(Piece, usize)> {
        self.progress.check()?;
        let (is_trailer, mut plain) = (number + 1 == self.pieces(), self.pool.take());
        if is_trailer {
            *plain.growing() = self.blocks.trailer(&self.progress)?;
            if let Some(footer) = Footer::find(&plain)? {
                self.id.get_or_init(|| footer.id());
            }
        } else {
            self.blocks.block(number, &mut plain)?;
        }
        let plain_len = plain.len();
        let Some(ledger) = &self.frames else {
            return Ok((plain, plain_len));
        };
        let mut piece = self.pool.take();
        let frame = piece.growing();
        frames::compress(&plain, frame)?;
        let metadata_len = match self.blocks.head_len() {
            _ if is_trailer => plain_len as u64,
            head_len if number < format::block_count(head_len) => head_len,
            _ => 0,
        };
        if metadata_len > format::FREE_METADATA {
            frames::pad(frame, plain_len);
        }
        let sizes = [frame.len() as u32, plain_len as u32];
        if is_trailer {
            let mut all = ledger.complete(|number| self.make(number).map(drop))?;
            all.push(sizes);
            frame.extend(frames::seek_table(&all));
        } else {
            // Equal blocks compress alike, and a block that differs has failed already.
            ledger.record(number, sizes);
        }
        Ok((piece, plain_len))
    }
}

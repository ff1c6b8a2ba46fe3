//! Finds an archive's blocks from its end, and checks that all it says of itself adds up.

use std::cell::RefCell;
use std::ops::Range;

use super::index::{Footer, TRAILER_LIMIT};
use super::{BLOCK, Checksum, block_range, check_expansion, frames};
use crate::buffer::Buffer;
use crate::{Error, Result, Tree};

/// Of a block, which compression can enlarge.
pub(crate) const LARGEST_STORED: usize = 2 * BLOCK as usize;

pub struct Layout {
    pub id: String,
    pub body_len: u64,
    pub is_compressed: bool,
    checksums: Vec<Checksum>,
    /// Where each block is stored, and last where the trailer is.
    offsets: Vec<u64>,
}

impl Layout {
    /// None for an archive without an index. `tail` is its last bytes, and `read` fetches others.
    pub fn read(
        size: u64,
        tail: &[u8],
        read: impl Fn(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Option<(Self, Tree)>> {
        let tail_start = size - tail.len() as u64;
        let before = |end: u64, len: u64| {
            let start = end.checked_sub(len).filter(|_| len <= TRAILER_LIMIT);
            let start = start
                .ok_or_else(|| Error::damaged("its index claims more bytes than there are"))?;
            let mut bytes = read(start.min(tail_start)..end.min(tail_start))?;
            let in_tail = |position: u64| position.saturating_sub(tail_start) as usize;
            bytes.extend_from_slice(&tail[in_tail(start)..in_tail(end)]);
            Ok(bytes)
        };
        let table_len = frames::seek_table_len(tail);
        let end = size.saturating_sub(table_len.unwrap_or(0));
        let (trailer, frames) = match (table_len, Footer::find(tail)?) {
            (Some(table_len), _) => {
                let frames = frames::parse_seek_table(&before(size, table_len)?)?;
                let trailer = decompress_trailer(&frames, |stored| before(end, stored))?;
                (trailer, Some(frames))
            }
            (None, Some(footer)) => (before(size, footer.trailer_len())?, None),
            (None, None) => return Ok(None),
        };
        // Another tool's seekable frames do not line up with the blocks.
        let is_ours = |footer: &Footer| footer.trailer_len() == trailer.len() as u64;
        let Some(footer) = Footer::find(&trailer)?.filter(is_ours) else {
            return Ok(None);
        };
        let checksums = footer.checksums(&trailer)?;
        let plain = (0..checksums.len())
            .map(|number| block_range(number, footer.body_len))
            .map(|block| block.end - block.start)
            .chain([footer.trailer_len()]);
        let mut offsets = offsets(plain, frames.as_deref())
            .filter(|offsets| offsets.last() == Some(&end))
            .ok_or_else(|| Error::damaged("its size is not the one that its index gives"))?;
        offsets.pop();
        let layout = Self {
            id: footer.id(),
            body_len: footer.body_len,
            is_compressed: frames.is_some(),
            checksums,
            offsets,
        };
        Ok(Some((layout, footer.tree(&trailer)?)))
    }

    pub fn blocks(&self) -> usize {
        self.checksums.len()
    }

    pub fn stored_range(&self, blocks: Range<usize>) -> Range<u64> {
        self.offsets[blocks.start]..self.offsets[blocks.end]
    }

    /// Turns block `number` as it is stored into its plain bytes, and checks them.
    pub(crate) fn decode(&self, number: usize, block: &mut Buffer) -> Result<()> {
        // Buffers that came and went with each request would leave holes in every thread's heap.
        thread_local!(static PLAIN: RefCell<Buffer> = Buffer::with_capacity(LARGEST_STORED).into());
        let Range { start, end } = block_range(number, self.body_len);
        if self.is_compressed {
            PLAIN.with_borrow_mut(|plain| {
                frames::decompress(block, plain.room((end - start) as usize))
                    .map(|()| std::mem::swap(block, plain))
            })?;
        }
        if super::checksum(block) == self.checksums[number] {
            return Ok(());
        }
        Err(Error::damaged(format!(
            "bytes {start} to {end} do not match their checksum"
        )))
    }
}

fn decompress_trailer(
    frames: &[frames::Sizes],
    read_last: impl FnOnce(u64) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let last = frames.last().map(|sizes| sizes.map(u64::from));
    let [stored, plain] = last
        .filter(|[_, plain]| *plain <= TRAILER_LIMIT)
        .ok_or_else(|| Error::damaged("its last frame is missing, or over the limit of 1 GiB"))?;
    check_expansion(plain, stored)?;
    let mut trailer = vec![0; plain as usize];
    frames::decompress(&read_last(stored)?, &mut trailer)?;
    Ok(trailer)
}

/// Where each of the pieces with these `plain` lengths starts, and where the last ends. None unless
/// `frames` are of exactly those pieces.
fn offsets(
    plain: impl Iterator<Item = u64> + Clone,
    frames: Option<&[frames::Sizes]>,
) -> Option<Vec<u64>> {
    let stored: Vec<u64> = match frames {
        None => plain.collect(),
        Some(frames) => {
            let (_, blocks) = frames.split_last()?;
            let fits = frames.iter().map(|sizes| u64::from(sizes[1])).eq(plain)
                && blocks
                    .iter()
                    .all(|sizes| sizes[0] as usize <= LARGEST_STORED);
            fits.then(|| frames.iter().map(|sizes| sizes[0].into()).collect())?
        }
    };
    let ends = stored.into_iter().scan(0, |end, len| {
        *end += len;
        Some(*end)
    });
    Some(std::iter::once(0).chain(ends).collect())
}

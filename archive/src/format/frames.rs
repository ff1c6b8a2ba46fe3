//! Zstandard's seekable format: a frame for each block, one for the trailer, then a table of their
//! sizes in a frame that decoders skip.

use std::cell::RefCell;

use zstd::bulk::{Compressor, Decompressor};

use crate::error::Context;
use crate::{Error, Result};

pub(crate) const FRAME_MAGIC: [u8; 4] = 0xFD2F_B528_u32.to_le_bytes();
const TABLE_MAGIC: u32 = 0x184D_2A5E;
const SEEKABLE_MAGIC: u32 = 0x8F92_EAB1;
const PADDING_MAGIC: u32 = 0x184D_2A50;
const TABLE_HEADER: usize = 8;
const TABLE_FOOTER: usize = 9;
/// zstd's own default.
const LEVEL: i32 = 3;

/// A frame's size, compressed and plain.
pub(crate) type Sizes = [u32; 2];

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Into an empty `frame`.
pub(crate) fn compress(plain: &[u8], frame: &mut Vec<u8>) -> Result<()> {
    frame.reserve(zstd::zstd_safe::compress_bound(plain.len()));
    let written = COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.set_compression_level(LEVEL)?;
        compressor.compress_to_buffer(plain, frame)
    });
    written.map(drop).doing("compress", "the archive")
}

/// Lengthens a frame of metadata that shrank more than a reader allows, with one that decoders skip.
pub(crate) fn pad(frame: &mut Vec<u8>, plain_len: usize) {
    let lacking = (plain_len / super::EXPANSION as usize).saturating_sub(frame.len());
    if lacking > 0 {
        let header = [PADDING_MAGIC, lacking as u32];
        frame.extend(header.into_iter().flat_map(u32::to_le_bytes));
        frame.resize(frame.len() + lacking, 0);
    }
}

/// The frame must hold exactly as much as `plain` takes.
pub(crate) fn decompress(frame: &[u8], plain: &mut [u8]) -> Result<()> {
    match DECOMPRESSOR
        .with_borrow_mut(|decompressor| decompressor.decompress_to_buffer(frame, plain))
    {
        Ok(written) if written == plain.len() => Ok(()),
        _ => Err(Error::damaged("a compressed frame is unreadable")),
    }
}

pub(crate) fn seek_table(frames: &[Sizes]) -> Vec<u8> {
    let header = [TABLE_MAGIC, (size_of_val(frames) + TABLE_FOOTER) as u32];
    let numbers = header
        .into_iter()
        .chain(frames.iter().flatten().copied())
        .chain([frames.len() as u32]);
    numbers
        .flat_map(u32::to_le_bytes)
        .chain([0])
        .chain(SEEKABLE_MAGIC.to_le_bytes())
        .collect()
}

/// The length of the seek table that `tail` ends with, if it ends with one.
pub(crate) fn seek_table_len(tail: &[u8]) -> Option<u64> {
    let count = tail
        .strip_suffix(&SEEKABLE_MAGIC.to_le_bytes())?
        .strip_suffix(&[0])?
        .last_chunk()?;
    Some(
        u64::from(u32::from_le_bytes(*count)) * size_of::<Sizes>() as u64
            + (TABLE_HEADER + TABLE_FOOTER) as u64,
    )
}

pub(crate) fn parse_seek_table(table: &[u8]) -> Result<Vec<Sizes>> {
    let numbers = table[TABLE_HEADER..table.len() - TABLE_FOOTER]
        .as_chunks()
        .0;
    let frames: Vec<Sizes> = numbers
        .as_chunks()
        .0
        .iter()
        .map(|pair| pair.map(u32::from_le_bytes))
        .collect();
    if seek_table(&frames) == table {
        Ok(frames)
    } else {
        Err(Error::damaged("its table of frames is unreadable"))
    }
}

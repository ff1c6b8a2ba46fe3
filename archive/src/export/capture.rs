//! A local copy of an archive, so that the workload can go on while it is sent.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::payload::Blocks;
use super::{Compression, Payload, Plan};
use crate::buffer::Buffer;
use crate::error::Context;
use crate::{Progress, Result, format};

const NAME: &str = "the checkpoint's local copy";

pub struct Capture {
    file: File,
    head_len: u64,
    body_len: u64,
    size: u64,
}

impl Capture {
    /// Reads all that `plan` needs into the empty `file`.
    pub fn take(plan: &Arc<Plan>, file: File) -> Result<Self> {
        let payload = Payload::new(Arc::clone(plan), Compression::None, Arc::default());
        Ok(Self {
            size: payload.fill(&file, NAME)?,
            head_len: plan.head_len(),
            body_len: plan.body_len,
            file,
        })
    }

    pub fn into_payload(self, compression: Compression, progress: Arc<Progress>) -> Arc<Payload> {
        Payload::of(Arc::new(self), compression, progress)
    }

    fn read(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, start).doing("read", NAME)
    }
}

impl Blocks for Capture {
    fn head_len(&self) -> u64 {
        self.head_len
    }

    fn body_len(&self) -> u64 {
        self.body_len
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn block(&self, number: usize, block: &mut Buffer) -> Result<()> {
        let range = format::block_range(number, self.body_len);
        self.read(range.start, block.room((range.end - range.start) as usize))
    }

    fn trailer(&self, _: &Progress) -> Result<Vec<u8>> {
        let mut trailer = vec![0; (self.size - self.body_len) as usize];
        self.read(self.body_len, &mut trailer)?;
        Ok(trailer)
    }
}

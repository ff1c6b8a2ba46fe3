//! Writes a payload to something that is open already.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use super::Payload;
use crate::error::Context;
use crate::format::BLOCK;
use crate::{Result, workers};

impl Payload {
    /// Into an empty file, which the kernel lets one thread write at a time. So a thread that finds
    /// another writing leaves its piece to that one, and makes the next.
    pub(crate) fn fill(self: &Arc<Self>, file: &File, name: &str) -> Result<u64> {
        const MOST_WAITING: usize = 4;
        if self.is_compressed() {
            return self.stream(file, name);
        }
        let (offsets, trailer) = (self.offsets()?, self.pieces() - 1);
        let (waiting, pen) = (Mutex::new(Vec::new()), Mutex::new(()));
        let make = |number: usize| {
            let piece = (self.piece(number)?, offsets[number]);
            let mut waiting = waiting.lock().expect("no panic");
            waiting.push(piece);
            Result::Ok(waiting.len())
        };
        let write_waiting = || {
            let mut pieces = std::iter::from_fn(|| waiting.lock().expect("no panic").pop());
            let written = pieces.try_for_each(|(piece, offset)| file.write_all_at(&piece, offset));
            written.doing("write", name)
        };
        workers::run(workers::cores(), || {
            // The writer makes nothing meanwhile, so others must be able to take what it has left.
            let numbers = (0..trailer).into_par_iter().with_max_len(1);
            numbers.try_for_each(|number| {
                let pen = match make(number)? > MOST_WAITING {
                    true => pen.lock().ok(),
                    false => pen.try_lock().ok(),
                };
                pen.map_or(Ok(()), |_pen| write_waiting())
            })
        })?;
        make(trailer)?;
        write_waiting()?;
        Ok(offsets[trailer + 1])
    }

    /// From front to back.
    pub(crate) fn stream(self: &Arc<Self>, mut output: &File, name: &str) -> Result<u64> {
        // Fewer wake-ups for whoever reads a pipe. Anything else refuses, harmlessly.
        let _ = rustix::pipe::fcntl_setpipe_size(output, BLOCK as usize);
        self.in_order().try_fold(0, |size, piece| {
            let piece = piece?;
            output.write_all(&piece).doing("write", name)?;
            Ok(size + piece.len() as u64)
        })
    }
}

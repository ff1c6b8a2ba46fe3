//! Cuts an archive into the bodies of requests. HTTP needs the length of each in advance.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::export::Payload;
use crate::format::BLOCK;
use crate::{Result, workers};

type Chunks = Box<dyn Iterator<Item = Result<Bytes>> + Send>;

/// What one request sends, as often as it is tried.
pub(super) enum Body {
    /// A range of the archive, made again from its source each time.
    Made(Measured, Range<u64>),
    Held(Bytes),
}

impl Body {
    pub fn len(&self) -> u64 {
        match self {
            Self::Made(_, range) => range.end - range.start,
            Self::Held(bytes) => bytes.len() as u64,
        }
    }

    pub fn chunks(&self) -> Chunks {
        match self {
            Self::Made(archive, range) => archive.chunks(range.clone()),
            Self::Held(bytes) => {
                let (bytes, step) = (bytes.clone(), BLOCK as usize);
                let starts = (0..bytes.len()).step_by(step);
                Box::new(starts.map(move |at| Ok(bytes.slice(at..bytes.len().min(at + step)))))
            }
        }
    }
}

/// An archive in which the place of each piece is known.
#[derive(Clone)]
pub(super) struct Measured {
    payload: Arc<Payload>,
    offsets: Arc<[u64]>,
}

impl Measured {
    pub fn new(payload: &Arc<Payload>) -> Result<Self> {
        Ok(Self {
            payload: Arc::clone(payload),
            offsets: payload.offsets()?.into(),
        })
    }

    pub fn size(&self) -> u64 {
        self.offsets[self.offsets.len() - 1]
    }

    pub fn whole(&self) -> Body {
        Body::Made(self.clone(), 0..self.size())
    }

    pub fn parts(&self, part_size: u64) -> impl Iterator<Item = Result<Body>> + Send {
        let part = move |start| start..self.size().min(start + part_size);
        let starts = (0..self.size()).step_by(part_size as usize);
        starts.map(move |start| Ok(Body::Made(self.clone(), part(start))))
    }

    fn chunks(&self, range: Range<u64>) -> Chunks {
        let first = self.offsets.partition_point(|&start| start <= range.start) - 1;
        let pieces = first..self.offsets.partition_point(|&start| start < range.end);
        let is_whole = range == (0..self.size());
        let Self { payload, offsets } = self.clone();
        let make = move |number: usize| {
            let (start, end) = (offsets[number], offsets[number + 1]);
            let wanted =
                (range.start.max(start) - start) as usize..(range.end.min(end) - start) as usize;
            Ok(Bytes::from_owner(payload.piece(number)?).slice(wanted))
        };
        // Parts have a thread each already.
        if is_whole {
            Box::new(workers::in_order(pieces, make))
        } else {
            Box::new(pieces.map(make))
        }
    }
}

/// Collects each part in memory, which spares a compressed archive the pass that measures it.
/// All but the last have exactly `part_size` bytes, as some stores demand.
pub(super) fn gather(
    payload: &Arc<Payload>,
    part_size: usize,
) -> impl Iterator<Item = Result<Body>> + Send + use<> {
    let (mut pieces, mut rest) = (payload.in_order(), Bytes::new());
    std::iter::from_fn(move || {
        let mut part = Vec::with_capacity(part_size);
        while part.len() < part_size {
            if rest.is_empty() {
                match pieces.next() {
                    Some(Ok(piece)) => rest = Bytes::from_owner(piece),
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
            }
            part.extend_from_slice(&rest.split_to(rest.len().min(part_size - part.len())));
        }
        (!part.is_empty()).then(|| Ok(Body::Held(part.into())))
    })
}

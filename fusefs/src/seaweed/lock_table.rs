//! The locks on one file, as they are stored and as this mount remembers its own.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;
use prost::Message;

use crate::store::{Lock, LockMode, Node};

/// Mounts of different releases share these, so the field numbers are fixed.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Row {
    #[prost(fixed64, tag = "1")]
    pub mount: u64,
    #[prost(fixed64, tag = "2")]
    pub owner: u64,
    #[prost(bool, tag = "3")]
    pub whole_file: bool,
    #[prost(bool, tag = "4")]
    pub exclusive: bool,
    #[prost(uint64, tag = "5")]
    pub start: u64,
    #[prost(uint64, tag = "6")]
    pub end: u64,
    /// By the filer's clock.
    #[prost(int64, tag = "7")]
    pub expires_ns: i64,
}

#[derive(Message)]
pub struct Table {
    #[prost(message, repeated, tag = "1")]
    pub rows: Vec<Row>,
}

impl Row {
    pub fn meets(&self, other: &Self) -> bool {
        self.whole_file == other.whole_file && self.start <= other.end && other.start <= self.end
    }

    pub fn excludes(&self, other: &Self) -> bool {
        self.meets(other)
            && (self.exclusive || other.exclusive)
            && (self.mount, self.owner) != (other.mount, other.owner)
    }
}

/// The rows after their owner has given up the range of `new`, and taken `new` if `holds`.
pub fn replaced(rows: &[Row], mut new: Row, holds: bool) -> Vec<Row> {
    let mut kept = Vec::new();
    let asked = new;
    for row in rows {
        let touches = Row {
            start: row.start.saturating_sub(1),
            end: row.end + 1,
            ..*row
        }
        .meets(&asked);
        if row.owner != new.owner || !touches {
            kept.push(*row);
        } else if holds && row.exclusive == new.exclusive {
            (new.start, new.end) = (new.start.min(row.start), new.end.max(row.end));
        } else {
            kept.extend((row.start < asked.start).then(|| Row {
                end: row.end.min(asked.start - 1),
                ..*row
            }));
            kept.extend((row.end > asked.end).then(|| Row {
                start: row.start.max(asked.end + 1),
                ..*row
            }));
        }
    }
    kept.extend(holds.then_some(new));
    kept
}

/// This mount's locks on one file.
#[derive(Clone)]
pub struct Held {
    pub rows: Vec<Row>,
    pub renewed: Instant,
    /// Another mount has taken them over.
    pub lost: bool,
}

pub struct Locks {
    pub mount: u64,
    pub held: Mutex<HashMap<Node, Held>>,
    /// A reading of the filer's clock, and when it was taken.
    pub clock: Mutex<Option<(i64, Instant)>>,
}

impl Locks {
    pub fn new() -> Self {
        Self {
            mount: u64::from_le_bytes(crate::random()),
            held: Mutex::default(),
            clock: Mutex::default(),
        }
    }

    pub fn row(&self, lock: &Lock) -> Row {
        let Lock {
            whole_file,
            owner,
            mode,
            start,
            end,
        } = *lock;
        Row {
            mount: self.mount,
            owner,
            whole_file,
            exclusive: mode == LockMode::Exclusive,
            start,
            end,
            expires_ns: 0,
        }
    }

    pub fn record(&self, node: Node, held: Held) {
        let mut all = self.held.lock();
        if held.rows.is_empty() {
            all.remove(&node)
        } else {
            all.insert(node, held)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_split_and_join_as_posix_says() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut rows, mut model) = (Vec::new(), [None; 24]);
        for _ in 0..2000 {
            let start = random.u64(..24);
            let new = Row {
                start,
                end: random.u64(start..24),
                exclusive: random.bool(),
                ..Row::default()
            };
            let holds = random.u8(..3) > 0;
            rows = replaced(&rows, new, holds);
            model[new.start as usize..=new.end as usize].fill(holds.then_some(new.exclusive));
            let mut shown = [None; 24];
            rows.iter().for_each(|row| {
                shown[row.start as usize..=row.end as usize].fill(Some(row.exclusive))
            });
            assert_eq!(shown, model);
            assert_eq!(
                rows.len(),
                model
                    .chunk_by(PartialEq::eq)
                    .filter(|run| run[0].is_some())
                    .count()
            );
        }
    }
}

//! `flock` and `fcntl` locks across hosts.
//!
//! Each locked file has a table in the filer's key-value store, changed under a lease. It outlasts
//! a restart of the filer. A mount renews its rows; once they have expired, a mount that wants a
//! conflicting lock removes them, and their holder can no longer commit to that file.

use std::time::{Duration, Instant};

use prost::Message;

use super::client::Client;
use super::files::File;
use super::lock_table::{Held, Row, Table, replaced};
use super::retry::Attempt;
use super::workers;
use crate::store::{Errno, Lock, LockMode, Node, Result};

const TERM: Duration = Duration::from_secs(20);
const RENEW_AFTER: Duration = Duration::from_secs(4);

impl Client {
    fn filer_time(&self) -> Attempt<i64> {
        let known = self
            .locks
            .clock
            .lock()
            .filter(|(_, taken)| taken.elapsed() < TERM);
        let (reading, taken) = known.map_or_else(
            || self.filer.clock().map(|reading| (reading, Instant::now())),
            Ok,
        )?;
        *self.locks.clock.lock() = Some((reading, taken));
        Ok(reading + taken.elapsed().as_nanos() as i64)
    }

    fn table_key(&self, node: Node) -> String {
        format!("sandkeep.locks/{}/{node:x}", self.bucket)
    }

    fn rows(&self, node: Node) -> Attempt<Vec<Row>> {
        Ok(Table::decode(&self.filer.value(&self.table_key(node))?[..])
            .map_err(|_| Errno::IO)?
            .rows)
    }

    /// Renews this mount's rows for a file, with one change if there is one.
    fn rewrite_table(&self, node: Node, change: Option<&Lock>) -> Result<()> {
        let key = self.table_key(node);
        self.leases.transact(|turn| {
            turn.hold(&key)?;
            let (renewed, now) = (Instant::now(), self.filer_time()?);
            let (stored, mut others): (Vec<_>, _) = self
                .rows(node)?
                .into_iter()
                .partition(|row| row.mount == self.locks.mount);
            let mut held = self.locks.held.lock().get(&node).cloned().unwrap_or(Held {
                rows: Vec::new(),
                renewed,
                lost: false,
            });
            held.lost |= stored.is_empty() && !held.rows.is_empty();
            if let Some(lock) = change {
                let (new, holds) = (self.locks.row(lock), lock.mode != LockMode::Unlocked);
                if holds {
                    let expired: Vec<_> = others
                        .iter()
                        .filter(|row| row.excludes(&new) && row.expires_ns < now)
                        .map(|row| row.mount)
                        .collect();
                    others.retain(|row| !expired.contains(&row.mount));
                    if held.lost
                        || others
                            .iter()
                            .chain(&held.rows)
                            .any(|row| row.excludes(&new))
                    {
                        return Err(if held.lost { Errno::IO } else { Errno::AGAIN }.into());
                    }
                }
                held.rows = replaced(&held.rows, new, holds);
            }
            if !held.lost {
                others.extend(held.rows.iter().map(|row| Row {
                    expires_ns: now + TERM.as_nanos() as i64,
                    ..*row
                }));
                turn.confirm()?;
                self.filer
                    .set_value(&key, Table { rows: others }.encode_to_vec())?;
            }
            self.locks.record(node, Held { renewed, ..held });
            Ok(())
        })
    }

    /// A lock brings the file up to date, and giving one up publishes what was written under it.
    pub fn lock(&self, file: &File, lock: &Lock) -> Result<()> {
        let (inode, node) = (&file.inode, file.inode.node);
        if lock.mode == LockMode::Unlocked && !self.locks.held.lock().contains_key(&node) {
            return Ok(());
        }
        let committed = self.with_content(inode, |content| self.commit(inode, content, false));
        let changed = self.rewrite_table(node, Some(lock));
        if lock.mode != LockMode::Unlocked {
            return changed
                .and(committed)
                .and_then(|()| self.with_content(inode, |content| self.refresh(inode, content)));
        }
        let held = self.locks.held.lock().get(&node).cloned();
        if let Some(held) = held.filter(|_| changed.is_err()) {
            // No longer renewed, it will expire.
            self.locks.record(
                node,
                Held {
                    rows: replaced(&held.rows, self.locks.row(lock), false),
                    ..held
                },
            );
        }
        committed.and(changed)
    }

    pub fn conflicting_lock(&self, file: &File, lock: &Lock) -> Result<Option<Lock>> {
        let wanted = self.locks.row(lock);
        let (now, rows) = self
            .filer
            .patience
            .persist(|| Ok((self.filer_time()?, self.rows(file.inode.node)?)))?;
        Ok(rows
            .iter()
            .find(|row| row.excludes(&wanted) && row.expires_ns >= now)
            .map(|row| {
                let mode = if row.exclusive {
                    LockMode::Exclusive
                } else {
                    LockMode::Shared
                };
                Lock {
                    mode,
                    start: row.start,
                    end: row.end,
                    ..*lock
                }
            }))
    }

    /// Fails if the file's writers wrongly believe that they hold a lock on it.
    pub fn check_locks(&self, node: Node) -> Result<()> {
        if self
            .locks
            .held
            .lock()
            .get(&node)
            .is_some_and(|held| held.renewed.elapsed() > 2 * RENEW_AFTER)
        {
            self.rewrite_table(node, None)?;
        }
        if self
            .locks
            .held
            .lock()
            .get(&node)
            .is_some_and(|held| held.lost)
        {
            Err(Errno::IO)
        } else {
            Ok(())
        }
    }

    pub fn renew_locks(&self) {
        let is_due = |held: &Held| !held.lost && held.renewed.elapsed() > RENEW_AFTER;
        let due: Vec<_> = self
            .locks
            .held
            .lock()
            .iter()
            .filter(|(_, held)| is_due(held))
            .map(|(&node, _)| node)
            .collect();
        // A failure is logged, and the next commit tries again.
        workers::for_each(&due, |&node| _ = self.rewrite_table(node, None));
    }
}

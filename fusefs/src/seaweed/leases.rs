//! Takes turns with other sandkeep mounts, because the filer has no atomic update.
//!
//! Whoever changes an entry holds the lease of its directory. A lease is kept for a moment after
//! use, so a burst of changes pays for it once. While it is held no other mount changes that
//! directory, which saves two more round trips: names known to be missing need no lookup, and a
//! new file stays *unborn*, known only here, until it is closed or the lease is given up.

mod turn;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

pub use self::turn::Turn;
use super::filer::{Filer, Place};
use super::proto::Entry;
use super::retry::{Attempt, Fault};
use super::workers;
use crate::store::Result;

/// How long a mount that has died or been cut off can hold up others.
const TERM: Duration = Duration::from_secs(10);
const RENEW_AFTER: Duration = Duration::from_secs(2);
/// This often the holder asks whether another mount is waiting, and if so lets go.
const LONGEST_HOLD: Duration = Duration::from_millis(400);
/// Unborn files that the filer has not taken by then are given up; their `close` reports it.
const ABANDON_AFTER: Duration = Duration::from_secs(40);

struct Lease {
    /// A thread of this mount is using it.
    busy: bool,
    token: Option<String>,
    /// The token is known to be good.
    confirmed: bool,
    acquired: Instant,
    renewed: Instant,
    /// When others last had the chance to take it.
    offered: Instant,
    /// When to let go, unless it is used again.
    idle_until: Instant,
    /// How long to keep it after a use. Grows while it is reused.
    linger: Duration,
    known: Known,
    unborn: HashMap<String, Entry>,
}

/// What has been learnt about a directory during one tenure.
#[derive(Default)]
struct Known {
    exists: bool,
    /// All of its names, if this mount has made it.
    names: Option<HashSet<String>>,
    missing: Option<String>,
    /// The subdirectory that was updated last, and when.
    updated: Option<(Instant, Entry)>,
}

impl Lease {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            busy: false,
            token: None,
            confirmed: false,
            acquired: now,
            renewed: now,
            offered: now,
            idle_until: now,
            linger: Duration::ZERO,
            known: Known::default(),
            unborn: HashMap::new(),
        }
    }

    fn needs_renewal(&self) -> bool {
        self.confirmed && self.renewed.elapsed() > RENEW_AFTER
    }

    /// Identifies the present tenure, if there is one.
    fn tenure(&self) -> Option<Instant> {
        (self.confirmed && self.renewed.elapsed() < 2 * RENEW_AFTER).then_some(self.acquired)
    }
}

type Table = HashMap<String, Lease>;

pub struct Leases {
    filer: Arc<Filer>,
    table: Mutex<Table>,
    freed: Condvar,
    /// When the keeper will look next.
    due: Mutex<Instant>,
    due_sooner: Condvar,
}

impl Leases {
    pub fn new(filer: Arc<Filer>) -> Self {
        Self {
            filer,
            table: Mutex::default(),
            freed: Condvar::new(),
            due: Instant::now().into(),
            due_sooner: Condvar::new(),
        }
    }

    /// Runs `work` until it has a definite outcome. After any failure of the network it starts
    /// over with its leases taken anew, so it must be able to tell whether it already took effect.
    pub fn transact<T>(&self, mut work: impl FnMut(&mut Turn) -> Attempt<T>) -> Result<T> {
        let mut in_doubt = false;
        self.filer.patience.persist(|| {
            let mut turn = Turn::new(self, in_doubt);
            let outcome = work(&mut turn);
            in_doubt |= matches!(outcome, Err(Fault::Transient(_)));
            turn.end(outcome.as_ref().err());
            outcome
        })
    }

    /// The entry at a place now. Needs no lease, but uses what one has taught.
    pub fn find(&self, place: &Place) -> Attempt<Option<Entry>> {
        let mut tenure = None;
        if let Some(lease) = self.table.lock().get(&place.directory) {
            if let Some(entry) = lease.unborn.get(&place.name) {
                return Ok(Some(entry.clone()));
            }
            tenure = lease.tenure();
            let Known { names, missing, .. } = &lease.known;
            let is_missing = missing.as_ref() == Some(&place.name)
                || names
                    .as_ref()
                    .is_some_and(|names| !names.contains(&place.name));
            if tenure.is_some() && is_missing {
                return Ok(None);
            }
        }
        let found = self.filer.find(place)?;
        if found.is_none() && tenure.is_some() {
            self.with(&place.directory, |lease| {
                if lease.tenure() == tenure {
                    lease.known.missing = Some(place.name.clone());
                }
            });
        }
        Ok(found)
    }

    fn has_unborn(&self, directory: &str) -> bool {
        self.with(directory, |lease| !lease.unborn.is_empty())
    }

    /// Makes sure that the filer has all of a directory's entries.
    pub fn settle(&self, directory: &str) -> Result<()> {
        if !self.has_unborn(directory) {
            return Ok(());
        }
        self.transact(|turn| turn.enter(directory).and_then(|()| turn.settle(directory)))
    }

    /// A client that takes no leases has changed the directory.
    pub fn doubt(&self, directory: &str) {
        self.with(directory, |lease| lease.known = Known::default());
    }

    fn with<T: Default>(&self, name: &str, inspect: impl FnOnce(&mut Lease) -> T) -> T {
        self.table
            .lock()
            .get_mut(name)
            .map(inspect)
            .unwrap_or_default()
    }

    fn wake_keeper_by(&self, time: Instant) {
        let mut due = self.due.lock();
        if time < *due {
            *due = time;
            self.due_sooner.notify_one();
        }
    }

    /// Waits until something is due, or for a second, then gives up the leases that are idle and
    /// renews those in long use.
    pub fn keep(&self) {
        let mut due = self.due.lock();
        while let until = *due
            && Instant::now() < until
        {
            self.due_sooner.wait_until(&mut due, until);
        }
        *due = Instant::now() + Duration::from_secs(1);
        drop(due);
        self.tend(Instant::now());
    }

    /// Gives up every lease, as the mount ends.
    pub fn end_all(&self) {
        self.tend(Instant::now() + TERM);
    }

    fn tend(&self, now: Instant) {
        let mut names = Vec::new();
        for (name, lease) in self.table.lock().iter() {
            match lease.busy {
                true if !lease.needs_renewal() => {}
                false if lease.idle_until > now => self.wake_keeper_by(lease.idle_until),
                _ => names.push(name.clone()),
            }
        }
        // A rename holds one for each directory of its tree.
        workers::for_each(&names, |name| self.tend_one(name, now));
    }

    /// It may have been used again since it was found due.
    fn tend_one(&self, name: &str, now: Instant) {
        let mut table = self.table.lock();
        let Some(lease) = table.get_mut(name) else {
            return;
        };
        if lease.busy {
            self.renew(name, table);
        } else if lease.idle_until > now {
            self.wake_keeper_by(lease.idle_until);
        } else {
            lease.busy = true;
            drop(table);
            Turn::give_up(self, name.into());
        }
    }

    fn renew(&self, name: &str, table: MutexGuard<Table>) {
        let lease = &table[name];
        let Some(old) = lease.token.clone().filter(|_| lease.needs_renewal()) else {
            return;
        };
        drop(table);
        let asked = Instant::now();
        let mut new = self.filer.lease(name, &old, TERM).ok().flatten();
        self.with(name, |lease| {
            if lease.token.as_ref() == Some(&old) {
                (lease.confirmed, lease.renewed) = (new.is_some(), asked);
                lease.token = new.take().or(Some(old));
            }
        });
        if let Some(unwanted) = new {
            self.filer.end_lease(name, unwanted);
        }
    }
}

//! One attempt at a change, and the leases that it holds meanwhile.

use std::collections::{HashMap, HashSet};
use std::thread;
use std::time::{Duration, Instant};

use super::{ABANDON_AFTER, Known, LONGEST_HOLD, Lease, Leases, TERM};
use crate::seaweed::entry::Stamp;
use crate::seaweed::filer::Place;
use crate::seaweed::proto::Entry;
use crate::seaweed::retry::{Attempt, Fault};
use crate::store::Errno;

/// After waiting this long a turn frees what it holds and starts over, which undoes any deadlock.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
const STAND_BACK: Duration = Duration::from_millis(7);
const FIRST_LINGER: Duration = Duration::from_millis(3);
const LONGEST_LINGER: Duration = Duration::from_millis(50);
/// Other clients take no lease, so an entry can be relied on no longer than a slow lookup's answer.
const JUST_NOW: Duration = Duration::from_millis(1);

const QUEUE_TERM: Duration = Duration::from_secs(2);

/// The lease by which a waiter makes itself known.
fn queue_for(name: &str) -> String {
    format!("queue:{name}")
}

pub struct Turn<'a> {
    leases: &'a Leases,
    held: HashSet<String>,
    /// Of the entries that were found.
    stamps: HashMap<Place, Stamp>,
    /// An earlier attempt may have taken effect.
    pub in_doubt: bool,
}

impl<'a> Turn<'a> {
    pub(super) fn new(leases: &'a Leases, in_doubt: bool) -> Self {
        Self {
            leases,
            held: HashSet::new(),
            stamps: HashMap::new(),
            in_doubt,
        }
    }

    pub fn hold(&mut self, name: &str) -> Attempt<()> {
        if self.held.contains(name) {
            return Ok(());
        }
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut table = self.leases.table.lock();
        while table.get(name).is_some_and(|lease| lease.busy) {
            if self
                .leases
                .freed
                .wait_until(&mut table, deadline)
                .timed_out()
            {
                return Err(Fault::Busy(name.into()));
            }
        }
        let lease = table.entry(name.into()).or_insert_with(Lease::new);
        lease.busy = true;
        let age = lease.tenure().map(|_| lease.offered.elapsed());
        drop(table);
        self.held.insert(name.into());
        match age {
            Some(age) if age < LONGEST_HOLD => return Ok(()),
            Some(_) => {
                self.settle(name)?;
                if self.prolong(name)? {
                    return Ok(());
                }
                self.let_go(name);
                thread::sleep(STAND_BACK);
            }
            None => self.let_go(name),
        }
        self.acquire(name, deadline)
    }

    /// Keeps the lease, and all that is known under it, unless another mount is waiting.
    fn prolong(&self, name: &str) -> Attempt<bool> {
        let (filer, asked) = (&self.leases.filer, Instant::now());
        let Some(probe) = filer.lease(&queue_for(name), "", QUEUE_TERM)? else {
            return Ok(false);
        };
        filer.end_lease(&queue_for(name), probe);
        let old = self
            .leases
            .with(name, |lease| lease.token.clone())
            .unwrap_or_default();
        let Some(new) = filer.lease(name, &old, TERM)? else {
            return Ok(false);
        };
        self.leases.with(name, |lease| {
            (lease.token, lease.renewed, lease.offered) = (Some(new), asked, asked)
        });
        Ok(true)
    }

    fn acquire(&self, name: &str, deadline: Instant) -> Attempt<()> {
        let filer = &self.leases.filer;
        let (mut pause, mut queued) = (LONGEST_PAUSE / 8, None);
        let outcome = loop {
            let asked = Instant::now();
            if let token @ Some(_) = filer.lease(name, "", TERM)? {
                self.leases.with(name, |lease| {
                    (lease.token, lease.confirmed) = (token, true);
                    (lease.acquired, lease.renewed, lease.offered) = (asked, asked, asked);
                });
                break Ok(());
            }
            if asked >= deadline {
                break Err(Fault::Busy(name.into()));
            }
            if pause == LONGEST_PAUSE && queued.is_none() {
                queued = filer.lease(&queue_for(name), "", QUEUE_TERM)?;
            }
            thread::sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0));
            pause = (pause * 2).min(LONGEST_PAUSE);
        };
        if let Some(token) = queued {
            filer.end_lease(&queue_for(name), token);
        }
        outcome
    }

    fn let_go(&self, name: &str) {
        let token = self.leases.with(name, |lease| {
            (lease.confirmed, lease.known) = (false, Known::default());
            lease.token.take()
        });
        if let Some(token) = token {
            self.leases.filer.end_lease(name, token);
        }
    }

    /// Holds a directory, which then cannot be removed or renamed, having checked that it is there.
    pub fn enter(&mut self, directory: &str) -> Attempt<()> {
        self.hold(directory)?;
        if directory != "/" && !self.leases.with(directory, |lease| lease.known.exists) {
            if !self
                .leases
                .filer
                .find(&Place::of(directory))?
                .is_some_and(|entry| entry.is_directory)
            {
                self.leases.with(directory, |lease| lease.unborn.clear());
                return Err(Errno::STALE.into());
            }
            self.leases
                .with(directory, |lease| lease.known.exists = true);
        }
        Ok(())
    }

    /// The entry at a place, which stays as it is for the rest of this turn.
    pub fn find(&mut self, place: &Place) -> Attempt<Option<Entry>> {
        self.hold(&place.directory)?;
        // If the lease has lapsed since they were made, their directory may be gone.
        if self.leases.has_unborn(&place.directory) {
            self.enter(&place.directory)?;
        }
        if self.in_doubt {
            self.settle(&place.directory)?;
        }
        let found = self.leases.find(place)?;
        Ok(self.noting_stamp(place, found))
    }

    /// The same without asking, for a directory that was updated just now. Programs set owner, mode
    /// and time one after the other.
    pub fn recall(&mut self, place: &Place) -> Attempt<Option<Entry>> {
        self.hold(&place.directory)?;
        let updated = (self.leases).with(&place.directory, |lease| lease.known.updated.take());
        let entry = updated
            .filter(|(when, entry)| entry.name == place.name && when.elapsed() < JUST_NOW)
            .map(|(_, entry)| entry);
        Ok(self.noting_stamp(place, entry))
    }

    fn noting_stamp(&mut self, place: &Place, found: Option<Entry>) -> Option<Entry> {
        found.inspect(|entry| drop(self.stamps.insert(place.clone(), entry.stamp())))
    }

    /// Fails unless every lease will outlast a call that starts now.
    pub fn confirm(&self) -> Attempt<()> {
        let table = self.leases.table.lock();
        match self
            .held
            .iter()
            .find(|name| table.get(*name).and_then(Lease::tenure).is_none())
        {
            Some(name) => Err(Fault::transient(format!("the lease of {name} has lapsed"))),
            None => Ok(()),
        }
    }

    /// Replaces an entry that `find` has returned. Returns it as stored.
    pub fn update(&self, directory: &str, entry: Entry) -> Attempt<Entry> {
        self.confirm()?;
        if !self
            .leases
            .with(directory, |lease| lease.unborn.contains_key(&entry.name))
        {
            let stamp = self.stamps.get(&Place::new(directory, &entry.name));
            let stamp = stamp.ok_or(Errno::STALE)?.clone();
            let stored = self.leases.filer.update(directory, entry, stamp)?;
            let updated = (stored.is_directory).then(|| (Instant::now(), stored.clone()));
            (self.leases).with(directory, |lease| lease.known.updated = updated);
            return Ok(stored);
        }
        let created = match self.leases.filer.create(directory, &entry) {
            Ok(()) => Ok(()),
            // The answer to an attempt to publish it may have been lost.
            Err(Fault::Refused(Errno::EXIST)) => Err(Fault::transient("the name is taken")),
            Err(fault) => return Err(fault),
        };
        self.leases
            .with(directory, |lease| lease.unborn.remove(&entry.name));
        created.map(|()| entry)
    }

    pub fn create(&self, directory: &str, entry: &Entry) -> Attempt<()> {
        self.confirm()?;
        self.added(&Place::new(directory, &entry.name));
        self.leases.filer.create(directory, entry)
    }

    /// Creates a directory, holding it from the start so that it is known to be empty.
    pub fn create_directory(&mut self, place: &Place, entry: &Entry) -> Attempt<()> {
        self.hold(&place.path())?;
        self.create(&place.directory, entry)?;
        self.leases.with(&place.path(), |lease| {
            lease.known = Known {
                exists: true,
                names: Some(HashSet::new()),
                ..Known::default()
            };
            lease.linger = LONGEST_LINGER / 2;
        });
        Ok(())
    }

    /// Creates a file that the filer hears of later.
    pub fn conceive(&self, directory: &str, entry: &Entry) -> Attempt<()> {
        self.confirm()?;
        self.added(&Place::new(directory, &entry.name));
        self.leases.with(directory, |lease| {
            lease.unborn.insert(entry.name.clone(), entry.clone())
        });
        Ok(())
    }

    pub fn added(&self, place: &Place) {
        self.leases.with(&place.directory, |lease| {
            lease.known.updated = None;
            lease.known.missing.take_if(|name| *name == place.name);
            lease
                .known
                .names
                .as_mut()
                .map(|names| names.insert(place.name.clone()))
        });
    }

    /// Says whether there was such an entry.
    pub fn delete(&self, place: &Place, with_data: bool) -> Attempt<bool> {
        self.confirm()?;
        let was_unborn = self
            .leases
            .with(&place.directory, |lease| lease.unborn.remove(&place.name))
            .is_some();
        // An attempt to publish it may have got through unacknowledged.
        let existed = self.leases.filer.delete(place, with_data)? || was_unborn;
        self.leases.with(&place.directory, |lease| {
            lease
                .known
                .names
                .as_mut()
                .map(|names| names.remove(&place.name))
        });
        Ok(existed)
    }

    /// Forgets what was known of a directory that has been removed, moved or replaced.
    pub fn left(&self, directory: &str) {
        self.leases.doubt(directory);
    }

    /// Publishes a held directory's unborn files, as yet empty.
    pub fn settle(&self, directory: &str) -> Attempt<()> {
        while let Some(entry) = self
            .leases
            .with(directory, |lease| lease.unborn.values().next().cloned())
        {
            match self.leases.filer.create(directory, &entry) {
                // If the name was taken, or is refused, the file's own commit finds that out.
                Ok(()) | Err(Fault::Refused(_)) => {}
                Err(fault) => return Err(fault),
            }
            self.leases
                .with(directory, |lease| lease.unborn.remove(&entry.name));
        }
        Ok(())
    }

    pub(super) fn end(self, fault: Option<&Fault>) {
        let now = Instant::now();
        let mut earliest = now + TERM;
        let mut table = self.leases.table.lock();
        for name in &self.held {
            let Some(lease) = table.get_mut(name) else {
                continue;
            };
            lease.busy = false;
            // A directory that is being filled is worth keeping while its subdirectories are.
            let is_filling = lease
                .known
                .names
                .as_ref()
                .is_some_and(|names| names.len() > 8)
                && lease.unborn.is_empty();

            lease.linger = match fault {
                None | Some(Fault::Refused(_)) if is_filling => LONGEST_HOLD,
                None | Some(Fault::Refused(_)) => {
                    (lease.linger * 2).clamp(FIRST_LINGER, LONGEST_LINGER)
                }
                Some(_) => Duration::ZERO,
            };
            // The filer may have restarted, and forgotten its leases.
            lease.confirmed &= !matches!(fault, Some(Fault::Transient(_)));
            lease.idle_until = now + lease.linger;
            earliest = earliest.min(lease.idle_until);
        }
        drop(table);
        self.leases.freed.notify_all();
        self.leases.wake_keeper_by(earliest);
    }

    /// Ends an idle lease that the caller has marked busy.
    pub(super) fn give_up(leases: &'a Leases, name: String) {
        let mut turn = Self::new(leases, false);
        turn.held.insert(name.clone());
        let (has_unborn, is_held) = leases.with(&name, |lease| {
            (!lease.unborn.is_empty(), lease.tenure().is_some())
        });
        let mut outcome = Ok(());
        if has_unborn && !is_held {
            turn.let_go(&name);
            outcome = turn
                .acquire(&name, Instant::now())
                .and_then(|()| turn.enter(&name));
        }
        let failed = outcome.and_then(|()| turn.settle(&name)).is_err();
        turn.let_go(&name);
        let mut table = leases.table.lock();
        match table.get_mut(&name) {
            Some(lease) if failed && lease.acquired.elapsed() < ABANDON_AFTER => {
                (lease.busy, lease.idle_until) = (false, Instant::now() + LONGEST_HOLD);
            }
            _ => drop(table.remove(&name)),
        }
        drop(table);
        leases.freed.notify_all();
    }
}

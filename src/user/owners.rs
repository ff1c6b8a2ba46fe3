//! The names of files' owners, kept for as long as the account files stay the same.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use super::{GROUP, PASSWD, accounts};

const MOMENT: Duration = Duration::from_millis(1);

pub struct Owners {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
    version: [Option<SystemTime>; 2],
}

/// The last names that were read, and when the files were last seen to be unchanged.
static LAST: Mutex<Option<(Arc<Owners>, Instant)>> = Mutex::new(None);

impl Owners {
    /// Reads the account files again only if they have changed.
    pub fn current() -> Arc<Self> {
        let version = [PASSWD, GROUP].map(|path| std::fs::metadata(path).ok()?.modified().ok());
        let mut last = LAST.lock().unwrap();
        let owners = match last.take() {
            Some((owners, _)) if owners.version == version => owners,
            _ => Arc::new(Self {
                users: accounts(PASSWD).names(),
                groups: accounts(GROUP).names(),
                version,
            }),
        };
        *last = Some((owners.clone(), Instant::now()));
        owners
    }

    /// For one file, which costs less to read than the account files do to look at. They are not
    /// looked at if they named both of its ids a moment ago.
    pub fn naming(uid: u32, gid: u32) -> Arc<Self> {
        let last = LAST.lock().unwrap().clone();
        let recent = last.filter(|(owners, seen)| {
            seen.elapsed() < MOMENT
                && owners.users.contains_key(&uid)
                && owners.groups.contains_key(&gid)
        });
        recent.map_or_else(Self::current, |(owners, _)| owners)
    }

    pub fn user(&self, uid: u32) -> String {
        (self.users.get(&uid).cloned()).unwrap_or_else(|| uid.to_string())
    }

    pub fn group(&self, gid: u32) -> String {
        (self.groups.get(&gid).cloned()).unwrap_or_else(|| gid.to_string())
    }
}

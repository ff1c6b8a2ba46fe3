//! This process's soft limit on open files. None stands for no limit.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn get() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

/// As far as it goes.
pub fn raise() -> rustix::io::Result<()> {
    set(getrlimit(Resource::Nofile).maximum)
}

pub fn set(current: Option<u64>) -> rustix::io::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current, ..limit })
}

//! This process's soft limit on open files. None stands for no limit.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// As far as it goes. Returns what it was.
pub fn raise() -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    set(maximum).ok();
    current
}

pub fn set(current: Option<u64>) -> rustix::io::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current, ..limit })
}

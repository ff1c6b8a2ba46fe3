//! How much memory this process may use. In a container, `/proc/meminfo` tells only of the host.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use procfs::{Current, Meminfo, ProcResult};

/// How a version of cgroups names things.
struct Names {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The part of the usage that the kernel can take back.
    cache: [&'static str; 2],
}

const V1: Names = Names {
    mount: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Names = Names {
    mount: "/sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

struct Group {
    dir: PathBuf,
    names: &'static Names,
}

impl Group {
    /// This process's, and those above it, whose limits hold too.
    fn all() -> Vec<Self> {
        let listed = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let path_after = |key| listed.lines().find_map(|line| line.split_once(key));
        let (names, own) = match path_after(":memory:/") {
            Some((_, own)) => (&V1, own),
            None => (&V2, path_after("0::/").unwrap_or_default().1),
        };
        let group = |path| Self {
            dir: Path::new(names.mount).join(path),
            names,
        };
        Path::new(own).ancestors().map(group).collect()
    }

    fn number(&self, file: &str) -> Option<u64> {
        let text = read_to_string(self.dir.join(file)).ok()?;
        text.trim().parse().ok()
    }

    fn limit(&self) -> Option<u64> {
        self.number(self.names.limit)
    }

    fn available(&self) -> Option<u64> {
        let stat = read_to_string(self.dir.join("memory.stat")).ok()?;
        let cache = (stat.lines().filter_map(|line| line.split_once(' ')))
            .filter(|(name, _)| self.names.cache.contains(name))
            .filter_map(|(_, bytes)| bytes.parse::<u64>().ok());
        let held = self.number(self.names.usage)?.saturating_sub(cache.sum());
        Some(self.limit()?.saturating_sub(held))
    }
}

pub fn total() -> ProcResult<u64> {
    let limits = Group::all().into_iter().filter_map(|it| it.limit());
    Ok(limits.fold(Meminfo::current()?.mem_total, u64::min))
}

pub fn available() -> ProcResult<u64> {
    let rooms = Group::all().into_iter().filter_map(|it| it.available());
    Ok(rooms.fold(Meminfo::current()?.mem_available.unwrap_or(0), u64::min))
}

//! Who descends from whom, and what they listen on, from `/proc`.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use procfs::ProcError;
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

#[derive(Clone, Copy)]
pub struct Descendant {
    pub pid: i32,
    pub group: i32,
}

/// Every process below `ancestors`, parents first.
pub fn descendants(ancestors: impl IntoIterator<Item = i32>) -> Vec<Descendant> {
    let mut children: HashMap<i32, Vec<Descendant>> = HashMap::new();
    let everyone = procfs::process::all_processes().into_iter().flatten();
    for stat in everyone.filter_map(|process| process.ok()?.stat().ok()) {
        let (pid, group) = (stat.pid, stat.pgrp);
        (children.entry(stat.ppid).or_default()).push(Descendant { pid, group });
    }
    let mut found = Vec::new();
    let mut parents: Vec<i32> = ancestors.into_iter().collect();
    while let Some(parent) = parents.pop() {
        let brood = children.remove(&parent).unwrap_or_default();
        parents.extend(brood.iter().map(|child| child.pid));
        found.extend(brood);
    }
    found
}

/// The TCP addresses, among those with one of `ports`, where descendants of `ancestor` listen.
pub fn listeners(ancestor: i32, ports: &[u16]) -> Vec<SocketAddr> {
    let tables = [procfs::net::tcp(), procfs::net::tcp6()];
    let mut sockets: Vec<_> = tables.into_iter().flatten().flatten().collect();
    sockets.retain(|it| it.state == TcpState::Listen && ports.contains(&it.local_address.port()));
    if sockets.is_empty() {
        return Vec::new();
    }
    let family = descendants([ancestor]).into_iter();
    let family = Vec::from_iter(family.filter_map(|it| Process::new(it.pid).ok()));
    let held: HashSet<u64> = family.iter().flat_map(socket_inodes).collect();
    // A container may not show the descriptors of one that has become another user.
    let is_hidden = |it: &&Process| matches!(it.exe(), Err(ProcError::PermissionDenied(_)));
    let hidden = family.iter().filter(is_hidden);
    let users: HashSet<u32> = hidden
        .filter_map(|it| Some(it.status().ok()?.euid))
        .collect();
    sockets.retain(|socket| held.contains(&socket.inode) || users.contains(&socket.uid));
    sockets.iter().map(|socket| socket.local_address).collect()
}

pub fn socket_inodes(process: &Process) -> Vec<u64> {
    let descriptors = process.fd().into_iter().flatten().flatten();
    let inodes = descriptors.filter_map(|descriptor| match descriptor.target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    });
    inodes.collect()
}

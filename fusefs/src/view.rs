//! A chain of archives as a read-only store. Names and metadata come from the index, which is in
//! memory; data is fetched as it is read. A node is its entry's number, plus one.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use archive::tree::{Change, Entry};
use archive::{Cache, Tree, printable};
use bytes::Bytes;

use crate::store::{
    Attr, Errno, FileType, Node, OFlags, Opened, Profile, Result, Sink, Space, Store, time_from,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Deletions {
    Hidden,
    /// As a lower layer of an overlay shows them.
    Whiteouts,
}

pub struct View {
    tree: Tree,
    cache: Arc<Cache>,
    /// Every entry that is shown, by parent and then by name.
    children: Vec<u32>,
    /// What each entry has in links besides its own name.
    more_links: HashMap<u32, u32>,
    /// Every ctime. It differs from any in the image, so a diff takes nothing here for untouched.
    mounted: SystemTime,
}

impl View {
    pub fn new(tree: Tree, cache: Arc<Cache>, deletions: Deletions) -> Self {
        let (mut children, mut more_links) = (Vec::new(), HashMap::new());
        for (at, entry) in (0..).zip(&tree.entries).skip(1) {
            if entry.exists()
                || entry.change == Change::Deleted && deletions == Deletions::Whiteouts
            {
                children.push(at);
            }
            if let Some(linked) = entry
                .rare()
                .link_to
                .or(entry.is_dir().then_some(entry.parent))
            {
                *more_links.entry(linked).or_default() += 1;
            }
        }
        children.sort_by_key(|&at| tree.entries[at as usize].parent);
        Self {
            tree,
            cache,
            children,
            more_links,
            mounted: SystemTime::now(),
        }
    }

    fn entry(&self, node: Node) -> Result<&Entry> {
        self.tree
            .entries
            .get(node.wrapping_sub(1) as usize)
            .ok_or(Errno::STALE)
    }

    fn children(&self, directory: Node) -> &[u32] {
        let parent = |at: &u32| Node::from(self.tree.entries[*at as usize].parent) + 1;
        let rest = &self.children[self.children.partition_point(|at| parent(at) < directory)..];
        &rest[..rest.partition_point(|at| parent(at) == directory)]
    }

    fn attr(&self, at: u32) -> Attr {
        let at = self.tree.entries[at as usize].rare().link_to.unwrap_or(at);
        let entry = &self.tree.entries[at as usize];
        let (major, minor) = entry.rare().device;
        let mtime = time_from(entry.mtime.seconds, entry.mtime.nanos);
        Attr {
            node: Node::from(at) + 1,
            generation: 0,
            kind: if entry.exists() {
                entry.kind()
            } else {
                FileType::CharacterDevice
            },
            permissions: (entry.mode & 0o7777) as u16,
            links: 1 + u32::from(entry.is_dir()) + self.more_links.get(&at).unwrap_or(&0),
            uid: entry.uid,
            gid: entry.gid,
            device: rustix::fs::makedev(major, minor) as u32,
            size: entry.size.max(entry.rare().symlink_target.len() as u64),
            blocks: entry.stored_len().div_ceil(512),
            atime: mtime,
            mtime,
            ctime: self.mounted,
        }
    }
}

impl Store for View {
    type File = Node;
    type Listing = Node;

    fn profile(&self) -> Profile {
        let is_acl = |(name, _): &(Vec<u8>, _)| name.starts_with(b"system.posix_acl_");
        Profile {
            trust: Duration::from_secs(365 * 24 * 3600),
            // A read that waits for the network holds one.
            threads: 8,
            shared: false,
            backing_depth: None,
            acls: self
                .tree
                .entries
                .iter()
                .any(|entry| entry.rare().xattrs.iter().any(is_acl)),
        }
    }

    fn is_local(&self) -> bool {
        self.cache.is_downloaded()
    }

    fn lookup(&self, parent: Node, name: &OsStr) -> Result<Attr> {
        let children = self.children(parent);
        let found = children
            .binary_search_by_key(&name.as_bytes(), |&at| &self.tree.entries[at as usize].name);
        found
            .map(|position| self.attr(children[position]))
            .or(Err(Errno::NOENT))
    }

    fn getattr(&self, node: Node) -> Result<Attr> {
        self.entry(node).map(|_| self.attr((node - 1) as u32))
    }

    fn readlink(&self, node: Node) -> Result<OsString> {
        Ok(OsStr::from_bytes(&self.entry(node)?.rare().symlink_target).into())
    }

    fn open(&self, node: Node, _: OFlags) -> Result<Opened<Node>> {
        Ok(Opened {
            file: node,
            same_content: true,
            same_attr: true,
        })
    }

    fn unopened(&self, node: Node) -> Option<Node> {
        Some(node)
    }

    fn read(&self, &node: &Node, offset: u64, size: usize) -> Result<Vec<Bytes>> {
        self.cache
            .read(self.entry(node)?, offset, size)
            .map(|bytes| vec![bytes.into()])
            .map_err(|error| {
                tracing::error!(
                    "cannot read {}: {error}",
                    printable(&self.tree.path(node as usize - 1))
                );
                Errno::IO
            })
    }

    fn seek(&self, &node: &Node, offset: u64, hole: bool) -> Result<u64> {
        let entry = self.entry(node)?;
        match entry.stored_runs(offset..entry.size).next() {
            Some((start, stored)) if hole && start == offset => {
                Ok(start + (stored.end - stored.start))
            }
            _ if hole && offset < entry.size => Ok(offset),
            Some((start, _)) => Ok(start),
            None => Err(Errno::NXIO),
        }
    }

    fn open_listing(&self, node: Node) -> Result<Node> {
        Ok(node)
    }

    fn list(&self, directory: &mut Node, offset: u64, sink: &mut Sink) -> Result<()> {
        let rest = self
            .children(*directory)
            .get(offset as usize..)
            .unwrap_or_default();
        for (next, &at) in (offset + 1..).zip(rest) {
            if !sink(
                OsStr::from_bytes(&self.tree.entries[at as usize].name),
                &self.attr(at),
                next,
            ) {
                break;
            }
        }
        Ok(())
    }

    fn xattr(&self, node: Node, name: &OsStr) -> Result<Vec<u8>> {
        let found = self
            .entry(node)?
            .rare()
            .xattrs
            .iter()
            .find(|(key, _)| key == name.as_bytes());
        found.map(|(_, value)| value.clone()).ok_or(Errno::NODATA)
    }

    fn xattr_names(&self, node: Node) -> Result<Vec<u8>> {
        Ok(self
            .entry(node)?
            .rare()
            .xattrs
            .iter()
            .flat_map(|(name, _)| name.iter().chain(&[0]))
            .copied()
            .collect())
    }

    fn space(&self) -> Result<Space> {
        Ok(Space {
            total: self.cache.progress().1,
            files: self.children.len() as u64,
            ..Space::default()
        })
    }
}

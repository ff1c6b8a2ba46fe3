//! The SeaweedFS store: a native client of a stock filer.
//!
//! From the bottom: `filer` and `volumes` make single calls; `leases` makes changes atomic among
//! sandkeep mounts; `inode` and `content` hold what is known and what is pending; `client` holds
//! all of those, and the rest are its operations. The public modules parse what the servers send.

mod address;
pub mod blob;
mod buffers;
mod cache;
mod call;
mod client;
mod commit;
mod connect;
mod connection;
mod content;
mod entry;
mod events;
mod extents;
mod filer;
mod files;
pub mod frames;
mod grpc;
mod http;
mod inode;
mod leases;
mod listing;
mod lock_table;
mod locks;
mod namespace;
mod paths;
pub mod proto;
mod reading;
mod rename;
mod retry;
mod security;
mod siblings;
mod slots;
mod socket;
mod transfers;
mod volumes;
mod workers;
mod xattrs;

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;

pub use self::address::Address;
use self::client::Client;
use self::files::File;
use self::listing::Listing;
use crate::Kernel;
use crate::nodes::TRUST;
use crate::store::{
    Attr, Changes, FallocateFlags, Lock, New, Node, OFlags, Opened, Profile, ROOT, RenameFlags,
    Result, Sink, Space, Store, XattrFlags,
};

pub(crate) struct Seaweed {
    client: Arc<Client>,
    /// The filer's time before anything was cached.
    since_ns: i64,
}

impl Store for Seaweed {
    type File = File;
    type Listing = Listing;

    fn profile(&self) -> Profile {
        Profile {
            trust: TRUST,
            threads: 16,
            shared: true,
            acls: false,
            backing_depth: None,
        }
    }

    fn attach(&self, kernel: Kernel) {
        let (second, since_ns) = (Duration::from_secs(1), self.since_ns);
        self.client.kernel.get_or_init(|| kernel);
        self.client
            .repeat(Duration::ZERO, |client| client.leases.keep());
        self.client.repeat(second, Client::renew_locks);
        self.client.repeat(second, |_| buffers::free_one());
        // A failure is logged, and reported by the file's `close`.
        self.client
            .repeat(second, |client| _ = client.commit_all(true));
        self.client
            .repeat(Duration::ZERO, move |client| client.follow_events(since_ns));
    }

    fn detach(&self) -> Result<()> {
        self.client.ended.store(true, Ordering::Relaxed);
        let committed = self.client.commit_all(false);
        self.client.leases.end_all();
        committed
    }

    fn lookup(&self, parent: Node, name: &OsStr) -> Result<Attr> {
        self.client.lookup(parent, name)
    }

    fn forget(&self, node: Node, references: u64) {
        self.client.nodes.lock().forget(node, references);
    }

    fn surplus(&self) -> Vec<Node> {
        self.client.nodes.lock().surplus()
    }

    fn has_doubtful_name(&self, node: Node) -> bool {
        self.client.nodes.lock().has_doubtful_name(node)
    }

    fn getattr(&self, node: Node) -> Result<Attr> {
        self.client.current_attr(&*self.client.inode(node)?)
    }

    fn setattr(&self, node: Node, changes: &Changes, file: Option<&File>) -> Result<Attr> {
        self.client
            .setattr(&*self.client.inode(node)?, changes, file)
    }

    fn readlink(&self, node: Node) -> Result<OsString> {
        Ok(self
            .client
            .fetch(&*self.client.inode(node)?)?
            .attributes
            .symlink_target
            .into())
    }

    fn make(&self, parent: Node, name: &OsStr, new: &New) -> Result<Attr> {
        Ok(self.client.make(parent, name, new, false)?.0.attr())
    }

    fn create(&self, parent: Node, name: &OsStr, new: &New, _: OFlags) -> Result<(Attr, File)> {
        let (inode, entry) = self.client.make(parent, name, new, true)?;
        let file = self.client.open_new(&inode, entry);
        Ok((inode.attr(), file))
    }

    fn link(&self, node: Node, parent: Node, name: &OsStr) -> Result<Attr> {
        self.client.link(&self.client.inode(node)?, parent, name)
    }

    fn remove(&self, parent: Node, name: &OsStr, directory: bool) -> Result<()> {
        if directory {
            self.client.remove_directory(parent, name)
        } else {
            self.client.unlink(parent, name)
        }
    }

    fn rename(&self, from: (Node, &OsStr), to: (Node, &OsStr), flags: RenameFlags) -> Result<()> {
        self.client.rename(from, to, flags)
    }

    fn open(&self, node: Node, flags: OFlags) -> Result<Opened<File>> {
        self.client.open(
            &self.client.inode(node)?,
            flags & OFlags::ACCMODE != OFlags::RDONLY,
        )
    }

    fn read(&self, file: &File, offset: u64, size: usize) -> Result<Vec<Bytes>> {
        self.client.read(file, offset, size)
    }

    fn write(&self, file: &File, offset: Option<u64>, data: &[u8]) -> Result<usize> {
        self.client.write(file, offset, data).map(|()| data.len())
    }

    fn seek(&self, file: &File, offset: u64, hole: bool) -> Result<u64> {
        self.client.seek(file, offset, hole)
    }

    fn allocate(&self, file: &File, offset: u64, size: u64, mode: FallocateFlags) -> Result<()> {
        self.client.allocate(file, offset..offset + size, mode)
    }

    fn flush(&self, file: &File) -> Result<()> {
        self.client.flush(file, false)
    }

    fn release(&self, file: &File) {
        self.client.release(file);
    }

    fn sync_file(&self, file: &File, _: bool) -> Result<()> {
        self.client.flush(file, true)
    }

    fn sync_directory(&self, node: Node) -> Result<()> {
        if node == ROOT {
            self.sync_all()
        } else {
            self.client.leases.settle(&self.client.path(node)?)
        }
    }

    fn sync_all(&self) -> Result<()> {
        self.client
            .commit_all(false)
            .and_then(|()| self.client.transfers.volumes.sync(|_| true))
    }

    fn open_listing(&self, node: Node) -> Result<Listing> {
        self.getattr(node).map(|_| Listing::new(node))
    }

    fn list(&self, listing: &mut Listing, offset: u64, sink: &mut Sink) -> Result<()> {
        self.client.list(listing, offset, sink)
    }

    fn xattr(&self, node: Node, name: &OsStr) -> Result<Vec<u8>> {
        self.client.xattr(&*self.client.inode(node)?, name)
    }

    fn xattr_names(&self, node: Node) -> Result<Vec<u8>> {
        self.client.xattr_names(&*self.client.inode(node)?)
    }

    fn set_xattr(
        &self,
        node: Node,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        self.client
            .set_xattr(&*self.client.inode(node)?, name, value, flags)
    }

    fn space(&self) -> Result<Space> {
        let Client { filer, bucket, .. } = &*self.client;
        let found = filer.patience.persist(|| filer.statistics(bucket))?;
        let free = found.total_size.saturating_sub(found.used_size);
        // The filer sets no limit on the number of files.
        let free_files = u64::from(u32::MAX);
        Ok(Space {
            total: found.total_size,
            free,
            available: free,
            files: found.file_count + free_files,
            free_files,
        })
    }

    fn lock(&self, file: &File, lock: &Lock) -> Result<()> {
        self.client.lock(file, lock)
    }

    fn conflicting_lock(&self, file: &File, lock: &Lock) -> Result<Option<Lock>> {
        self.client.conflicting_lock(file, lock)
    }
}

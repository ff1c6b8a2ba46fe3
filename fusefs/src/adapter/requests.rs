//! One method for each FUSE request. Each only translates: the work is in the other modules.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use fuser::{
    FileHandle, FileType, Filesystem, INodeNo, KernelConfig, LockOwner, LockType, Mode, OpenFlags,
    Owner, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    SecurityContext, SetAttr, Whence, WriteFlags,
};

use super::convert::{attempt, checked, done, open_flags, sized, space};
use super::{Adapter, locks};
use crate::store::{Errno, FallocateFlags, RenameFlags, Store, XattrFlags};

/// A read this large is most likely the kernel reading ahead.
const READ_AHEAD: u32 = 128 << 10;

impl<S: Store> Filesystem for Adapter<S> {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.negotiate(config)
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), fuser::Errno> {
        // It may be a lock that has yet to start waiting. All else ends in bounded time.
        self.locks.interrupt(request.0).ok_or(fuser::Errno::EAGAIN)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _serving = self.pace.serve(request.pid(), false);
        let found = checked(name).and_then(|name| self.look_up(request.pid(), parent.0, name));
        self.entry(reply, found);
    }

    fn batch_forget(&self, _: &Request, nodes: &[fuser::Forget]) {
        let _serving = self.pace.serve(0, false);
        nodes
            .iter()
            .for_each(|node| self.store.forget(node.ino().0, node.nlookup()));
    }

    fn forget(&self, _: &Request, node: INodeNo, references: u64) {
        let _serving = self.pace.serve(0, false);
        self.store.forget(node.0, references);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _serving = self.pace.serve(request.pid(), false);
        let found = self.retried(request.pid(), None, self.store.getattr(node.0));
        self.attributes(reply, found);
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        wanted: SetAttr,
        handle: Option<FileHandle>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let changed = self.change(node.0, self.changes(&wanted), handle, drop_privileges);
        self.attributes(reply, changed);
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let _serving = self.pace.serve(request.pid(), false);
        let found = self.retried(request.pid(), None, self.store.readlink(node.0));
        let target = attempt!(reply, found);
        reply.data(target.as_encoded_bytes());
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        device: u32,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let mut new = self.describe(kind, mode, owner);
        new.device = device;
        self.entry(reply, self.store.make(parent.0, name, &new));
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let new = self.describe(FileType::Directory, mode, owner);
        self.entry(reply, self.store.make(parent.0, name, &new));
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let mut new = self.describe(FileType::Symlink, Mode::from_bits_truncate(0o777), owner);
        new.target = target.as_os_str();
        self.entry(reply, self.store.make(parent.0, name, &new));
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        self.entry(reply, self.store.link(node.0, parent.0, name));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.pace.serve(request.pid(), false);
        done(reply, self.store.remove(parent.0, name, false));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.pace.serve(request.pid(), false);
        done(reply, self.store.remove(parent.0, name, true));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: fuser::RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let flags = RenameFlags::from_bits_retain(flags.bits());
        let (from, to) = ((parent.0, name), (new_parent.0, new_name));
        done(reply, self.store.rename(from, to, flags));
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let _serving = self.pace.serve(request.pid(), false);
        attempt!(reply, self.needs_opens(node.0));
        let flags = open_flags(flags);
        let outcome = self.open_file(request.pid(), node.0, flags);
        self.opened(reply, node.0, flags, outcome);
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext],
        reply: ReplyCreate,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let new = self.describe(FileType::RegularFile, mode, owner);
        let flags = open_flags(flags);
        let outcome = self.create_file(owner.uid, parent.0, name, &new, flags);
        self.created(reply, flags, self.retried(request.pid(), None, outcome));
    }

    fn read(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let _serving = self.pace.serve(request.pid(), size >= READ_AHEAD);
        self.read_file(reply, node.0, handle, offset, size);
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let outcome = self.write_file(handle, offset, data, how, open_flags(flags));
        let written = attempt!(reply, outcome);
        reply.written(written as u32);
    }

    fn flush(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        attempt!(reply, self.needs_opens(node.0));
        let open = attempt!(reply, self.files.get(handle));
        let flushed = self.store.flush(&open.file);
        done(reply, flushed.and(self.unlock_process(&open, owner.0)));
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let open = attempt!(reply, self.files.remove(handle).ok_or(Errno::BADF));
        let unlocked = self.unlock_handle(&open, handle);
        self.close_file(&open);
        drop(open);
        done(reply, unlocked);
    }

    fn fsync(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let open = attempt!(reply, self.file(node.0, handle));
        done(reply, self.store.sync_file(&open.file, data_only));
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u64,
        mode: fuser::FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let mode = FallocateFlags::from_bits_retain(mode.bits() as u32);
        let open = attempt!(reply, self.files.get(handle));
        done(reply, self.store.allocate(&open.file, offset, size, mode));
    }

    fn lseek(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        whence: Whence,
        reply: ReplyLseek,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let open = attempt!(reply, self.file(node.0, handle));
        let is_hole = whence == Whence::Hole;
        let found = attempt!(reply, self.store.seek(&open.file, offset, is_hole));
        reply.offset(found);
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let _serving = self.pace.serve(request.pid(), false);
        self.open_listing(request.pid(), node.0, reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        self.list(node, handle, offset, reply);
    }

    fn releasedir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        self.listings.remove(handle);
        reply.ok();
    }

    fn fsyncdir(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        done(reply, self.store.sync_directory(node.0));
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        let _serving = self.pace.serve(request.pid(), false);
        done(reply, self.store.sync_all());
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let _serving = self.pace.serve(request.pid(), false);
        space(reply, self.store.space());
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        size: u32,
        reply: ReplyXattr,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let name = attempt!(reply, self.supported(name));
        sized(reply, size, self.store.xattr(node.0, name));
    }

    fn listxattr(&self, request: &Request, node: INodeNo, size: u32, reply: ReplyXattr) {
        let _serving = self.pace.serve(request.pid(), false);
        let is_root = request.uid() == Some(0);
        sized(reply, size, self.xattr_names(node.0, is_root));
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: fuser::XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let flags = XattrFlags::from_bits_retain(flags.bits() as u32);
        let name = attempt!(reply, self.supported(name));
        let outcome = self.store.set_xattr(node.0, name, Some(value), flags);
        done(reply, outcome);
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _serving = self.pace.serve(request.pid(), false);
        let (name, flags) = (attempt!(reply, self.supported(name)), XattrFlags::REPLACE);
        done(reply, self.store.set_xattr(node.0, name, None, flags));
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: LockType,
        reply: ReplyLock,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let lock = locks::describe(owner.0, kind, Some((start, end)));
        self.test_lock(handle, lock, reply);
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: LockType,
        _: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let lock = locks::describe(owner.0, kind, Some((start, end)));
        self.set_lock(request.request_id().0, handle, lock, wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: LockType,
        _: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let _serving = self.pace.serve(request.pid(), false);
        let lock = locks::describe(owner.0, kind, None);
        self.set_lock(request.request_id().0, handle, lock, wait, reply);
    }
}

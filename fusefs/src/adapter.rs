//! Translates between FUSE and a [`Store`], and keeps the kernel's caches within close-to-open.
//!
//! The kernel caches names and attributes for the store's `trust`, but never a missing name, and
//! every `open` reaches the store. Nothing here tells the kernel to drop a name: that waits for
//! the directory's lock, and a server killed meanwhile would never exit.

mod changes;
mod convert;
mod files;
mod handles;
mod listings;
mod locks;
mod pace;
mod requests;
mod retries;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use foldhash::HashMap;
use fuser::{InitFlags, KernelConfig};
use parking_lot::Mutex;

use self::handles::Handles;
use crate::store::{Errno, Node, Profile, Store};
use crate::{IdMap, Kernel, MountOptions};

pub(crate) struct Adapter<S: Store> {
    store: Arc<S>,
    profile: Profile,
    kernel: Kernel,
    uids: IdMap,
    gids: IdMap,
    passthrough: AtomicBool,
    files: Handles<files::OpenFile<S>>,
    listings: Handles<Mutex<S::Listing>>,
    backings: Mutex<HashMap<Node, files::Backing>>,
    retries: Mutex<HashMap<u32, retries::Retry<S>>>,
    locks: Arc<locks::Locks>,
    pub pace: Arc<pace::Pace>,
}

impl<S: Store> Adapter<S> {
    pub fn new(store: Arc<S>, options: &MountOptions) -> Self {
        let (profile, asked) = (store.profile(), store.clone());
        Self {
            passthrough: (profile.backing_depth.is_some() && !options.no_passthrough).into(),
            pace: pace::Pace::new(move || asked.is_local()).into(),
            store,
            profile,
            kernel: Kernel::default(),
            uids: options.uid_map,
            gids: options.gid_map,
            files: Handles::new(),
            listings: Handles::new(),
            backings: Mutex::default(),
            retries: Mutex::default(),
            locks: Arc::default(),
        }
    }

    fn negotiate(&mut self, config: &mut KernelConfig) -> std::io::Result<()> {
        let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        wanted |= match self.profile.shared {
            true => {
                InitFlags::FUSE_POSIX_LOCKS
                    | InitFlags::FUSE_FLOCK_LOCKS
                    | InitFlags::FUSE_AUTO_INVAL_DATA
                    | InitFlags::FUSE_HAS_SYNCFS
            }
            false => InitFlags::FUSE_CACHE_SYMLINKS,
        };
        wanted.set(InitFlags::FUSE_POSIX_ACL, self.profile.acls);
        let passthrough = self.passthrough.get_mut();
        *passthrough &= config.capabilities().contains(InitFlags::FUSE_PASSTHROUGH)
            && self
                .profile
                .backing_depth
                .is_some_and(|depth| config.set_max_stack_depth(depth + 1).is_ok());
        wanted.set(InitFlags::FUSE_PASSTHROUGH, *passthrough);
        let refused = config
            .add_capabilities(wanted & config.capabilities())
            .is_err()
            || config.set_max_write(1 << 20).is_err()
            || config.set_max_background(64).is_err();
        if refused {
            Err(Errno::PROTO.into())
        } else {
            Ok(())
        }
    }

    pub fn kernel(&self) -> Kernel {
        self.kernel.clone()
    }
}

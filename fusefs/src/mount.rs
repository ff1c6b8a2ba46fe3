//! Puts a store into the mount table and serves it.

pub mod table;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fuser::{Config, MountOption, Session, SessionACL};
use rustix::process::geteuid;

use crate::MountOptions;
use crate::adapter::Adapter;
use crate::error::{Doing, Error};
use crate::store::{ROOT, Store};

type Action = Box<dyn Fn() -> io::Result<()> + Send + Sync>;
/// With the way to unmount it.
type Started<S> = (Session<Adapter<S>>, Action, Option<table::Covered>);

/// A filesystem that threads of this process are serving.
pub struct Mounted {
    server: parking_lot::Mutex<Option<JoinHandle<io::Result<()>>>>,
    flush: Action,
    unmount: Action,
}

impl Mounted {
    /// Returns once the filesystem is unmounted and its last user is gone.
    pub fn wait(&self) -> Result<(), Error> {
        let server = self.server.lock().take();
        let outcome = server.map_or(Ok(Ok(())), JoinHandle::join);
        outcome
            .unwrap_or_else(|_| Err(io::Error::other("a thread panicked")))
            .doing(|| "serve the mount".into())
    }

    /// Flushes, then detaches. Files that are open stay usable until they are closed.
    pub fn unmount(&self) -> Result<(), Error> {
        let flushed = (self.flush)().doing(|| "flush the mount".into());
        (self.unmount)().doing(|| "unmount".into()).and(flushed)
    }
}

/// Mounts `store` on `target`, `nosuid` and `nodev`, in place of any mount whose server
/// has died. Root needs nothing but `/dev/fuse`; other users need `fusermount3`.
pub fn mount<S: Store>(
    store: S,
    source: &str,
    target: &Path,
    options: &MountOptions,
) -> Result<Mounted, Error> {
    let store = Arc::new(store);
    let adapter = Adapter::new(store.clone(), options);
    let (kernel, pace) = (adapter.kernel(), adapter.pace.clone());
    let mut config = Config::default();
    config.n_threads = Some(store.profile().threads);
    config.mount_options = vec![MountOption::DefaultPermissions];

    let (session, unmount, covered) = if geteuid().is_root() {
        mount_directly(adapter, config, source, target, options.read_only)
    } else {
        mount_through_helper(adapter, config, source, target, options.read_only)
    }
    .doing(|| format!("mount on {}", table::real_path(target).display()))?;
    kernel.connect(session.notifier());
    store.attach(kernel.clone());
    let pruned = Arc::downgrade(&store);
    thread::spawn(move || {
        while pruned
            .upgrade()
            .is_some_and(|store| kernel.prune(store.surplus()))
        {
            thread::sleep(Duration::from_secs(1));
        }
    });
    pace.watch(
        session
            .as_fd()
            .try_clone_to_owned()
            .doing(|| "share /dev/fuse".into())?,
    );

    let served = store.clone();
    let server = thread::spawn(move || {
        let ended = session.run();
        drop(covered);
        ended.and(served.detach().map_err(io::Error::from))
    });
    let flush = Box::new(move || Ok(store.sync_directory(ROOT)?));
    Ok(Mounted {
        server: Some(server).into(),
        flush,
        unmount,
    })
}

fn open_device() -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let named = |cause| io::Error::other(format!("/dev/fuse: {cause}"));
    device.map(OwnedFd::from).map_err(named)
}

fn mount_directly<S: Store>(
    adapter: Adapter<S>,
    config: Config,
    source: &str,
    target: &Path,
    read_only: bool,
) -> io::Result<Started<S>> {
    let device = open_device()?;
    let detached = table::Detached::new(&device, source, read_only)?;
    let session = Session::from_fd(adapter, device, SessionACL::All, config)?;
    let (attached, covered) = detached.attach(target)?;
    Ok((session, Box::new(move || attached.detach()), covered))
}

fn mount_through_helper<S: Store>(
    adapter: Adapter<S>,
    mut config: Config,
    source: &str,
    target: &Path,
    read_only: bool,
) -> io::Result<Started<S>> {
    config.mount_options.extend([
        MountOption::FSName(source.replace([',', '\\'], "_")),
        MountOption::Subtype(table::SUBTYPE.into()),
        MountOption::NoSuid,
        MountOption::NoDev,
        if read_only {
            MountOption::RO
        } else {
            MountOption::RW
        },
    ]);
    // The helper needs it too, and would not say so.
    open_device()?;
    if table::is_dead_at(target) {
        let mut helper = Command::new("fusermount3");
        // If this fails, so does the mount.
        helper.args(["-uz", "--"]).arg(target).status().ok();
    }
    let mut session = Session::new(adapter, target, &config).map_err(|cause| {
        io::Error::other(format!("users other than root need fusermount3: {cause}"))
    })?;
    let unmounter = parking_lot::Mutex::new(session.unmount_callable());
    Ok((session, Box::new(move || unmounter.lock().unmount()), None))
}

//! The drives that this daemon has mounted.
//!
//! Each is served by a process of its own and recorded in the runtime directory, so it outlives
//! the daemon, and the next daemon takes it over.

mod error;
mod point;
mod process;
mod recovery;
mod request;
mod server;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use fusefs::Location;

pub use self::error::Error;
use self::point::Point;
pub use self::request::{Mount, Options, parse_id};
pub use self::server::READY;
use self::server::Server;
use crate::metrics::timed;
use crate::turns::Turns;
use crate::user::{Acting, User};

pub struct Drives {
    store: Location,
    records: PathBuf,
    workload_user: Option<(u32, u32)>,
    /// In the order of mounting, as one may lie inside another.
    servers: Mutex<Vec<Server>>,
    /// Of the mount points that are being changed.
    changing: Turns,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn act_as(user: Option<&User>) -> anyhow::Result<Option<Acting>> {
    (user.map(User::act).transpose()).context("cannot act as the workload user")
}

/// Runs to its end even if the caller goes away, so that no mount is left unrecorded.
async fn to_completion<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(job)
        .await
        .context("the drive operation panicked")?
}

impl Drives {
    pub fn open(
        options: Options,
        runtime_dir: &Path,
        workload_user: Option<(u32, u32)>,
    ) -> anyhow::Result<Arc<Self>> {
        let records = runtime_dir.join("drives");
        fs::create_dir_all(&records)
            .with_context(|| format!("cannot create {}", records.display()))?;
        let servers = Server::recorded(&records)?;
        let drives = Arc::new(Self {
            store: options.store(),
            records,
            workload_user,
            servers: servers.clone().into(),
            changing: Turns::default(),
        });
        for server in servers {
            drives.watch(server);
        }
        Ok(drives)
    }

    pub fn list(&self) -> Vec<Mount> {
        lock(&self.servers)
            .iter()
            .map(Server::current_mount)
            .collect()
    }

    /// Returns the mount as it is in force, once it serves a listing.
    pub async fn mount(self: &Arc<Self>, mount: Mount) -> Result<Mount, Error> {
        self.mount_as(mount, None).await
    }

    /// With a user, mounts only where that user may write.
    pub async fn mount_as(
        self: &Arc<Self>,
        mount: Mount,
        user: Option<User>,
    ) -> Result<Mount, Error> {
        let (drives, mount) = (self.clone(), mount.normalized(self.workload_user)?);
        timed(
            "drive_mount",
            to_completion(move || drives.attach(mount, user.as_ref())),
        )
        .await
    }

    /// Flushes, then detaches. With a user, only where that user could mount. Returns the path in
    /// its normal form.
    pub async fn unmount(
        self: &Arc<Self>,
        path: &str,
        user: Option<User>,
    ) -> Result<String, Error> {
        let (drives, path) = (self.clone(), request::normal_path(path)?);
        timed(
            "drive_unmount",
            to_completion(move || drives.detach(&path, user.as_ref()).map(|()| path)),
        )
        .await
    }

    /// Returns once the stores hold all that was written, also to files that are still open.
    pub async fn flush(&self) -> Result<(), Error> {
        let servers = lock(&self.servers).clone();
        let flushes = servers
            .into_iter()
            .map(|server| timed("drive_flush", to_completion(move || server.flush())));
        futures_util::future::join_all(flushes)
            .await
            .into_iter()
            .collect()
    }

    fn attach(self: &Arc<Self>, mount: Mount, user: Option<&User>) -> Result<Mount, Error> {
        let acting = act_as(user)?;
        let changing = self.changing.take(Point::create(&mount.mount_path)?.path);
        // Again, since something may have been mounted there meanwhile.
        let point = Point::create(&mount.mount_path)?;
        if point.path != changing.path {
            return Err(Error::Conflict("the mount point was moved".into()));
        }
        let present = lock(&self.servers)
            .iter()
            .find(|server| server.is_at(&point))
            .cloned();
        match &present {
            Some(server) if server.process.is_alive() => return server.mount.reuse_for(&mount),
            Some(_) => {}
            None if point.is_mount() && !point.is_dead() => {
                return Err(Error::Conflict(format!(
                    "another filesystem is mounted at {}",
                    mount.mount_path
                )));
            }
            None => user.map_or(Ok(()), |user| point.check_rights_of(user))?,
        }
        drop(acting);
        match &present {
            Some(dead) => self.restart(mount.clone(), point, dead)?,
            None => self.start(mount.clone(), point, None)?,
        }
        Ok(mount)
    }

    fn start(
        self: &Arc<Self>,
        mount: Mount,
        point: Point,
        replaced: Option<&Server>,
    ) -> Result<(), Error> {
        let server = Server::start(mount, point, &self.store, &self.records)?;
        let mut servers = lock(&self.servers);
        match servers.iter_mut().find(|known| Some(&**known) == replaced) {
            Some(known) => std::mem::replace(known, server.clone()).erase(),
            None => servers.push(server.clone()),
        }
        self.watch(server);
        Ok(())
    }

    fn detach(&self, path: &str, user: Option<&User>) -> Result<(), Error> {
        let find = || {
            let real = Point::open(Path::new(path)).ok();
            let is_there = |server: &&Server| real.as_ref().is_some_and(|it| server.is_at(it));
            let is_named = |server: &&Server| server.current_mount().mount_path == path;
            let servers = lock(&self.servers);
            let found = servers.iter().rfind(is_there);
            let found = found.or_else(|| servers.iter().rfind(is_named)).cloned();
            found.ok_or_else(|| Error::Invalid(format!("no drive is mounted at {path}")))
        };
        let server = find()?;
        if let Some(user) = user {
            let covered = Point::under_mounts(&server.path())?;
            let _acting = act_as(Some(user))?;
            covered.check_rights_of(user)?;
        }
        if server.is_out_of_reach() {
            let message =
                format!("another mount covers the drive at {path}, or is dead: unmount that first");
            return Err(Error::Conflict(message));
        }
        // A store that cannot be reached must not make the mount permanent.
        let flushed = server.flush();
        let _changing = self.changing.take(server.path());
        let server = find()?;
        server
            .detach()
            .with_context(|| format!("cannot unmount {path}"))?;
        self.forget(&server);
        flushed.map_err(|error| anyhow::anyhow!("unmounted, but {error}").into())
    }

    fn forget(&self, server: &Server) {
        lock(&self.servers).retain(|known| known != server);
        server.erase();
    }
}

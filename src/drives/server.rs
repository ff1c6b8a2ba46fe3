//! The process that serves one mount, and the record by which a later daemon finds it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::anyhow;
use archive::layers::mount_points;
use archive::link_to;
use fusefs::Location;
use rustix::mount::UnmountFlags;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::point::Point;
use super::process::Process;
use super::{Error, Mount};
use crate::state_file;

/// What a server prints once it is mounted.
pub const READY: &str = "mounted";
/// Stores give up after 30 s, and a call may meet two such waits.
const PATIENCE: Duration = Duration::from_secs(70);

#[derive(Clone, Serialize, Deserialize)]
pub struct Server {
    pub mount: Mount,
    real_path: PathBuf,
    /// Of its mount. Until the record names a process, of what that mount is to cover.
    device: (u32, u32),
    #[serde(flatten)]
    pub process: Process,
    started: SystemTime,
    /// Its record and its log have this path, with an extension.
    files: PathBuf,
    /// The mount around it has been replaced, and has taken it along.
    #[serde(skip)]
    pub is_displaced: bool,
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.files == other.files
    }
}

impl Server {
    pub fn start(
        mount: Mount,
        point: Point,
        store: &Location,
        records: &Path,
    ) -> anyhow::Result<Self> {
        let replaces_dead = point.is_dead();
        let mut server = Self {
            mount,
            device: point.device(),
            real_path: point.path,
            process: Process::default(),
            started: SystemTime::now(),
            files: records.join(format!("{:032x}", fastrand::u128(..))),
            is_displaced: false,
        };
        let Err(error) = server.launch(point.fd, store) else {
            return Ok(server);
        };
        server.process.kill();
        // A dead mount keeps programs from writing to the directory beneath.
        if !replaces_dead {
            fusefs::remove_dead_mounts(&server.real_path);
        }
        let said = fs::read_to_string(server.log()).unwrap_or_default();
        server.erase();
        let cause = said.lines().next_back().map_or(error.to_string(), |line| {
            line.trim_start_matches("sandkeep: ").into()
        });
        let name = &server.mount.drive_name;
        Err(anyhow!("cannot mount drive {name}: {cause}"))
    }

    fn command(&self, store: &Location) -> Command {
        let mount = &self.mount;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("sandkeep")
            .args(["drive", "mount", &mount.drive_name, "/proc/self/fd/0"])
            .arg(format!("--store={store}"))
            .arg(format!("--path={}", mount.drive_path))
            .args(mount.read_only.then_some("--read-only"));
        for (flag, id) in [("--uid-map", &mount.uid_map), ("--gid-map", &mount.gid_map)] {
            command.args((!id.is_empty()).then(|| format!("{flag}={id}")));
        }
        let workspace = std::env::vars_os().filter(|(name, _)| name == "BL_WORKSPACE_ID");
        command
            .env_clear()
            .envs(workspace)
            .current_dir("/")
            .process_group(0);
        command
    }

    fn launch(&mut self, point: OwnedFd, store: &Location) -> io::Result<()> {
        // First, so that no mount exists without a record.
        self.record()?;
        let mut child = (self.command(store).stdin(point))
            .stdout(Stdio::piped())
            .stderr(File::create(self.log())?)
            .spawn()?;
        self.process = Process::of(child.id() as i32);
        let mut output = BufReader::new(child.stdout.take().expect("piped"));
        within(PATIENCE, move || {
            let mut line = String::new();
            output.read_line(&mut line)?;
            if line.starts_with(READY) {
                Ok(())
            } else {
                Err(io::Error::other("its server ended"))
            }
        })?;
        let moved = || io::Error::other("the mount point was moved");
        let point = self.new_mount().ok_or_else(moved)?;
        self.device = point.device();
        within(PATIENCE, move || {
            let first = fs::read_dir(link_to(&point.fd))?.next();
            first.transpose().map(drop)
        })?;
        self.record()
    }

    /// What has been mounted at its path since it was first recorded.
    fn new_mount(&self) -> Option<Point> {
        let point = Point::open(&self.real_path).ok()?;
        (point.is_mount() && point.device() != self.device).then_some(point)
    }

    fn record(&self) -> io::Result<()> {
        let stored = state_file::store(&self.files.with_extension("json"), self);
        stored.map_err(|error| io::Error::other(format!("{error:#}")))
    }

    fn log(&self) -> PathBuf {
        self.files.with_extension("log")
    }

    /// Those that earlier daemons started, oldest first.
    pub fn recorded(records: &Path) -> anyhow::Result<Vec<Self>> {
        let mut servers: Vec<Self> = Vec::new();
        for entry in fs::read_dir(records)?.collect::<io::Result<Vec<_>>>()? {
            let path = entry.path();
            if path.extension() == Some("json".as_ref()) {
                servers.extend(state_file::load(&path)?.and_then(Self::take_over));
            }
        }
        servers.sort_by_key(|server| server.started);
        Ok(servers)
    }

    /// One whose daemon died while starting it is kept if it has mounted, and else ended.
    fn take_over(mut self) -> Option<Self> {
        if self.process != Process::default() {
            return Some(self);
        }
        self.process = Process::logging_to(&self.log());
        if self.new_mount().is_none() {
            self.process.kill();
        }
        let Some(point) = self.new_mount() else {
            self.erase();
            return None;
        };
        self.device = point.device();
        // If this fails, the next daemon works it out again.
        self.record().ok();
        Some(self)
    }

    pub fn erase(&self) {
        let record = self.files.with_extension("json");
        for file in [self.log(), state_file::draft_of(&record), record] {
            fs::remove_file(file).ok();
        }
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed().unwrap_or_default()
    }

    /// Any dead mount at its path is a dead server's: a replacement may have died there too.
    pub fn is_at(&self, point: &Point) -> bool {
        let is_own = point.device() == self.device;
        match self.process.is_alive() {
            true => is_own && point.path == self.path(),
            false => (is_own || point.path == self.real_path) && point.is_dead(),
        }
    }

    fn path_in_table(&self) -> Option<PathBuf> {
        if self.is_displaced {
            return None;
        }
        mount_points(self.device).min_by_key(|path| *path != self.real_path)
    }

    /// Where it is mounted now: a directory above it may have been renamed.
    pub fn path(&self) -> PathBuf {
        self.path_in_table().unwrap_or(self.real_path.clone())
    }

    pub fn current_mount(&self) -> Mount {
        let mut current = self.clone();
        current.note_path();
        current.mount
    }

    /// It is mounted, but another mount covers it, or a dead one is in the way.
    pub fn is_out_of_reach(&self) -> bool {
        let is_reached =
            |path: PathBuf| Point::open(&path).is_ok_and(|it| it.device() == self.device);
        self.path_in_table().is_some_and(|path| !is_reached(path))
    }

    /// Notes where it is, before it leaves the mount table.
    pub fn note_path(&mut self) {
        if let Some(moved) = self.path_in_table().filter(|it| *it != self.real_path) {
            self.mount.mount_path = moved.to_string_lossy().into();
            self.real_path = moved;
        }
    }

    /// The root of its mount, if that is still in place.
    pub fn point(&self) -> Option<Point> {
        let open = |path: PathBuf| Point::open(&path).ok().filter(|point| self.is_at(point));
        open(self.path()).or_else(|| open(self.real_path.clone()))
    }

    /// A dead server has nothing left to flush.
    pub fn flush(&self) -> Result<(), Error> {
        let Some(point) = self.point().filter(|_| self.process.is_alive()) else {
            return Ok(());
        };
        match within(PATIENCE, move || File::open(link_to(&point.fd))?.sync_all()) {
            Err(error)
                if !matches!(
                    error.kind(),
                    io::ErrorKind::NotConnected | io::ErrorKind::ConnectionAborted
                ) =>
            {
                Err(anyhow!(
                    "cannot flush the drive at {}: {error}",
                    self.mount.mount_path
                )
                .into())
            }
            _ => Ok(()),
        }
    }

    /// The server ends by itself when the last file in the mount is closed.
    pub fn detach(&self) -> io::Result<()> {
        let Some(point) = self.point() else {
            return self.process.signal(Signal::TERM);
        };
        rustix::mount::unmount(link_to(&point.fd), UnmountFlags::DETACH)?;
        fusefs::remove_dead_mounts(&point.path);
        Ok(())
    }
}

/// Gives up waiting for `job` after `limit`, for calls into a mount whose server may be stuck.
fn within(
    limit: Duration,
    job: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (done, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(job()));
    outcome
        .recv_timeout(limit)
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

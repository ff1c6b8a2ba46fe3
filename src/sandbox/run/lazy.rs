//! Serves a chain of archives as a layer, and downloads it meanwhile.
//!
//! That takes a process of its own. `run` reads the layer too, and a thread that awaits a FUSE reply
//! cannot be killed: were the server in the same process, `kill -9` would leave both stuck for ever.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, anyhow};
use archive::layers::{in_private_mounts, isolate};
use archive::restore::prepare_layer;
use archive::tree::Change;
use archive::{Cache, Chain, Location, Progress};
use fusefs::MountOptions;
use fusefs::view::{Deletions, View};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::link_for_others;
use crate::gate::status::RestoreProgress;
use crate::sandbox::host::Host;
use crate::sandbox::record::Workload;

pub const COMMAND: &str = "lazy-layer";
const REPORT_EVERY: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// It goes through a socket, since a presigned URL must not show in the process list.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Oldest first.
    pub archives: Vec<OsString>,
    /// The image that they must have been made on, if that matters.
    pub image: Option<String>,
    /// The empty upper layer, and the sandbox's `/run`.
    pub upper: PathBuf,
    pub run: PathBuf,
}

/// A path to the layer's mount, or why there is none.
type Reply = Result<PathBuf, String>;

/// The server, as `run` holds it. It ends when this is dropped, or when `run` dies.
pub struct Server {
    process: Child,
    socket: UnixStream,
}

impl Server {
    /// Returns it with its mount, which is attached nowhere.
    pub fn start(request: &Request) -> anyhow::Result<(Self, OwnedFd)> {
        let (socket, theirs) = UnixStream::pair()?;
        // Standard input may be the archive.
        let process = Command::new("/proc/self/exe")
            .arg0("sandkeep")
            .arg(COMMAND)
            .stdout(OwnedFd::from(theirs))
            .spawn()?;
        let server = Self { process, socket };
        send(&server.socket, request)?;
        let reply: Reply = receive(&server.socket).context("the archive's server has died")?;
        let mount = File::open(reply.map_err(|reason| anyhow!(reason))?)?;
        Ok((server, mount.into()))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> anyhow::Result<()> {
    Ok(socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

fn receive<T: DeserializeOwned>(socket: &UnixStream) -> anyhow::Result<T> {
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The server's own process.
pub fn main() -> anyhow::Result<()> {
    let socket = UnixStream::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    let request = receive(&socket).context("only `sandkeep run` starts this")?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            drop((&socket).read(&mut [0]));
            std::process::exit(0)
        });
        let mount = serve(request);
        let link = mount.as_ref().map_err(|error| format!("{error:#}"));
        let reply: Reply = link.and_then(|it| link_for_others(it).map_err(|e| e.to_string()));
        // The mount has to stay open until `run` has opened it too.
        std::mem::forget(mount);
        send(&socket, &reply)
    })
}

fn serve(request: Request) -> anyhow::Result<OwnedFd> {
    let mut chain = Chain::open(&Location::parse_all(&request.archives)?, &Arc::default())?;
    let (newest, host) = (chain.newest(), Host::under(&request.run));
    newest.manifest.check_image(request.image.as_deref())?;
    host.hand_over(&Workload::of(
        &newest.manifest,
        newest.processes.as_deref(),
    )?)?;
    let excludes = crate::sandbox::left_out::usual()?;
    prepare_layer(&mut chain, File::open(&request.upper)?.into(), excludes)?;

    let Chain { archives, tree } = chain;
    let cache = Arc::new(Cache::keeping_all(archives)?);
    let report = RestoreProgress {
        restored: tree.count(Change::Added) + tree.count(Change::Modified),
        deleted: tree.count(Change::Deleted),
        size: cache.progress().1,
        ..RestoreProgress::default()
    };
    let view = View::new(tree, cache.clone(), Deletions::Whiteouts);
    let mount = in_private_mounts(|| {
        let options = MountOptions {
            read_only: true,
            ..MountOptions::default()
        };
        fusefs::mount(view, "archive", super::SCRATCH.as_ref(), &options)?;
        anyhow::Ok(isolate(super::SCRATCH.as_ref())?)
    })??;
    download(cache, report, host);
    Ok(mount)
}

/// Goes on in the background, and reports to `host`.
fn download(cache: Arc<Cache>, mut report: RestoreProgress, host: Host) {
    host.report(&report);
    let (failures, failure) = channel();
    let downloading = cache.clone();
    std::thread::spawn(move || {
        let mut pause = Duration::from_secs(1);
        while let Err(error) = downloading.download(&Progress::default()) {
            // An outage ends. A URL stays expired, and stored damage stays.
            let is_final = !matches!(error, archive::Error::Transfer { .. });
            if failures.send((error, is_final)).is_err() || is_final {
                break;
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    });
    std::thread::spawn(move || {
        while report.course.finished_at.is_none() {
            match failure.recv_timeout(REPORT_EVERY) {
                Ok((error, true)) => {
                    tracing::error!(
                        "the download has stopped, and files that it had not reached cannot be read: {error}"
                    );
                    report.finish(Some(error.to_string()));
                }
                Ok((error, false)) => report.course.error = Some(error.to_string()),
                Err(RecvTimeoutError::Disconnected) => report.finish(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
            report.downloaded = cache.progress().0;
            host.report(&report);
        }
    });
}

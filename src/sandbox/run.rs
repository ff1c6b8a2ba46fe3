//! `sandkeep run`: builds an overlay that is mounted nowhere, and starts an init in it.
//!
//! ```text
//! run            holds the layers, restores before and saves after
//! ├─ lazy-layer  with --lazy
//! └─ init        PID 1 of the sandbox's mount and PID namespaces
//!    ├─ serve    with --port
//!    └─ COMMAND
//! ```

mod assemble;
pub mod init;
pub mod lazy;
mod run_dir;
mod state;

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use crate::signals::Signals;
use anyhow::Context;
use archive::export::Extras;
use archive::layers::isolate;
use archive::{Excludes, Layers};
pub use assemble::Recipe;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use rustix::fs::FileType;
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use super::host::{Event, Host};
use crate::drives;

/// Where a directory store of the host appears in the sandbox.
const STORE: &str = "/run/sandkeep/store";
/// Where a private mount namespace puts a mount that needs a name for a moment. A host may have no
/// `/tmp`, but every `/proc` has this folder.
const SCRATCH: &str = "/proc/fs";

/// A sandbox that is ready to be entered.
pub struct Assembled {
    pub layers: Arc<Layers>,
    pub excludes: Excludes,
    /// A second mount of the overlay, which init makes its root.
    root: OwnedFd,
    upper: Option<OwnedFd>,
    /// The tmpfs that becomes `/run`.
    run: OwnedFd,
    host: Host,
    state: Option<state::State>,
    _lazy: Option<lazy::Server>,
}

/// What to start in it.
pub struct Launch {
    pub command: Vec<OsString>,
    /// The arguments of `serve`, if it is to run.
    pub serve: Option<Vec<OsString>>,
    pub token: Option<Vec<u8>>,
    pub drives: drives::Options,
    /// Standard output is taken by the archive.
    pub output_to_stderr: bool,
}

/// Our children open our descriptors by name, so that they inherit none to pass on by mistake.
fn link_for_others(fd: impl AsFd) -> std::io::Result<PathBuf> {
    let own_process = Path::new("/proc").join(std::fs::read_link("/proc/self")?);
    Ok(own_process.join(format!("fd/{}", fd.as_fd().as_raw_fd())))
}

impl Assembled {
    /// Runs the sandbox to its end, and returns the exit code.
    pub fn enter(&self, launch: Launch, signals: &Signals) -> anyhow::Result<u8> {
        let handle = |flag: &str, fd: &dyn AsFd| {
            link_for_others(fd).map(|link| format!("--{flag}={}", link.display()))
        };
        let mut init = Command::new("/proc/self/exe");
        init.arg0("sandkeep").arg(init::COMMAND);
        init.args([
            handle("root", &self.root)?,
            handle("run", &self.run)?,
            handle("image", &self.layers.image)?,
        ]);
        if let Some(upper) = &self.upper {
            init.arg(handle("upper", upper)?);
        }

        let needs_drives = launch.serve.is_some()
            || self
                .host
                .workload()?
                .is_some_and(|workload| !workload.drives.is_empty());
        let store = match launch.drives.store() {
            fusefs::Location::Directory(dir) if needs_drives => Some(open_store(&dir)?),
            _ => None,
        };
        match &store {
            Some(store) => init.args([
                handle("store-directory", store)?,
                format!("--store={STORE}"),
            ]),
            None => init.args(launch.drives.to_args()),
        };
        if launch.serve.is_some() {
            self.host.lend_authorities()?;
        }
        if let Some(token) = &launch.token {
            std::fs::write(self.host.path("token"), token)?;
        }
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| launch.serve.is_none() && crate::process::is_withheld(name))
        {
            init.env_remove(name);
        }
        init.args(
            launch
                .serve
                .into_iter()
                .flatten()
                .flat_map(|argument| ["--serve".into(), argument]),
        );
        let foreground = tcgetpgrp(std::io::stdin())
            .ok()
            .filter(|group| *group == rustix::process::getpgrp());
        // The rest of a pipeline, such as a pager, would be stopped when it used the terminal.
        if foreground.is_some() && (launch.command.is_empty() || !feeds_a_pipe()) {
            init.arg("--foreground");
        }
        init.arg("--").args(launch.command);
        if launch.output_to_stderr {
            init.stdout(Stdio::from(std::io::stderr()));
        }

        // A thread whose children go to a new PID namespace can start no more threads.
        let status = std::thread::scope(|scope| {
            scope
                .spawn(|| supervise(init, signals))
                .join()
                .expect("no panic")
        });
        // A signal that was meant for the command must not cancel the save that follows.
        while signals.next(Some(Duration::ZERO))?.is_some() {}
        if let Some(group) = foreground {
            tcsetpgrp(std::io::stdin(), group).ok();
        }
        // A full disk must not cost the sandbox its `--save`.
        if let (Some(state), Ok(Some(workload))) = (&self.state, self.host.workload())
            && let Err(error) = state.keep(&workload)
        {
            eprintln!("sandkeep: {error:#}");
        }
        Ok(exit_code(status.context("cannot start the sandbox")?))
    }

    /// False if the sandbox could not be entered or its command not be run.
    pub fn has_started(&self) -> bool {
        self.host.has_seen(Event::Started)
    }

    /// The processes and drives that the sandbox had at its end.
    pub fn extras(&self) -> Extras {
        self.host
            .workload()
            .ok()
            .flatten()
            .unwrap_or_default()
            .into()
    }
}

fn feeds_a_pipe() -> bool {
    let output = rustix::fs::fstat(std::io::stdout());
    output.is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo())
}

fn open_store(dir: &Path) -> anyhow::Result<OwnedFd> {
    let created = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir);
    created.with_context(|| format!("cannot create the drive store {}", dir.display()))?;
    Ok(isolate(dir)?)
}

fn supervise(mut init: Command, signals: &Signals) -> anyhow::Result<ExitStatus> {
    unshare(CloneFlags::CLONE_NEWPID)?;
    let mut init = init.spawn()?;
    loop {
        if let Some(status) = init.try_wait()? {
            return Ok(status);
        }
        // Init hears the terminal itself.
        if let Some(received) = signals
            .next(None)?
            .filter(|received| received.signal != Signal::SIGCHLD && !received.from_terminal)
        {
            nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(init.id() as i32),
                received.signal,
            )?;
        }
    }
}

/// As a shell reports it.
fn exit_code(status: ExitStatus) -> u8 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

//! Shells on terminals, which clients share, leave and come back to by name.

mod session;

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use session::Session;
pub use session::Viewer;
use tokio::sync::OwnedMutexGuard;

use crate::files::{self, Files, Reach};
use crate::passed::Passed;
use crate::process::{self, Attached, Invocation, Supervisor, TerminalSize};

const MOST_SESSIONS: usize = 128;
const LONGEST_NAME: usize = 255;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there are already {MOST_SESSIONS} terminal sessions")]
    TooMany,
    #[error("sessionId is longer than {LONGEST_NAME} bytes")]
    LongName,
    #[error("workingDir: {0}")]
    Files(#[from] files::Error),
    #[error(transparent)]
    Process(#[from] process::Error),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Terminal")]
#[group(skip)]
pub struct Options {
    /// Serve no /terminal
    #[arg(long, env = "DISABLE_TERMINAL", value_parser = clap::builder::FalseyValueParser::new())]
    disable_terminal: bool,
    /// How long a terminal session lives on with no client
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = crate::duration::parse)]
    terminal_idle_timeout: Duration,
}

/// `shell` and `working_dir` matter only if the session is new.
pub struct Wanted {
    pub name: String,
    pub size: TerminalSize,
    pub shell: Option<String>,
    pub working_dir: PathBuf,
}

/// A session on its way through an upgrade.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    name: String,
    process: u64,
    terminal: Passed,
    history: Passed,
}

pub struct Terminals {
    options: Options,
    processes: Arc<Supervisor>,
    files: Arc<Files>,
    sessions: Mutex<HashMap<String, Arc<Session>>>,
    /// Two clients that ask for the same new name must get one shell.
    starting: tokio::sync::Mutex<()>,
}

impl Terminals {
    pub fn new(options: Options, processes: Arc<Supervisor>, files: Arc<Files>) -> Arc<Self> {
        Arc::new(Self {
            options,
            processes,
            files,
            sessions: Mutex::default(),
            starting: Default::default(),
        })
    }

    pub fn is_enabled(&self) -> bool {
        !self.options.disable_terminal
    }

    pub fn count(&self) -> usize {
        self.sessions.lock().unwrap().len()
    }

    fn view(&self, wanted: &Wanted) -> Option<Viewer> {
        let viewer = self.sessions.lock().unwrap().get(&wanted.name)?.view()?;
        viewer.control.resize(wanted.size).ok();
        Some(viewer)
    }

    pub async fn join(self: &Arc<Self>, wanted: Wanted) -> Result<Viewer, Error> {
        if wanted.name.len() > LONGEST_NAME {
            return Err(Error::LongName);
        }
        if let Some(viewer) = self.view(&wanted) {
            return Ok(viewer);
        }
        let cwd = self.files.resolve(wanted.working_dir.clone());
        let cwd = self.files.open_dir(Reach::Anywhere, cwd).await?;
        let _starting = self.starting.lock().await;
        if let Some(viewer) = self.view(&wanted) {
            return Ok(viewer);
        }
        if self.count() >= MOST_SESSIONS {
            return Err(Error::TooMany);
        }
        let invocation = Invocation {
            argv: vec![
                wanted
                    .shell
                    .unwrap_or_else(|| self.processes.environment.shell()),
            ],
            // The daemon's own describes another terminal.
            env: [("TERM".into(), "xterm-256color".into())].into(),
            cwd,
            terminal: Some(wanted.size),
        };
        let shell = self.processes.attach(invocation).await?;
        Ok(self.run(wanted.name, shell, Vec::new()))
    }

    fn run(self: &Arc<Self>, name: String, shell: Attached, history: Vec<u8>) -> Viewer {
        shell.control.process.treat_as_interactive_shell();
        let session = Session::new(shell.control.clone(), history);
        let first = session.view().expect("it has not ended");
        self.sessions.lock().unwrap().insert(name, session.clone());
        let this = self.clone();
        tokio::spawn(async move {
            session
                .relay(shell, this.options.terminal_idle_timeout)
                .await;
            // A new session may have taken the name.
            this.sessions
                .lock()
                .unwrap()
                .retain(|_, other| !Arc::ptr_eq(other, &session));
        });
        first
    }

    /// No shell's output is read for as long as the guards live.
    pub async fn save(&self) -> anyhow::Result<(Vec<Saved>, Vec<OwnedMutexGuard<()>>)> {
        let sessions = self.sessions.lock().unwrap().clone();
        let (mut saved, mut guards) = (Vec::new(), Vec::new());
        for (name, session) in sessions {
            guards.push(session.pause().await);
            let mut history = File::from(memfd_create("history", MemfdFlags::CLOEXEC)?);
            history.write_all(&session.history())?;
            let (process, terminal) = session.control.bequeath()?;
            saved.push(Saved {
                name,
                process,
                terminal: Passed(terminal),
                history: Passed(history.into()),
            });
        }
        Ok((saved, guards))
    }

    pub fn inherit(self: &Arc<Self>, saved: &[Saved]) -> anyhow::Result<()> {
        for session in saved {
            let (mut file, mut history) = (File::from(session.history.0.try_clone()?), Vec::new());
            file.rewind()?;
            file.read_to_end(&mut history)?;
            if let Some(shell) = self
                .processes
                .reattach(session.process, session.terminal.0.try_clone()?)?
            {
                self.run(session.name.clone(), shell, history);
            }
        }
        Ok(())
    }
}

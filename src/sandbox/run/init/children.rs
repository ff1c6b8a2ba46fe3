//! Starts the daemon and the command, passes on signals, reaps orphans, and ends what is left when
//! the command is done.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::errno::Errno;
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, getpid};
use rustix::termios::tcsetpgrp;

use super::Init;
use crate::drives::Drives;
use crate::sandbox::host::{Event, Host};
use crate::sandbox::run::exit_code;
use crate::signals::Signals;

/// What the daemon gets to shut down, and then what the processes that are left get.
const DAEMON_GRACE: Duration = Duration::from_secs(30);
const GRACE: Duration = Duration::from_secs(2);

pub struct Children<'a> {
    init: &'a Init,
    host: Host,
    signals: Signals,
    daemon: Option<Pid>,
    command: Option<Pid>,
    /// The exit code, once the sandbox is to end.
    outcome: Option<u8>,
}

impl<'a> Children<'a> {
    /// Returns the sandbox's exit code, once nothing runs in it any more.
    pub fn run(init: &'a Init, host: Host, signals: Signals) -> anyhow::Result<u8> {
        let mut children = Self {
            init,
            host,
            signals,
            daemon: None,
            command: None,
            outcome: None,
        };
        let outcome = children.supervise();
        children.end_all()?;
        outcome
    }

    fn supervise(&mut self) -> anyhow::Result<u8> {
        let is_serving = !self.init.serve.is_empty();
        if is_serving {
            self.start_daemon()?;
            while !self.host.has_seen(Event::Ready) && self.outcome.is_none() {
                self.handle_event(Some(Duration::from_millis(1)))?;
            }
        } else {
            self.mount_drives()?;
        }
        if self.outcome.is_none() && (!is_serving || !self.init.command.is_empty()) {
            // It would write to the directories beneath the drives.
            anyhow::ensure!(
                !self.host.has_seen(Event::Failed),
                "the archive's drives are not mounted, so the command was not started"
            );
            self.start_command()?;
        }
        if self.outcome.is_none() {
            self.host.announce(Event::Started);
        }
        loop {
            match self.outcome {
                Some(code) => return Ok(code),
                None => self.handle_event(None)?,
            }
        }
    }

    fn start_daemon(&mut self) -> anyhow::Result<()> {
        let mut daemon = Command::new("/proc/self/exe");
        daemon
            .arg0("sandkeep")
            .arg("serve")
            .args(&self.init.serve)
            .args(self.init.drives.to_args());
        crate::start_dir::pass_to(&mut daemon);
        let token = self.host.path("token");
        if token.exists() {
            daemon.arg("--auth-token-file").arg(token);
        }
        // In a group of its own, it does not hear the Ctrl-C that is meant for the command.
        let daemon = daemon
            .stdin(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start the daemon")?;
        self.daemon = Some(Pid::from_raw(daemon.id() as i32));
        Ok(())
    }

    /// What the daemon would do, were there one.
    fn mount_drives(&self) -> anyhow::Result<()> {
        let recorded = self.host.workload()?.unwrap_or_default().drives;
        if recorded.is_empty() {
            return Ok(());
        }
        let drives = Drives::open(self.init.drives.clone(), &self.host.path(""), None)?;
        tokio::runtime::Builder::new_current_thread()
            .build()?
            .block_on(crate::sandbox::import::mount_drives(&drives, &recorded))
    }

    fn start_command(&mut self) -> anyhow::Result<()> {
        // A shell hands the terminal back to the group that it found there, and so must be able to name it.
        if self.init.foreground {
            rustix::process::setpgid(None, None)?;
            tcsetpgrp(std::io::stdin(), getpid())?;
        }
        let shell = std::env::var_os("SHELL")
            .filter(|shell| Path::new(shell).exists())
            .unwrap_or_else(|| "/bin/sh".into());
        let argv = if self.init.command.is_empty() {
            &[shell][..]
        } else {
            &self.init.command
        };
        let text = |parts: &[&OsStr]| {
            CString::new(
                parts
                    .iter()
                    .flat_map(|part| part.as_bytes())
                    .copied()
                    .collect::<Vec<_>>(),
            )
        };
        let inherited = std::env::vars_os().filter(|(name, _)| !crate::process::is_withheld(name));
        let environment = inherited
            .map(|(name, value)| text(&[&name, "=".as_ref(), &value]))
            .collect::<Result<Vec<_>, _>>()?;
        let arguments = argv
            .iter()
            .map(|argument| text(&[argument]))
            .collect::<Result<Vec<_>, _>>()?;
        // The standard library's spawn would leave our signals blocked in the command.
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigmask(&SigSet::empty())?;
        attributes.set_sigdefault(&Signal::SIGPIPE.into())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
        )?;
        match posix_spawnp(
            &arguments[0],
            &PosixSpawnFileActions::init()?,
            &attributes,
            &arguments,
            &environment,
        ) {
            Ok(pid) => self.command = Some(pid),
            Err(errno) => {
                eprintln!(
                    "sandkeep: cannot run {} in the sandbox: {}",
                    argv[0].display(),
                    errno.desc()
                );
                self.outcome = Some(if errno == Errno::ENOENT { 127 } else { 126 });
            }
        }
        Ok(())
    }

    fn handle_event(&mut self, limit: Option<Duration>) -> anyhow::Result<()> {
        let Some(received) = self.signals.next(limit)? else {
            return Ok(());
        };
        match self.command {
            _ if received.signal == Signal::SIGCHLD => drop(self.reap()?),
            Some(command) if !received.from_terminal => kill(command, received.signal)?,
            None if received.asks_to_end() => {
                // For a daemon alone that is the usual end, unless a command has yet to run.
                let is_usual = self.init.command.is_empty() || self.host.has_seen(Event::Started);
                (self.outcome).get_or_insert(if is_usual {
                    0
                } else {
                    128 + received.signal as u8
                });
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns whether any child is left.
    fn reap(&mut self) -> anyhow::Result<bool> {
        loop {
            let (pid, status) =
                match rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                    Err(rustix::io::Errno::CHILD) => return Ok(false),
                    Ok(None) => return Ok(true),
                    Ok(Some((pid, status))) => (
                        Pid::from_raw(pid.as_raw_pid()),
                        ExitStatus::from_raw(status.as_raw()),
                    ),
                    Err(errno) => return Err(errno.into()),
                };
            match status.stopped_signal() {
                // The shell outside cannot see a stop in here, and would wait for ever.
                Some(libc::SIGTSTP) if self.command == Some(pid) => {
                    kill(Pid::from_raw(0), Signal::SIGCONT)?
                }
                Some(_) => {}
                // After an export the API stays, to report on it and to resume.
                None if self.command.take_if(|command| *command == pid).is_some()
                    && !self.host.has_seen(Event::Stopped) =>
                {
                    self.outcome.get_or_insert(exit_code(status));
                }
                None if self.daemon.take_if(|daemon| *daemon == pid).is_some()
                    && self.outcome.is_none() =>
                {
                    let has_crashed = status.signal().is_some() && self.host.has_seen(Event::Ready);
                    match has_crashed {
                        true => self.start_daemon()?,
                        false => self.outcome = Some(exit_code(status)),
                    }
                }
                None => {}
            }
        }
    }

    /// The daemon goes first, since it notes what is still running.
    fn end_all(&mut self) -> anyhow::Result<()> {
        self.outcome.get_or_insert(1);
        if let Some(daemon) = self.daemon {
            kill(daemon, Signal::SIGTERM)?;
            self.wait_while(DAEMON_GRACE, |children| children.daemon.is_some())?;
        }
        // This reaches only the sandbox's own PID namespace, of which this is the init.
        kill(Pid::from_raw(-1), Signal::SIGTERM).ok();
        self.wait_while(GRACE, |_| true)
    }

    fn wait_while(
        &mut self,
        limit: Duration,
        is_waiting: impl Fn(&Self) -> bool,
    ) -> anyhow::Result<()> {
        let start = Instant::now();
        while self.reap()? && is_waiting(self) && start.elapsed() < limit {
            self.signals
                .next(Some(limit.saturating_sub(start.elapsed())))?;
        }
        Ok(())
    }
}

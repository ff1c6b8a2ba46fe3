//! One command in a keeper's care, from its first start until its last descendant is gone.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::signal::SigSet;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, wait};

use crate::process::log::{Paths, Source, Writer};
use crate::process::record::{Launch, Record, Refusal, State, Status, Streams};
use crate::process::stopping::KILL_WAIT;
use crate::process::{Awake, tree};

const RESTART_DELAY: Duration = Duration::from_secs(1);
/// Signalling the group is usually enough; `/proc` is searched only for those left after this.
const SWEEP_DELAY: Duration = Duration::from_millis(5);
/// How long a kill waits for the last descendant before it reports. One stuck in the kernel may
/// never go.
const KILL_PATIENCE: Duration = Duration::from_secs(1);

pub struct Job {
    launch: Launch,
    paths: Paths,
    /// The command's three streams, kept for as long as it may be restarted.
    stdio: [Option<OwnedFd>; 3],
    /// The log, and the pipes of standard output and error that feed it.
    log: Option<(Writer, [OwnedFd; 2])>,
    leader: Option<Pid>,
    /// The status that a stop or a kill has asked for, and when.
    ending: Option<(Status, Instant)>,
    /// The group that the last stop or kill reached directly.
    signalled_group: Option<Pid>,
    /// Whether the daemon will signal the descendants outside that group.
    pub is_group_only: bool,
    restart_at: Option<Instant>,
    kill_at: Option<Instant>,
    sweep_at: Option<Instant>,
    awake: Option<Awake>,
    has_news: bool,
    unsaved: bool,
}

impl Job {
    pub fn start(mut launch: Launch, passed: Vec<OwnedFd>, dir: &Path) -> Result<Self, Refusal> {
        let paths = Paths::new(dir, launch.record.id);
        let mut passed = passed.into_iter();
        let mut stdio = [passed.next(), passed.next(), passed.next()];
        let cwd = passed.next();
        if let Some(cwd) = &cwd {
            launch.cwd = archive::link_to(cwd);
        }
        let mut log = None;
        if let Streams::Logged { retain } = launch.record.streams {
            let pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(|it| refusal("pipe", it.into()));
            let (stdout, stderr) = (pipe()?, pipe()?);
            (stdio[1], stdio[2]) = (Some(stdout.1), Some(stderr.1));
            log = Some((Writer::new(&paths, retain), [stdout.0, stderr.0]));
        }
        if let Some(user) = &launch.user {
            // Or the command could not open /dev/stdout, /dev/stderr and its terminal by name.
            let (uid, ..) = user.ids();
            for stream in stdio.iter().flatten() {
                rustix::fs::fchown(stream, Some(uid), None).ok();
            }
        }
        let spec = &launch.record.spec;
        let lifetime = (spec.keep_alive && spec.timeout > 0).then_some(spec.timeout);
        let mut job = Self {
            kill_at: lifetime.and_then(|it| Instant::now().checked_add(Duration::from_secs(it))),
            launch,
            paths,
            stdio,
            log,
            leader: None,
            ending: None,
            signalled_group: None,
            is_group_only: false,
            restart_at: None,
            sweep_at: None,
            awake: None,
            has_news: false,
            unsaved: false,
        };
        job.state().started_at = Timestamp::now();
        job.spawn()?;
        job.state().pid = job.state().current_pid;
        job.awake = job.record().spec.keep_alive.then(Awake::hold);
        Ok(job)
    }

    pub fn record(&self) -> &Record {
        &self.launch.record
    }

    /// The state, for a change that must be reported and saved.
    fn state(&mut self) -> &mut State {
        (self.has_news, self.unsaved) = (true, true);
        &mut self.launch.record.state
    }

    pub fn take_news(&mut self) -> Option<State> {
        std::mem::take(&mut self.has_news).then_some(self.record().state)
    }

    pub fn outputs(&self) -> [Option<BorrowedFd<'_>>; 2] {
        [0, 1].map(|index| Some(self.log.as_ref()?.1[index].as_fd()))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [self.restart_at, self.kill_at, self.sweep_at];
        deadlines.into_iter().flatten().min()
    }

    fn spawn(&mut self) -> Result<(), Refusal> {
        let Launch { argv, cwd, .. } = &self.launch;
        let (record, user) = (&self.launch.record, &self.launch.user);
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]).envs(&record.spec.env);
        match record.streams {
            Streams::Terminal => crate::sys::start_on_terminal(&mut command),
            _ => drop(command.process_group(0)),
        }
        if let Some(user) = user {
            crate::sys::start_as(&mut command, user);
        }
        let [stdin, stdout, stderr] = self.stdio.each_ref().map(|stream| match stream {
            Some(stream) => stream.try_clone().map(Stdio::from),
            // The keeper's own are /dev/null.
            None => Ok(Stdio::inherit()),
        });
        let connect = || Ok(command.stdin(stdin?).stdout(stdout?).stderr(stderr?));
        (connect().map(drop)).map_err(|error| refusal("streams", error))?;

        // The keeper enters the directory itself, which leaves the spawn on its fastest path.
        let enter = || {
            let _acting = user.as_ref().map(|user| user.act()).transpose()?;
            std::env::set_current_dir(cwd)
        };
        enter().map_err(|error| refusal(&format!("folder {}", cwd.display()), error))?;
        SigSet::empty().thread_set_mask().ok();
        let child = command.spawn();
        SigSet::all().thread_set_mask().ok();
        std::env::set_current_dir("/").ok();

        let child = child.map_err(|error| refusal(&format!("program {}", argv[0]), error))?;
        if !record.spec.restart_on_failure {
            // Ends of pipes held here would hide from both sides that the other has gone.
            self.stdio[0] = None;
            if self.log.is_none() {
                self.stdio = Default::default();
            }
        }
        self.leader = Some(Pid::from_child(&child));
        self.state().current_pid = child.id() as i32;
        Ok(())
    }

    /// Does all that is due. `readable` tells which of the outputs have data.
    pub fn advance(&mut self, readable: [bool; 2], buffer: &mut [u8]) {
        for index in (0..2).filter(|index| readable[*index]) {
            self.pump(index, buffer);
        }
        let now = Instant::now();
        if self.kill_at.take_if(|at| *at <= now).is_some() {
            self.kill();
        }
        if self.restart_at.take_if(|at| *at <= now).is_some() {
            self.restart();
        }
        let had_leader = self.leader.is_some();
        let childless = self.reap();
        if childless || (had_leader && self.leader.is_none()) {
            self.drain(buffer);
        }
        if self.sweep_at.take_if(|at| *at <= now).is_some() && !childless {
            self.sweep();
        }
        if self.record().state.is_running() && self.leader.is_none() && self.restart_at.is_none() {
            self.conclude(childless);
        }
        if childless && !self.record().state.is_running() {
            self.state().released = true;
        }
    }

    /// Returns whether no child is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid) == self.leader => {
                    self.leader = None;
                    self.state().exit_code = status.exit_status().unwrap_or(-1);
                }
                Ok(Some(_)) => {}
                Ok(None) => return false,
                Err(error) => return error == Errno::CHILD,
            }
        }
    }

    fn pump(&mut self, index: usize, buffer: &mut [u8]) -> usize {
        let size = (self.outputs()[index]).and_then(|it| rustix::io::read(it, &mut *buffer).ok());
        let source = [Source::Stdout, Source::Stderr][index];
        self.append(source, &buffer[..size.unwrap_or(0)]);
        size.unwrap_or(0)
    }

    /// Logs what the pipes hold now, and no more: a descendant may go on writing for ever.
    fn drain(&mut self, buffer: &mut [u8]) {
        for index in 0..2 {
            let held = self.outputs()[index].and_then(|it| rustix::io::ioctl_fionread(it).ok());
            let mut left = held.unwrap_or(0) as usize;
            while left > 0 {
                left = left.saturating_sub(self.pump(index, buffer).max(1));
            }
        }
    }

    fn append(&mut self, source: Source, bytes: &[u8]) {
        if let Some((writer, _)) = &mut self.log
            && !bytes.is_empty()
        {
            writer.append(source, bytes);
            self.launch.record.state.log = writer.lengths();
            self.has_news = true;
        }
    }

    /// The leader is gone: plans a restart, or settles the status.
    fn conclude(&mut self, childless: bool) {
        let Record { spec, state, .. } = self.record();
        let (code, attempt) = (state.exit_code, state.restart_count + 1);
        let may_restart = spec.max_restarts < 0 || attempt <= spec.max_restarts;
        let status = match self.ending {
            Some((Status::Killed, at)) if !childless && at.elapsed() < KILL_PATIENCE => return,
            Some((status, _)) => status,
            None if code == 0 => Status::Completed,
            None if spec.restart_on_failure && may_restart => {
                let limit = match spec.max_restarts {
                    ..0 => "unlimited".into(),
                    limit => limit.to_string(),
                };
                let notice = format!(
                    "\n[Process failed with exit code {code}. Attempting restart {attempt}/{limit}...]\n"
                );
                self.append(Source::Notice, notice.as_bytes());
                self.state().restart_count = attempt;
                self.restart_at = Some(Instant::now() + RESTART_DELAY);
                return;
            }
            None => Status::Failed,
        };
        self.finish(status);
    }

    fn restart(&mut self) {
        match self.spawn() {
            Ok(()) => self.state().exit_code = 0,
            Err(refusal) => {
                let notice = format!("[Could not restart: {refusal}]\n");
                self.append(Source::Notice, notice.as_bytes());
                self.finish(Status::Failed);
            }
        }
    }

    fn finish(&mut self, status: Status) {
        self.state().finish(status);
        (self.stdio[0], self.kill_at) = (None, None);
        self.awake = None;
    }

    pub fn signal(&mut self, signal: i32) {
        if let (Some(group), Some(signal)) = (self.leader, Signal::from_named_raw(signal)) {
            kill_process_group(group, signal).ok();
        }
    }

    pub fn stop(&mut self) {
        if !matches!(self.ending, Some((Status::Killed, _))) {
            self.end(Status::Stopped, Signal::TERM);
        }
    }

    pub fn kill(&mut self) {
        self.end(Status::Killed, Signal::KILL);
    }

    fn end(&mut self, status: Status, signal: Signal) {
        let now = Instant::now();
        self.signal(signal.as_raw());
        self.signalled_group = self.leader;
        self.ending = Some((status, now));
        self.restart_at = None;
        self.sweep_at = match std::mem::take(&mut self.is_group_only) {
            false => Some(now + SWEEP_DELAY),
            // In case the daemon dies before it is done.
            true => (status == Status::Killed).then(|| now + KILL_WAIT),
        };
    }

    /// Reaches the descendants outside the leader's group. A kill repeats, for those that forked
    /// meanwhile.
    fn sweep(&mut self) {
        let Some((status, since)) = self.ending else {
            return;
        };
        let signalled = self.signalled_group.map(Pid::as_raw_pid);
        for descendant in tree::descendants([getpid().as_raw_pid()]) {
            let signal = match status {
                Status::Killed => Signal::KILL,
                _ if Some(descendant.group) != signalled => Signal::TERM,
                _ => continue,
            };
            Pid::from_raw(descendant.pid).map(|pid| kill_process(pid, signal));
        }
        if status == Status::Killed {
            self.sweep_at = Some(Instant::now() + since.elapsed().min(KILL_PATIENCE));
        }
    }

    /// Leaves the outcome for a daemon that starts after this keeper has moved on. Until then the
    /// keeper itself tells it.
    pub fn save(&mut self) {
        let Record { state, streams, .. } = *self.record();
        if state.is_running() || !streams.is_logged() || !std::mem::take(&mut self.unsaved) {
            return;
        }
        if let Ok(json) = serde_json::to_vec(self.record()) {
            std::fs::write(self.paths.record(), json).ok();
        }
    }
}

fn refusal(subject: &str, error: io::Error) -> Refusal {
    Refusal {
        errno: error.raw_os_error(),
        message: match error.kind() {
            io::ErrorKind::NotFound => format!("{subject} does not exist"),
            _ => format!("{subject}: {error}"),
        },
    }
}

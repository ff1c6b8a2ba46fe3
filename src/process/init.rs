//! What `serve` does as PID 1: it runs the daemon as a child, and itself only reaps orphans and
//! passes signals on. So the daemon never competes with a reaper for its own children, and its
//! crash does not end the container and every process in it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const MAX_RESTARTS: usize = 5;
const RESTART_WINDOW: Duration = Duration::from_secs(10);

pub fn main() -> io::Result<ExitCode> {
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let (mut daemon, mut stopping) = (spawn()?, false);
    let mut crashes: Vec<Instant> = Vec::new();
    loop {
        let signal = signals.wait()?;
        if signal != Signal::SIGCHLD {
            stopping = true;
            kill(daemon, signal).ok();
        }
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            match status {
                WaitStatus::StillAlive => break,
                WaitStatus::Exited(pid, code) if pid == daemon => return Ok((code as u8).into()),
                WaitStatus::Signaled(pid, signal, _) if pid == daemon => {
                    crashes.retain(|at| at.elapsed() < RESTART_WINDOW);
                    crashes.push(Instant::now());
                    if stopping || crashes.len() > MAX_RESTARTS {
                        return Ok((128 + signal as u8).into());
                    }
                    eprintln!("sandkeep: the daemon died of {signal}; starting it again");
                    daemon = spawn()?;
                }
                _ => {}
            }
        }
    }
}

fn spawn() -> io::Result<Pid> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sandkeep").args(std::env::args_os().skip(1));
    crate::start_dir::pass_to(&mut command);
    Ok(Pid::from_raw(command.spawn()?.id() as i32))
}

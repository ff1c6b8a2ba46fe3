//! Processes whose streams belong to one client, through pipes or a terminal. Nothing is logged and
//! nothing is dropped: a client that reads slowly slows its own process.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    InputModes, OptionalActions, SpecialCodeIndex, Winsize, tcgetattr, tcsetattr, tcsetwinsize,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::record::{Order, Streams};
use super::{Error, Process, Result, Source, Spec, Supervisor};

const CHUNK: usize = 64 << 10;
/// How long output is awaited from descendants that keep the streams open after the exit.
const LINGER: Duration = Duration::from_millis(100);

type Stream = Arc<AsyncFd<OwnedFd>>;

pub struct Invocation {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: OwnedFd,
    pub terminal: Option<TerminalSize>,
}

#[derive(Clone, Copy)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

pub enum Event {
    Output(Source, Vec<u8>),
    /// The last event.
    Exit(i32),
}

/// The reading side. Dropping it before the exit kills the process and its descendants.
pub struct Attached {
    pub control: Arc<Control>,
    outputs: [Option<Stream>; 2],
    /// After the exit: until when, and for how many more bytes, output is still read.
    draining: Option<(Instant, usize)>,
}

/// The writing side.
pub struct Control {
    pub process: Arc<Process>,
    supervisor: Arc<Supervisor>,
    stdin: Mutex<Option<Stream>>,
    terminal: Option<Stream>,
}

impl Supervisor {
    pub async fn attach(self: &Arc<Self>, invocation: Invocation) -> Result<Attached> {
        let permit = self.gate.admit()?;
        if invocation.argv.first().is_none_or(String::is_empty) {
            return Err(Error::Invalid("command is required".into()));
        }
        let mut spec = Spec {
            env: invocation.env,
            ..Spec::default()
        };
        let (streams, ours, theirs) = match invocation.terminal {
            Some(size) => {
                if self.environment.get("TERM").is_none() {
                    (spec.env.entry("TERM".into())).or_insert("xterm-256color".into());
                }
                let (ours, theirs) = open_terminal(size)?;
                let theirs = [theirs.try_clone()?, theirs.try_clone()?, theirs];
                (
                    Streams::Terminal,
                    [Some(ours.clone()), Some(ours), None],
                    theirs,
                )
            }
            None => {
                let pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(io::Error::from);
                let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
                let ours = [stream(stdin.1)?, stream(stdout.0)?, stream(stderr.0)?];
                (
                    Streams::Pipes,
                    ours.map(Some),
                    [stdin.0, stdout.1, stderr.1],
                )
            }
        };
        let launch = self.plan(spec, invocation.argv, streams)?;
        let descriptors = theirs.into_iter().chain([invocation.cwd]).collect();
        let [stdin, stdout, stderr] = ours;
        let control = Control {
            process: self.launch(launch, descriptors, None, Some(permit)).await?,
            supervisor: self.clone(),
            terminal: stdin.clone().filter(|_| streams == Streams::Terminal),
            stdin: Mutex::new(stdin),
        };
        Ok(Attached {
            control: Arc::new(control),
            outputs: [stdout, stderr],
            draining: None,
        })
    }

    /// Takes up a process on a terminal that an earlier daemon has bequeathed, if it still lives.
    pub fn reattach(self: &Arc<Self>, id: u64, terminal: OwnedFd) -> io::Result<Option<Attached>> {
        let Some(process) = self.table().live.get(&id).cloned() else {
            return Ok(None);
        };
        let terminal = Some(stream(terminal)?);
        let control = Control {
            process,
            supervisor: self.clone(),
            stdin: Mutex::new(terminal.clone()),
            terminal: terminal.clone(),
        };
        Ok(Some(Attached {
            control: Arc::new(control),
            outputs: [terminal, None],
            draining: None,
        }))
    }
}

fn open_terminal(size: TerminalSize) -> io::Result<(Stream, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)
        .map_err(|error| io::Error::other(format!("no terminal from /dev/ptmx: {error}")))?;
    unlockpt(&ours)?;
    tcsetwinsize(&ours, size.into())?;
    // Or Backspace would erase one byte of a character.
    let mut modes = tcgetattr(&ours)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&ours, OptionalActions::Now, &modes)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    Ok((stream(ours)?, theirs))
}

fn stream(descriptor: OwnedFd) -> io::Result<Stream> {
    crate::sys::into_async(descriptor).map(Arc::new)
}

impl From<TerminalSize> for Winsize {
    fn from(size: TerminalSize) -> Self {
        Self {
            ws_col: size.cols,
            ws_row: size.rows,
            ws_xpixel: 0,
            ws_ypixel: 0,
        }
    }
}

impl Attached {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Event {
        let process = self.control.process.clone();
        loop {
            if self.outputs.iter().all(Option::is_none) {
                return Event::Exit(process.finished().await.exit_code);
            }
            let draining = self.draining;
            let (index, bytes) = tokio::select! {
                bytes = read(&self.outputs[0]) => (0, bytes),
                bytes = read(&self.outputs[1]) => (1, bytes),
                _ = process.finished(), if draining.is_none() => {
                    // No pipe holds more than a mebibyte unless root has enlarged it.
                    self.draining = Some((Instant::now() + LINGER, 2 << 20));
                    continue;
                }
                () = async { tokio::time::sleep_until(draining.unwrap().0).await },
                    if draining.is_some() => match self.read_leftovers() {
                    Some(leftovers) => leftovers,
                    None => return self.abandon_outputs().await,
                },
            };
            if bytes.is_empty() {
                self.outputs[index] = None;
                continue;
            }
            if let Some((until, allowance)) = &mut self.draining
                && Instant::now() >= *until
            {
                match allowance.checked_sub(bytes.len()) {
                    Some(left) => *allowance = left,
                    None => return self.abandon_outputs().await,
                }
            }
            return Event::Output([Source::Stdout, Source::Stderr][index], bytes);
        }
    }

    /// What a slow client has left in the streams, all of which it must still get.
    fn read_leftovers(&self) -> Option<(usize, Vec<u8>)> {
        let attempt = |index: usize| Some((index, read_now(self.outputs[index].as_ref()?).ok()?));
        attempt(0).or_else(|| attempt(1))
    }

    /// Descendants that still write must neither block nor die of it, so their output is discarded.
    async fn abandon_outputs(&mut self) -> Event {
        for output in std::mem::take(&mut self.outputs) {
            if output.is_some() {
                tokio::spawn(async move { while !read(&output).await.is_empty() {} });
            }
        }
        Event::Exit(self.control.process.state().exit_code)
    }
}

/// Empty at the end of the stream, which a terminal reports as an error.
async fn read(stream: &Option<Stream>) -> Vec<u8> {
    let Some(stream) = stream else {
        return std::future::pending().await;
    };
    let bytes = stream.async_io(Interest::READABLE, |_| read_now(stream));
    bytes.await.unwrap_or_default()
}

fn read_now(stream: &Stream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(CHUNK);
    rustix::io::read(stream, spare_capacity(&mut bytes))?;
    Ok(bytes)
}

impl Drop for Attached {
    fn drop(&mut self) {
        if self.control.process.state().is_running() {
            self.control.process.kill();
        }
    }
}

impl Control {
    pub async fn write(&self, mut bytes: &[u8]) -> Result<()> {
        let write = async {
            let stdin = self.stdin.lock().await;
            let stdin = stdin.as_ref().ok_or(Error::StdinClosed)?;
            while !bytes.is_empty() {
                let attempt = |fd: &OwnedFd| Ok(rustix::io::write(fd, bytes)?);
                let written = tokio::select! {
                    written = stdin.async_io(Interest::WRITABLE, attempt) => written.ok(),
                    _ = self.process.finished() => None,
                };
                bytes = &bytes[written.ok_or(Error::StdinClosed)?..];
            }
            Ok(())
        };
        self.supervisor.unless_frozen(write).await
    }

    /// A terminal stays open, and gets its end-of-file character.
    pub async fn end_input(&self) -> Result<()> {
        let Some(terminal) = &self.terminal else {
            self.stdin.lock().await.take();
            return Ok(());
        };
        let settings = tcgetattr(terminal).map_err(io::Error::from)?;
        (self.write(&[settings.special_codes[SpecialCodeIndex::VEOF]])).await
    }

    /// Returns what `reattach` takes. Should no daemon do so, the terminal hangs up.
    pub fn bequeath(&self) -> Result<(u64, OwnedFd)> {
        let terminal = self.terminal.as_ref().ok_or(Error::NoTerminal)?;
        self.process.order(&Order::Outlast);
        Ok((self.process.id, terminal.get_ref().try_clone()?))
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        let terminal = self.terminal.as_ref().ok_or(Error::NoTerminal)?;
        Ok(tcsetwinsize(terminal, size.into()).map_err(io::Error::from)?)
    }
}

//! Serves a busy lone caller on its own core.
//!
//! The kernel wakes a caller on an idle core if there is one, and in a VM that costs more than most
//! requests do. But a core that runs only a `SCHED_IDLE` thread counts as idle. So the serving
//! thread is put there under that policy, and the two take turns without waking any other core.
//!
//! Any other program on that core starves such a thread. A supervisor ends the escort as soon as
//! requests slow down, and takes no lock to do so, since the starved thread might hold it.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use nix::libc::{SCHED_IDLE, SCHED_OTHER};
use rustix::process::getpid;
use rustix::thread::{CpuSet, Pid, gettid, sched_getaffinity, sched_setaffinity};

use crate::sys;

const TICK: Duration = Duration::from_millis(2);
/// The requests in a tick that make an escort worth while.
const BUSY: u32 = 6;
/// After an escort of fewer ticks, the next one is put off, each time for twice as long.
const LASTING: u32 = 5;
const LONGEST_REST: Duration = Duration::from_millis(250);

thread_local!(static THIS_THREAD: Pid = gettid());

static IS_POSSIBLE: OnceLock<bool> = OnceLock::new();

pub struct Escort {
    traffic: Arc<Traffic>,
    bell: SyncSender<()>,
}

#[derive(Default)]
struct Traffic {
    requests: AtomicU32,
    caller: AtomicU32,
    server: AtomicI32,
    escorting: AtomicI32,
}

impl Escort {
    pub fn start() -> Self {
        let (traffic, (bell, rung)) = (Arc::<Traffic>::default(), sync_channel(1));
        let watched = traffic.clone();
        thread::spawn(move || {
            let mut rest = Duration::ZERO;
            while rung.recv().is_ok() && *IS_POSSIBLE.get_or_init(is_possible) {
                rest = match watched.supervise() {
                    0 => continue,
                    LASTING.. => Duration::ZERO,
                    _ => (rest * 2).clamp(TICK, LONGEST_REST),
                };
                thread::sleep(rest);
            }
        });
        Self { traffic, bell }
    }

    /// This thread serves a request of the lone caller.
    pub fn note(&self, caller: u32) {
        let traffic = &self.traffic;
        traffic.caller.store(caller, Relaxed);
        (traffic.server).store(THIS_THREAD.with(|it| it.as_raw_pid()), Relaxed);
        if traffic.requests.fetch_add(1, Relaxed) == BUSY {
            self.bell.try_send(()).ok();
        }
    }

    pub fn is_this_thread(&self) -> bool {
        self.traffic.escorting.load(Relaxed) == THIS_THREAD.with(|it| it.as_raw_pid())
    }
}

impl Traffic {
    /// Escorts for as long as the caller is busy. Returns for how many ticks.
    fn supervise(&self) -> u32 {
        let mut ticks = 0u32;
        loop {
            self.requests.store(0, Relaxed);
            thread::sleep(TICK);
            let is_busy = self.requests.swap(0, Relaxed) >= BUSY;
            let server = Pid::from_raw(self.server.load(Relaxed)).filter(|_| is_busy);
            let former = self.escorting.swap(Pid::as_raw(server), Relaxed);
            if let Some(former) = Pid::from_raw(former).filter(|it| Some(*it) != server) {
                release(former);
            }
            let Some(server) = server else {
                return ticks;
            };
            if join(server, self.caller.load(Relaxed)).is_none() {
                self.escorting.store(0, Relaxed);
                release(server);
                return ticks.max(1);
            }
            ticks = ticks.saturating_add(1);
        }
    }
}

/// Any thread may take the idle policy, but leaving it needs `CAP_SYS_NICE`.
fn is_possible() -> bool {
    let there_and_back = || [SCHED_IDLE, SCHED_OTHER].map(|it| sys::set_policy(gettid(), it));
    sys::policy() == SCHED_OTHER
        && (thread::spawn(there_and_back).join()).is_ok_and(|both| both == [Ok(()); 2])
}

/// The cores that the server was given. The first thread serves no request, so it keeps them.
fn own_cores() -> Option<CpuSet> {
    sched_getaffinity(Some(getpid())).ok()
}

fn join(server: Pid, caller: u32) -> Option<()> {
    let caller = caller.try_into().ok()?;
    let task = procfs::process::Process::new(caller).and_then(|it| it.task_from_tid(caller));
    let core = task.ok()?.stat().ok()?.processor?.try_into().ok()?;
    own_cores().filter(|own| own.count() > 1 && core < CpuSet::MAX_CPU && own.is_set(core))?;
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(Some(server), &only).ok()?;
    sys::fix_disk_priority(server).ok()?;
    sys::set_policy(server, SCHED_IDLE).ok()
}

fn release(thread: Pid) {
    sys::set_policy(thread, SCHED_OTHER).ok();
    own_cores().map(|own| sched_setaffinity(Some(thread), &own));
}

/// For starting a thread while serving a request: it would inherit the core and the policy.
pub fn spawn(work: impl FnOnce() + Send + 'static) {
    let shed = || {
        if IS_POSSIBLE.get() == Some(&true) {
            release(gettid());
        }
    };
    shed();
    thread::spawn(move || {
        // The supervisor may have come between.
        shed();
        work();
    });
}

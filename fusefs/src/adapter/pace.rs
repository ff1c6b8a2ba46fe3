//! Keeps one thread awake for a lone caller.
//!
//! Waking a thread on an idle core costs more than most requests do, and the kernel wakes its
//! listeners in turn. So while requests come from one thread, one server thread watches for the
//! next without sleeping, and the others wait here, out of the kernel's sight. They rejoin when
//! callers alternate, or when a request is slow. A caller that keeps it busy gets an [`Escort`].

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::escort::Escort;
use crate::vigil::Vigil;

/// How long to watch for the next request before sleeping.
const VIGIL: Duration = Duration::from_micros(100);
/// How long a request may keep others waiting.
const SLOW: Duration = Duration::from_millis(2);
/// How long callers count as several, and the mount as in use, after the last sign of it.
const MEMORY: Duration = Duration::from_millis(10);

pub struct Pace {
    device: OnceLock<OwnedFd>,
    is_local: Box<dyn Fn() -> bool + Send + Sync>,
    escort: Escort,
    state: Mutex<State>,
    reserve: Condvar,
    lookout: Condvar,
}

#[derive(Default)]
struct State {
    /// Of the threads that have served a request.
    listeners: usize,
    /// Threads that have been asked to listen, and have yet to wake.
    summoned: usize,
    resting: usize,
    lookout: Lookout,
    /// The latest first.
    callers: [u32; 32],
    last_request: Option<Instant>,
    crowded_until: Option<Instant>,
    ended: bool,
}

impl State {
    /// Whether it has called before, and another has since. Programs that run one after the other
    /// are no crowd. The kernel's own requests have no caller.
    fn is_back(&mut self, caller: u32) -> bool {
        if caller == 0 || caller == self.callers[0] {
            return false;
        }
        let is_known = self.callers.contains(&caller);
        self.callers.rotate_right(1);
        self.callers[0] = caller;
        is_known
    }
}

/// One resting thread watches for slow requests, but only while there are requests.
#[derive(Clone, Copy, Default, PartialEq)]
enum Lookout {
    #[default]
    Absent,
    Awake,
    Asleep,
}

/// Lives as long as a request is being served.
pub struct Serving<'a>(&'a Pace);

/// A server thread ends only with the mount, and the resting ones would not hear of that.
struct Member(Arc<Pace>);

thread_local!(static MEMBER: RefCell<Option<Member>> = const { RefCell::new(None) });

impl Drop for Member {
    fn drop(&mut self) {
        self.0.state.lock().ended = true;
        self.0.reserve.notify_all();
        self.0.lookout.notify_all();
    }
}

fn is_within(time: Option<Instant>, span: Duration) -> bool {
    time.is_some_and(|time| time.elapsed() < span)
}

impl Pace {
    pub fn new(is_local: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self {
            device: OnceLock::new(),
            is_local: Box::new(is_local),
            escort: Escort::start(),
            state: Mutex::default(),
            reserve: Condvar::new(),
            lookout: Condvar::new(),
        }
    }

    /// It pays only while the store is local.
    fn escort(&self) -> Option<&Escort> {
        (self.is_local)().then_some(&self.escort)
    }

    pub fn watch(&self, device: OwnedFd) {
        self.device.get_or_init(|| device);
    }

    /// `overlaps` marks a request that its caller may not wait for before making the next.
    pub fn serve(self: &Arc<Self>, caller: u32, overlaps: bool) -> Serving<'_> {
        let mut state = self.state.lock();
        MEMBER.with_borrow_mut(|member| match member {
            Some(_) => state.listeners -= 1,
            None => *member = Some(Member(self.clone())),
        });
        let now = Instant::now();
        state.last_request = Some(now);
        if state.is_back(caller) || overlaps {
            state.crowded_until = Some(now + MEMORY);
        }
        state.crowded_until.take_if(|until| *until < now);
        if state.crowded_until.is_none() {
            self.escort().inspect(|it| it.note(state.callers[0]));
        } else if state.listeners == 0 && state.resting > 0 {
            (state.listeners, state.summoned, state.resting) =
                (1, state.summoned + 1, state.resting - 1);
            self.reserve.notify_one();
        }
        if state.lookout == Lookout::Asleep {
            self.lookout.notify_one();
        }
        Serving(self)
    }

    /// Returns when this thread is to listen again, counted as a listener.
    fn rest(&self, mut state: MutexGuard<State>) {
        if state.lookout != Lookout::Absent {
            state.resting += 1;
            while !state.ended && state.summoned == 0 && state.lookout != Lookout::Absent {
                self.reserve.wait(&mut state);
            }
            if state.summoned > 0 {
                state.summoned -= 1;
                return;
            }
            state.resting -= 1;
        }
        while !state.ended && (state.listeners > 0 || is_within(state.last_request, SLOW)) {
            if state.listeners == 0 || is_within(state.last_request, MEMORY) {
                state.lookout = Lookout::Awake;
                self.lookout.wait_for(&mut state, SLOW);
            } else {
                state.lookout = Lookout::Asleep;
                self.lookout.wait(&mut state);
            }
        }
        (state.lookout, state.listeners) = (Lookout::Absent, state.listeners + 1);
        self.reserve.notify_one();
    }

    fn keep_vigil(&self) {
        let Some(device) = self.device.get() else {
            return;
        };
        let (vigil, at_once) = (Vigil::new(VIGIL), Timespec::default());
        let is_quiet = || poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&at_once)) == Ok(0);
        while is_quiet() && vigil.pause() {}
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        let is_crowded = state.crowded_until.is_some();
        if state.listeners > 0 && !is_crowded {
            return self.0.rest(state);
        }
        state.listeners += 1;
        drop(state);
        if !is_crowded && !self.0.escort().is_some_and(Escort::is_this_thread) {
            self.0.keep_vigil();
        }
    }
}

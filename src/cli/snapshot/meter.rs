//! Shows the progress of a long job on a terminal, and ends it on a signal.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use archive::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::signals::Signals;

#[derive(PartialEq)]
pub enum OnSignal {
    Exit,
    /// The job has a draft file or an upload to discard. A second signal does not wait for that.
    CleanUp,
}

pub fn metered<T>(
    verb: &'static str,
    signals: &Signals,
    on_signal: OnSignal,
    job: impl FnOnce(Arc<Progress>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let (progress, is_done) = (Arc::<Progress>::default(), AtomicBool::new(false));
    let (wake, waker) = std::io::pipe()?;
    let watch = || {
        let style = |template| ProgressStyle::with_template(template).expect("a valid template");
        let bar = ProgressBar::no_length()
            .with_message(verb)
            .with_style(style("{msg} {spinner} {bytes}"));
        let mut may_wait = on_signal == OnSignal::CleanUp;
        while let Ok(received) = signals.next_unless(wake.as_fd(), Some(Duration::from_millis(100)))
        {
            if let Some(received) = received.filter(|received| received.asks_to_end()) {
                progress.cancel();
                if !std::mem::take(&mut may_wait) {
                    bar.finish_and_clear();
                    std::process::exit(128 + received.signal as i32);
                }
            }
            if is_done.load(Relaxed) {
                break;
            }
            if bar.length().is_none() && progress.total.get() > 0 {
                bar.set_length(progress.total.get());
                bar.set_style(style(
                    "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
                ));
            }
            bar.set_position(progress.done.get());
        }
        bar.finish_and_clear();
    };
    std::thread::scope(|scope| {
        scope.spawn(watch);
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job(progress.clone())));
        is_done.store(true, Relaxed);
        drop(waker);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

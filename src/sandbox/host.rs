//! The directory through which `sandkeep run`, its init and its daemon tell each other things. It
//! lies on the sandbox's `/run`, which `run` can reach from outside.

use std::fs::File;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use archive::Layers;
use archive::layers::{Image, isolate};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::record::Workload;
use crate::gate::status::RestoreProgress;
use crate::state_file;

const AUTHORITIES: &str = "authorities";
const UNDER_RUN: &str = "sandkeep/host";

#[derive(Clone)]
pub struct Host(PathBuf);

/// Empty files, each for something that has happened.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The daemon has mounted and started what was handed over.
    Ready,
    /// Before `Ready`: it could not.
    Failed,
    /// The command, or the daemon alone, has had the sandbox to itself.
    Started,
    /// The command did not end by itself: an export or a restore stopped it.
    Stopped,
}

impl Host {
    /// `run` is a path to the sandbox's `/run`.
    pub fn create(run: &Path, image: &Image) -> anyhow::Result<Self> {
        let host = Self::under(run);
        std::fs::create_dir_all(host.0.with_file_name(""))?;
        std::fs::DirBuilder::new().mode(0o700).create(&host.0)?;
        state_file::store(&host.path("image.json"), &(&image.name, &image.id))?;
        Ok(host)
    }

    pub fn under(run: &Path) -> Self {
        Self(run.join(UNDER_RUN))
    }

    pub fn inside() -> Option<Self> {
        Some(Self::under("/run".as_ref())).filter(|host| host.0.is_dir())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Init holds the layers open, and links here to its descriptors.
    pub fn layers(&self) -> archive::Result<Layers> {
        let lost = || {
            archive::Error::Invalid(format!(
                "the sandbox's layers are no longer in {}",
                self.0.display()
            ))
        };
        let (name, id) = state_file::load(&self.path("image.json"))
            .ok()
            .flatten()
            .ok_or_else(lost)?;
        let image = File::open(self.path("image")).map_err(|_| lost())?;
        let upper = File::open(self.path("upper")).ok().map(Into::into);
        Ok(Layers::known(
            isolate(super::ROOT.as_ref())?,
            upper,
            Image::new(image.into(), name, id),
        ))
    }

    pub fn announce(&self, event: Event) {
        // The directory is root's own, on a tmpfs, and the file takes no space.
        drop(File::create(self.path(&format!("{event:?}"))));
    }

    pub fn has_seen(&self, event: Event) -> bool {
        self.path(&format!("{event:?}")).exists()
    }

    /// From `run --from` to the daemon, and from the daemon to `run --save`.
    pub fn hand_over(&self, workload: &Workload) -> anyhow::Result<()> {
        state_file::store(&self.path("workload.json"), workload)
    }

    pub fn workload(&self) -> anyhow::Result<Option<Workload>> {
        state_file::load(&self.path("workload.json"))
    }

    /// Only the first daemon gets it.
    pub fn take_over(&self) -> anyhow::Result<Option<Workload>> {
        if self.has_seen(Event::Ready) {
            Ok(None)
        } else {
            self.workload()
        }
    }

    /// The daemon makes its requests on the host's network, but sees only the image's files.
    pub fn lend_authorities(&self) -> anyhow::Result<()> {
        let lines = archive::transfer::system_authorities()
            .into_iter()
            .map(|it| hex::encode(it) + "\n");
        Ok(std::fs::write(
            self.path(AUTHORITIES),
            String::from_iter(lines),
        )?)
    }

    pub fn lent_authorities() -> Vec<Vec<u8>> {
        let lent =
            Self::inside().and_then(|host| std::fs::read_to_string(host.path(AUTHORITIES)).ok());
        lent.iter()
            .flat_map(|it| it.lines())
            .flat_map(hex::decode)
            .collect()
    }

    pub fn report(&self, restore: &RestoreProgress) {
        drop(state_file::store(&self.path("restore.json"), restore));
    }

    pub fn restore_progress(&self) -> Option<RestoreProgress> {
        state_file::load(&self.path("restore.json")).ok().flatten()
    }

    /// After an upgrade, init and the older keepers and drive servers run another program than the daemon.
    pub fn enrol_program(&self) {
        drop(program("self").map(|name| File::create(self.path(&name))));
    }

    /// The PID namespace is the sandbox's own, so all in it is workload but sandkeep itself.
    pub fn workload_pids(&self) -> Vec<i32> {
        let ours = program("self");
        let is_workload =
            |program: String| ours.as_ref() != Some(&program) && !self.path(&program).exists();
        let names = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
        pids.filter(|pid| program(&pid.to_string()).is_some_and(is_workload))
            .collect()
    }

    /// Ends the command that `run` was given, and all else but the processes that are `supervised`.
    pub async fn stop_foreground(&self, grace: Duration, supervised: &[i32]) {
        let signal = |pids: &[i32], signal| {
            for &pid in pids {
                kill(Pid::from_raw(pid), signal).ok();
            }
        };
        let mut foreground = self.workload_pids();
        foreground.retain(|pid| !supervised.contains(pid));
        if foreground.is_empty() {
            return;
        }
        self.announce(Event::Stopped);
        signal(&foreground, Signal::SIGTERM);
        signal(&foreground, Signal::SIGCONT);
        let start = tokio::time::Instant::now();
        while let remaining @ [_, ..] = &self.workload_pids()[..] {
            match start.elapsed().checked_sub(grace) {
                Some(overdue) if overdue > Duration::from_secs(10) => break,
                Some(_) => signal(remaining, Signal::SIGKILL),
                None => {}
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

/// A name for the file that a process executes.
fn program(process: &str) -> Option<String> {
    let exe = std::fs::metadata(format!("/proc/{process}/exe")).ok()?;
    Some(format!("program-{}-{}", exe.dev(), exe.ino()))
}

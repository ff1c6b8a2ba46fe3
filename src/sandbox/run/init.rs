//! PID 1 of a sandbox: makes the overlay its root, then looks after its children.

mod children;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use archive::layers::new_mount;
use children::Children;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{self, MountPropagationFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::getpid;

use super::STORE;
use super::assemble::attach;
use super::run_dir::NETWORK_FILES;
use crate::drives;
use crate::sandbox::host::Host;
use crate::signals::Signals;

pub const COMMAND: &str = "init";
const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// The paths lead to descriptors of `run`.
#[derive(clap::Args)]
#[group(skip)]
pub struct Init {
    #[arg(long)]
    root: PathBuf,
    #[arg(long)]
    run: PathBuf,
    #[arg(long)]
    image: PathBuf,
    #[arg(long)]
    upper: Option<PathBuf>,
    #[arg(long)]
    store_directory: Option<PathBuf>,
    /// Whether `run` has the terminal.
    #[arg(long)]
    foreground: bool,
    #[command(flatten)]
    drives: drives::Options,
    #[arg(long, allow_hyphen_values = true)]
    serve: Vec<OsString>,
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Init {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        ensure!(getpid().is_init(), "only `sandkeep run` starts this");
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        let signals = Signals::catch()?;
        let layers = [("image", Some(&self.image)), ("upper", self.upper.as_ref())];
        let layers = layers
            .into_iter()
            .filter_map(|(name, path)| Some(File::open(path?).map(|layer| (name, layer))));
        let layers = layers.collect::<Result<Vec<_>, _>>()?;
        self.enter().context("cannot enter the sandbox")?;
        let host = Host::inside().context("the sandbox has no /run")?;
        for (name, layer) in &layers {
            std::os::unix::fs::symlink(
                format!("/proc/1/fd/{}", layer.as_raw_fd()),
                host.path(name),
            )?;
        }
        for name in NETWORK_FILES {
            let target = Path::new("/etc").join(name);
            if host.path(name).exists()
                && target
                    .symlink_metadata()
                    .is_ok_and(|status| !status.is_dir())
            {
                attach(mount::open_tree(CWD, host.path(name), CLONE)?, target)?;
            }
        }
        Children::run(&self, host, signals).map(ExitCode::from)
    }

    fn enter(&self) -> anyhow::Result<()> {
        let directory = std::env::current_dir();
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        let of_host = |path| mount::open_tree(CWD, path, CLONE | OpenTreeFlags::AT_RECURSIVE);
        let mounts = [
            ("proc", new_mount("proc", &[])?),
            ("sys", of_host("/sys")?),
            ("dev", of_host("/dev")?),
            ("run", File::open(&self.run)?.into()),
        ];
        let (root, store) = (
            File::open(&self.root)?,
            self.store_directory.as_ref().map(File::open).transpose()?,
        );
        attach(&root, super::SCRATCH)?;
        rustix::process::fchdir(&root)?;
        mounts
            .iter()
            .try_for_each(|(point, mount)| attach(mount, point))?;
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        if Path::new("/dev/shm").is_dir() {
            attach(new_mount("tmpfs", &[])?, "/dev/shm")?;
        }
        if let Some(store) = store {
            fs::create_dir(STORE)?;
            attach(store, STORE)?;
        }
        Ok(directory
            .and_then(std::env::set_current_dir)
            .or_else(|_| std::env::set_current_dir("/"))?)
    }
}

//! `sandkeep drive`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use fusefs::{Drive, IdMap, MountOptions};
use nix::sys::signal::Signal;

use crate::{drives, open_files};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Mount a shared drive, and serve it until it is unmounted
    Mount(Mount),
}

#[derive(clap::Args)]
pub struct Mount {
    /// The drive, which is created on first use
    name: String,
    /// Where to mount it; created if missing
    dir: PathBuf,
    #[command(flatten)]
    options: drives::Options,
    /// Mount only this directory of the drive
    #[arg(long, value_name = "SUB", default_value = "/")]
    path: String,
    /// Refuse all changes
    #[arg(long)]
    read_only: bool,
    /// The local user who owns what the drive stores as root's
    #[arg(long, value_name = "N", value_parser = drives::parse_id)]
    uid_map: Option<u32>,
    /// The same for the group
    #[arg(long, value_name = "N", value_parser = drives::parse_id)]
    gid_map: Option<u32>,
    /// Serve reads and writes of a directory store here, not through FUSE passthrough
    #[arg(long)]
    no_passthrough: bool,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self::Mount(mount) = self;
        mount.serve().map(|()| ExitCode::SUCCESS)
    }
}

impl Mount {
    fn serve(self) -> anyhow::Result<()> {
        let drive = Drive::new(&self.name, &self.path)?;
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            // Or a log on a full disk would panic the thread that writes to it.
            .log_internal_errors(false)
            .try_init()
            .ok();
        // Each file that is open in the mount is open here too.
        open_files::raise()?;
        if let Err(error) = std::fs::create_dir_all(&self.dir) {
            // A dead mount exists, but cannot say that it is a directory.
            if error.kind() != std::io::ErrorKind::AlreadyExists {
                return Err(error).with_context(|| format!("cannot create {}", self.dir.display()));
            }
        }

        let stop = crate::signals::heeded([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        let options = MountOptions {
            read_only: self.read_only,
            uid_map: IdMap(self.uid_map.unwrap_or(0)),
            gid_map: IdMap(self.gid_map.unwrap_or(0)),
            no_passthrough: self.no_passthrough,
        };
        // Before any thread starts, since each inherits the mask.
        stop.thread_block()?;
        let mounted = Arc::new(std::sync::OnceLock::<fusefs::Mounted>::new());
        let watched = mounted.clone();
        std::thread::spawn(move || {
            stop.wait().ok();
            if let Some(mounted) = watched.get() {
                if let Err(error) = mounted.unmount() {
                    eprintln!("sandkeep: {error}");
                }
                // Open files keep the server running. A second signal gives up on them.
                stop.wait().ok();
            }
            std::process::exit(1);
        });
        let serving = drive.mount(&self.options.store(), &self.dir, &options)?;
        let mounted = mounted.get_or_init(|| serving);
        // Whoever started this may be gone. The mount is in use by now all the same.
        let ready = format!("{} {}:{}", drives::READY, self.name, drive.subpath());
        writeln!(std::io::stdout(), "{ready}").ok();
        Ok(mounted.wait()?)
    }
}

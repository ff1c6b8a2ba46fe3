//! `sandkeep run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use archive::Location;

use super::export::{Saver, Saving};
use super::meter::{OnSignal, metered};
use crate::drives;
use crate::sandbox::run::{Assembled, Launch, Recipe};
use crate::signals::Signals;

pub const EXAMPLES: &str = "\
Examples:
  sandkeep run --save box.tar -- sh -c 'echo hello >/greeting'
  sandkeep run --from box.tar -- cat /greeting
  sandkeep run --image base.erofs --from s3://boxes/a.tar --lazy --port 8080";

#[derive(clap::Args)]
pub struct Run {
    /// An EROFS or squashfs file or device, or a directory. It is never written to
    #[arg(long, value_name = "IMG", default_value = "/")]
    image: PathBuf,
    /// Keep the changes in this folder, and go on from them next time [default: in memory]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Start from this archive; repeat it for increments, oldest first
    #[arg(long, value_name = "ARCHIVE")]
    from: Vec<OsString>,
    /// Start once the index has arrived, and fetch the files as they are needed
    #[arg(long, requires = "from", conflicts_with = "state")]
    lazy: bool,
    /// Go on with another image than the archive or the state was made on
    #[arg(long)]
    ignore_image: bool,
    /// Save the sandbox here when it ends, whatever the command's exit code
    #[arg(long, value_name = "ARCHIVE")]
    save: Option<OsString>,
    #[command(flatten)]
    saving: Saving,
    #[command(flatten)]
    api: Api,
    #[command(flatten)]
    drives: drives::Options,
    /// What to run [default: a shell, or nothing with --port]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "API")]
struct Api {
    /// Serve the API on this port, 0 for any, and relaunch the archive's processes
    #[arg(long)]
    port: Option<u16>,
    /// Address to listen on
    #[arg(
        long,
        value_name = "HOST",
        default_value = "127.0.0.1",
        requires = "port"
    )]
    listen_host: String,
    /// Require the bearer token in this file [default: make a token, and print it]
    #[arg(long, value_name = "FILE", group = "token", requires = "port")]
    auth_token_file: Option<PathBuf>,
    /// Require the bearer token that has this SHA-256
    #[arg(long, value_name = "HEX", group = "token", requires = "port")]
    auth_token_sha256: Option<String>,
    /// Require no token: every user of this host can then run commands as root
    #[arg(long, group = "token", requires = "port")]
    no_auth: bool,
    /// Run the API's commands and file operations as NAME|UID[:GROUP|GID]
    #[arg(long, requires = "port")]
    user: Option<String>,
}

impl Api {
    fn arguments(&self) -> Option<Vec<OsString>> {
        let flags = [
            ("port", Some(self.port?.to_string())),
            ("listen-host", Some(self.listen_host.clone())),
            ("auth-token-sha256", self.auth_token_sha256.clone()),
            ("user", self.user.clone()),
        ];
        Some(
            flags
                .into_iter()
                .filter_map(|(flag, value)| Some(format!("--{flag}={}", value?).into()))
                .collect(),
        )
    }

    fn token(&self) -> anyhow::Result<Option<Vec<u8>>> {
        if let Some(path) = &self.auth_token_file {
            return std::fs::read(path)
                .map(Some)
                .with_context(|| format!("cannot read the token in {}", path.display()));
        }
        if self.port.is_none() || self.no_auth || self.auth_token_sha256.is_some() {
            return Ok(None);
        }
        let token = hex::encode(fusefs::random::<24>());
        eprintln!("API token: {token}");
        Ok(Some(token.into()))
    }
}

impl Run {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        ensure!(
            self.save.is_some() || !self.saving.is_given(),
            "--parent and --header need --save"
        );
        // Before the work is done that could not be saved.
        let saver = self
            .save
            .as_ref()
            .map(|archive| self.saving.prepare(archive))
            .transpose()?;
        let signals = Signals::catch()?;
        let recipe = Recipe {
            image: self.image,
            state: self.state,
            from: self.from,
            lazy: self.lazy,
            ignore_image: self.ignore_image,
        };
        let sandbox = metered("Restoring", &signals, OnSignal::Exit, |progress| {
            recipe.assemble(progress)
        })?;
        saver
            .iter()
            .try_for_each(|saver| saver.check(&sandbox.layers))?;
        let launch = Launch {
            command: self.command,
            serve: self.api.arguments(),
            token: self.api.token()?,
            drives: self.drives,
            output_to_stderr: saver
                .as_ref()
                .is_some_and(|saver| matches!(saver.destination.location(), Location::Pipe)),
        };
        let code = sandbox.enter(launch, &signals)?;
        if let Some(saver) = saver.filter(|_| sandbox.has_started()) {
            save(saver, &sandbox, &signals)?;
        }
        Ok(code.into())
    }
}

/// The sandbox ends with this process, so one that cannot be saved where it should is put aside.
fn save(mut saver: Saver, sandbox: &Assembled, signals: &Signals) -> anyhow::Result<()> {
    let attempt = |saver: &mut Saver| {
        saver.save(
            sandbox.layers.clone(),
            &sandbox.excludes,
            sandbox.extras(),
            signals,
        )
    };
    let error = match attempt(&mut saver) {
        Ok(saved) => {
            eprintln!("{saved}");
            return Ok(());
        }
        Err(error) if matches!(error.downcast_ref(), Some(archive::Error::Cancelled)) => {
            return Err(error);
        }
        Err(error) => error,
    };
    let rescue =
        std::env::temp_dir().join(format!("sandkeep-rescue-{:08x}.tar", fastrand::u32(..)));
    saver.destination = Location::File(rescue.clone()).into();
    match attempt(&mut saver) {
        Ok(_) => Err(anyhow!(
            "{error:#}; the sandbox was saved as {} instead",
            rescue.display()
        )),
        Err(_) => Err(error),
    }
}

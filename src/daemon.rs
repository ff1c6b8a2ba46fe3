//! The services of one running daemon, which every protocol shares.

mod runtime_dir;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;

use crate::codegen::{self, Codegen};
use crate::drives::{self, Drives};
use crate::files::{self, Files};
use crate::gate::Gate;
use crate::network::monitor::{self, Monitors};
use crate::network::tunnel::Tunnel;
use crate::process::{self, Follower, Piece, Source, Spec, Supervisor};
use crate::sandbox::{self, Sandbox};
use crate::terminal::{self, Terminals};
use crate::upgrade::{self, Handover, Upgrades};
use crate::user::User;
use crate::variables;
pub use runtime_dir::RuntimeDir;

const STARTUP: &str = "startup";
/// The time between SIGTERM and SIGKILL at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Run commands and touch files as NAME|UID[:GROUP|GID]
    #[arg(long)]
    user: Option<String>,
    /// Private directory for logs and state [default: /run/sandkeep/PORT]
    #[arg(long, value_name = "DIR")]
    pub runtime_dir: Option<PathBuf>,
    /// Prefix of the variables that /v1/metadata shows
    #[arg(long, value_name = "PREFIX", default_value = "SANDBOX_")]
    metadata_env_prefix: String,
    #[command(flatten)]
    processes: process::Options,
    #[command(flatten)]
    files: files::Options,
    #[command(flatten, next_help_heading = "Drives")]
    drives: drives::Options,
    #[command(flatten)]
    sandbox: sandbox::Options,
    #[command(flatten)]
    terminals: terminal::Options,
    #[command(flatten)]
    upgrades: upgrade::Options,
    #[command(flatten)]
    monitors: monitor::Options,
    #[command(flatten)]
    codegen: codegen::Options,
}

impl Options {
    /// For a trial beside the real daemon, whose state it must leave alone.
    pub fn confine_to(&mut self, dir: &Path) {
        self.runtime_dir = Some(dir.into());
        self.files.upload_dir = Some(dir.join("uploads"));
    }
}

pub struct Daemon {
    pub gate: Gate,
    pub processes: Arc<Supervisor>,
    pub files: Arc<Files>,
    pub drives: Arc<Drives>,
    pub sandbox: Arc<Sandbox>,
    pub terminals: Arc<Terminals>,
    pub upgrades: Arc<Upgrades>,
    pub monitors: Monitors,
    pub tunnel: Tunnel,
    pub codegen: Codegen,
    pub user: Option<User>,
    /// Whether callers have shown a token. Without one they have only the workload user's rights.
    pub has_token: bool,
    pub metadata_env_prefix: String,
    pub started: Instant,
    pub started_at: Timestamp,
    /// Cancelled when shutdown begins.
    pub stopping: CancellationToken,
    pub runtime_dir: RuntimeDir,
}

impl Daemon {
    pub async fn open(
        options: Options,
        port: u16,
        has_token: bool,
        handover: Option<&Handover>,
    ) -> anyhow::Result<Arc<Self>> {
        let user = options.user.filter(|user| !user.is_empty());
        let user = user.or_else(|| {
            let enabled = std::env::var("BL_SANDBOX_USER_ENABLED").is_ok_and(|it| it == "true");
            let user = std::env::var("BL_SANDBOX_USER").ok();
            user.filter(|user| enabled && !user.is_empty())
        });
        let user = user.as_deref().map(User::lookup).transpose()?;
        let runtime_dir = RuntimeDir::open(options.runtime_dir, port)?;
        let (dir, gate) = (&runtime_dir.path, Gate::default());
        variables::recover(dir)?;
        if let Some(handover) = handover {
            handover.processes.restore_limit();
            sandbox::INSTALLED_PROGRAM.get_or_init(|| handover.installed.clone());
        }
        let processes =
            Supervisor::open(options.processes, dir, gate.clone(), user.clone()).await?;
        let drives = Drives::open(
            options.drives,
            dir,
            user.as_ref().map(|user| (user.uid, user.gid)),
        )?;
        // Before the restore, whose store may lie beyond it.
        let tunnel = Tunnel::open(dir).await?;
        let sandbox = Sandbox::open(
            options.sandbox,
            dir,
            gate.clone(),
            processes.clone(),
            drives.clone(),
        )?;
        // Parts can be larger than any tmpfs, so they go to disk where the daemon may write there.
        let upload_dir = match rustix::fs::access("/var/lib", rustix::fs::Access::WRITE_OK) {
            Err(rustix::io::Errno::ACCESS | rustix::io::Errno::ROFS) if gate.admit().is_ok() => {
                dir.join("uploads")
            }
            _ => format!("/var/lib/sandkeep/uploads/{port}").into(),
        };
        let files = Files::open(
            options.files,
            dir,
            upload_dir,
            &processes.environment,
            gate.clone(),
            user.clone(),
            sandbox::is_restoring_lazily,
        )?;
        let terminals = Terminals::new(options.terminals, processes.clone(), files.clone());
        let upgrades = Upgrades::open(options.upgrades, dir, sandbox.clone())?;
        if let Some(handover) = handover {
            processes.inherit(&handover.processes).await?;
            terminals.inherit(&handover.terminals)?;
        }
        upgrades.conclude(handover);
        Ok(Arc::new(Self {
            terminals,
            upgrades,
            monitors: Monitors::new(options.monitors, has_token),
            tunnel,
            codegen: Codegen::new(options.codegen, files.clone()),
            files,
            drives,
            sandbox,
            gate,
            processes,
            user,
            has_token,
            metadata_env_prefix: options.metadata_env_prefix,
            started: Instant::now(),
            started_at: Timestamp::now(),
            stopping: CancellationToken::new(),
            runtime_dir,
        }))
    }

    /// Runs `command` as the process `startup`, and copies its output to the daemon's own.
    pub async fn run_startup_command(self: Arc<Self>, command: String) {
        self.gate.opened().await;
        let spec = Spec {
            name: STARTUP.into(),
            command,
            working_dir: "/".into(),
            ..Spec::default()
        };
        let process = match self.processes.start(spec).await {
            // It outlived the last daemon, or came back with an archive.
            Err(process::Error::NameTaken(name)) => self.processes.find(&name),
            started => started,
        };
        match process {
            Ok(process) => Self::echo(process.follow()).await,
            Err(error) => tracing::error!("the start-up command failed: {error}"),
        }
    }

    /// After an upgrade, which neither starts the command again nor repeats its output.
    pub async fn follow_startup_command(self: Arc<Self>) {
        if let Ok(process) = self.processes.find(STARTUP) {
            let mut follower = process.follow();
            while let Some(Some(_)) = tokio::task::unconstrained(follower.next()).now_or_never() {}
            Self::echo(follower).await;
        }
    }

    async fn echo(mut follower: Follower) {
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        while let Some(pieces) = follower.next().await {
            for piece in pieces {
                match piece {
                    Piece::Output(Source::Stderr, bytes) => stderr.write_all(&bytes).await.ok(),
                    Piece::Output(_, bytes) => stdout.write_all(&bytes).await.ok(),
                    Piece::Gap(..) => None,
                };
            }
            stdout.flush().await.ok();
        }
    }

    pub async fn shut_down(&self) {
        self.stopping.cancel();
        self.sandbox.settle().await;
        self.processes.shut_down(SHUTDOWN_GRACE).await;
        self.tunnel.shut_down().await;
    }
}

//! `sandkeep serve`, which takes the flags of both daemons that it replaces.

mod switch;

use std::cell::LazyCell;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use nix::sys::signal::SigSet;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::{Access, AccessOptions, Server, listen};
use crate::daemon::{self, Daemon, RuntimeDir};
use crate::process::init;
use crate::upgrade::Handover;
use crate::{claim, duration, logging};

const REST_PORT: u16 = 8080;
const GRPC_PORT: u16 = 9090;
const MOST_PORTS_PASSED_OVER: usize = 64;

#[derive(Args)]
#[group(skip)]
#[command(mut_args = ignore_empty_variable)]
pub struct Command {
    /// Address to listen on [default: all interfaces with a token, otherwise loopback]
    #[arg(long, value_name = "HOST")]
    listen_host: Option<String>,
    /// HTTP port, 0 for any. gRPC is then served only if --grpc-port is given too
    #[arg(short, long, conflicts_with = "rest_port")]
    port: Option<u16>,
    /// HTTP port, with gRPC beside it [default: 8080]
    #[arg(long, value_name = "PORT")]
    rest_port: Option<u16>,
    /// gRPC port [default: 9090]
    #[arg(long, value_name = "PORT")]
    grpc_port: Option<u16>,
    /// Shell command to start once the sandbox is ready
    #[arg(short, long, allow_hyphen_values = true)]
    command: Option<String>,
    /// How long requests under way may take to finish after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::parse)]
    shutdown_timeout: Duration,
    /// How long a connection may stay open between requests
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration::parse)]
    http_idle_timeout: Duration,
    #[command(flatten)]
    daemon: daemon::Options,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    logging: logging::Options,
    #[command(flatten)]
    _ignored: Ignored,
}

// Upstream flags that have nothing to set here. clap would show a doc comment in the help.
#[derive(Args)]
struct Ignored {
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, action = clap::ArgAction::Append,
          alias = "zap-devel")]
    disable_telemetry: Vec<String>,
    #[arg(long, hide = true, aliases = ["zap-encoder", "zap-log-level", "zap-stacktrace-level", "zap-time-encoding"])]
    stream_chunk_size: Vec<String>,
}

/// Compose and Helm pass on a variable that is unset as an empty one.
fn ignore_empty_variable(flag: clap::Arg) -> clap::Arg {
    match flag.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => flag.env(None),
        _ => flag,
    }
}

/// Makes `serve` the default command, and lets its flags be written Go's way, with one dash.
pub fn normalize(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let first = arguments.get(1).map(|first| first.to_string_lossy());
    match first.as_deref() {
        Some("serve") => {}
        Some("-h" | "--help" | "-V" | "--version") => return arguments,
        Some(word) if !word.starts_with('-') => return arguments,
        _ => arguments.insert(arguments.len().min(1), "serve".into()),
    }
    let flags = LazyCell::new(|| Command::augment_args(clap::Command::new("serve")));
    let is_long = |name: &str| {
        let mut flags = flags.get_arguments();
        matches!(name, "help" | "version")
            || name.starts_with("zap-")
            || flags.any(|flag| flag.get_long() == Some(name))
    };
    for argument in &mut arguments {
        let Some(flag) = argument.to_str().and_then(|it| it.strip_prefix('-')) else {
            continue;
        };
        match flag.split('=').next().unwrap_or_default() {
            "-p" | "-c" => *argument = flag.into(),
            name if name.len() > 1 && !name.starts_with('-') && is_long(name) => {
                *argument = format!("--{flag}").into()
            }
            _ => {}
        }
    }
    arguments
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        if std::process::id() == 1 {
            return init::main().context("cannot start the daemon");
        }
        // Whatever started the daemon may have had signals blocked.
        SigSet::empty().thread_set_mask()?;
        self.logging.start();
        let mut handover = Handover::received()?;
        if handover.is_some() {
            // The kernel has named the process after the descriptor that it was executed from.
            rustix::thread::set_name(c"sandkeep")?;
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            // Each upload holds one for as long as its client takes.
            .max_blocking_threads(4096)
            // A thread ends when it has had no work for ten seconds, so a burst is over.
            .on_thread_stop(archive::release_free_memory)
            .enable_all()
            .build()?;
        let outcome = runtime.block_on(self.serve(&mut handover));
        let outcome = outcome.map_err(|error| match handover {
            Some(handover) => handover.give_back(error),
            None => error,
        });
        // A thread that waits on a dead mount must not hold up the exit.
        runtime.shutdown_background();
        outcome.map(|()| ExitCode::SUCCESS)
    }

    /// HTTP's socket, and gRPC's if it is served.
    fn listeners(
        &self,
        has_token: bool,
        handover: Option<&Handover>,
    ) -> anyhow::Result<Vec<OwnedFd>> {
        match handover {
            Some(Handover {
                trial_dir: Some(_), ..
            }) => return Ok(vec![std::io::stdin().as_fd().try_clone_to_owned()?]),
            Some(Handover { listeners, .. }) => {
                return listeners.iter().map(|it| Ok(it.0.try_clone()?)).collect();
            }
            None => {}
        }
        let host = match (self.listen_host.as_deref(), has_token) {
            (Some(""), _) | (None, true) => Ipv4Addr::UNSPECIFIED.into(),
            (None, false) => Ipv4Addr::LOCALHOST.into(),
            (Some(host), _) => resolve(host)?,
        };
        let bind = |port, names_state: bool| {
            let address = SocketAddr::new(host, port);
            let listener = match port {
                0 if names_state => listen_afresh(address),
                _ => claim::patiently(|| listen(address)),
            };
            let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
            Ok(listener.into_std()?.into())
        };
        let rest_port = self.port.or(self.rest_port).unwrap_or(REST_PORT);
        let grpc_port = self.grpc_port.or(self.port.is_none().then_some(GRPC_PORT));
        let rest = bind(rest_port, self.daemon.runtime_dir.is_none());
        let grpc = grpc_port.into_iter().map(|port| bind(port, false));
        [rest].into_iter().chain(grpc).collect()
    }

    /// `handover` is taken once this daemon has come far enough not to need a way back.
    async fn serve(mut self, handover: &mut Option<Handover>) -> anyhow::Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let access = Access::new(
            &self.access,
            handover.as_ref().and_then(|it| it.token_digest),
        )?;
        let listeners = self.listeners(access.has_token(), handover.as_ref())?;
        if let Some(dir) = handover.as_ref().and_then(|it| it.trial_dir.as_deref()) {
            self.daemon.confine_to(dir);
            self.command = None;
        }
        let port = accept_on(listeners.first().context("no socket was passed on")?)?
            .local_addr()?
            .port();
        let daemon = Daemon::open(self.daemon, port, access.has_token(), handover.as_ref()).await?;
        let start_serving = |earlier: Option<&Server>| {
            let server = Server::new(
                daemon.clone(),
                access.clone(),
                self.http_idle_timeout,
                earlier,
            );
            if let Some(grpc) = listeners.get(1).map(accept_on).transpose()? {
                tracing::info!("serving gRPC on {}", grpc.local_addr()?);
                server.serve_grpc(grpc);
            }
            let rest = accept_on(&listeners[0])?;
            tracing::info!("listening on http://{}", rest.local_addr()?);
            server.serve_http(rest);
            anyhow::Ok(server)
        };
        let mut server = start_serving(None)?;
        let has_taken_over = handover.take().is_some();
        match self.command.filter(|command| !command.is_empty()) {
            Some(_) if has_taken_over => {
                drop(tokio::spawn(daemon.clone().follow_startup_command()))
            }
            Some(command) => drop(tokio::spawn(daemon.clone().run_startup_command(command))),
            None => {}
        }

        loop {
            let upgrade = async {
                let program = daemon.upgrades.ready().await;
                let Err(error) =
                    switch::switch(program, &daemon, &server, &listeners, self.shutdown_timeout)
                        .await;
                error
            };
            tokio::select! {
                biased;
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                error = upgrade => daemon.upgrades.fail(&format!("{error:#}")),
            }
            if !server.is_accepting() {
                server = start_serving(Some(&server))?;
            }
        }
        tracing::info!("shutting down");
        drop(listeners);
        daemon.shut_down().await;
        server.drain(self.shutdown_timeout).await;
        Ok(())
    }
}

/// Takes any free port but those of earlier daemons, whose processes and variables this would inherit.
fn listen_afresh(address: SocketAddr) -> std::io::Result<TcpListener> {
    // Held, so that the kernel offers others.
    let mut passed_over = Vec::new();
    loop {
        let listener = listen(address)?;
        let is_taken = RuntimeDir::exists_for(listener.local_addr()?.port());
        if !is_taken || passed_over.len() == MOST_PORTS_PASSED_OVER {
            return Ok(listener);
        }
        passed_over.push(listener);
    }
}

/// The server gets a copy, so that the socket outlives it.
fn accept_on(listener: &OwnedFd) -> std::io::Result<TcpListener> {
    let listener = std::net::TcpListener::from(listener.try_clone()?);
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

fn resolve(host: &str) -> anyhow::Result<IpAddr> {
    let addresses = (host.trim_matches(['[', ']']), 0).to_socket_addrs();
    let address = addresses.ok().and_then(|mut all| all.next());
    let address = address.with_context(|| format!("--listen-host {host} names no address"))?;
    Ok(address.ip())
}

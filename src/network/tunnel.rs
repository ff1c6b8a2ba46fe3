//! The WireGuard tunnel. It runs in this process, on a TUN device, so it needs no kernel module.
//!
//! The device and its routes outlast the process. While the daemon restarts or upgrades, packets are
//! dropped and do not leave by another way, and the next daemon takes the tunnel over.

mod config;
mod routes;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use config::Config;
use gotatun::device::{DefaultDeviceTransports, Device, DeviceBuilder, Peer};
use gotatun::tun::tun_async_device::TunDevice;
use routes::Routes;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::state_file;

const BOOT_CONFIG: &str = "BL_NETWORKING_CONFIG";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid tunnel config: {0}")]
    Invalid(String),
    #[error("failed to apply tunnel config: {0:#}")]
    Apply(anyhow::Error),
    #[error("no tunnel is running")]
    NotRunning,
    #[error("failed to stop the tunnel: {0:#}")]
    Stop(anyhow::Error),
}

/// A configuration with its peer's name resolved, which may not be possible from inside the tunnel.
#[derive(Clone, Serialize, Deserialize)]
struct Plan {
    config: Config,
    endpoint: SocketAddr,
}

struct Running {
    plan: Plan,
    device: Device<DefaultDeviceTransports>,
}

pub struct Tunnel {
    /// Holds the plan in force, or null once a caller has disconnected.
    saved: PathBuf,
    running: Mutex<Option<Running>>,
}

impl Tunnel {
    /// A sandbox that should have a tunnel does not start without it.
    pub async fn open(runtime_dir: &Path) -> anyhow::Result<Self> {
        let tunnel = Self {
            saved: runtime_dir.join("tunnel.json"),
            running: None.into(),
        };
        match (
            state_file::load::<Option<Plan>>(&tunnel.saved)?,
            std::env::var(BOOT_CONFIG),
        ) {
            (Some(Some(plan)), _) => {
                *tunnel.running.lock().await =
                    Some(plan.start().await.context("cannot take over the tunnel")?)
            }
            (None, Ok(config)) if !config.trim().is_empty() => {
                // Or the next start would take the failure for a disconnect.
                let forget = |_: &Error| drop(std::fs::remove_file(&tunnel.saved));
                (tunnel.configure(&config).await.inspect_err(forget)).context(BOOT_CONFIG)?
            }
            _ => {}
        }
        Ok(tunnel)
    }

    /// Replaces the tunnel. If the new one cannot be had, the old one stays or comes back.
    pub async fn configure(&self, encoded: &str) -> Result<(), Error> {
        let config = Config::decode(encoded).map_err(Error::Invalid)?;
        let mut running = self.running.lock().await;
        let plan = Plan::check(config, running.as_ref().map(|running| &running.plan))
            .await
            .map_err(Error::Apply)?;
        let previous = running.as_ref().map(|running| running.plan.clone());
        let Err(error) = self.switch(&mut running, Some(plan)).await else {
            return Ok(());
        };
        if running.is_none()
            && let Err(error) = self.switch(&mut running, previous).await
        {
            tracing::error!("cannot bring back the earlier tunnel: {error:#}");
        }
        Err(Error::Apply(error))
    }

    pub async fn disconnect(&self) -> Result<(), Error> {
        let mut running = self.running.lock().await;
        running.as_ref().ok_or(Error::NotRunning)?;
        self.switch(&mut running, None).await.map_err(Error::Stop)
    }

    /// Leaves the network as it was found, and the next daemon to its own settings.
    pub async fn shut_down(&self) {
        if let Err(error @ Error::Stop(_)) = self.disconnect().await {
            return tracing::error!("{error}");
        }
        std::fs::remove_file(&self.saved).ok();
    }

    async fn switch(
        &self,
        running: &mut Option<Running>,
        next: Option<Plan>,
    ) -> anyhow::Result<()> {
        let save = match state_file::prepare(&self.saved, &next) {
            // A full disk keeps a new tunnel from starting, but not an old one from ending.
            Err(error) if next.is_some() => return Err(error),
            save => save,
        };
        if let Some(Running { plan, device }) = running.take() {
            device.stop().await;
            Routes::connect()?.remove(&plan.config).await?;
        }
        // First, so that a crash cannot leave a device that no daemon knows for its own.
        match save {
            Ok(save) => save()?,
            // The plan that it held frees the space that is needed.
            Err(_) => {
                std::fs::remove_file(&self.saved)?;
                state_file::store(&self.saved, &next).ok();
            }
        }
        let Some(plan) = next else { return Ok(()) };
        match plan.clone().start().await {
            Ok(started) => *running = Some(started),
            Err(error) => {
                return Routes::connect()?
                    .remove(&plan.config)
                    .await
                    .and(Err(error));
            }
        }
        Ok(())
    }
}

impl Plan {
    /// Finds what would fail, while the `current` tunnel still runs.
    async fn check(config: Config, current: Option<&Self>) -> anyhow::Result<Self> {
        ensure!(
            !crate::sandbox::is_under_run(),
            "`sandkeep run` shares its host's network, and must not change the host's routes"
        );
        let (name, port) = (&config.interface_name, config.listen_port);
        if current.is_none_or(|current| current.config.interface_name != *name) {
            ensure!(
                Routes::connect()?.index_of(name).await.is_none(),
                "another interface is called {name}"
            );
        }
        if current.is_none_or(|current| current.config.listen_port != port) {
            UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))
                .with_context(|| format!("cannot listen on UDP port {port}"))?;
        }
        let addresses = tokio::net::lookup_host(&config.peer_endpoint)
            .await
            .context("cannot resolve peer_endpoint")?;
        let endpoint = addresses
            .min_by_key(SocketAddr::is_ipv6)
            .context("peer_endpoint has no address")?;
        Ok(Self { config, endpoint })
    }

    /// Also takes over what an earlier daemon set up for this plan.
    async fn start(self) -> anyhow::Result<Running> {
        let config = &self.config;
        let mut tun = tun::create_as_async(
            tun::Configuration::default()
                .tun_name(&config.interface_name)
                .mtu(config.mtu),
        )
        .context("cannot create the interface, which takes /dev/net/tun and CAP_NET_ADMIN")?;
        tun.persist()?;
        Routes::connect()?.add(config).await?;
        let mut peer = Peer::new(config.peer_public_key.0.into())
            .with_endpoint(self.endpoint)
            .with_allowed_ips(config.allowed_ips.clone());
        peer.keepalive = Some(config.persistent_keepalive).filter(|&seconds| seconds > 0);
        let device = DeviceBuilder::new()
            .with_default_udp()
            .with_ip(TunDevice::from_tun_device(tun)?)
            .with_private_key(config.private_key.0.into())
            .with_listen_port(config.listen_port)
            .with_fwmark(routes::MARK)
            .with_peer(peer);
        Ok(Running {
            device: device.build().await?,
            plan: self,
        })
    }
}

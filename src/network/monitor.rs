//! Tells a callback of each port that a process begins to listen on.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::CONTENT_TYPE;
use tokio::task::AbortHandle;

use super::ports::Subject;
use crate::outbound;

const POLL: Duration = Duration::from_millis(500);
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: u8 = 3;
const MOST: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("callback must be an http:// or https:// URL")]
    NotAUrl,
    #[error(
        "without a token, a callback must be on loopback, or on a host named by --allow-callback"
    )]
    ForeignHost,
    #[error("{MOST} monitors are running, which is the limit")]
    TooMany,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
#[group(skip)]
pub struct Options {
    /// Without a token, let port monitors call this host, and not only loopback
    #[arg(long, value_name = "HOST")]
    allow_callback: Vec<String>,
}

pub struct Monitors {
    /// None where any will do.
    hosts: Option<Vec<String>>,
    running: Mutex<HashMap<(i32, Url), AbortHandle>>,
}

impl Monitors {
    pub fn new(options: Options, has_token: bool) -> Self {
        Self {
            hosts: (!has_token).then_some(options.allow_callback),
            running: Mutex::default(),
        }
    }

    /// Asking again for the same process and callback changes nothing.
    pub fn start(&self, subject: Subject, callback: &str) -> Result<(), Error> {
        let callback = Url::parse(callback)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(Error::NotAUrl)?;
        let host = outbound::host(&callback);
        let is_named = |hosts: &Vec<String>| {
            hosts
                .iter()
                .any(|allowed| allowed.eq_ignore_ascii_case(host))
        };
        if !outbound::is_loopback(&callback) && !self.hosts.as_ref().is_none_or(is_named) {
            return Err(Error::ForeignHost);
        }
        let mut running = self.running.lock().expect("no panic");
        running.retain(|_, monitor| !monitor.is_finished());
        let key = (subject.pid, callback.clone());
        if running.len() >= MOST && !running.contains_key(&key) {
            return Err(Error::TooMany);
        }
        running
            .entry(key)
            .or_insert_with(|| tokio::spawn(watch(subject, callback)).abort_handle());
        Ok(())
    }

    pub fn stop(&self, pid: i32) {
        let mut running = self.running.lock().expect("no panic");
        running
            .extract_if(|(watched, _), _| *watched == pid)
            .for_each(|(_, monitor)| monitor.abort());
    }
}

async fn watch(subject: Subject, callback: Url) {
    // The ports that are open, each with the calls that it may still take.
    let mut owed = HashMap::new();
    while let Some((ports, true)) = subject.ports().await {
        let open: BTreeSet<u16> = ports
            .iter()
            .filter(|port| port.is_listening())
            .map(|port| port.local_port)
            .collect();
        owed.retain(|port, _| open.contains(port));
        for port in open {
            let attempts = owed.entry(port).or_insert(ATTEMPTS);
            if *attempts == 0 {
                continue;
            }
            let body = serde_json::json!({"pid": subject.pid, "port": port}).to_string();
            let request = outbound::CLIENT
                .request(reqwest::Method::POST, callback.clone())
                .header(CONTENT_TYPE, "application/json")
                .body(body);
            match request
                .timeout(CALLBACK_TIMEOUT)
                .send()
                .await
                .and_then(|reply| reply.error_for_status())
            {
                Ok(_) => *attempts = 0,
                Err(error) => {
                    *attempts -= 1;
                    tracing::warn!(
                        "the callback for port {port} failed: {}",
                        outbound::cause(error)
                    );
                }
            }
        }
        tokio::time::sleep(POLL).await;
    }
}

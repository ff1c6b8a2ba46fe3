//! Hands processes to keepers, follows their reports, and takes them back after a restart.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::link::Link;
use super::log::Paths;
use super::record::{Launch, Order, Record, Report, State, to_line};
use super::{Error, Process, Result, Supervisor, keeper, scale};
use crate::gate::WritePermit;

const MAX_IDLE_KEEPERS: usize = 4;
/// A start hangs when its directory or program is on a dead mount.
const START_PATIENCE: Duration = Duration::from_secs(30);
const GREETING_PATIENCE: Duration = Duration::from_secs(5);

impl Supervisor {
    pub(super) async fn launch(
        self: &Arc<Self>,
        launch: Launch,
        descriptors: Vec<OwnedFd>,
        stdin: Option<pipe::Sender>,
        permit: Option<WritePermit>,
    ) -> Result<Arc<Process>> {
        let mut record = launch.record.clone();
        let order = to_line(&Order::Run(Box::new(launch)))?;
        self.reserve(&record)?;
        let (reply, started) = oneshot::channel();
        let this = self.clone();
        // A task of its own, so that a caller who leaves cannot strand a process half started.
        tokio::spawn(async move {
            let outcome = this.hand_over(&order, descriptors).await;
            let link = match outcome {
                Ok((link, state)) => {
                    record.state = state;
                    link
                }
                Err(error) => {
                    this.table().names.remove(&record.spec.name);
                    return drop(reply.send(Err(error)));
                }
            };
            if !record.state.is_running() {
                this.table().names.remove(&record.spec.name);
            }
            let process = this.enlist(record, Some(&link), stdin);
            drop((permit, order));
            let unclaimed = reply.send(Ok(process.clone())).is_err();
            if (unclaimed && !process.streams.is_logged()) || this.table().closed {
                process.kill();
            }
            this.attend(&process, link).await;
        });
        started.await.map_err(|_| Error::ShuttingDown)?
    }

    fn reserve(&self, record: &Record) -> Result<()> {
        let mut table = self.table();
        if table.closed {
            return Err(Error::ShuttingDown);
        }
        if record.streams.is_logged() && !table.names.insert(record.spec.name.clone()) {
            return Err(Error::NameTaken(record.spec.name.clone()));
        }
        Ok(())
    }

    async fn hand_over(&self, order: &[u8], descriptors: Vec<OwnedFd>) -> Result<(Link, State)> {
        let (link, answer) = loop {
            let mut idle = self.table().idle.pop();
            if let Some(outdated) = idle.take_if(|link| !link.is_current()) {
                outdated.dismiss();
                continue;
            }
            let is_new = idle.is_none();
            let mut link = idle.map_or_else(|| Link::spawn(&self.dir, &self.environment), Ok)?;
            let answer = async {
                link.send(order, &descriptors).await?;
                link.answer().await
            };
            match timeout(START_PATIENCE, answer).await {
                // An idle keeper may have been killed, and another will do.
                Ok(Err(_)) if !is_new => link.dismiss(),
                answer => break (link, answer),
            }
        };
        let cause = match answer {
            Ok(Ok(Some(Report::Changed(state)))) => return Ok((link, state)),
            Ok(Ok(Some(Report::Refused(refusal)))) => {
                self.retire(link);
                return Err(refusal.into());
            }
            Ok(Err(error)) if error.kind() != io::ErrorKind::ConnectionReset => {
                link.dismiss();
                return Err(error.into());
            }
            Ok(_) => "its keeper process died",
            Err(_) => "the start timed out; is its folder on a mount that does not answer?",
        };
        link.destroy();
        Err(io::Error::other(cause).into())
    }

    fn enlist(
        &self,
        record: Record,
        link: Option<&Link>,
        stdin: Option<pipe::Sender>,
    ) -> Arc<Process> {
        let paths = Paths::new(&self.dir, record.id);
        let process = Process::new(record, paths, link.map(|it| it.orders.clone()), stdin);
        let mut table = self.table();
        if link.is_some() {
            table.live.insert(process.id, process.clone());
        }
        if process.streams.is_logged() {
            table.listed.insert(process.id, process.clone());
        }
        process
    }

    /// Passes the keeper's reports on until it lets the process go.
    async fn attend(self: &Arc<Self>, process: &Process, link: Link) {
        let (mut link, mut state) = (Some(link), process.state());
        let mut logged = 0;
        while let Some(keeper) = &mut link {
            if !state.released {
                match keeper.receive().await {
                    Some(Report::Changed(news)) => state = news,
                    _ => link
                        .take()
                        .into_iter()
                        .for_each(|it| self.mourn(it, process, &mut state)),
                }
            }
            // All is put in order before the waiters wake: one may start the same name at once.
            if !state.is_running() && process.state().is_running() {
                self.table().names.remove(&process.spec.name);
            }
            if state.released {
                process.orders.lock().unwrap().take();
                self.table().live.remove(&process.id);
                link.take().into_iter().for_each(|it| self.retire(it));
            }
            process.state.send_replace(state);
            let total: u64 = state.log.each().iter().sum();
            self.count_output(total - std::mem::replace(&mut logged, total));
        }
        process.close_stdin().await.ok();
        self.forget_oldest();
    }

    /// A keeper was killed. Its process could neither be heard nor stopped, so it goes too.
    fn mourn(&self, link: Link, process: &Process, state: &mut State) {
        tracing::warn!("the keeper of process {} died", state.pid);
        let group = Pid::from_raw(state.current_pid).filter(|_| state.is_running());
        group.map(|group| kill_process_group(group, Signal::KILL));
        std::fs::remove_file(self.dir.join(keeper::socket_name(link.orders.keeper_pid))).ok();
        if process.spec.keep_alive && state.is_running() {
            scale::release();
        }
        link.dismiss();
        state.abandon();
    }

    fn retire(&self, link: Link) {
        let mut table = self.table();
        match table.idle.len() < MAX_IDLE_KEEPERS && link.is_current() {
            true => table.idle.push(link),
            false => link.dismiss(),
        }
    }

    pub(super) async fn recover(self: &Arc<Self>) -> io::Result<()> {
        let names = || -> io::Result<Vec<String>> {
            let entries = std::fs::read_dir(&self.dir)?;
            (entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into()))).collect()
        };
        // Keepers first: one that ends meanwhile has saved its record by the time it hangs up.
        let dir = std::fs::File::open(&self.dir)?;
        let mut sockets = names()?;
        sockets.retain(|name| name.ends_with(".sock"));
        let greetings = join_all(sockets.iter().map(|name| self.greet(&dir, name))).await;
        let mut found: BTreeMap<u64, (Record, Option<Link>)> = (greetings.into_iter().flatten())
            .map(|(record, link)| (record.id, (record, Some(link))))
            .collect();

        let mut files = names()?;
        files.retain(|name| !name.ends_with(".sock"));
        for name in files.iter().filter(|name| name.ends_with(".json")) {
            let saved = std::fs::read(self.dir.join(name))?;
            if let Ok(mut record) = serde_json::from_slice::<Record>(&saved) {
                record.state.abandon();
                found.entry(record.id).or_insert((record, None));
            }
        }
        for name in files {
            let id = name.split('.').next().and_then(|id| id.parse().ok());
            if id.is_some_and(|id| !found.contains_key(&id)) {
                std::fs::remove_file(self.dir.join(name))?;
            }
        }

        let mut keeping_alive = 0;
        for (record, link) in found.into_values() {
            self.next_id.store(record.id + 1, Ordering::Relaxed);
            if record.state.is_running() {
                keeping_alive += usize::from(record.spec.keep_alive);
                self.table().names.insert(record.spec.name.clone());
            }
            let (this, process) = (self.clone(), self.enlist(record, link.as_ref(), None));
            if let Some(link) = link {
                tokio::spawn(async move { this.attend(&process, link).await });
            }
        }
        scale::reset(keeping_alive);
        Ok(())
    }

    async fn greet(&self, dir: &std::fs::File, socket: &str) -> Option<(Record, Link)> {
        let Ok(mut link) = Link::connect(dir, socket).await else {
            std::fs::remove_file(self.dir.join(socket)).ok();
            return None;
        };
        match timeout(GREETING_PATIENCE, link.receive()).await {
            Ok(Some(Report::Keeping(record))) => return Some((*record, link)),
            Ok(_) => link.dismiss(),
            Err(_) => tracing::warn!("the keeper at {socket} does not answer"),
        }
        None
    }
}

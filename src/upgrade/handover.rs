//! What a daemon tells the program that replaces it, beyond what the runtime directory holds.
//!
//! The two may be of any releases, so fields are only ever added, and have defaults.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::passed::Passed;
use crate::{process, terminal, variables};

const VARIABLE: &str = "SANDKEEP_HANDOVER";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    /// Makes this a trial: keep all state here, and serve on the socket that is standard input.
    pub trial_dir: Option<PathBuf>,
    /// HTTP's, and gRPC's if there is one.
    pub listeners: Vec<Passed>,
    /// The token's file may be gone by now.
    pub token_digest: Option<[u8; 32]>,
    /// The program to go back to, if the new one cannot start.
    pub previous: Option<Passed>,
    /// Why the new one went back.
    pub failure: Option<String>,
    /// Where the first daemon's program lies on the root.
    pub installed: Option<PathBuf>,
    pub processes: process::Estate,
    pub terminals: Vec<terminal::Saved>,
}

impl Handover {
    /// Call it once, before anything opens a descriptor.
    pub fn received() -> anyhow::Result<Option<Self>> {
        let text = std::env::var(VARIABLE).ok();
        text.map(|text| serde_json::from_str(&text))
            .transpose()
            .context("cannot take over from the earlier daemon")
    }

    /// Runs `program` with this process's arguments.
    pub(super) fn command(&self, program: &impl AsFd) -> anyhow::Result<Command> {
        let mut command = Command::new(archive::link_to(program));
        let mut arguments = std::env::args_os();
        command
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments);
        crate::start_dir::pass_to(&mut command);
        // The boot file's variables are among those that it inherits.
        command
            .env(VARIABLE, serde_json::to_string(self)?)
            .env_remove(variables::BOOT_FILE);
        Ok(command)
    }

    /// Becomes `program`. Returns only if that fails.
    pub fn execute(self, program: &impl AsFd) -> anyhow::Error {
        let error = self
            .command(program)
            .map_or_else(|error| error, |mut it| it.exec().into());
        error.context("cannot execute the release")
    }

    /// For a program that could not start. Returns only if there is none to go back to.
    pub fn give_back(mut self, error: anyhow::Error) -> anyhow::Error {
        let Some(previous) = self.previous.take() else {
            return error;
        };
        self.failure = Some(format!("the release could not take over: {error:#}"));
        self.execute(&previous.0).context(error)
    }
}

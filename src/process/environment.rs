//! What commands inherit from the daemon.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::open_files;
use crate::user::User;
use crate::variables::{self, Reloaded};

/// The daemon's own credentials. So is every variable that starts with `SANDKEEP_`.
const WITHHELD: [&str; 7] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "BL_ARCHIVE_IMPORT_URL",
    "BL_NETWORKING_CONFIG",
    "MORPH_API_KEY",
    "RELACE_API_KEY",
];

pub fn is_withheld(name: &OsStr) -> bool {
    WITHHELD.iter().any(|it| name == *it) || name.as_encoded_bytes().starts_with(b"SANDKEEP_")
}

pub struct Environment {
    /// The workload user's variables, which nothing overrides.
    identity: BTreeMap<&'static str, String>,
    passed: Vec<String>,
    pub cwd: PathBuf,
    /// The soft limit on open files that the daemon was started with.
    pub open_files: Option<u64>,
}

impl Environment {
    /// Also raises the daemon's own limit on open files, having noted it.
    pub fn capture(user: Option<&User>, passed: &[String]) -> Self {
        let identity = user.into_iter().flat_map(|User { name, home, .. }| {
            [("HOME", home), ("USER", name), ("LOGNAME", name)]
        });
        let open_files = open_files::get();
        open_files::raise().ok();
        Self {
            identity: identity
                .map(|(name, value)| (name, value.clone()))
                .collect(),
            passed: passed.into(),
            cwd: crate::start_dir::PATH.clone(),
            open_files,
        }
    }

    fn is_inherited(&self, name: &OsStr) -> bool {
        !is_withheld(name) || self.passed.iter().any(|it| name == &**it)
    }

    pub fn variables(&self, reloaded: &Reloaded) -> BTreeMap<OsString, OsString> {
        let own = std::env::vars_os().chain(
            reloaded
                .iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        let identity = self
            .identity
            .iter()
            .map(|(name, value)| (name.into(), value.into()));
        own.filter(|(name, _)| self.is_inherited(name))
            .chain(identity)
            .collect()
    }

    /// Whatever has been reloaded since.
    pub fn at_boot(&self, name: &str) -> Option<String> {
        let own = self.identity.get(name).cloned();
        (own.or_else(|| std::env::var(name).ok())).filter(|value| !value.is_empty())
    }

    /// For a variable that is neither withheld nor the user's.
    pub fn get(&self, name: &str) -> Option<String> {
        variables::get(name).filter(|value| !value.is_empty())
    }

    pub fn shell(&self) -> String {
        // `run` passes on the host's $SHELL, which the image may lack.
        let is_usable = |shell: &String| !shell.starts_with('/') || Path::new(shell).exists();
        self.get("SHELL")
            .filter(is_usable)
            .unwrap_or("/bin/sh".into())
    }

    pub fn shell_argv(&self, command: &str) -> Vec<String> {
        let arguments = self.get("SHELL_ARGS").unwrap_or("-c".into());
        let arguments = arguments
            .split_whitespace()
            .chain([command])
            .map(String::from);
        [self.shell()].into_iter().chain(arguments).collect()
    }
}

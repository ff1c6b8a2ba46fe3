//! The directory that the first daemon was started in, by name. The workload may since have moved
//! or replaced the one that the process stands in, and a successor must not follow that.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

const VARIABLE: &str = "SANDKEEP_START_DIR";

pub static PATH: LazyLock<PathBuf> = LazyLock::new(|| match std::env::var_os(VARIABLE) {
    Some(passed) => passed.into(),
    None => std::env::current_dir().unwrap_or_else(|_| "/".into()),
});

pub fn pass_to(daemon: &mut Command) {
    daemon.env(VARIABLE, &*PATH);
}

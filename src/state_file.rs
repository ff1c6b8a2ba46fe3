//! A small JSON file that a crash leaves either as it was or as it was to become.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// None if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let parse = || match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
        json => Ok(Some(serde_json::from_slice(&json?)?)),
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// Where the next version is written first. The name is fixed, so that crashes leave one at most.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("draft")
}

/// Only its owner can read the file. It takes one writer at a time.
pub fn store(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    prepare(path, value)?()
}

/// The part of `store` that needs space. Returns the rest.
pub fn prepare<'a, T: Serialize>(
    path: &'a Path,
    value: &T,
) -> anyhow::Result<impl FnOnce() -> anyhow::Result<()> + use<'a, T>> {
    let (draft, failure) = (draft_of(path), move || {
        format!("cannot write {}", path.display())
    });
    let write = || {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut file = options.custom_flags(libc::O_NOFOLLOW).open(&draft)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        anyhow::Ok(file.sync_all()?)
    };
    write().with_context(failure)?;
    Ok(move || fs::rename(draft, path).with_context(failure))
}

//! The two files that hold variables. No error here quotes a value, which may be a secret.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use serde::Deserialize;

/// The kernel's limit on one argument or variable, less its terminator.
pub const MAX_ARGUMENT: usize = (128 << 10) - 1;

#[derive(Deserialize)]
pub struct Metadata {
    #[serde(default)]
    pub generation: i64,
    pub environment: Option<BTreeMap<String, String>>,
}

/// Names and values in turn, each ended by a NUL byte.
pub fn boot_file(bytes: &[u8]) -> anyhow::Result<Vec<[&[u8]; 2]>> {
    let fields: Vec<_> = bytes.split(|byte| *byte == 0).collect();
    let (pairs, rest) = fields.as_chunks();
    ensure!(
        rest.iter().all(|it| it.trim_ascii().is_empty()),
        "its last name has no value"
    );
    (pairs.iter()).try_for_each(|[name, value]| check(name, value))?;
    Ok(pairs.into())
}

pub fn metadata(bytes: &[u8]) -> anyhow::Result<Metadata> {
    let json = bytes.trim_prefix("\u{feff}".as_bytes());
    let metadata: Metadata = serde_json::from_slice(json).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        anyhow!(r#"expected {{"generation": NUMBER, "environment": {{NAME: TEXT}}}}, but see line {line}, column {column}"#)
    })?;
    for (name, value) in metadata.environment.iter().flatten() {
        check(name.as_bytes(), value.as_bytes())?;
    }
    Ok(metadata)
}

/// One that the kernel refuses would keep every command from starting.
fn check(name: &[u8], value: &[u8]) -> anyhow::Result<()> {
    // What follows an equals sign is probably a secret.
    let shown = String::from_utf8_lossy(name.split(|byte| *byte == b'=').next().unwrap_or(name));
    ensure!(!name.is_empty(), "a variable has no name");
    ensure!(
        !name.contains(&b'=') && !name.contains(&0),
        "the name that starts with {shown:?} contains = or NUL"
    );
    ensure!(
        !value.contains(&0),
        "the value of {shown} contains a NUL byte"
    );
    ensure!(
        name.len() + value.len() < MAX_ARGUMENT,
        "{shown} is longer than the kernel's limit of {MAX_ARGUMENT} bytes"
    );
    Ok(())
}

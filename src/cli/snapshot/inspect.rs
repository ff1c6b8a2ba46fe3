//! `sandkeep inspect`.

use std::ffi::OsString;
use std::io::Write;

use archive::printable;
use archive::tree::{Change, Entry};
use archive::{Inspection, Location, Manifest};
use indicatif::HumanBytes;
use rustix::fs::FileType;
use serde::Serialize;

use super::meter::{OnSignal, metered};
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Inspect {
    archive: OsString,
    /// List every entry and deletion
    #[arg(long)]
    list: bool,
    /// Read all of the archive and check it
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listed {
    path: String,
    #[serde(rename = "type")]
    kind: &'static str,
    mode: String,
    uid: u32,
    gid: u32,
    size: u64,
    /// Of a symlink or a hard link.
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    inspection: Inspection,
    #[serde(skip_serializing_if = "Option::is_none")]
    entries: Option<Vec<Listed>>,
}

impl Listed {
    fn new(
        path: &[u8],
        first_name: Option<&[u8]>,
        entry: &Entry,
        text: fn(&[u8]) -> String,
    ) -> Self {
        let kind = match entry.kind() {
            _ if entry.change == Change::Deleted => "deleted",
            _ if entry.change == Change::Reverted => "reverted",
            _ if first_name.is_some() => "hardlink",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            FileType::Fifo => "fifo",
            FileType::BlockDevice | FileType::CharacterDevice => "device",
            _ => "file",
        };
        let target = first_name
            .or((kind == "symlink").then_some(&entry.rare().symlink_target))
            .map(text);
        Self {
            path: text(path),
            kind,
            mode: format!("{:04o}", entry.mode & 0o7777),
            uid: entry.uid,
            gid: entry.gid,
            size: entry.size,
            target,
        }
    }
}

pub fn counts(manifest: &Manifest) -> String {
    let counts = format!(
        "{} added, {} modified, {} deleted",
        manifest.added,
        manifest.modified,
        manifest.deletions().count()
    );
    match manifest
        .sandkeep
        .as_ref()
        .map_or(0, |ours| ours.skipped_sockets)
    {
        0 => counts,
        sockets => format!("{counts}, {sockets} sockets skipped"),
    }
}

impl Inspect {
    pub fn run(self) -> anyhow::Result<()> {
        let location = Location::parse(&self.archive)?;
        let text: fn(&[u8]) -> String = if self.json {
            |path| String::from_utf8_lossy(path).into()
        } else {
            printable
        };
        let mut entries = Vec::new();
        let inspection = metered("Reading", &Signals::catch()?, OnSignal::Exit, |progress| {
            let mut list = |path: &[u8], first_name: Option<&[u8]>, entry: &Entry| {
                entries.push(Listed::new(path, first_name, entry, text))
            };
            Ok(archive::inspect(
                &location,
                self.verify,
                self.list.then_some(&mut list),
                &progress,
            )?)
        })?;
        let mut out = super::stdout();
        if self.json {
            return Ok(super::print_json(
                out,
                &Report {
                    inspection,
                    entries: self.list.then_some(entries),
                },
            )?);
        }
        for Listed {
            path,
            kind,
            mode,
            uid,
            gid,
            size,
            target,
        } in entries
        {
            let target = target
                .map(|target| format!(" -> {target}"))
                .unwrap_or_default();
            writeln!(
                out,
                "{kind:9} {mode} {:>11} {size:>12} {path}{target}",
                format!("{uid}:{gid}")
            )?;
        }
        if !self.list {
            describe(&mut out, &inspection)?;
        }
        Ok(out.flush()?)
    }
}

fn describe(
    out: &mut impl Write,
    Inspection {
        manifest,
        id,
        size,
        verified,
    }: &Inspection,
) -> std::io::Result<()> {
    let checked = if manifest.sandkeep.is_some() {
        "every checksum matches"
    } else {
        "it is whole; it has no checksums"
    };
    let rows = [
        ("id", id.clone()),
        (
            "created",
            Some(format!(
                "{} by {}",
                manifest.created_at, manifest.api_version
            )),
        ),
        ("size", (*size > 0).then(|| HumanBytes(*size).to_string())),
        (
            "image",
            Some(manifest.image().unwrap_or(&manifest.image_device).into()),
        ),
        (
            "parent",
            manifest
                .parent()
                .map(|parent| format!("{} ({})", parent.id, parent.location)),
        ),
        ("changes", Some(counts(manifest))),
        ("processes", manifest.processes.then(|| "saved".into())),
        (
            "drives",
            Some(manifest.drives().len())
                .filter(|&count| count > 0)
                .map(|count| count.to_string()),
        ),
        ("verified", verified.then(|| checked.into())),
    ];
    let mut rows = rows
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    rows.try_for_each(|(name, value)| writeln!(out, "{name:10} {}", printable(value.as_bytes())))
}

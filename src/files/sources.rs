//! Files as text for a model: one to edit, or all that are fit to leave the sandbox.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::link_to;

use super::{At, Content, Error, Files, Meta, OpenFile, Opened, Reach, Result, Scope};

/// Installed or generated, whatever the ignore files say.
const NOT_SOURCE: [&str; 8] = [
    "node_modules",
    "vendor",
    "site-packages",
    "__pycache__",
    "target",
    "dist",
    "build",
    "coverage",
];
/// A larger file is data, not code.
const LARGEST_SOURCE: u64 = 256 << 10;
const MOST_BYTES: usize = 16 << 20;
const MOST_FILES: usize = 10_000;

pub struct SourceFile {
    /// From the directory that was asked for.
    pub path: String,
    pub content: String,
}

fn as_text(bytes: Vec<u8>, path: &Path) -> Result<String> {
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'));
    text.ok_or_else(|| Error::Unfit(format!("{} is not UTF-8 text", path.display())))
}

impl Files {
    /// [`Scope::source_text`] with the file's description, and with no thread for a small file.
    pub async fn read_text(self: &Arc<Self>, path: &Path, limit: u64) -> Result<(Meta, String)> {
        if let Opened::File(OpenFile {
            meta,
            content: Content::Small(bytes),
        }) = self.read(Reach::Anywhere, path).await?
            && meta.size <= limit
        {
            return Ok((meta, as_text(bytes, path)?));
        }
        let path = path.to_path_buf();
        let read = move |scope: &Scope| Ok((scope.stat(&path)?, scope.source_text(&path, limit)?));
        self.inspect(Reach::Anywhere, read).await
    }
}

impl Scope<'_> {
    /// The whole of a UTF-8 file of up to `limit` bytes.
    pub fn source_text(&self, path: &Path, limit: u64) -> Result<String> {
        let mut bytes = Vec::new();
        self.open_regular(path)?
            .take(limit + 1)
            .read_to_end(&mut bytes)
            .at(path)?;
        if bytes.len() as u64 > limit {
            return Err(Error::Unfit(format!(
                "{} is larger than {} KiB",
                path.display(),
                limit >> 10
            )));
        }
        as_text(bytes, path)
    }

    /// The text files under `directory` that are `wanted`, and neither hidden nor ignored.
    pub fn sources(
        &self,
        directory: &Path,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<SourceFile>> {
        let real = |path: &Path| std::fs::read_link(link_to(&self.open_dir(path)?)).at(path);
        let directory = real(directory)?;
        // The walk starts above the directory, so that asking for a hidden or an ignored one by name
        // does not open it.
        let start = real(&self.files.workdir)
            .ok()
            .filter(|workdir| directory.starts_with(workdir));
        let goal: PathBuf = directory.clone();
        let admits = move |entry: &ignore::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            let is_below = entry.path().starts_with(&goal) && entry.path() != goal;
            let is_generated = is_below
                && entry.file_type().is_some_and(|kind| kind.is_dir())
                && NOT_SOURCE.contains(&&*name);
            // Checked here, since an ignore file can exempt a name from the walker's own check.
            !name.starts_with('.') && !is_generated && (is_below || goal.starts_with(entry.path()))
        };
        let mut walk = ignore::WalkBuilder::new(start.unwrap_or_else(|| "/".into()));
        let (mut sources, mut bytes) = (Vec::new(), 0);
        for entry in walk
            .require_git(false)
            .filter_entry(admits)
            .sort_by_file_name(Ord::cmp)
            .build()
            .flatten()
        {
            if self
                .abandoned
                .as_ref()
                .is_some_and(|abandoned| abandoned.is_cancelled())
            {
                return Err(Error::Abandoned);
            }
            let path = entry
                .path()
                .strip_prefix(&directory)
                .ok()
                .and_then(Path::to_str);
            let Some(path) = path.filter(|path| {
                entry.file_type().is_some_and(|kind| kind.is_file()) && wanted(path)
            }) else {
                continue;
            };
            if let Some(content) = self
                .source_text(entry.path(), LARGEST_SOURCE)
                .ok()
                .filter(|text| !text.is_empty())
            {
                bytes += content.len();
                sources.push(SourceFile {
                    path: path.into(),
                    content,
                });
            }
            if bytes > MOST_BYTES || sources.len() > MOST_FILES {
                return Err(Error::Unfit(format!(
                    "{} has over {MOST_FILES} source files or {} MiB of them: name a directory further down, or a filePattern",
                    directory.display(),
                    MOST_BYTES >> 20
                )));
            }
        }
        Ok(sources)
    }
}

//! How files and directories are described in JSON.

use std::path::{Path, PathBuf};

use futures_util::{Stream, TryStreamExt};
use json_escape_simd::escape_into;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::text::push_json;
use crate::files::{self, Entry, Meta, OpenFile, Scope};
use crate::user::Owners;
use crate::utf8::Decoder;

#[derive(Serialize, ToSchema)]
pub struct Directory {
    name: String,
    path: String,
    files: Vec<File>,
    subdirectories: Vec<Subdirectory>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct File {
    name: String,
    path: String,
    /// In octal.
    permissions: String,
    size: u64,
    last_modified: String,
    owner: String,
    group: String,
    /// Only where content was asked for. Invalid UTF-8 is replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Subdirectory {
    pub name: String,
    pub path: String,
}

impl Subdirectory {
    pub fn new(path: &Path) -> Self {
        Self {
            name: path
                .file_name()
                .unwrap_or(path.as_os_str())
                .to_string_lossy()
                .into(),
            path: path.to_string_lossy().into(),
        }
    }
}

impl Directory {
    /// `shown` is the path as the client wrote it.
    pub fn list(scope: &Scope, path: &Path, shown: &Path) -> files::Result<Self> {
        let (dirs, others): (Vec<_>, Vec<_>) = scope
            .list(path)?
            .into_iter()
            .partition(|it| it.meta.is_dir());
        let (Subdirectory { name, path }, owners) = (Subdirectory::new(shown), Owners::current());
        let inside = |entry: &Entry| -> PathBuf { shown.join(&entry.name) };
        Ok(Self {
            name,
            path,
            files: others
                .iter()
                .map(|it| File::new(&inside(it), &it.meta, &owners))
                .collect(),
            subdirectories: dirs
                .iter()
                .map(|it| Subdirectory::new(&inside(it)))
                .collect(),
        })
    }
}

impl File {
    pub fn new(path: &Path, meta: &Meta, owners: &Owners) -> Self {
        let Subdirectory { name, path } = Subdirectory::new(path);
        Self {
            name,
            path,
            permissions: format!("{:o}", meta.mode),
            size: meta.size,
            last_modified: meta.modified.to_string(),
            owner: owners.user(meta.uid),
            group: owners.group(meta.gid),
            content: None,
        }
    }

    /// This object with `content` in it.
    pub fn with_text(self, content: &str) -> Vec<u8> {
        let mut out = Vec::with_capacity(512);
        open_object(&mut out, &self, "content");
        escape_into(content, &mut out);
        out.push(b'}');
        out
    }

    /// The same, a piece at a time.
    pub fn with_content(self, file: OpenFile) -> impl Stream<Item = std::io::Result<Vec<u8>>> {
        async_stream::try_stream! {
            let (mut out, mut decoder) = (Vec::new(), Decoder::default());
            open_object(&mut out, &self, "content");
            out.push(b'"');
            let mut chunks = std::pin::pin!(file.content.stream(0..file.meta.size));
            while let Some(chunk) = chunks.try_next().await? {
                push_unquoted(&mut out, &decoder.push(chunk));
                if out.len() >= 128 << 10 {
                    yield std::mem::take(&mut out);
                }
            }
            push_unquoted(&mut out, &decoder.finish());
            out.extend(b"\"}");
            yield out;
        }
    }
}

/// Writes `object` without its closing brace, and the key of one more field.
pub fn open_object(out: &mut Vec<u8>, object: &impl Serialize, key: &str) {
    push_json(out, object);
    out.pop();
    for text in [",\"", key, "\":"] {
        out.extend_from_slice(text.as_bytes());
    }
}

fn push_unquoted(out: &mut Vec<u8>, text: &str) {
    let start = out.len();
    escape_into(text, out);
    out.pop();
    out.remove(start);
}

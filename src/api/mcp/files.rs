//! The tools for files.

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{Entry, NoArguments, Reply, tool};
use crate::api::error::ApiResult;
use crate::api::listing::{Directory, File};
use crate::api::transfer::{FileRequest, checked_path};
use crate::daemon::Daemon;
use crate::files::Reach;
use crate::user::Owners;

/// Of a file that goes into a reply whole.
pub const LARGEST_READ: u64 = 4 << 20;
pub const LARGEST_TEXT: u64 = 32 << 20;

pub fn tools() -> Vec<Entry> {
    vec![
        tool(
            "fsGetWorkingDirectory",
            "Give the directory that relative paths start from",
            working_directory,
        )
        .read_only(),
        tool(
            "fsListDirectory",
            "List a directory",
            |daemon, it: Target| list(daemon, it.path),
        )
        .read_only(),
        tool("fsReadFile", "Read a text file of up to 4 MiB", read).read_only(),
        tool(
            "fsWriteFile",
            "Write a file or make a directory, with its parents",
            write,
        ),
        tool(
            "fsEditFile",
            "Replace an exact text in a file. It must occur once, unless replaceAll is set",
            edit,
        ),
        tool(
            "fsDeleteFileOrDirectory",
            "Delete a file, a symlink or a directory",
            delete,
        ),
    ]
}

/// An empty path is the working directory.
pub fn locate(daemon: &Daemon, path: String) -> ApiResult<PathBuf> {
    Ok(daemon.files.resolve(checked_path(path.into())?))
}

#[derive(Deserialize, JsonSchema)]
struct Target {
    path: String,
}

#[derive(Deserialize, JsonSchema)]
struct Write {
    path: String,
    #[serde(flatten)]
    request: FileRequest,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Edit {
    path: String,
    old_string: String,
    new_string: String,
    #[serde(default)]
    replace_all: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Delete {
    path: String,
    /// Needed for a directory that is not empty.
    #[serde(default)]
    recursive: bool,
}

async fn working_directory(daemon: Arc<Daemon>, _: NoArguments) -> Reply {
    Ok(json!({"path": daemon.files.workdir.to_string_lossy()}))
}

pub async fn list(daemon: Arc<Daemon>, path: String) -> Reply {
    let path = locate(&daemon, path)?;
    let listing = daemon.files.inspect(Reach::Anywhere, move |scope| {
        Directory::list(scope, &path, &path)
    });
    Ok(json!({"directory": listing.await?}))
}

async fn read(daemon: Arc<Daemon>, Target { path }: Target) -> Reply {
    let path = locate(&daemon, path)?;
    let (meta, text) = daemon.files.read_text(&path, LARGEST_READ).await?;
    let mut file = json!(File::new(&path, &meta, &Owners::naming(meta.uid, meta.gid)));
    file["content"] = text.into();
    Ok(file)
}

async fn write(daemon: Arc<Daemon>, asked: Write) -> Reply {
    let path = locate(&daemon, asked.path)?;
    let reply = json!({"path": path.to_string_lossy(), "message": "Written successfully"});
    asked.request.apply(&daemon.files, path).await?;
    Ok(reply)
}

async fn edit(daemon: Arc<Daemon>, asked: Edit) -> Reply {
    let path = locate(&daemon, asked.path)?;
    let editing = daemon.files.change(Reach::Anywhere, move |scope| {
        let count = scope.replace_text(
            &path,
            &asked.old_string,
            &asked.new_string,
            asked.replace_all,
            LARGEST_TEXT,
        )?;
        Ok(json!({"path": path.to_string_lossy(), "occurrencesReplaced": count}))
    });
    Ok(editing.await?)
}

async fn delete(daemon: Arc<Daemon>, asked: Delete) -> Reply {
    let path = daemon
        .files
        .resolve_doomed(checked_path(asked.path.into())?)?;
    let reply = json!({"path": path.to_string_lossy(), "message": "Deleted successfully"});
    let removal = daemon.files.change(Reach::Anywhere, move |scope| {
        scope.remove(&path, asked.recursive)
    });
    Ok(removal.await.map(|()| reply)?)
}

//! The tool that lists what the sandbox has changed.

use std::path::Path;
use std::sync::Arc;

use archive::export::Compression;
use archive::tree::Change;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::files::locate;
use super::{Entry, Reply, tool};
use crate::api::caller::Caller;
use crate::daemon::Daemon;
use crate::sandbox::{Export, STOP_TIMEOUT};

const USUAL_LIMIT: usize = 1000;

pub fn tools() -> Vec<Entry> {
    vec![
        tool(
            "sandboxListChanges",
            "List the paths that were added, modified or deleted on top of the sandbox's image",
            changes,
        )
        .read_only(),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Changes {
    /// Only what lies under this directory. Everything by default.
    path: Option<String>,
    /// The most paths to list; 1000 by default.
    limit: Option<usize>,
}

async fn changes(daemon: Arc<Daemon>, asked: Changes) -> Reply {
    // The list names files that the workload user may not see.
    Caller::of(&daemon).require_privilege("listing the changes")?;
    let under = locate(&daemon, asked.path.unwrap_or("/".into()))?;
    let preview = Export {
        excludes: Vec::new(),
        image: None,
        save_processes: false,
        stop_timeout: STOP_TIMEOUT,
        live: false,
        parents: Vec::new(),
        compression: Compression::None,
    };
    let mut changes = daemon
        .sandbox
        .dry_run(preview)
        .await?
        .changes
        .unwrap_or_default();
    changes
        .iter_mut()
        .for_each(|change| change.path.insert(0, '/'));
    changes.retain(|change| {
        let took_it_along = change.kind == Change::Deleted && under.starts_with(&change.path);
        took_it_along || Path::new(&change.path).starts_with(&under)
    });
    let total = changes.len();
    changes.truncate(asked.limit.unwrap_or(USUAL_LIMIT));
    Ok(json!({"changes": changes, "total": total}))
}

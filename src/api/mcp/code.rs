//! The tools for finding, reading and editing code.

use std::sync::Arc;

use ignore::overrides::OverrideBuilder;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::files::{LARGEST_READ, LARGEST_TEXT, list, locate};
use super::{Entry, Reply, tool};
use crate::api::error::ApiError;
use crate::codegen::Ranking;
use crate::daemon::Daemon;
use crate::files::{Filter, Grep, Reach};

const MOST_FILES: usize = 20;
const MOST_LINES: usize = 100;

pub fn tools() -> Vec<Entry> {
    vec![
        tool(
            "codegenFileSearch",
            "Find the 20 paths that best match a few characters",
            file_search,
        )
        .read_only(),
        tool(
            "codegenGrepSearch",
            "Find the first 100 lines under the working directory that match a regular expression",
            grep,
        )
        .read_only(),
        tool(
            "codegenReadFileRange",
            "Read some lines of a text file",
            read_range,
        )
        .read_only(),
        tool(
            "codegenListDir",
            "List a directory",
            |daemon, it: ListDir| list(daemon, it.relative_workspace_path),
        )
        .read_only(),
        tool(
            "codegenEditFile",
            "Have a model merge an edit into a file",
            edit,
        )
        .with_provider(),
        tool(
            "codegenRerank",
            "Have a model find the files that bear on a question",
            rerank,
        )
        .read_only()
        .with_provider(),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct FileSearch {
    /// Characters that must appear in the path, in order.
    query: String,
    /// The working directory by default.
    #[serde(default)]
    directory: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct GrepSearch {
    /// A regular expression, as ripgrep takes it.
    query: String,
    #[serde(default)]
    case_sensitive: bool,
    /// A glob for the files to search, such as `*.rs` or `src/**`.
    #[serde(default)]
    include_pattern: String,
    /// A glob for the files and directories to skip.
    #[serde(default)]
    exclude_pattern: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ReadRange {
    target_file: String,
    start_line_one_indexed: usize,
    end_line_one_indexed_inclusive: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ListDir {
    relative_workspace_path: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct EditFile {
    target_file: String,
    /// The changed parts, with `// ... existing code ...` for the rest.
    code_edit: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Rerank {
    /// The directory to search.
    path: String,
    #[serde(flatten)]
    ranking: Ranking,
}

fn sources_only() -> Filter {
    Filter {
        exclude_dirs: Filter::usual_exclusions(),
        exclude_hidden: true,
        patterns: Vec::new(),
    }
}

async fn file_search(daemon: Arc<Daemon>, asked: FileSearch) -> Reply {
    let root = locate(&daemon, asked.directory)?;
    let search = daemon.files.inspect(Reach::Anywhere, move |scope| {
        let found = scope.fuzzy(&root, &sources_only(), &asked.query, MOST_FILES)?;
        let paths = found.iter().map(|it| {
            root.join(&*String::from_utf8_lossy(&it.path.0))
                .display()
                .to_string()
        });
        Ok(json!({"matches": paths.collect::<Vec<_>>()}))
    });
    Ok(search.await?)
}

async fn grep(daemon: Arc<Daemon>, asked: GrepSearch) -> Reply {
    let mut globs = OverrideBuilder::new(".");
    for (sign, glob) in [("", asked.include_pattern), ("!", asked.exclude_pattern)] {
        if !glob.is_empty() {
            globs
                .add(&format!("{sign}{glob}"))
                .map_err(ApiError::bad_request)?;
        }
    }
    let grep = Grep {
        query: asked.query,
        case_sensitive: asked.case_sensitive,
        context_lines: 0,
        limit: MOST_LINES + 1,
        like_ripgrep: Some(globs.build().map_err(ApiError::bad_request)?),
    };
    let root = daemon.files.workdir.clone();
    let hits = daemon
        .files
        .inspect(Reach::Anywhere, move |scope| {
            scope.grep(&root, &sources_only(), &grep)
        })
        .await?;
    let matches = hits.iter().take(MOST_LINES).map(|hit| {
        let path = String::from_utf8_lossy(&hit.path.0);
        json!({"type": "match", "data": {"path": {"text": path}, "lines": {"text": hit.text}, "line_number": hit.line}})
    });
    Ok(json!({"matches": matches.collect::<Vec<_>>(), "truncated": hits.len() > MOST_LINES}))
}

async fn read_range(daemon: Arc<Daemon>, asked: ReadRange) -> Reply {
    let (first, last) = (
        asked.start_line_one_indexed,
        asked.end_line_one_indexed_inclusive,
    );
    if first == 0 || last < first {
        return Err(ApiError::bad_request(
            "lines count from 1, and the end may not come before the start",
        ));
    }
    let path = locate(&daemon, asked.target_file)?;
    let (_, text) = daemon.files.read_text(&path, LARGEST_TEXT).await?;
    let total = text.lines().count();
    if first > total.max(1) {
        return Err(ApiError::bad_request(format!(
            "the file has only {total} lines"
        )));
    }
    let content: String = text
        .split_inclusive('\n')
        .take(last)
        .skip(first - 1)
        .collect();
    if content.len() as u64 > LARGEST_READ {
        return Err(ApiError::bad_request(
            "these lines take over 4 MiB; ask for fewer",
        ));
    }
    Ok(
        json!({"content": content, "startLine": first, "endLine": last.min(total), "totalLines": total}),
    )
}

async fn edit(daemon: Arc<Daemon>, asked: EditFile) -> Reply {
    let path = locate(&daemon, asked.target_file)?;
    let applied = daemon
        .codegen
        .apply(path.clone(), &asked.code_edit, "")
        .await?;
    Ok(
        json!({"path": path.to_string_lossy(), "provider": applied.provider, "updatedContent": applied.updated}),
    )
}

async fn rerank(daemon: Arc<Daemon>, Rerank { path, ranking }: Rerank) -> Reply {
    let root = locate(&daemon, path)?;
    let mut files = daemon.codegen.rerank(root.clone(), ranking).await?;
    files
        .iter_mut()
        .for_each(|file| file.path = root.join(&file.path).display().to_string());
    Ok(json!({"files": files}))
}

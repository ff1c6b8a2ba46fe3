//! The three searches.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::files::when_missing;
use super::split_list;
use crate::api::endpoints::{Endpoints, endpoints};
use crate::api::error::{ApiResult, ErrorResponse};
use crate::api::extract::{Json, Query};
use crate::api::transfer::FilePath;
use crate::daemon::Daemon;
use crate::files::{self, Filter, Grep, Reach, Scope};

const MAX_CONTEXT_LINES: usize = 20;

pub fn routes() -> Endpoints {
    endpoints![find, fuzzy_search, content_search]
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct Bounds {
    /// 0 for all. By default 20, or 100 in a content search.
    max_results: Option<usize>,
    /// Comma-separated names of directories to skip, in place of `node_modules`, `.git` and the like.
    exclude_dirs: Option<String>,
    /// True by default, but for a content search.
    exclude_hidden: Option<bool>,
}

impl Bounds {
    fn limit(&self, default: usize) -> usize {
        Some(self.max_results.unwrap_or(default))
            .filter(|it| *it > 0)
            .unwrap_or(usize::MAX)
    }

    fn filter(&self, exclude_hidden: bool, patterns: Vec<String>) -> Filter {
        Filter {
            exclude_dirs: (self.exclude_dirs.as_deref())
                .map_or_else(Filter::usual_exclusions, split_list),
            exclude_hidden: self.exclude_hidden.unwrap_or(exclude_hidden),
            patterns,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EntryType {
    #[default]
    #[serde(alias = "")]
    File,
    Directory,
}

#[derive(Serialize, ToSchema)]
struct Matches<T> {
    /// Of a content search.
    #[serde(skip_serializing_if = "Option::is_none")]
    query: Option<String>,
    matches: Vec<T>,
    total: usize,
}

async fn search<T: Send + 'static>(
    daemon: &Daemon,
    root: PathBuf,
    query: Option<String>,
    work: impl FnOnce(&Scope, &Path) -> files::Result<Vec<T>> + Send + 'static,
) -> ApiResult<Json<Matches<T>>> {
    let root = daemon.files.locate(&root);
    let matches = daemon
        .files
        .inspect(Reach::Anywhere, move |scope| work(scope, &root));
    let matches = matches
        .await
        .map_err(when_missing(StatusCode::BAD_REQUEST))?;
    let total = matches.len();
    Ok(Json(Matches {
        query,
        matches,
        total,
    }))
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
struct FindQuery {
    #[param(inline)]
    r#type: EntryType,
    /// Comma-separated globs for the names of files.
    patterns: String,
}

#[derive(Serialize, ToSchema)]
struct FindMatch {
    path: String,
    r#type: EntryType,
}

/// Find files or directories, in lexical order
#[utoipa::path(get, path = "/filesystem-find/{path}", tag = "search", params(FilePath, FindQuery, Bounds),
    responses((status = 200, body = Matches<FindMatch>), (status = "default", body = ErrorResponse)))]
async fn find(
    State(daemon): State<Arc<Daemon>>,
    FilePath(root): FilePath,
    Query(bounds): Query<Bounds>,
    Query(FindQuery { r#type, patterns }): Query<FindQuery>,
) -> ApiResult<Json<Matches<FindMatch>>> {
    search(&daemon, root, None, move |scope, root| {
        let filter = bounds.filter(true, split_list(&patterns));
        let found = scope.find(
            root,
            &filter,
            r#type == EntryType::Directory,
            bounds.limit(20),
        )?;
        Ok(found
            .into_iter()
            .map(|it| FindMatch {
                path: String::from_utf8_lossy_owned(it.0),
                r#type,
            })
            .collect())
    })
    .await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FuzzyQuery {
    /// Characters that must appear in order. The search path itself by default.
    query: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct FuzzyMatch {
    path: String,
    r#type: EntryType,
    score: u16,
}

/// Rank paths by how well they match a few characters
#[utoipa::path(get, path = "/filesystem-search/{path}", tag = "search", params(FilePath, FuzzyQuery, Bounds),
    responses((status = 200, body = Matches<FuzzyMatch>), (status = "default", body = ErrorResponse)))]
async fn fuzzy_search(
    State(daemon): State<Arc<Daemon>>,
    FilePath(root): FilePath,
    Query(bounds): Query<Bounds>,
    Query(FuzzyQuery { query }): Query<FuzzyQuery>,
) -> ApiResult<Json<Matches<FuzzyMatch>>> {
    let query = query.unwrap_or_else(|| root.to_string_lossy().into());
    search(&daemon, root, None, move |scope, root| {
        let found = scope.fuzzy(
            root,
            &bounds.filter(true, Vec::new()),
            &query,
            bounds.limit(20),
        )?;
        let describe = found.into_iter().map(|it| FuzzyMatch {
            path: String::from_utf8_lossy_owned(it.path.0),
            r#type: if it.is_dir {
                EntryType::Directory
            } else {
                EntryType::File
            },
            score: it.score.0,
        });
        Ok(describe.collect())
    })
    .await
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", default)]
struct ContentQuery {
    /// Literal text.
    #[param(required = true)]
    query: String,
    case_sensitive: bool,
    /// A glob for the names of files.
    file_pattern: String,
    /// Lines to show on each side of a match, up to 20.
    #[param(value_type = u32)]
    context_lines: String,
}

#[derive(Serialize, ToSchema)]
struct ContentMatch {
    path: String,
    line: u64,
    /// In bytes, from 1.
    column: u64,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<String>,
}

/// Find the lines that contain a text
#[utoipa::path(get, path = "/filesystem-content-search/{path}", tag = "search", params(FilePath, ContentQuery, Bounds),
    responses((status = 200, body = Matches<ContentMatch>), (status = "default", body = ErrorResponse)))]
async fn content_search(
    State(daemon): State<Arc<Daemon>>,
    FilePath(root): FilePath,
    Query(bounds): Query<Bounds>,
    Query(query): Query<ContentQuery>,
) -> ApiResult<Json<Matches<ContentMatch>>> {
    let filter = bounds.filter(
        false,
        Vec::from_iter(Some(query.file_pattern).filter(|it| !it.is_empty())),
    );
    let grep = Grep {
        query: query.query.clone(),
        case_sensitive: query.case_sensitive,
        context_lines: query
            .context_lines
            .parse()
            .unwrap_or(0)
            .min(MAX_CONTEXT_LINES),
        limit: bounds.limit(100),
        like_ripgrep: None,
    };
    search(&daemon, root, Some(query.query), move |scope, root| {
        let describe = scope
            .grep(root, &filter, &grep)?
            .into_iter()
            .map(|hit| ContentMatch {
                path: String::from_utf8_lossy_owned(hit.path.0),
                line: hit.line,
                column: hit.column,
                text: hit.text,
                context: hit.context,
            });
        Ok(describe.collect())
    })
    .await
}

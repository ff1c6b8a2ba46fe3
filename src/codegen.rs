//! Edits and ranks files through a paid model. An answer is written only if it is whole, and the
//! file is still what the model was shown.

mod provider;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use grep_matcher::Matcher;
use grep_regex::RegexMatcher;
use provider::Provider;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::files::{self, Files, Mode, Reach, Scope};

const LARGEST_EDITED: u64 = 4 << 20;
/// What stands for the unchanged parts of a file in an edit.
const ELISION: &str = "... existing code ...";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no codegen provider is configured: set RELACE_API_KEY or MORPH_API_KEY")]
    NoProvider,
    #[error("{0}")]
    Invalid(String),
    #[error("{provider} failed: {reason}")]
    Provider {
        provider: &'static str,
        reason: String,
    },
    #[error(transparent)]
    Files(#[from] files::Error),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Codegen")]
#[group(skip)]
pub struct Options {
    /// How long Relace or Morph may take to answer
    #[arg(long, value_name = "DURATION", default_value = "120s", value_parser = crate::duration::parse)]
    codegen_timeout: Duration,
}

pub struct Codegen {
    files: Arc<Files>,
    timeout: Duration,
}

pub struct Applied {
    pub provider: &'static str,
    pub original: String,
    pub updated: String,
}

#[derive(Deserialize, IntoParams, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Ranking {
    query: String,
    /// 0.5 by default.
    score_threshold: Option<f64>,
    /// 30,000 by default.
    token_limit: Option<u32>,
    /// A regular expression that a file's path must match.
    file_pattern: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct RankedFile {
    pub path: String,
    pub content: String,
    pub score: f64,
}

/// A missing file is an empty one.
fn read(scope: &Scope, path: &std::path::Path) -> files::Result<String> {
    scope.source_text(path, LARGEST_EDITED).or_else(|error| {
        if error.is_missing() {
            Ok(String::new())
        } else {
            Err(error)
        }
    })
}

impl Codegen {
    pub fn new(options: Options, files: Arc<Files>) -> Self {
        Self {
            files,
            timeout: options.codegen_timeout,
        }
    }

    pub fn is_configured(&self) -> bool {
        self.provider().is_ok()
    }

    fn provider(&self) -> Result<Provider> {
        Provider::configured(self.timeout, crate::variables::get).ok_or(Error::NoProvider)
    }

    /// `path` is absolute.
    pub async fn apply(&self, path: PathBuf, edit: &str, model: &str) -> Result<Applied> {
        let provider = self.provider()?;
        if edit.trim().is_empty() {
            return Err(Error::Invalid("codeEdit is required".into()));
        }
        let shown = path.clone();
        let original = self
            .files
            .inspect(Reach::Anywhere, move |scope| read(scope, &shown))
            .await?;
        let answer = provider.apply(&original, edit, model).await?;
        if answer.trim().is_empty() {
            return Err(provider.failure("its answer is empty"));
        }
        if answer.matches(ELISION).count() > original.matches(ELISION).count() {
            return Err(provider.failure("its answer leaves parts of the file out"));
        }
        let applied = Applied {
            provider: provider.name(),
            updated: saved_like(&original, answer),
            original,
        };
        let commit = move |scope: &Scope| {
            let _turn = scope.edit_turn(&path);
            if read(scope, &path)? != applied.original {
                return Err(files::Error::Unfit(format!(
                    "{} changed while the edit was being made: send it again",
                    path.display()
                )));
            }
            scope
                .write(&path, applied.updated.as_bytes(), Mode::Usual)
                .map(|()| applied)
        };
        Ok(self.files.change(Reach::Anywhere, commit).await?)
    }

    /// The most relevant first. `directory` is absolute, and the paths start from it.
    pub async fn rerank(&self, directory: PathBuf, ranking: Ranking) -> Result<Vec<RankedFile>> {
        let provider = self.provider()?;
        if ranking.query.trim().is_empty() {
            return Err(Error::Invalid("query is required".into()));
        }
        let pattern = RegexMatcher::new(&ranking.file_pattern.unwrap_or_default())
            .map_err(|error| Error::Invalid(format!("filePattern: {error}")))?;
        let sources = self
            .files
            .inspect(Reach::Anywhere, move |scope| {
                scope.sources(&directory, |path| {
                    pattern.is_match(path.as_bytes()) == Ok(true)
                })
            })
            .await?;
        if sources.is_empty() {
            return Ok(Vec::new());
        }
        let token_limit = ranking
            .token_limit
            .filter(|&limit| limit > 0)
            .unwrap_or(30_000);
        let mut scores = provider.rank(&ranking.query, &sources, token_limit).await?;
        scores.retain(|(_, score)| *score >= ranking.score_threshold.unwrap_or(0.5));
        scores.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let mut sources: Vec<_> = sources.into_iter().map(Some).collect();
        // Morph has no limit of its own. A token is about four bytes of code.
        let mut room = if provider.limits_tokens() {
            usize::MAX
        } else {
            token_limit as usize * 4
        };
        let ranked = scores.into_iter().filter_map(|(index, score)| {
            let source = sources.get_mut(index)?.take()?;
            room = room.checked_sub(source.content.len())?;
            Some(RankedFile {
                path: source.path,
                content: source.content,
                score,
            })
        });
        Ok(ranked.collect())
    }
}

/// Models drop byte-order marks, carriage returns and the last newline.
fn saved_like(original: &str, mut answer: String) -> String {
    if original.ends_with('\n') && !answer.ends_with('\n') {
        answer.push('\n');
    }
    answer = files::with_line_ends_of(original, &answer);
    if original.starts_with('\u{feff}') && !answer.starts_with('\u{feff}') {
        answer.insert(0, '\u{feff}');
    }
    answer
}

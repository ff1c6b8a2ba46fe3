//! Content search, with ripgrep's matcher. Files are scanned in blocks and not in lines, so a
//! minified bundle or a binary with no line ends takes no more memory than any other file.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use ignore::overrides::Override;
use memchr::{memchr, memchr_iter, memrchr};
use rustix::fs::{FileType, OFlags, openat};
use rustix::io::pread;

use super::read::READING;
use super::search::{Least, WalkPath, check_query, walk_order};
use super::walk::{Found, Visitor, tolerate};
use super::{Error, Filter, Result, Scope};

const BOM: &[u8] = "\u{feff}".as_bytes();
const BLOCK: usize = 128 << 10;
/// Of a longer line, only this much around the match is returned.
const MAX_LINE: u64 = 4096;

pub struct Grep {
    pub query: String,
    pub case_sensitive: bool,
    pub context_lines: usize,
    pub limit: usize,
    /// Makes the query a regular expression, and skips binary files and what these globs rule out.
    pub like_ripgrep: Option<Override>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Hit {
    pub path: WalkPath,
    pub line: u64,
    /// In bytes, from 1.
    pub column: u64,
    pub text: String,
    pub context: Option<String>,
}

struct Searcher<'a> {
    grep: &'a Grep,
    matcher: RegexMatcher,
    buffer: Vec<u8>,
    hits: Least<Hit>,
}

/// The part of a file that is in memory.
struct Block<'a> {
    file: &'a OwnedFd,
    start: u64,
    bytes: &'a [u8],
}

/// The line that the scan has come to.
struct Position {
    offset: u64,
    line: u64,
    line_start: u64,
}

impl Scope<'_> {
    /// The first match of each line.
    pub fn grep(&self, root: &Path, filter: &Filter, grep: &Grep) -> Result<Vec<Hit>> {
        check_query(&grep.query)?;
        if grep.query.is_empty() || grep.query.contains('\n') {
            return Err(Error::Invalid(
                "query is required, and must be one line".into(),
            ));
        }
        let mut matcher = RegexMatcherBuilder::new();
        match grep.like_ripgrep {
            Some(_) => matcher.multi_line(true).crlf(true),
            None => matcher.fixed_strings(true),
        };
        let matcher = matcher
            .case_insensitive(!grep.case_sensitive)
            .build(&grep.query)
            .map_err(|error| Error::Invalid(format!("query: {error}")))?;
        let searchers = self.walk(root, filter, || Searcher {
            grep,
            matcher: matcher.clone(),
            buffer: vec![0; BLOCK],
            hits: Least::new(grep.limit),
        })?;
        Ok(Least::merge(
            searchers.into_iter().map(|it| it.hits),
            grep.limit,
        ))
    }
}

impl Visitor for Searcher<'_> {
    const READS_FILES: bool = true;

    fn visit(&mut self, found: &Found) -> Result<()> {
        if found.kind == FileType::RegularFile
            && self.wants(found.path)
            && self.admits(found.path, false)
        {
            tolerate(self.search(found), OsStr::from_bytes(found.path).as_ref())?;
        }
        Ok(())
    }

    fn wants(&self, path: &[u8]) -> bool {
        self.admits(path, true)
            && self
                .hits
                .bar()
                .is_none_or(|bar| walk_order(path, &bar.path.0).is_lt())
    }
}

impl Searcher<'_> {
    fn admits(&self, path: &[u8], is_dir: bool) -> bool {
        let globs = self.grep.like_ripgrep.as_ref();
        globs.is_none_or(|globs| !globs.matched(OsStr::from_bytes(path), is_dir).is_ignore())
    }

    fn search(&mut self, found: &Found) -> rustix::io::Result<()> {
        let file = &openat(found.dir, found.name, READING | OFlags::NOFOLLOW, 0.into())?;
        // A match may cross into the next block. In another case it can be three times as long.
        let is_regex = self.grep.like_ripgrep.is_some();
        let overlap = if is_regex {
            MAX_LINE as usize
        } else {
            self.grep.query.len() * 3
        };
        let (mut last_line, mut count) = (0, 0);
        let mut position = Position {
            offset: 0,
            line: 1,
            line_start: 0,
        };
        loop {
            let start = position.offset;
            let size = pread(file, &mut self.buffer[..], start)?;
            let bytes = &self.buffer[..size];
            let block = Block { file, start, bytes };
            if is_regex && memchr(0, bytes).is_some() {
                return Ok(());
            }
            // The first line starts after a byte-order mark.
            if is_regex && start == 0 && bytes.starts_with(BOM) {
                (position.offset, position.line_start) = (BOM.len() as u64, BOM.len() as u64);
                continue;
            }
            let settled = if block.is_last() {
                size
            } else {
                // The next block starts with a line where it can, or `^` would match in the middle of one.
                let line_end = memrchr(b'\n', &bytes[..size - overlap]).filter(|_| is_regex);
                // Otherwise at a round offset, from which the kernel copies fastest.
                line_end.map_or((size - overlap) / 256 * 256, |at| at + 1)
            };
            let mut from = 0;
            while let Ok(Some(hit)) = self.matcher.find_at(bytes, from)
                && hit.start() < settled
            {
                position.advance(&block, hit.start());
                if std::mem::replace(&mut last_line, position.line) != position.line {
                    self.hits
                        .push(block.describe(found.path, &position, self.grep.context_lines));
                    count += 1;
                    if count == self.grep.limit {
                        return Ok(());
                    }
                }
                from = memchr(b'\n', &bytes[hit.end()..]).map_or(size, |at| hit.end() + at + 1);
            }
            if block.is_last() || found.abandoned.is_cancelled() {
                return Ok(());
            }
            position.advance(&block, settled);
        }
    }
}

impl Position {
    fn advance(&mut self, block: &Block, index: usize) {
        let passed = &block.bytes[(self.offset - block.start) as usize..index];
        if let Some(last) = memrchr(b'\n', passed) {
            self.line += memchr_iter(b'\n', passed).count() as u64;
            self.line_start = self.offset + last as u64 + 1;
        }
        self.offset = block.start + index as u64;
    }
}

impl Block<'_> {
    fn is_last(&self) -> bool {
        self.bytes.len() < BLOCK
    }

    /// As much of `range` as the file has.
    fn get(&self, range: Range<u64>) -> Cow<'_, [u8]> {
        let end = self.start + self.bytes.len() as u64;
        if range.start >= self.start && (range.end <= end || self.is_last()) {
            let index = |offset: u64| (offset.min(end) - self.start) as usize;
            return self.bytes[index(range.start)..index(range.end)].into();
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let size = pread(self.file, &mut bytes[..], range.start).unwrap_or(0);
        bytes.truncate(size);
        bytes.into()
    }

    fn describe(&self, path: &[u8], at: &Position, context_lines: usize) -> Hit {
        let column = at.offset - at.line_start;
        let start = match column < MAX_LINE * 3 / 4 {
            true => at.line_start,
            false => {
                let whole = self.get(at.line_start..at.line_start + MAX_LINE);
                let is_short = (whole.len() as u64) < MAX_LINE || memchr(b'\n', &whole).is_some();
                if is_short {
                    at.line_start
                } else {
                    at.offset - MAX_LINE / 2
                }
            }
        };
        let reach = context_lines as u64 * MAX_LINE;
        let onward = self.get(start..start + MAX_LINE + reach);
        let mut onward = lines(&onward);
        let text = show(onward.next().unwrap_or_default());
        let context = (context_lines > 0).then(|| {
            let before = self.get(at.line_start.saturating_sub(reach)..at.line_start);
            let mut context: Vec<_> = lines(&before).rev().take(context_lines).map(show).collect();
            context.reverse();
            context.push(text.clone());
            context.extend(onward.take(context_lines).map(show));
            context.join("\n")
        });
        Hit {
            path: WalkPath(path.into()),
            line: at.line,
            column: column + 1,
            text,
            context,
        }
    }
}

fn lines(bytes: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

fn show(line: &[u8]) -> String {
    let line = line.trim_suffix(b"\n");
    let line = line.trim_suffix(b"\r");
    String::from_utf8_lossy(&line[..line.len().min(MAX_LINE as usize)]).into()
}

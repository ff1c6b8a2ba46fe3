//! Replaces a text in a file.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use archive::link_to;
use rustix::fs::OFlags;

use super::{Error, Meta, Mode, Result, Scope};
use crate::turns::Turn;

/// `text` with CRLF line ends, if `file` has no others.
pub fn with_line_ends_of(file: &str, text: &str) -> String {
    match file.contains('\n') && file.matches("\r\n").count() == file.matches('\n').count() {
        true => text.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => text.into(),
    }
}

impl Scope<'_> {
    /// Held from reading a file until writing it back. Agents send edits of one file side by side,
    /// and each must see the one before.
    pub fn edit_turn(&self, path: &Path) -> Turn<'_> {
        let real = || {
            let found = self.open(path, OFlags::PATH).ok()?;
            // A file with other names, or one that was replaced just now, could be any file.
            let real = link_to(&found).read_link().ok()?;
            // An overlay goes on counting the link of a file that it has hidden.
            let is_replaced = real.as_os_str().as_bytes().ends_with(b" (deleted)");
            (Meta::of(&found).ok()?.links == 1 && !is_replaced).then_some(real)
        };
        self.files.edits.take(real().unwrap_or_else(|| "/".into()))
    }

    /// Returns how many times `old` was replaced. Neither version may be larger than `limit` bytes.
    pub fn replace_text(
        &self,
        path: &Path,
        old: &str,
        new: &str,
        all: bool,
        limit: u64,
    ) -> Result<usize> {
        if old.is_empty() || old == new {
            return Err(Error::Invalid(
                "oldString must be neither empty nor the same as newString".into(),
            ));
        }
        let _turn = self.edit_turn(path);
        let text = self.source_text(path, limit)?;
        let [old, new] = [old, new].map(|it| with_line_ends_of(&text, it));
        let unfit = |why: &str| Err(Error::Unfit(format!("{}: {why}", path.display())));
        let count = text.matches(&old).count();
        if count == 0 {
            return unfit("oldString was not found");
        }
        // Occurrences that overlap count once, but are just as ambiguous.
        if !all && text.find(&old) != text.rfind(&old) {
            return unfit("oldString occurs more than once; add context, or set replaceAll");
        }
        if (text.len() - count * old.len() + count * new.len()) as u64 > limit {
            return unfit(&format!(
                "the result would be larger than {} KiB",
                limit >> 10
            ));
        }
        self.write(path, text.replace(&old, &new).as_bytes(), Mode::Usual)?;
        Ok(count)
    }
}

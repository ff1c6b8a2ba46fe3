//! The lines of `/proc/PID/mountinfo`. Their paths are as they were typed at mount time, so they may
//! be relative or stale: they are leads, never facts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// Parsed here because the libraries need UTF-8, keep the escapes, and lose
/// the order of a repeated option, which is the order of the layers.
pub(super) struct Mount {
    pub id: u64,
    pub device: (u32, u32),
    /// Whether the whole filesystem is mounted, and not a directory of it.
    pub is_whole: bool,
    pub point: PathBuf,
    pub filesystem: String,
    pub source: PathBuf,
    pub options: Vec<Vec<u8>>,
}

impl Mount {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let [id, _, device, root, point, .., filesystem, source, options] = fields[..] else {
            return None;
        };
        let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
        Some(Self {
            id: str::from_utf8(id).ok()?.parse().ok()?,
            device: (major.parse().ok()?, minor.parse().ok()?),
            is_whole: root == b"/",
            point: OsString::from_vec(unescape(point)).into(),
            filesystem: String::from_utf8_lossy(filesystem).into_owned(),
            source: OsString::from_vec(unescape(source)).into(),
            options: options.split(|&byte| byte == b',').map(unescape).collect(),
        })
    }
}

fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => {
                plain.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                plain.push(*byte);
                rest
            }
            [] => return plain,
        };
    }
}

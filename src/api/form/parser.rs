//! Parses `multipart/form-data` from pieces of any size. The file's bytes are handed on as slices
//! of those pieces, where the libraries would copy each of them.

use bytes::{Buf, Bytes};
use memchr::memmem;

/// Of all that a form holds besides its file.
const MAX_OVERHEAD: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Item {
    /// The next bytes of the field called `file`.
    File(Bytes),
    Field {
        name: String,
        value: String,
    },
}

#[derive(PartialEq)]
enum State {
    Preamble,
    AfterDelimiter,
    Headers,
    Field(String),
    File,
    Epilogue,
}

pub struct Parser {
    delimiter: Vec<u8>,
    state: State,
    unread: Bytes,
    /// What has been read of the headers, or of a field that is not the file.
    text: Vec<u8>,
    overhead: usize,
    has_file: bool,
}

/// `None` if the content is no form.
pub fn boundary(content_type: &str) -> Result<Option<&str>, &'static str> {
    if !(content_type.to_ascii_lowercase()).starts_with("multipart/form-data") {
        return Ok(None);
    }
    match parameter(content_type, "boundary") {
        Some(boundary) if (1..=256).contains(&boundary.len()) => Ok(Some(boundary)),
        _ => Err("its Content-Type names no usable boundary"),
    }
}

impl Parser {
    pub fn new(boundary: &str) -> Self {
        Self {
            delimiter: format!("\r\n--{boundary}").into_bytes(),
            state: State::Preamble,
            // The first delimiter has no line to end.
            unread: Bytes::from_static(b"\r\n"),
            text: Vec::new(),
            overhead: 0,
            has_file: false,
        }
    }

    pub fn push(&mut self, piece: Bytes) {
        self.unread = match self.unread.is_empty() {
            true => piece,
            false => [&*self.unread, &*piece].concat().into(),
        };
    }

    /// `None` until another piece is pushed.
    pub fn pull(&mut self) -> Result<Option<Item>, &'static str> {
        loop {
            let end: &[u8] = match self.state {
                State::AfterDelimiter if self.unread.len() < 2 => return Ok(None),
                State::AfterDelimiter => {
                    self.state = match self.unread.starts_with(b"--") {
                        true => State::Epilogue,
                        false => State::Headers,
                    };
                    continue;
                }
                State::Epilogue => {
                    let rest = std::mem::take(&mut self.unread);
                    return self.count(rest.len()).map(|()| None);
                }
                State::Headers => b"\r\n\r\n",
                _ => &self.delimiter,
            };
            if self.unread.starts_with(end) {
                let length = end.len();
                self.unread.advance(length);
                self.count(length)?;
                match self.conclude()? {
                    None => continue,
                    field => return Ok(field),
                }
            }
            let piece = self.unread.split_to(length_before(&self.unread, end));
            if piece.is_empty() || self.state == State::File {
                return Ok((!piece.is_empty()).then_some(Item::File(piece)));
            }
            self.count(piece.len())?;
            self.text.extend_from_slice(&piece);
        }
    }

    /// Call it when the body has ended, and all has been pulled.
    pub fn finish(self) -> Result<(), &'static str> {
        match self.state {
            State::Epilogue if self.has_file => Ok(()),
            State::Epilogue => Err("the file field is required"),
            _ => Err("it ends before its last boundary"),
        }
    }

    /// Moves on from the part of the form whose end has just been read.
    fn conclude(&mut self) -> Result<Option<Item>, &'static str> {
        let value = String::from_utf8_lossy_owned(std::mem::take(&mut self.text));
        match std::mem::replace(&mut self.state, State::AfterDelimiter) {
            State::Field(name) => return Ok(Some(Item::Field { name, value })),
            State::Headers => match field_name(&value).unwrap_or_default() {
                "file" if self.has_file => return Err("it has two file fields"),
                "file" => (self.state, self.has_file) = (State::File, true),
                name => self.state = State::Field(name.into()),
            },
            _ => {}
        }
        Ok(None)
    }

    fn count(&mut self, bytes: usize) -> Result<(), &'static str> {
        self.overhead += bytes;
        match self.overhead > MAX_OVERHEAD {
            true => Err("more than 1 MiB of it lies outside the file"),
            false => Ok(()),
        }
    }
}

/// How many of `bytes` come before `end`, whatever may follow them.
fn length_before(bytes: &[u8], end: &[u8]) -> usize {
    let mut tail = bytes.len().saturating_sub(end.len())..bytes.len();
    memmem::find(bytes, end)
        .or_else(|| tail.find(|at| end.starts_with(&bytes[*at..])))
        .unwrap_or(bytes.len())
}

fn field_name(headers: &str) -> Option<&str> {
    let mut headers = headers.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"))?;
    parameter(value, "name")
}

/// The value of `; key=value` or `; key="value"` in a header.
fn parameter<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let mut is_quoted = false;
    let parts = header.split(|character| {
        is_quoted ^= character == '"';
        character == ';' && !is_quoted
    });
    let mut pairs = parts.filter_map(|part| part.split_once('='));
    let (_, value) = pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case(key))?;
    Some(value.trim().trim_matches('"'))
}

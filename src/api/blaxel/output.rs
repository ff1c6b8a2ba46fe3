//! The three forms in which a process's output is streamed.

use std::pin::pin;
use std::time::Duration;

use async_stream::stream;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::Stream;
use serde::Serialize;
use tokio::time::timeout;

use crate::api::error::ApiResult;
use crate::api::process::ProcessResponse;
use crate::api::text::push_json;
use crate::process::{Follower, Piece, Source};
use crate::utf8::Decoder;

const LOG_KEEPALIVE: Duration = Duration::from_secs(30);
const EXECUTION_KEEPALIVE: Duration = Duration::from_secs(5);
const KEEPALIVE_RECORD: &[u8] = b"{\"type\":\"keepalive\"}\n";

#[derive(Serialize)]
struct Record<'a> {
    r#type: &'a str,
    data: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<&'a str>,
}

fn push_record(out: &mut Vec<u8>, r#type: &str, data: &str, encoding: Option<&str>) {
    out.reserve(data.len() + data.len() / 4 + 64);
    push_json(
        out,
        &Record {
            r#type,
            data,
            encoding,
        },
    );
    out.push(b'\n');
}

/// The stream's name, and an index for what is kept per stream.
fn stream_of(source: Source) -> (&'static str, usize) {
    match source {
        Source::Stdout | Source::Notice => ("stdout", 0),
        Source::Stderr => ("stderr", 1),
    }
}

fn describe_gap(source: Source, bytes: u64) -> String {
    format!(
        "[truncated: {bytes} bytes of {} were dropped]",
        stream_of(source).0
    )
}

/// Text, with each line prefixed by its stream.
pub fn lines(mut follower: Follower) -> impl Stream<Item = Vec<u8>> {
    stream! {
        // Whether each stream, and the reply as a whole, stands in the middle of a line.
        let (mut continues, mut is_open) = ([false; 2], false);
        loop {
            let pieces = match timeout(LOG_KEEPALIVE, follower.next()).await {
                Ok(Some(pieces)) => pieces,
                Ok(None) => break,
                // Inside a line it would become part of the output.
                Err(_) if is_open => continue,
                Err(_) => {
                    yield b"[keepalive]\n".into();
                    continue;
                }
            };
            let mut out = Vec::new();
            for piece in pieces {
                match piece {
                    Piece::Output(source, bytes) => {
                        let (name, index) = stream_of(source);
                        push_prefixed(&mut out, name, &bytes, continues[index]);
                        is_open = !bytes.ends_with(b"\n");
                        continues[index] = is_open;
                    }
                    Piece::Gap(source, bytes) => {
                        out.extend(is_open.then_some(b'\n'));
                        out.extend(describe_gap(source, bytes).bytes().chain(*b"\n"));
                        (continues, is_open) = ([false; 2], false);
                    }
                }
            }
            yield out;
        }
        // The Python SDK drops a last line that has no end.
        if is_open {
            yield b"\n".into();
        }
    }
}

fn push_prefixed(out: &mut Vec<u8>, name: &str, bytes: &[u8], continues: bool) {
    let mut prefix = [b':'; 7];
    prefix[..6].copy_from_slice(name.as_bytes());
    out.reserve(bytes.len() + prefix.len() * (memchr::memchr_iter(b'\n', bytes).count() + 1));
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', bytes)
        .map(|at| at + 1)
        .chain([bytes.len()])
    {
        if start < end && (start > 0 || !continues) {
            out.extend_from_slice(&prefix);
        }
        out.extend_from_slice(&bytes[start..end]);
        start = end;
    }
}

/// NDJSON that keeps every byte and its source.
pub fn records(mut follower: Follower) -> impl Stream<Item = Vec<u8>> {
    stream! {
        // A client may wait for a first record before it sends any input.
        let mut patience = Duration::ZERO;
        loop {
            let next = timeout(std::mem::replace(&mut patience, LOG_KEEPALIVE), follower.next());
            let pieces = match next.await {
                Ok(Some(pieces)) => pieces,
                Ok(None) => break,
                Err(_) => {
                    yield KEEPALIVE_RECORD.into();
                    continue;
                }
            };
            let mut out = Vec::new();
            pieces.into_iter().for_each(|piece| push_exact(&mut out, piece));
            yield out;
        }
    }
}

fn push_exact(out: &mut Vec<u8>, piece: Piece) {
    let (kind, bytes) = match piece {
        Piece::Gap(source, bytes) => ("truncated", describe_gap(source, bytes).into()),
        Piece::Output(Source::Notice, bytes) => ("restart", bytes),
        Piece::Output(source, bytes) => (stream_of(source).0, bytes),
    };
    match str::from_utf8(&bytes) {
        Ok(text) => push_record(out, kind, text, None),
        Err(_) => push_record(out, kind, &BASE64_STANDARD.encode(&bytes), Some("base64")),
    }
}

/// NDJSON for `POST /process`: text only, which ends with the outcome.
pub fn execution(
    mut follower: Follower,
    outcome: impl Future<Output = ApiResult<ProcessResponse>>,
) -> impl Stream<Item = Vec<u8>> {
    stream! {
        let (mut outcome, mut result) = (pin!(outcome), None);
        let mut decoders = [Decoder::default(), Decoder::default()];
        while !matches!(result, Some(Err(_))) {
            let next = tokio::select! {
                next = timeout(EXECUTION_KEEPALIVE, follower.next()) => next,
                ended = &mut outcome, if result.is_none() => {
                    result = Some(ended);
                    continue;
                }
            };
            let mut out = Vec::new();
            match next {
                Ok(Some(pieces)) => (pieces.into_iter()).for_each(|it| push_text(&mut out, it, &mut decoders)),
                Ok(None) => break,
                Err(_) => out.extend(KEEPALIVE_RECORD),
            }
            yield out;
        }
        let mut out = Vec::new();
        for (decoder, name) in decoders.iter_mut().zip(["stdout", "stderr"]) {
            if let Some(rest) = Some(decoder.finish()).filter(|rest| !rest.is_empty()) {
                push_record(&mut out, name, &rest, None);
            }
        }
        match match result { Some(result) => result, None => outcome.await } {
            Ok(process) => {
                let process = serde_json::to_string(&process).unwrap_or_default();
                push_record(&mut out, "result", &process, None);
            }
            Err(error) => push_record(&mut out, "error", &error.message, None),
        }
        yield out;
    }
}

fn push_text(out: &mut Vec<u8>, piece: Piece, decoders: &mut [Decoder; 2]) {
    let (source, bytes) = match piece {
        Piece::Output(source, bytes) => (source, bytes),
        // The SDKs show no other kind of record, and the reader must learn of the gap.
        Piece::Gap(source, bytes) => (
            source,
            format!("\n{}\n", describe_gap(source, bytes)).into(),
        ),
    };
    let (name, index) = stream_of(source);
    let text = decoders[index].push(bytes);
    if !text.is_empty() {
        push_record(out, name, &text, None);
    }
}

//! gRPC's framing: a flag for compression, a length in four bytes, and the message.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;

const PREFIX: usize = 5;
/// An entry of 10,000 chunks takes about 1 MiB, and an event holds two entries.
const LARGEST_MESSAGE: usize = 64 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("a message is compressed, which was not offered")]
    Compressed,
    #[error("a message of {0} bytes is over the limit of 64 MiB")]
    TooLarge(usize),
    #[error("the answer ends inside a message")]
    Unfinished,
}

fn checked(length: usize) -> Result<usize, Malformed> {
    match length {
        0..=LARGEST_MESSAGE => Ok(length),
        _ => Err(Malformed::TooLarge(length)),
    }
}

pub fn frame(message: &impl Message) -> Result<Bytes, Malformed> {
    let length = checked(message.encoded_len())?;
    let mut frame = Vec::with_capacity(PREFIX + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    message.encode(&mut frame).expect("a vector grows");
    Ok(frame.into())
}

/// Takes the bytes of a stream as they come, and yields its messages.
#[derive(Default)]
pub struct Frames(BytesMut);

impl Frames {
    pub fn push(&mut self, data: &[u8]) {
        self.0.extend_from_slice(data);
    }

    pub fn next_message(&mut self) -> Result<Option<Bytes>, Malformed> {
        let Some(mut prefix) = self.0.get(..PREFIX) else {
            return Ok(None);
        };
        if prefix.get_u8() != 0 {
            return Err(Malformed::Compressed);
        }
        let end = PREFIX + checked(prefix.get_u32() as usize)?;
        Ok((self.0.len() >= end).then(|| self.0.split_to(end).freeze().slice(PREFIX..)))
    }

    pub fn end(self) -> Result<(), Malformed> {
        self.0.is_empty().ok_or(Malformed::Unfinished)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_arrive_whole_however_the_stream_is_cut() {
        let messages = ["", "one", &"long".repeat(99)].map(String::from);
        let stream = messages.each_ref().map(|it| frame(it).unwrap()).concat();
        for size in 1..20 {
            let (mut frames, mut found) = (Frames::default(), Vec::new());
            for piece in stream.chunks(size) {
                frames.push(piece);
                while let Some(message) = frames.next_message().unwrap() {
                    found.push(String::decode(message).unwrap());
                }
            }
            assert_eq!((&found[..], frames.end()), (&messages[..], Ok(())));
        }
    }

    #[test]
    fn malformed_streams_are_refused_at_their_prefix() {
        for (stream, fault) in [
            (b"\0\xff\xff\xff\xff", Malformed::TooLarge(0xffff_ffff)),
            (b"\x01\0\0\0\0", Malformed::Compressed),
            (b"\0\0\0\0\x09", Malformed::Unfinished),
        ] {
            let mut frames = Frames::default();
            frames.push(stream);
            assert_eq!(frames.next_message().and(frames.end()), Err(fault));
        }
    }
}

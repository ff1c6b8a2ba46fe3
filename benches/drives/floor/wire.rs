//! Just enough HTTP and gRPC for SeaweedFS's servers, on bare sockets. Answers are not decoded.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;

use prost::encoding::encode_varint;
use rustix::net::{RecvFlags, recv};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

/// A protobuf field with a length.
pub fn field(tag: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = vec![tag << 3 | 2];
    encode_varint(value.as_ref().len() as u64, &mut encoded);
    encoded.extend(value.as_ref());
    encoded
}

pub fn number(tag: u8, value: u64) -> Vec<u8> {
    let mut encoded = vec![tag << 3];
    encode_varint(value, &mut encoded);
    encoded
}

struct Socket {
    stream: TcpStream,
    /// It never sleeps for an answer, so it need not be woken.
    is_eager: bool,
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if !self.is_eager {
            return self.stream.read(buffer);
        }
        loop {
            match recv(&self.stream, &mut *buffer, RecvFlags::DONTWAIT) {
                Err(rustix::io::Errno::AGAIN) => std::thread::yield_now(),
                outcome => return Ok(outcome?.0),
            }
        }
    }
}

fn connect(port: u16, is_eager: bool) -> BufReader<Socket> {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_nodelay(true).unwrap();
    BufReader::new(Socket { stream, is_eager })
}

pub struct Http {
    socket: BufReader<Socket>,
    answer: Vec<u8>,
}

impl Http {
    pub fn new(port: u16, is_eager: bool) -> Self {
        let (socket, answer) = (connect(port, is_eager), vec![0; 8 << 20]);
        Self { socket, answer }
    }

    pub fn call(&mut self, method: &str, blob: &str, body: &[u8]) {
        let head = format!(
            "{method} /{blob} HTTP/1.1\r\nHost: volume\r\n\
             Content-Type: application/octet-stream\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        let request = [head.as_bytes(), body].map(IoSlice::new);
        let sent = self.socket.get_mut().stream.write_vectored(&request);
        assert_eq!(sent.unwrap(), head.len() + body.len());
        let mut head = String::new();
        while self.socket.read_line(&mut head).unwrap() > 2 {}
        assert!(head.starts_with("HTTP/1.1 20"), "{head}");
        let length = (head.lines()).find_map(|line| line.strip_prefix("Content-Length: "));
        let length = length.unwrap().parse().unwrap();
        self.socket.read_exact(&mut self.answer[..length]).unwrap();
    }
}

/// A connection for the calls of one method.
pub struct Method {
    socket: BufReader<Socket>,
    /// One call carries all the requests, and answers each with one message.
    is_stream: bool,
    calls: u32,
    headers: Vec<u8>,
    unsent: Vec<u8>,
    answer: Vec<u8>,
}

impl Method {
    pub fn new(port: u16, name: &str) -> Self {
        let path = format!("/filer_pb.SeaweedFiler/{name}");
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", "filer"),
            (":path", &path),
            ("content-type", "application/grpc"),
        ];
        let counted = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let indexed = |(name, value)| [vec![0x40], counted(name), counted(value)].concat();
        let mut method = Self {
            socket: connect(port, true),
            is_stream: name.starts_with("Stream"),
            calls: 0,
            headers: fields.map(indexed).concat(),
            unsent: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
            answer: Vec::new(),
        };
        let window = (1u32 << 30).to_be_bytes();
        method.push(SETTINGS, 0, 0, &[&[0, 4], &window[..]].concat());
        method.push(WINDOW_UPDATE, 0, 0, &window);
        method
    }

    fn push(&mut self, kind: u8, flags: u8, stream: u32, body: &[u8]) {
        let length = &(body.len() as u32).to_be_bytes()[1..];
        for part in [length, &[kind, flags], &stream.to_be_bytes(), body] {
            self.unsent.extend(part);
        }
    }

    /// Returns the answers, for the caller to look for a word in.
    pub fn call(&mut self, message: &[u8]) -> &[u8] {
        if !self.is_stream || self.calls == 0 {
            // HPACK: the first request adds the fields to the table, and the others refer to them.
            let known = (0x80 + 62..0x80 + 67).rev().collect();
            let headers = std::mem::replace(&mut self.headers, known);
            self.calls += 1;
            self.push(HEADERS, END_HEADERS, 2 * self.calls - 1, &headers);
        }
        let framed = [&(message.len() as u64).to_be_bytes()[3..], message].concat();
        let flags = if self.is_stream { 0 } else { END_STREAM };
        self.push(DATA, flags, 2 * self.calls - 1, &framed);
        (self.socket.get_mut().stream.write_all(&self.unsent)).unwrap();
        self.unsent.clear();
        self.answer.clear();
        loop {
            let mut head = [0; 9];
            self.socket.read_exact(&mut head).unwrap();
            let [high, middle, low, kind, flags, ..] = head;
            let mut body = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
            self.socket.read_exact(&mut body).unwrap();
            match kind {
                DATA => self.answer.extend(body),
                SETTINGS if flags & ACK == 0 => self.push(SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => self.push(PING, ACK, 0, &body),
                _ => {}
            }
            if kind == DATA && self.is_stream || kind == HEADERS && flags & END_STREAM != 0 {
                return &self.answer;
            }
        }
    }
}

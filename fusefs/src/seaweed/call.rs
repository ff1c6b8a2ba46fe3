//! One gRPC call on an HTTP/2 connection: its requests, its answers and its status.

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request};
use prost::Message;

use super::connection::Broken;
use super::frames::{self, Frames};

/// Cancelled, deadline exceeded, failed precondition, unavailable.
const TRANSIENT_CODES: [&str; 4] = ["1", "4", "9", "14"];

/// How a call ended on a connection that is still sound.
pub type Status = Result<(), Failure>;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub enum Failure {
    Transport(String),
    /// The filer's own words. It uses no status codes worth the name.
    Status(String),
    /// The filer lacks the method.
    Unimplemented(String),
}

pub struct Call {
    upload: SendStream<Bytes>,
    head: HeaderMap,
    body: RecvStream,
    received: Frames,
}

impl Call {
    /// Returns once the answer has begun.
    pub async fn start(
        sender: &mut SendRequest<Bytes>,
        uri: String,
        request: &impl Message,
        is_last: bool,
    ) -> Result<Self, Broken> {
        let head = Request::post(uri)
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(())?;
        std::future::poll_fn(|context| sender.poll_ready(context)).await?;
        let (response, mut upload) = sender.send_request(head, false)?;
        upload.send_data(frames::frame(request)?, is_last)?;
        let (head, body) = response.await?.into_parts();
        Ok(Self {
            upload,
            head: head.headers,
            body,
            received: Frames::default(),
        })
    }

    pub fn send(&mut self, request: &impl Message) -> Result<(), Broken> {
        Ok(self.upload.send_data(frames::frame(request)?, false)?)
    }

    /// None after the last answer.
    pub async fn next<R: Message + Default>(&mut self) -> Result<Option<R>, Broken> {
        loop {
            if let Some(message) = self.received.next_message()? {
                // Decoded from a slice, so that no field keeps the whole buffer alive.
                return Ok(Some(R::decode(&message[..])?));
            }
            let Some(data) = self.body.data().await.transpose()? else {
                return Ok(None);
            };
            self.body.flow_control().release_capacity(data.len())?;
            self.received.push(&data);
        }
    }

    /// For a call that has no more answers.
    pub async fn end(mut self) -> Result<Status, Broken> {
        self.received.end()?;
        let headers = self.body.trailers().await?.unwrap_or(self.head);
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let message = text("grpc-message").unwrap_or_default();
        match text("grpc-status").ok_or("the answer is not gRPC")? {
            "0" => Ok(Ok(())),
            "12" => Ok(Err(Failure::Unimplemented(message.into()))),
            code if TRANSIENT_CODES.contains(&code) => Err(message.into()),
            _ => Ok(Err(Failure::Status(message.into()))),
        }
    }
}

//! `/terminal` and its WebSocket.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use axum::routing::get;
use futures_util::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::extract::Query;
use super::pages;
use crate::daemon::Daemon;
use crate::process::{Control, TerminalSize};
use crate::terminal::{Viewer, Wanted};
use crate::utf8::Decoder;

/// A write that waits keeps the close from being read, and holds up an upgrade.
const INPUT_PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_MESSAGE: usize = 1 << 20;

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/terminal", get(async || pages::terminal()))
        .route("/terminal/ws", get(connect))
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Parameters {
    cols: Option<NonZeroU16>,
    rows: Option<NonZeroU16>,
    shell: String,
    working_dir: String,
    session_id: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Received {
    Input { data: String },
    Resize { cols: NonZeroU16, rows: NonZeroU16 },
}

#[derive(Serialize)]
#[serde(tag = "type", content = "data", rename_all = "lowercase")]
enum Sent {
    Output(String),
    Error(String),
}

impl From<Sent> for Message {
    fn from(sent: Sent) -> Self {
        Self::text(serde_json::to_string(&sent).expect("text serializes"))
    }
}

fn close(code: u16) -> Message {
    Message::Close(Some(CloseFrame {
        code,
        reason: "".into(),
    }))
}

async fn connect(
    State(daemon): State<Arc<Daemon>>,
    Query(asked): Query<Parameters>,
    upgrade: WebSocketUpgrade,
) -> Response {
    let wanted = Wanted {
        name: Some(asked.session_id)
            .filter(|it| !it.is_empty())
            .unwrap_or("default".into()),
        size: TerminalSize {
            cols: asked.cols.map_or(80, u16::from),
            rows: asked.rows.map_or(24, u16::from),
        },
        shell: Some(asked.shell).filter(|it| !it.is_empty()),
        working_dir: asked.working_dir.into(),
    };
    let upgrade = upgrade
        .max_message_size(LARGEST_MESSAGE)
        .max_frame_size(LARGEST_MESSAGE);
    upgrade.on_upgrade(async move |mut socket| {
        // A page cannot read why a handshake failed, so a refusal comes as a message.
        match daemon.terminals.join(wanted).await {
            Ok(viewer) => converse(socket, viewer).await,
            Err(error) => {
                socket
                    .send(Sent::Error(error.to_string()).into())
                    .await
                    .ok();
                socket.send(close(close_code::NORMAL)).await.ok();
            }
        }
    })
}

/// The directions run apart: a shell may take no input until its output has been read.
async fn converse(socket: WebSocket, mut viewer: Viewer) {
    let (mut sink, mut stream) = socket.split();
    let (complain, mut complaints) = mpsc::channel(1);
    let control = viewer.control.clone();
    let listen = async {
        while let Some(Ok(message)) = stream.next().await {
            if matches!(message, Message::Text(_) | Message::Binary(_))
                && let Err(error) = obey(&control, &message.into_data()).await
            {
                complain.send(format!("{error:#}")).await.ok();
            }
        }
    };
    let speak = async {
        let mut decoder = Decoder::default();
        loop {
            let sent = tokio::select! {
                Some(complaint) = complaints.recv() => Sent::Error(complaint),
                bytes = viewer.output.recv() => match bytes.map(|it| decoder.push(it.into())) {
                    Some(text) if text.is_empty() => continue,
                    Some(text) => Sent::Output(text),
                    None => break,
                },
            };
            sink.send(sent.into()).await?;
        }
        let was_cut_off = control.process.state().is_running();
        sink.send(close(if was_cut_off {
            close_code::AGAIN
        } else {
            close_code::NORMAL
        }))
        .await
    };
    tokio::select! {
        () = listen => {}
        _ = speak => {}
    }
}

async fn obey(control: &Control, message: &[u8]) -> anyhow::Result<()> {
    match serde_json::from_slice(message)
        .map_err(|error| anyhow::anyhow!("invalid message: {error}"))?
    {
        Received::Input { data } => {
            for piece in data.as_bytes().chunks(1024) {
                let written = tokio::time::timeout(INPUT_PATIENCE, control.write(piece)).await;
                written.context("the terminal takes no input, so the rest was dropped")??;
            }
        }
        Received::Resize { cols, rows } => control.resize(TerminalSize {
            cols: cols.get(),
            rows: rows.get(),
        })?,
    }
    Ok(())
}

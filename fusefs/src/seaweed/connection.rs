//! Blocking exchanges with a cluster's servers, on pooled connections.
//!
//! The calling thread drives its connection. Handing a request to another thread and back would
//! take longer than a nearby server needs to answer it.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use http::uri::Authority;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};

use super::socket::{REACH_LIMIT, Socket};
use crate::vigil::Vigil;

/// How long to watch for an answer before sleeping, if the server is near enough for that.
const VIGIL: Duration = Duration::from_micros(300);
const MOST_IDLE: usize = 64;
/// A connection that has rested this long is checked before use. Some calls get only one attempt.
const LONG_REST: Duration = Duration::from_millis(10);

pub type Broken = Box<dyn std::error::Error>;
/// Moves a connection's bytes whenever it is polled, and ends with the connection.
pub type Driver = Pin<Box<dyn Future<Output = ()> + Send>>;
pub type Tls = Option<Arc<rustls::ClientConfig>>;

/// A protocol's handle for making requests.
pub trait Link: Sized {
    /// How long a connection may rest before its server might close it.
    const IDLE_LIFE: Duration;

    async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(Self, Driver), Broken>;
}

#[derive(Clone, Copy)]
pub enum Limit {
    /// Connecting counts too, so that no request leaves after its lease has run out.
    Total(Duration),
    /// Of the time in which no byte moves.
    Stall(Duration),
}

/// How to wait for an answer.
pub struct Wait<'a> {
    pub limit: Limit,
    /// A program is waiting too, so it is worth a vigil.
    pub is_urgent: bool,
    /// Work to do once the request is out.
    pub meanwhile: Option<&'a dyn Fn()>,
}

pub struct Pool<L> {
    tls: Tls,
    /// The one that has rested longest comes first.
    idle: Mutex<Vec<(Connection, L)>>,
}

struct Connection {
    server: String,
    socket: Socket,
    driver: Option<Driver>,
    stirred: Arc<Stirred>,
    last_used: Instant,
    /// Of its exchanges so far.
    quickest: Duration,
}

/// The driver has news for the exchange, or the other way round.
#[derive(Default)]
struct Stirred(AtomicBool);

impl Wake for Stirred {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<L: Link> Pool<L> {
    pub fn new(tls: Tls) -> Self {
        let idle = Mutex::default();
        Self { tls, idle }
    }

    pub fn scheme(&self) -> &'static str {
        self.tls.as_ref().map_or("http", |_| "https")
    }

    /// `talk` must leave the link ready for the next request, unless it fails.
    pub fn exchange<T>(
        &self,
        server: &str,
        wait: Wait,
        talk: impl AsyncFnOnce(&mut L) -> Result<T, Broken>,
    ) -> Result<T, Broken> {
        let started = Instant::now();
        let (mut connection, mut link) = self.take(server).map_or_else(|| self.open(server), Ok)?;
        let outcome = connection.drive(talk(&mut link), wait, started);
        connection.last_used = Instant::now();
        connection.quickest = connection.quickest.min(connection.last_used - started);
        let mut idle = self.idle.lock();
        if outcome.is_err() {
            // Whatever broke this connection has most likely broken them all.
            idle.retain(|(other, _)| other.server != server);
        } else if connection.driver.is_some() {
            idle.push((connection, link));
            let surplus = idle.len().saturating_sub(MOST_IDLE);
            idle.drain(..surplus);
        }
        outcome
    }

    fn take(&self, server: &str) -> Option<(Connection, L)> {
        let mut idle = self.idle.lock();
        let expired = idle.partition_point(|(it, _)| it.last_used.elapsed() > L::IDLE_LIFE);
        idle.drain(..expired);
        loop {
            let position = idle.iter().rposition(|(it, _)| it.server == server)?;
            let (connection, link) = idle.remove(position);
            if connection.last_used.elapsed() < LONG_REST || !connection.socket.is_closed() {
                return Some((connection, link));
            }
        }
    }

    fn open(&self, server: &str) -> Result<(Connection, L), Broken> {
        let (started, socket) = (Instant::now(), Socket::connect(server)?);
        let mut connection = Connection {
            server: server.into(),
            socket: socket.clone(),
            driver: Some(Box::pin(std::future::pending())),
            stirred: Arc::default(),
            last_used: started,
            quickest: Duration::MAX,
        };
        let handshakes = async {
            let Some(tls) = self.tls.clone() else {
                return L::handshake(socket).await;
            };
            let authority: Authority = server.parse()?;
            let name = authority.host().trim_matches(['[', ']']).to_owned();
            let securing = tokio_rustls::TlsConnector::from(tls).connect(name.try_into()?, socket);
            L::handshake(securing.await?).await
        };
        let wait = Wait {
            limit: Limit::Total(REACH_LIMIT),
            is_urgent: false,
            meanwhile: None,
        };
        let (link, driver) = connection.drive(handshakes, wait, started)?;
        connection.driver = Some(driver);
        Ok((connection, link))
    }
}

impl Connection {
    fn drive<T>(
        &mut self,
        talk: impl Future<Output = Result<T, Broken>>,
        mut wait: Wait,
        started: Instant,
    ) -> Result<T, Broken> {
        let waker = Waker::from(self.stirred.clone());
        let (mut talk, context) = (pin!(talk), &mut Context::from_waker(&waker));
        let is_near = wait.is_urgent && self.quickest < VIGIL;
        let vigil = Vigil::new(if is_near { VIGIL } else { Duration::ZERO });
        loop {
            let patience = match wait.limit {
                Limit::Total(span) => span.checked_sub(started.elapsed()).ok_or("timed out")?,
                Limit::Stall(span) => span,
            };
            if let Poll::Ready(outcome) = talk.as_mut().poll(context) {
                return outcome;
            }
            let driver = self.driver.as_mut().ok_or("the connection was closed")?;
            if driver.as_mut().poll(context).is_ready() {
                self.driver = None;
                continue;
            }
            if self.stirred.0.swap(false, Relaxed) {
                continue;
            }
            if let Some(work) = wait.meanwhile.take_if(|_| !self.socket.is_full()) {
                work();
            }
            loop {
                let is_watching = vigil.pause();
                let span = if is_watching {
                    Duration::ZERO
                } else {
                    patience
                };
                if self.socket.is_ready_within(span)? {
                    break;
                }
                is_watching.ok_or("timed out")?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    trait Stream: AsyncRead + AsyncWrite + Unpin {}
    impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

    impl Link for Box<dyn Stream> {
        const IDLE_LIFE: Duration = Duration::MAX;

        async fn handshake(
            mut stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        ) -> Result<(Self, Driver), Broken> {
            stream.read_u8().await?;
            Ok((Box::new(stream), Box::pin(std::future::pending())))
        }
    }

    const AMPLE: Limit = Limit::Total(Duration::from_secs(30));
    const BRIEF: Duration = Duration::from_millis(50);

    /// Greets one connection after another after a `delay`, and tells `answer` the number of each.
    fn server(delay: Duration, answer: impl Fn(TcpStream, u8) + Send + 'static) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let name = format!("localhost:{}", listener.local_addr().unwrap().port());
        std::thread::spawn(move || {
            for (number, client) in (0..).zip(listener.incoming().flatten()) {
                std::thread::sleep(delay);
                (&client).write_all(&[0]).unwrap();
                answer(client, number);
            }
        });
        name
    }

    fn ask(
        pool: &Pool<Box<dyn Stream>>,
        server: &str,
        size: usize,
        limit: Limit,
    ) -> Result<u8, Broken> {
        let is_out = Cell::new(false);
        let wait = Wait {
            limit,
            is_urgent: true,
            meanwhile: Some(&|| assert!(is_out.get())),
        };
        pool.exchange(server, wait, async |stream| {
            stream.write_all(&vec![0; size]).await?;
            is_out.set(true);
            Ok(stream.read_u8().await?)
        })
    }

    #[test]
    fn a_connection_is_reused_for_its_server_until_it_breaks() {
        let answer_twice = |offset| {
            server(Duration::ZERO, move |mut client, number| {
                for _ in 0..2 {
                    client.read_exact(&mut [0]).unwrap();
                    client.write_all(&[offset + number]).unwrap();
                }
                client.read_exact(&mut [0]).ok();
            })
        };
        let (pool, a, b) = (Pool::new(None), answer_twice(10), answer_twice(20));
        let answers = [&a, &b, &a, &a, &a, &b].map(|it| ask(&pool, it, 1, AMPLE).ok());
        let expected = [Some(10), Some(20), Some(10), None, Some(11), Some(20)];
        assert_eq!(answers, expected);
    }

    #[test]
    fn a_connection_that_was_closed_while_it_rested_is_passed_over() {
        let (tell, told) = std::sync::mpsc::channel();
        let server = server(Duration::ZERO, move |mut client, number| {
            client.read_exact(&mut [0]).unwrap();
            client.write_all(&[number]).unwrap();
            drop(client);
            tell.send(()).unwrap();
        });
        let pool = Pool::new(None);
        for number in 0..3 {
            assert_eq!(ask(&pool, &server, 1, AMPLE).unwrap(), number);
            told.recv_timeout(Duration::from_secs(30)).unwrap();
            std::thread::sleep(LONG_REST);
        }
    }

    #[test]
    fn a_request_may_be_larger_than_the_sockets_buffers() {
        const SIZE: usize = 32 << 20;
        let server = server(Duration::ZERO, |mut client, _| {
            client.read_exact(&mut vec![0; SIZE]).unwrap();
            client.write_all(&[7]).unwrap();
        });
        assert_eq!(ask(&Pool::new(None), &server, SIZE, AMPLE).unwrap(), 7);
    }

    #[test]
    fn no_request_leaves_once_connecting_has_used_up_its_time() {
        let (tell, told) = std::sync::mpsc::channel();
        let server = server(2 * BRIEF, move |mut client, _| {
            tell.send(client.read(&mut [0]).unwrap_or(0)).unwrap();
        });
        ask(&Pool::new(None), &server, 1, Limit::Total(BRIEF)).unwrap_err();
        assert_eq!(told.recv_timeout(Duration::from_secs(30)), Ok(0));
    }

    #[test]
    fn a_server_that_neither_reads_nor_answers_is_given_up_on() {
        let server = server(Duration::ZERO, |client, _| std::mem::forget(client));
        for limit in [Limit::Total(BRIEF), Limit::Stall(BRIEF)] {
            for size in [1, 32 << 20] {
                let error = ask(&Pool::new(None), &server, size, limit).unwrap_err();
                assert_eq!(error.to_string(), "timed out");
            }
        }
    }
}

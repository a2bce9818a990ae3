//! Many clients with large values, which may be slow or may stall, on one thread.
//!
//! Unlike a [`Generator`](super::Generator), a crowd goes on when a connection is closed, and counts it.

mod client;

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mio::{Events, Interest, Poll, Token};
use socket2::{Domain, Socket, Type};

use super::report::Timings;
use super::{Dataset, Latency};
use crate::interrupt;
use client::Client;

/// How often slow clients send and read, and how long a client pauses between rounds.
const TICK: Duration = Duration::from_millis(10);
/// How long the last rounds, and each connection's first answer, are waited for.
const PATIENCE: Duration = Duration::from_secs(60);
const KEY_BYTES: usize = 12;
const SEGMENT_BYTES: u32 = 1448;
const NARROW_BUFFER_BYTES: usize = 8 << 10;

/// Clients that all behave alike. Each has a key of its own.
#[derive(Clone, Debug)]
pub struct Crowd {
    /// How many there are.
    pub clients: u32,
    /// The first client's key. Crowds that run together must not share keys.
    pub first_key: u32,
    /// The size of each value.
    pub value_bytes: usize,
    /// What each sends before it waits for the replies.
    pub round: Round,
    /// How fast each sends and reads.
    pub link: Link,
    /// A name, a space and a password, as memcached's `-Y` asks.
    pub login: Option<String>,
}

/// Requests that a client sends at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    /// A set of its key.
    Set,
    /// A get or a set of its key, at random.
    GetOrSet,
    /// A set of its key, and then a get.
    SetAndGet,
    /// So many gets, of its key and the following clients'.
    Gets(u32),
}

/// The pace of a client. `Late`, `Uploads` and `Downloads` have Ethernet's segments and a small
/// receive buffer, because loopback's buffers would take megabytes off the server's hands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// As fast as it can.
    Fast,
    /// Fast, with a pause of up to 10 ms after each round.
    Pausing,
    /// It starts to read this long after the start of a round.
    Late(Duration),
    /// It sends so many bytes a second.
    Uploads(u64),
    /// It reads so many bytes a second.
    Downloads(u64),
}

/// How a crowd fared. A wrong value is an error.
#[derive(Clone, Copy, Debug)]
pub struct Served {
    /// From the first request to the last reply.
    pub seconds: f64,
    /// Rounds that were answered in full.
    pub rounds: u64,
    /// Gets that returned nothing.
    pub misses: u64,
    /// Clients that the server closed, or did not answer within a minute.
    pub dropped: u64,
    /// How long the rounds took.
    pub latency: Option<Latency>,
}

/// A crowd that has connected.
pub struct Gathered {
    poll: Poll,
    /// None for one that is done.
    clients: Vec<Option<Client>>,
    common: Common,
}

/// What the clients share.
struct Common {
    crowd: Crowd,
    dataset: Dataset,
    random: fastrand::Rng,
    scratch: Vec<u8>,
    timings: Timings,
    rounds: u64,
    misses: u64,
    dropped: u64,
    /// How many clients are not done.
    active: usize,
    start: Option<Instant>,
}

impl Crowd {
    /// Fast clients, whose keys start at 0.
    pub fn new(clients: u32, value_bytes: usize, round: Round) -> Self {
        Self { clients, first_key: 0, value_bytes, round, link: Link::Fast, login: None }
    }

    /// Stores the first value of each key, which a round that starts with a get expects.
    pub fn store(&self, server: SocketAddr) -> Result<()> {
        let (mut stream, dataset) = (self.connect(server, Link::Fast)?, self.dataset()?);
        for key in self.first_key..dataset.keys() {
            let mut request = Vec::new();
            push_set(&dataset, (key, 0), &mut request);
            expect(&mut stream, &request, "STORED\r\n")?;
        }
        Ok(())
    }

    /// Connects every client, and waits until the server has taken them on.
    pub fn gather(&self, server: SocketAddr) -> Result<Gathered> {
        let (poll, mut clients) = (Poll::new()?, Vec::new());
        for number in 0..self.clients {
            let stream = self.connect(server, self.link)?;
            stream.set_nonblocking(true)?;
            let mut stream = mio::net::TcpStream::from_std(stream);
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry().register(&mut stream, Token(number as usize), interest)?;
            clients.push(Some(Client::new(stream, number)));
        }
        let common = Common {
            crowd: self.clone(),
            dataset: self.dataset()?,
            random: fastrand::Rng::with_seed(1),
            scratch: vec![0; 256 << 10],
            timings: Timings::new(),
            rounds: 0,
            misses: 0,
            dropped: 0,
            active: clients.len(),
            start: None,
        };
        Ok(Gathered { poll, clients, common })
    }

    /// Has each client repeat its round for `duration`, and at least once.
    pub fn run(&self, server: SocketAddr, duration: Duration) -> Result<Served> {
        self.gather(server)?.run(duration)
    }

    /// Clients that read nothing, for as long as their connections are kept. In turn they send half
    /// of a set, and ask for a thousand values.
    pub fn stall(&self, server: SocketAddr) -> Result<Vec<TcpStream>> {
        let dataset = self.dataset()?;
        let stall = |key: u32| {
            let mut stream = self.connect(server, Link::Late(Duration::MAX))?;
            let mut request = Vec::new();
            if key.is_multiple_of(2) {
                push_set(&dataset, (key, 0), &mut request);
                request.truncate(request.len() / 2);
            } else {
                (0..1000).for_each(|_| push_get(&dataset, key, &mut request));
            }
            // The server may stop reading before all of it has gone.
            stream.set_write_timeout(Some(TICK))?;
            let _ = stream.write_all(&request);
            Ok(stream)
        };
        (self.first_key..dataset.keys()).map(stall).collect()
    }

    fn dataset(&self) -> Result<Dataset> {
        Dataset::new(self.first_key + self.clients, KEY_BYTES, self.value_bytes)
    }

    fn connect(&self, server: SocketAddr, link: Link) -> Result<TcpStream> {
        interrupt::check()?;
        let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
        if !matches!(link, Link::Fast | Link::Pausing) {
            socket.set_tcp_mss(SEGMENT_BYTES)?;
            socket.set_recv_buffer_size(NARROW_BUFFER_BYTES)?;
        }
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.connect(&server.into()).with_context(|| format!("cannot connect to {server}"))?;
        let mut stream = socket.into();
        if let Some(login) = &self.login {
            let request = format!("set auth 0 0 {}\r\n{login}\r\n", login.len());
            expect(&mut stream, request.as_bytes(), "STORED\r\n")?;
        }
        expect(&mut stream, b"mn\r\n", "MN\r\n")?;
        Ok(stream)
    }
}

impl Gathered {
    /// Sends the first round of every client, as far as the sockets take it. If the server is paused
    /// meanwhile, it finds all of them at once.
    pub fn begin(&mut self) -> Result<()> {
        self.common.start = Some(Instant::now());
        (0..self.clients.len()).try_for_each(|index| self.pump(index, Duration::ZERO, true))
    }

    /// Has each client repeat its round for `duration`, and at least once.
    pub fn run(mut self, duration: Duration) -> Result<Served> {
        let start = *self.common.start.get_or_insert_with(Instant::now);
        let (mut events, mut tick_at) = (Events::with_capacity(1024), start);
        while self.common.active > 0 && start.elapsed() < duration + PATIENCE {
            interrupt::check()?;
            if Instant::now() >= tick_at {
                (0..self.clients.len()).try_for_each(|index| self.pump(index, duration, true))?;
                let is_paced = self.common.crowd.link != Link::Fast;
                tick_at = Instant::now() + if is_paced { TICK } else { interrupt::TICK };
                continue;
            }
            // An interrupted wait merely returns early.
            let _ = self.poll.poll(
                &mut events,
                tick_at.checked_duration_since(Instant::now()).or(Some(Duration::ZERO)),
            );
            for event in &events {
                if let Some(client) = &mut self.clients[event.token().0] {
                    client.wake();
                    self.pump(event.token().0, duration, false)?;
                }
            }
        }
        let Common { rounds, misses, dropped, active, timings, .. } = self.common;
        Ok(Served {
            seconds: start.elapsed().as_secs_f64(),
            rounds,
            misses,
            dropped: dropped + active as u64,
            latency: timings.summary(),
        })
    }

    fn pump(&mut self, index: usize, duration: Duration, is_tick: bool) -> Result<()> {
        let (Some(client), common) = (&mut self.clients[index], &mut self.common) else {
            return Ok(());
        };
        if !client.pump(common, duration, is_tick)? {
            self.clients[index] = None;
            common.active -= 1;
        }
        Ok(())
    }
}

fn push_set(dataset: &Dataset, (key, version): (u32, u32), output: &mut Vec<u8>) {
    output.extend_from_slice(b"set ");
    dataset.push_key(key, output);
    output.extend_from_slice(format!(" 0 0 {}\r\n", dataset.value_bytes()).as_bytes());
    dataset.push_value(key, version, output);
    output.extend_from_slice(b"\r\n");
}

fn push_get(dataset: &Dataset, key: u32, output: &mut Vec<u8>) {
    output.extend_from_slice(b"get ");
    dataset.push_key(key, output);
    output.extend_from_slice(b"\r\n");
}

fn expect(stream: &mut TcpStream, request: &[u8], expected: &str) -> Result<()> {
    let mut reply = vec![0; expected.len()];
    stream.write_all(request)?;
    std::io::Read::read_exact(stream, &mut reply).context("the server did not answer")?;
    ensure!(reply == expected.as_bytes(), "the server answered {}", super::reply::quote(&reply));
    Ok(())
}

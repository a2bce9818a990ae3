//! One non-blocking socket, with its buffers and its requests in flight.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use mio::{Interest, Registry, Token};

use super::exchange::{Exchange, Pending};
use super::reply;
use super::workload::{Requests, Workload};

/// The input buffer starts at this size, and grows only for a reply that does not fit.
const INPUT_BYTES: usize = 64 << 10;

pub(super) struct Connection {
    socket: mio::net::TcpStream,
    depth: usize,
    pipeline: VecDeque<Pending>,
    output: Vec<u8>,
    written: usize,
    input: Vec<u8>,
    filled: usize,
}

impl Connection {
    pub fn open(
        server: SocketAddr,
        workload: &Workload,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let socket = std::net::TcpStream::connect_timeout(&server, workload.timeout)?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut socket = mio::net::TcpStream::from_std(socket);
        registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            socket,
            depth: workload.depth,
            pipeline: VecDeque::new(),
            output: Vec::new(),
            written: 0,
            input: vec![0; INPUT_BYTES],
            filled: 0,
        })
    }

    /// When the oldest unanswered request was sent.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.pipeline.front().map(|pending| pending.sent)
    }

    /// Tops up the pipeline, and writes all that the socket will take in one batch.
    pub fn send(&mut self, requests: &mut Requests<'_>, exchange: &mut Exchange<'_>) -> Result<()> {
        let now = Instant::now();
        while self.pipeline.len() < self.depth
            && let Some(request) = requests.next(now)
        {
            exchange.send(request, now, &mut self.pipeline, &mut self.output);
        }
        while self.written < self.output.len() {
            match self.socket.write(&self.output[self.written..]) {
                Ok(count) => self.written += count,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) => return Err(cause).context("it dropped a connection"),
            }
        }
        // Waiting for half keeps the cost of moving bytes in proportion to those written.
        if self.written >= self.output.len() / 2 {
            self.output.drain(..self.written);
            self.written = 0;
        }
        Ok(())
    }

    /// Takes every reply that has arrived. `closing` says that the server has hung up.
    pub fn receive(&mut self, exchange: &mut Exchange<'_>, closing: bool) -> Result<()> {
        loop {
            if self.filled == self.input.len() {
                self.input.resize(self.filled * 2, 0);
            }
            match self.socket.read(&mut self.input[self.filled..]) {
                Ok(0) => bail!(
                    "it closed a connection{}, with {} requests unanswered",
                    if self.filled > 0 { " in the middle of a reply" } else { "" },
                    self.pipeline.len()
                ),
                Ok(count) => self.filled += count,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause).context("it dropped a connection"),
            }
            // A short read emptied the socket, which saves the call that would say so.
            let emptied = self.filled < self.input.len();
            self.take_replies(exchange)?;
            if emptied && !closing {
                return Ok(());
            }
        }
    }

    fn take_replies(&mut self, exchange: &mut Exchange<'_>) -> Result<()> {
        let now = Instant::now();
        let mut rest = &self.input[..self.filled];
        while let Some((reply, length)) = reply::parse(rest)? {
            let Some(pending) = self.pipeline.pop_front() else {
                bail!("it sent {} unasked", reply::quote(rest));
            };
            exchange.receive(pending, reply, now)?;
            rest = &rest[length..];
        }
        let consumed = self.filled - rest.len();
        if consumed > 0 {
            self.input.copy_within(consumed..self.filled, 0);
            self.filled -= consumed;
        }
        Ok(())
    }
}

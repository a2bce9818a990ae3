//! One non-blocking socket, with its buffers and its requests in flight.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mio::{Interest, Registry, Token};

use super::exchange::{Exchange, Pipeline};
use super::reply;

/// The input buffer starts at this size, and grows only for a reply that does not fit.
const INPUT_BYTES: usize = 64 << 10;

pub(super) struct Connection {
    socket: mio::net::TcpStream,
    pub pipeline: Pipeline,
    written: usize,
    input: Vec<u8>,
    filled: usize,
}

impl Connection {
    pub fn open(
        server: SocketAddr,
        login: Option<&str>,
        timeout: Duration,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let mut socket = std::net::TcpStream::connect_timeout(&server, timeout)?;
        socket.set_nodelay(true)?;
        if let Some(login) = login {
            let mut reply = [0; 8];
            socket.set_read_timeout(Some(timeout))?;
            socket.write_all(format!("set auth 0 0 {}\r\n{login}\r\n", login.len()).as_bytes())?;
            socket.read_exact(&mut reply)?;
            if reply != *b"STORED\r\n" {
                return Err(io::Error::other("the login was refused"));
            }
        }
        socket.set_nonblocking(true)?;
        let mut socket = mio::net::TcpStream::from_std(socket);
        registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            socket,
            pipeline: Pipeline::default(),
            written: 0,
            input: vec![0; INPUT_BYTES],
            filled: 0,
        })
    }

    /// Writes all that the socket will take, in one batch.
    pub fn flush(&mut self) -> Result<()> {
        let output = &mut self.pipeline.output;
        while self.written < output.len() {
            match self.socket.write(&output[self.written..]) {
                Ok(count) => self.written += count,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) => return Err(cause).context("it dropped a connection"),
            }
        }
        // Waiting for half keeps the cost of moving bytes in proportion to those written.
        if self.written > 0 && self.written >= output.len() / 2 {
            output.drain(..self.written);
            self.written = 0;
        }
        Ok(())
    }

    /// Takes every reply that has arrived. `closing` says that the server has hung up.
    pub fn receive(
        &mut self,
        exchange: &mut Exchange<'_>,
        closing: bool,
        clock: impl Fn() -> u64,
    ) -> Result<()> {
        loop {
            if self.filled == self.input.len() {
                self.input.resize(self.filled * 2, 0);
            }
            match self.socket.read(&mut self.input[self.filled..]) {
                Ok(0) => bail!(
                    "it closed a connection{}, with {} requests unanswered",
                    if self.filled > 0 { " in the middle of a reply" } else { "" },
                    self.pipeline.in_flight
                ),
                Ok(count) => self.filled += count,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause).context("it dropped a connection"),
            }
            // A short read emptied the socket, which saves the call that would say so.
            let emptied = self.filled < self.input.len();
            self.take_replies(exchange, clock())?;
            if emptied && !closing {
                return Ok(());
            }
        }
    }

    fn take_replies(&mut self, exchange: &mut Exchange<'_>, now_ns: u64) -> Result<()> {
        let mut rest = &self.input[..self.filled];
        while let Some((reply, length)) = reply::parse(rest, exchange.workload.protocol)? {
            exchange.receive(reply, now_ns, &mut self.pipeline)?;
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

//! A blocking connection for `version`, `stats` and other commands that are not load.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::interrupt;

const REPLY_BYTES_MAX: usize = 1 << 20;

/// A connection that sends one command at a time, and never waits longer than its timeout.
pub struct Control {
    stream: TcpStream,
    server: SocketAddr,
    timeout: Duration,
}

/// A server's answer to `stats`.
#[derive(Clone, Debug)]
pub struct Stats(BTreeMap<String, String>);

impl Control {
    /// Connects. `timeout` bounds this, and each command afterwards.
    pub fn connect(server: SocketAddr, timeout: Duration) -> Result<Self> {
        let connect = || -> io::Result<TcpStream> {
            let stream = TcpStream::connect_timeout(&server, timeout)?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(interrupt::TICK))?;
            stream.set_write_timeout(Some(timeout))?;
            Ok(stream)
        };
        let stream = connect().with_context(|| format!("cannot connect to {server}"))?;
        Ok(Self { stream, server, timeout })
    }

    /// The server's version. windrow answers only when its recovery is over.
    pub fn version(&mut self) -> Result<String> {
        let line = self.command("version")?;
        let version = line.strip_prefix("VERSION ").map(str::to_owned);
        version.with_context(|| format!("{} answered `version` with {line:?}", self.server))
    }

    /// The server's general statistics.
    pub fn stats(&mut self) -> Result<Stats> {
        let reply = self.exchange("stats")?;
        let last = reply.lines().last().unwrap_or_default();
        ensure!(last == "END", "{} answered `stats` with {last:?}", self.server);
        let fields = reply.lines().filter_map(|line| line.strip_prefix("STAT ")?.split_once(' '));
        Ok(Stats(fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
    }

    /// Sends a command whose reply is one line, and returns that line.
    pub fn command(&mut self, command: &str) -> Result<String> {
        Ok(self.exchange(command)?.trim_end().to_owned())
    }

    /// Sends a command, with its value on a second line if it has one, and fails on any reply but
    /// `expected`.
    pub fn expect(&mut self, command: &str, expected: &str) -> Result<()> {
        let reply = self.command(command)?;
        ensure!(
            reply == expected,
            "{} answered `{}` with {reply:?}, not {expected:?}",
            self.server,
            first_line(command)
        );
        Ok(())
    }

    /// Stores a value that does not expire.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.expect(&format!("set {key} 0 0 {}\r\n{value}", value.len()), "STORED")
    }

    fn exchange(&mut self, command: &str) -> Result<String> {
        let server = self.server;
        self.try_exchange(command)
            .with_context(|| format!("{server} did not answer `{}`", first_line(command)))
    }

    /// Reads up to the first line that is not a statistic.
    fn try_exchange(&mut self, command: &str) -> Result<String> {
        self.stream.write_all(format!("{command}\r\n").as_bytes())?;
        let start = Instant::now();
        let mut reply = String::new();
        let mut chunk = [0; 4096];
        while !reply.ends_with('\n') || reply.lines().all(|line| line.starts_with("STAT ")) {
            interrupt::check()?;
            ensure!(start.elapsed() < self.timeout, "it stalled for {:?}", self.timeout);
            ensure!(reply.len() < REPLY_BYTES_MAX, "its reply has no end");
            match self.stream.read(&mut chunk) {
                Ok(0) => bail!("it closed the connection"),
                Ok(count) => reply.push_str(&String::from_utf8_lossy(&chunk[..count])),
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(reply)
    }
}

/// A command without its value, which may be large or a password.
fn first_line(command: &str) -> &str {
    command.lines().next().unwrap_or_default()
}

impl Stats {
    /// A field as the server wrote it.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A field that must be there, and be a whole number.
    pub fn number(&self, name: &str) -> Result<u64> {
        self.parse(name)
    }

    /// The same for a field that may have decimals.
    pub fn fraction(&self, name: &str) -> Result<f64> {
        self.parse(name)
    }

    fn parse<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        let text = self.text(name).with_context(|| format!("`stats` has no {name}"))?;
        text.parse().ok().with_context(|| format!("{name} in `stats` is {text:?}, not a number"))
    }
}

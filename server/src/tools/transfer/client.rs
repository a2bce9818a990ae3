//! A blocking connection to a server, in the text and meta protocols.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::address::Address;
use super::item::excerpt;
use crate::net::tls_config::failure;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 64 << 10;
const LINE_BYTES_MAX: u64 = 8 << 10;
const STATS_MAX: usize = 4096;
/// The first memcached whose meta commands take keys in base64.
const VERSION_MIN: [u32; 3] = [1, 6, 10];

pub struct Login {
    pub name: Vec<u8>,
    pub password: Vec<u8>,
    /// It says whose items are meant, so a server that does not ask for it is the wrong one.
    pub is_required: bool,
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub struct Client {
    address: Address,
    stream: BufReader<Box<dyn Stream>>,
    unsent: Vec<u8>,
}

impl Client {
    /// Returns once the server has shown that it can be used. `login_advice` says how to give a
    /// login for this server.
    pub fn open(
        address: &Address,
        tls_config: impl FnOnce() -> Result<Arc<ClientConfig>>,
        login: Option<Login>,
        login_advice: &str,
    ) -> Result<Self> {
        let stream = BufReader::with_capacity(BUFFER_BYTES, connect(address, tls_config)?);
        let mut client = Self { address: address.clone(), stream, unsent: Vec::new() };
        let greeting = "no greeting (check whether it needs tls://, --client-cert or SASL)";
        let mut reply = client.ask("version").context(greeting)?;
        // A server that wants no login would store it as an item, so it is sent only on demand.
        let wants_login = reply == b"CLIENT_ERROR unauthenticated";
        ensure!(
            wants_login || !login.as_ref().is_some_and(|login| login.is_required),
            "it asks for no login; with --tenant, name the server of --admin, and give no tenant's \
             --client-cert"
        );
        if wants_login {
            let Login { name, password, .. } =
                login.with_context(|| format!("it wants a login; {login_advice}"))?;
            let value = [name, password].join(&b' ');
            client.send(&[
                format!("set auth 0 0 {}\r\n", value.len()).as_bytes(),
                &value,
                b"\r\n",
            ])?;
            let answer = client.line()?;
            ensure!(answer == b"STORED", "it refused the login: {}", excerpt(&answer));
            reply = client.ask("version")?;
        }
        let version = reply.strip_prefix(b"VERSION ").ok_or_else(|| client.unexpected(&reply))?;
        let version = String::from_utf8_lossy(version);
        let numbers =
            version.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse::<u32>().ok());
        ensure!(
            numbers.ge(VERSION_MIN),
            "it is memcached {}, and 1.6.10 or later is needed; read an older one with \
             `memcached-tool HOST:PORT dump`, and fill it with nc",
            version.escape_debug()
        );
        Ok(client)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// What is sent may wait here until a reply is read.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<()> {
        for part in parts {
            if self.unsent.len() + part.len() > BUFFER_BYTES {
                self.flush()?;
            }
            match part.len() > BUFFER_BYTES {
                true => self.stream.get_mut().write_all(part).map_err(|cause| self.lost(cause))?,
                false => self.unsent.extend_from_slice(part),
            }
        }
        Ok(())
    }

    /// The next line of the replies, without its end.
    pub fn line(&mut self) -> Result<Vec<u8>> {
        self.flush()?;
        let mut line = Vec::new();
        let read = (&mut self.stream).take(LINE_BYTES_MAX).read_until(b'\n', &mut line);
        let len = read.map_err(|cause| self.lost(cause))?;
        if line.pop_if(|last| *last == b'\n').is_none() {
            return Err(match len as u64 {
                LINE_BYTES_MAX => self.unexpected(&line),
                _ => self.lost(ErrorKind::UnexpectedEof.into()),
            });
        }
        line.pop_if(|last| *last == b'\r');
        Ok(line)
    }

    /// Hands over a value piece by piece, and reads the line end after it.
    pub fn value(&mut self, mut bytes: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        while bytes > 0 {
            let piece = match self.stream.fill_buf() {
                Ok([]) => return Err(self.lost(ErrorKind::UnexpectedEof.into())),
                Ok(arrived) => &arrived[..arrived.len().min(bytes)],
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(self.lost(cause)),
            };
            let len = piece.len();
            take(piece);
            self.stream.consume(len);
            bytes -= len;
        }
        self.expect(b"")
    }

    /// Sends one request, and returns the first line of its reply.
    pub fn ask(&mut self, request: &str) -> Result<Vec<u8>> {
        self.send(&[request.as_bytes(), b"\r\n"])?;
        self.line()
    }

    pub fn expect(&mut self, expected: &[u8]) -> Result<()> {
        let line = self.line()?;
        if line == expected { Ok(()) } else { Err(self.unexpected(&line)) }
    }

    /// The fields that are numbers, of `stats` or one of its kin.
    pub fn stats(&mut self, request: &str) -> Result<HashMap<String, u64>> {
        let (mut numbers, mut line) = (HashMap::new(), self.ask(request)?);
        for _ in 0..STATS_MAX {
            let Some(stat) = line.strip_prefix(b"STAT ") else { break };
            if let Some((name, value)) = String::from_utf8_lossy(stat).split_once(' ') {
                numbers.extend(value.parse().ok().map(|number| (name.to_owned(), number)));
            }
            line = self.line()?;
        }
        if line == b"END" { Ok(numbers) } else { Err(self.unexpected(&line)) }
    }

    pub fn unexpected(&self, reply: &[u8]) -> Error {
        anyhow!(
            "{} answered {}; it must be memcached or windrow, not a proxy, and allow the request",
            self.address,
            excerpt(reply)
        )
    }

    fn flush(&mut self) -> Result<()> {
        if !self.unsent.is_empty() {
            let stream = self.stream.get_mut();
            let sent = stream.write_all(&self.unsent).and_then(|()| stream.flush());
            self.unsent.clear();
            sent.map_err(|cause| self.lost(cause))?;
        }
        Ok(())
    }

    fn lost(&self, cause: io::Error) -> Error {
        let address = &self.address;
        match cause.kind() {
            ErrorKind::UnexpectedEof => anyhow!("{address} closed the connection"),
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                anyhow!("{address} did not answer for {} s", TIMEOUT.as_secs())
            }
            _ => anyhow!("the connection to {address} failed: {cause}"),
        }
    }
}

fn connect(
    address: &Address,
    tls_config: impl FnOnce() -> Result<Arc<ClientConfig>>,
) -> Result<Box<dyn Stream>> {
    const ABSENT: &str = "cannot connect (check the address, and that the server is running)";
    let (host, port, tls) = match address {
        Address::Tcp { host, port, tls } => (host, *port, *tls),
        Address::Unix(path) => {
            let stream = UnixStream::connect(path).context(ABSENT)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.set_write_timeout(Some(TIMEOUT))?;
            return Ok(Box::new(stream));
        }
    };
    let mut stream = connect_tcp(host, port).context(ABSENT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_nodelay(true)?;
    if !tls {
        return Ok(Box::new(stream));
    }
    let mut session = ClientConnection::new(tls_config()?, host.clone().try_into()?)?;
    if let Err(cause) = session.complete_io(&mut stream) {
        let cause = failure::describe(&cause);
        bail!("the TLS handshake failed: {cause}; check --ca-cert, and that the port has TLS");
    }
    Ok(Box::new(StreamOwned::new(session, stream)))
}

fn connect_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for address in (host, port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    outcome
}

//! A plain, blocking client.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// A request of the binary protocol. `body` is its extras, its key and its value.
pub fn packet(opcode: u8, opaque: u32, cas: u64, body: [&[u8]; 3]) -> Vec<u8> {
    let (key_bytes, whole) = ((body[1].len() as u16).to_be_bytes(), body.concat());
    let start = [0x80, opcode, key_bytes[0], key_bytes[1], body[0].len() as u8, 0, 0, 0];
    [
        &start[..],
        &(whole.len() as u32).to_be_bytes(),
        &opaque.to_be_bytes(),
        &cas.to_be_bytes(),
        &whole,
    ]
    .concat()
}

pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Without its line end.
    pub fn line(&mut self) -> String {
        self.line_unless_closed().expect("the connection was closed")
    }

    pub fn line_unless_closed(&mut self) -> Option<String> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).unwrap();
        Some(String::from_utf8_lossy(line.strip_suffix(b"\r\n")?).into_owned())
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// A whole reply of the binary protocol.
    pub fn packet(&mut self) -> Vec<u8> {
        let header = self.bytes(24);
        let body = self.bytes(u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize);
        [header, body].concat()
    }

    /// All that comes until the server closes the connection.
    pub fn rest(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        match self.0.read_to_end(&mut rest) {
            Err(cause) if cause.kind() != std::io::ErrorKind::ConnectionReset => panic!("{cause}"),
            _ => rest,
        }
    }

    /// Sends one line, and returns the first line of the reply.
    pub fn ask(&mut self, line: &str) -> String {
        self.send(format!("{line}\r\n"));
        self.line()
    }

    /// Sends requests, and returns all that is said in reply. `|` stands for a line end.
    pub fn converse(&mut self, requests: &str) -> String {
        self.send(format!("{requests}version|").replace('|', "\r\n"));
        self.replies()
    }

    /// What comes before the reply to `version`.
    pub fn replies(&mut self) -> String {
        let lines = std::iter::repeat_with(|| self.line());
        lines.take_while(|line| !line.starts_with("VERSION ")).map(|line| line + "|").collect()
    }

    /// `start` is a storage command's line without its length.
    pub fn store(&mut self, start: &str, value: &[u8]) -> String {
        self.send([format!("{start} {}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat());
        self.line()
    }

    pub fn set(&mut self, key: &str, value: &[u8]) {
        assert_eq!(self.store(&format!("set {key} 0 0"), value), "STORED");
    }

    pub fn get(&mut self, key: &str) -> Option<Vec<u8>> {
        self.send(format!("get {key}\r\n"));
        let (found, value) = self.value()?;
        assert_eq!((found[1].as_str(), self.value()), (key, None));
        Some(value)
    }

    /// The value and its CAS.
    pub fn gets(&mut self, key: &str) -> Option<(Vec<u8>, u64)> {
        self.send(format!("gets {key}\r\n"));
        let (words, value) = self.value()?;
        assert_eq!(self.value(), None);
        Some((value, words[4].parse().unwrap()))
    }

    /// The words of the next value's header, and the value. None at the end of a list.
    pub fn value(&mut self) -> Option<(Vec<String>, Vec<u8>)> {
        let header = Some(self.line()).filter(|line| line != "END")?;
        let words: Vec<_> = header.split(' ').map(str::to_owned).collect();
        assert_eq!(words[0], "VALUE", "{header}");
        let value = self.bytes(words[3].parse().unwrap());
        assert_eq!(self.line(), "");
        Some((words, value))
    }

    pub fn stats(&mut self) -> HashMap<String, String> {
        let replies = self.converse("stats|");
        let lines = replies.strip_suffix("|END|").unwrap().split('|');
        let pair = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            ["STAT", name, value] => (name.to_owned(), value.to_owned()),
            _ => panic!("{line:?} is no statistic"),
        };
        lines.map(pair).collect()
    }

    pub fn stat(&mut self, name: &str) -> u64 {
        self.stats()[name].parse().unwrap()
    }

    /// Returns once a crash can no longer lose what has been acknowledged, or make it a miss. This
    /// does not work for a tenant.
    pub fn make_durable(&mut self) {
        // No command only waits for a commit. This one does nothing else for weeks, and a key that
        // keeps changing takes two commits to settle.
        (0..2).for_each(|_| assert_eq!(self.ask("flush_all 2000000"), "OK"));
    }

    /// Like [`Self::make_durable`], and also moves the items from RAM and the journal to the logs,
    /// so that gets must read the device.
    pub fn settle(&mut self) {
        // A commit closes a batch that has this much that is new. The keys reach every partition.
        let filler = "~".repeat(33_000);
        let segments = self.stat("extstore_pages_free") + self.stat("extstore_pages_used");
        for key in 0..16 * (segments + 1).min(1024) / 64 {
            self.send(format!("set ~{key} 0 0 33000 noreply\r\n{filler}\r\n"));
            self.send(format!("delete ~{key} noreply\r\n"));
        }
        self.make_durable();
    }
}

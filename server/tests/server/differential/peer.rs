//! One server's side of the comparison. Its replies are stripped of what cannot agree: a CAS is
//! only zero or not, and a time left is kept apart.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;

use fastrand::Rng;

use super::{KEYS, show};
use crate::support::{Client, packet};

/// What an item's size counts besides its key, its value, and its flags unless they are zero.
const OVERHEAD_BYTES: usize = 59;

pub(super) struct Item {
    /// One that is too old, if the key is absent.
    pub cas: u64,
    pub value_bytes_max: usize,
}

pub(super) struct Reply {
    bytes: Vec<u8>,
    seconds_left: Option<u64>,
}

impl Reply {
    pub fn agrees_with(&self, other: &Self, slack_seconds: u64) -> bool {
        self.bytes == other.bytes
            && match (self.seconds_left, other.seconds_left) {
                (Some(one), Some(other)) => one.abs_diff(other) <= slack_seconds,
                (one, other) => one == other,
            }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} with {:?} seconds left", show(&self.bytes).trim_end(), self.seconds_left)
    }
}

pub(super) struct Peer {
    text: Client,
    binary: Client,
    /// What `me` last said of each key. Unlike `mg`, it takes no lease.
    descriptions: [String; KEYS.len()],
}

impl Peer {
    pub fn connect(address: SocketAddr) -> Self {
        let (mut text, binary) = (Client::connect(address), Client::connect(address));
        // This uses up the CAS of 1, so that 1 is always an old one.
        text.set("first", b"");
        Self { text, binary, descriptions: Default::default() }
    }

    /// Each key's item when it was last inspected.
    pub fn items(&self) -> [Item; KEYS.len()] {
        std::array::from_fn(|key| {
            let line = &self.descriptions[key];
            Item {
                cas: field(line, "cas=").map_or(1, |cas| cas.parse().unwrap()),
                value_bytes_max: field(line, "size=").map_or(0, |size| {
                    size.parse::<usize>().unwrap() - OVERHEAD_BYTES - KEYS[key].len()
                }),
            }
        })
    }

    /// Each item's size and its time left. No reply may have shown them.
    pub fn inspect(&mut self) -> [Reply; KEYS.len()] {
        self.text.send(KEYS.map(|key| format!("me {key}\r\n")).concat());
        self.descriptions = KEYS.map(|_| self.text.line());
        self.descriptions.each_ref().map(|line| Reply {
            bytes: field(line, "size=").unwrap_or("absent").into(),
            // Older releases put a minus sign before the time.
            seconds_left: field(line, "exp=")
                .filter(|&seconds| seconds != "-1")
                .map(|seconds| seconds.trim_start_matches('-').parse().unwrap()),
        })
    }

    /// Sends the requests in random pieces, and returns each reply.
    pub fn exchange(&mut self, requests: &[u8], is_binary: bool, random: &mut Rng) -> Vec<Reply> {
        let (client, last) = match is_binary {
            true => (&mut self.binary, packet(0x0a, 0, 0, [b""; 3].map(|part| &part[..]))),
            false => (&mut self.text, b"mn\r\n".into()),
        };
        let bytes = [requests, &last].concat();
        let mut cuts: Vec<_> = (0..random.usize(..4))
            .map(|_| random.usize(..bytes.len()))
            .chain([0, bytes.len()])
            .collect();
        cuts.sort_unstable();
        let mut stream = client.stream().try_clone().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for piece in cuts.windows(2) {
                    stream.write_all(&bytes[piece[0]..piece[1]]).unwrap();
                    std::thread::sleep(std::time::Duration::from_micros(20));
                }
            });
            std::iter::from_fn(|| if is_binary { binary_reply(client) } else { text_reply(client) })
                .collect()
        })
    }
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(name))
}

fn binary_reply(client: &mut Client) -> Option<Reply> {
    let mut reply = client.packet();
    let has_cas = reply[16..24] != [0; 8];
    reply[16..24].fill(has_cas.into());
    (reply[12..16] != [0; 4]).then_some(Reply { bytes: reply, seconds_left: None })
}

fn text_reply(client: &mut Client) -> Option<Reply> {
    let line = Some(client.line()).filter(|line| line != "MN")?;
    let mut words: Vec<_> = line.split(' ').map(str::to_owned).collect();
    let (code, mut value_bytes, mut seconds_left) = (words[0].clone(), None, None);
    if code == "VALUE" {
        value_bytes = words[3].parse::<usize>().ok();
        words.iter_mut().skip(4).for_each(|cas| *cas = (cas != "0").to_string());
    } else if code.len() == 2 {
        value_bytes = words.get(1).filter(|_| code == "VA").and_then(|bytes| bytes.parse().ok());
        for word in &mut words {
            match word
                .split_at_checked(1)
                .and_then(|(letter, number)| Some((letter, number.parse::<u64>().ok()?)))
            {
                Some(("c", cas)) => *word = format!("c{}", cas != 0),
                Some(("t", seconds)) => {
                    // In memcached, the time left of an item that has just expired wraps.
                    seconds_left = Some(if seconds < 1 << 31 { seconds } else { 0 });
                    word.truncate(1);
                }
                _ => {}
            }
        }
    }
    let value = value_bytes.map(|bytes| client.bytes(bytes + 2)).unwrap_or_default();
    Some(Reply { bytes: [words.join(" ").as_bytes(), b"|", &value].concat(), seconds_left })
}

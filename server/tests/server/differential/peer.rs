//! One server's side of the comparison. Its replies are stripped of what cannot agree: a CAS is
//! only zero or not, and a time left is rounded.

use std::io::Write;
use std::net::SocketAddr;

use fastrand::Rng;

use super::KEYS;
use crate::support::{Client, packet};

pub(super) struct Peer {
    text: Client,
    binary: Client,
}

impl Peer {
    pub fn connect(address: SocketAddr) -> Self {
        let mut peer = Self { text: Client::connect(address), binary: Client::connect(address) };
        // This uses up the CAS of 1, so that 1 is always an old one.
        peer.text.set("first", b"");
        peer
    }

    /// Each key's CAS, or one that is too old.
    pub fn cas_values(&mut self) -> Vec<u64> {
        let cas =
            |line: String| line.split(' ').find_map(|word| word.strip_prefix("cas=")?.parse().ok());
        self.describe().map(|line| cas(line).unwrap_or(1)).into()
    }

    /// Whether each key is there, and whether it expires. No reply may have shown that.
    pub fn lifetimes(&mut self) -> [Vec<u8>; KEYS.len()] {
        self.describe().map(|line| match line.split(' ').find(|word| word.starts_with("exp=")) {
            None => "absent".into(),
            Some("exp=-1") => "lasting".into(),
            Some(_) => "expiring".into(),
        })
    }

    /// Unlike `mg`, this takes no lease.
    fn describe(&mut self) -> [String; KEYS.len()] {
        self.text.send(KEYS.map(|key| format!("me {key}\r\n")).concat());
        KEYS.map(|_| self.text.line())
    }

    /// Sends the requests in random pieces, and returns each reply.
    pub fn exchange(&mut self, requests: &[u8], is_binary: bool, random: &mut Rng) -> Vec<Vec<u8>> {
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

fn binary_reply(client: &mut Client) -> Option<Vec<u8>> {
    let mut reply = client.packet();
    let has_cas = reply[16..24] != [0; 8];
    reply[16..24].fill(has_cas.into());
    (reply[12..16] != [0; 4]).then_some(reply)
}

fn text_reply(client: &mut Client) -> Option<Vec<u8>> {
    let line = Some(client.line()).filter(|line| line != "MN")?;
    let mut words: Vec<_> = line.split(' ').map(str::to_owned).collect();
    let (code, mut value_bytes) = (words[0].clone(), None);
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
                Some(("t", seconds)) => *word = format!("t{}", (seconds + 500) / 1000),
                _ => {}
            }
        }
    }
    let value = value_bytes.map(|bytes| client.bytes(bytes + 2)).unwrap_or_default();
    Some([words.join(" ").as_bytes(), b"|", &value].concat())
}

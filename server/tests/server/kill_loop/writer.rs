//! A client that knows what a crash may leave of its keys.
//!
//! Each key has one writer, so its changes have one order, and the states that a crash may leave
//! are a suffix of it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;

use fastrand::Rng;

use crate::support::{Client, noise};

const KEYS: usize = 200;
/// Most changes go to these, so the others grow old and reclaim must copy them.
const BUSY_KEYS: usize = 30;
/// Every tenth key is a counter.
const COUNTER_STEP: usize = 10;
const VALUE_BYTES_MAX: usize = 200_000;
/// Far more than a writer sends before any kill. It ends the load if the kill never comes.
const PIPELINES_MAX: usize = 100_000;

/// What an acknowledgement means after a crash.
#[derive(Clone, Copy, PartialEq)]
pub enum Promise {
    Value,
    /// A key that has changed since the last commit may be a miss.
    ValueOrMiss,
    /// Such a key may go back to an older value, but not past an invalidation.
    Invalidations,
}

/// What a key holds, if it is not absent.
#[derive(Clone, Copy, Debug)]
enum Value {
    /// A longer one with the same seed starts with the same bytes.
    Noise {
        seed: u64,
        len: usize,
    },
    Counter(u64),
}

impl Value {
    fn random(random: &mut Rng) -> Self {
        let len = match random.u8(0..100) {
            0..70 => random.usize(8..1000),
            70..90 => random.usize(1000..20_000),
            // Either side of the size from which a value is stored in chunks.
            90..93 => random.usize(65_530..65_542),
            _ => random.usize(65_542..VALUE_BYTES_MAX),
        };
        Self::Noise { seed: random.u64(..), len }
    }

    fn bytes(self) -> Vec<u8> {
        match self {
            Self::Noise { seed, len } => noise(seed, len),
            Self::Counter(number) => number.to_string().into_bytes(),
        }
    }

    fn is(self, bytes: &[u8]) -> bool {
        !matches!(self, Self::Noise { len, .. } if len != bytes.len()) && self.bytes() == bytes
    }
}

struct Key {
    name: String,
    /// What it held at the last start, then what each change that was sent would leave.
    states: Vec<Option<Value>>,
    /// The oldest of those that a crash may leave.
    floor: usize,
    /// The last of those that is known to be committed.
    committed: usize,
}

/// A change that awaits its reply.
struct Pending {
    key: usize,
    state: usize,
    reply: String,
}

pub struct Writer {
    keys: Vec<Key>,
    promise: Promise,
}

impl Writer {
    pub fn new(number: u64, promise: Promise) -> Self {
        let name = |key| format!("{number}:{key}");
        let key = |key| Key { name: name(key), states: vec![None], floor: 0, committed: 0 };
        Self { keys: (0..KEYS).map(key).collect(), promise }
    }

    /// Adds a random change to `requests`.
    fn change(&mut self, random: &mut Rng, requests: &mut Vec<u8>) -> Pending {
        let among = if random.u8(0..10) == 0 { KEYS } else { BUSY_KEYS };
        let key = random.usize(0..among);
        let Key { name, states, .. } = &mut self.keys[key];
        let old = *states.last().expect("it had a state at the start");
        let if_found = |reply: &str| old.map_or("NOT_FOUND", |_| reply).to_owned();
        let store = |verb: &str, bytes: &[u8]| {
            [format!("{verb} {name} 0 0 {}\r\n", bytes.len()).as_bytes(), bytes].concat()
        };
        let (request, reply, new) = match (random.u8(0..24), old) {
            (0, _) => (format!("delete {name}").into(), if_found("DELETED"), None),
            (1, _) => (format!("touch {name} -1").into(), if_found("TOUCHED"), None),
            (2, Some(_)) => (
                format!("touch {name} {}", random.u32(10_000..99_999)).into(),
                if_found("TOUCHED"),
                old,
            ),
            (3..20, Some(Value::Counter(number))) => {
                let next = number + 1;
                (format!("incr {name} 1").into(), next.to_string(), Some(Value::Counter(next)))
            }
            (3..6, Some(Value::Noise { seed, len })) if len < VALUE_BYTES_MAX => {
                let longer = Value::Noise { seed, len: len + random.usize(1..3000) };
                (store("append", &longer.bytes()[len..]), "STORED".to_owned(), Some(longer))
            }
            _ => {
                let value = match key % COUNTER_STEP {
                    0 => Value::Counter(random.u64(..1 << 60)),
                    _ => Value::random(random),
                };
                (store("set", &value.bytes()), "STORED".to_owned(), Some(value))
            }
        };
        requests.extend(request);
        requests.extend(b"\r\n");
        states.push(new);
        Pending { key, state: states.len() - 1, reply }
    }

    /// Sends pipelines of changes until the connection breaks, and announces each reply. What is
    /// acknowledged while `is_before_commit` holds is committed before the kill.
    pub fn write(
        &mut self,
        mut stream: &TcpStream,
        mut random: Rng,
        is_before_commit: &AtomicBool,
        replied: &Sender<()>,
    ) {
        let mut replies = BufReader::new(stream);
        for _ in 0..PIPELINES_MAX {
            let (depth, mut requests) = (random.usize(1..=12), Vec::new());
            let pipeline: Vec<_> =
                (0..depth).map(|_| self.change(&mut random, &mut requests)).collect();
            // Even if this fails, replies to the first requests may have come, and they bind.
            let _ = stream.write_all(&requests);
            for Pending { key, state, reply } in pipeline {
                let mut line = String::new();
                let _ = replies.read_line(&mut line);
                let Some(line) = line.strip_suffix("\r\n") else { return };
                let key = &mut self.keys[key];
                assert_eq!(line, reply, "for key {}", key.name);
                if is_before_commit.load(Ordering::SeqCst) {
                    (key.floor, key.committed) = (state, state);
                } else if self.promise != Promise::Invalidations || key.states[state].is_none() {
                    key.floor = state;
                }
                let _ = replied.send(());
            }
        }
    }

    /// Checks every key, and counts those that are there. What recovery gave must never be taken
    /// back, so it becomes the oldest state allowed.
    pub fn verify(&mut self, client: &mut Client, context: &str) -> u64 {
        let mut present = 0;
        for Key { name, states, floor, committed } in &mut self.keys {
            if self.promise == Promise::ValueOrMiss && *committed + 1 < states.len() {
                states.push(None);
            }
            let found = client.get(name);
            let position = states.iter().rposition(|state| match (state, &found) {
                (Some(value), Some(bytes)) => value.is(bytes),
                _ => state.is_none() && found.is_none(),
            });
            let Some(position) = position.filter(|position| position >= floor) else {
                let len = found.as_ref().map(Vec::len);
                panic!(
                    "{context}: key {name} has length {len:?}, which is state {position:?}; \
                     those from {floor} on are allowed: {states:?}"
                );
            };
            (*states, *floor, *committed) = (vec![states[position]], 0, 0);
            present += u64::from(found.is_some());
        }
        present
    }
}

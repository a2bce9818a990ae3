//! SIGKILL, again and again, under load on a log that wraps.
//!
//! Each key has one writer, so its changes have one order, and the states that a crash may leave
//! are a suffix of it. Under half of the device is live, so a miss needs a delete to excuse it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::{Sender, channel};

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::{Client, PATHS, Server, Setup, noise};

const DEVICE_BYTES: u64 = 32 << 20;
const KILLS: usize = 20;
const WRITERS: u64 = 4;
const KEYS_PER_WRITER: usize = 200;
/// Most changes go to these, so the others grow old and reclaim must copy them.
const BUSY_KEYS_PER_WRITER: usize = 30;
/// Far more than a writer sends before any kill. It ends the load if the kill never comes.
const PIPELINES_MAX: usize = 100_000;

/// What a key holds, if it is not absent.
#[derive(Clone, Copy, Debug)]
struct Value {
    seed: u64,
    len: usize,
}

impl Value {
    fn random(random: &mut Rng) -> Self {
        let len = match random.u8(0..100) {
            0..70 => random.usize(8..1000),
            70..90 => random.usize(1000..20_000),
            // Either side of the size from which a value is stored in chunks.
            90..93 => random.usize(65_530..65_542),
            _ => random.usize(65_542..200_000),
        };
        Self { seed: random.u64(..), len }
    }

    fn bytes(self) -> Vec<u8> {
        noise(self.seed, self.len)
    }
}

struct Key {
    name: String,
    /// What it held at the last start, then what each change that was sent would leave.
    states: Vec<Option<Value>>,
    /// The oldest of those that a crash may leave.
    floor: usize,
}

/// A change that awaits its reply.
struct Pending {
    key: usize,
    state: usize,
    reply: &'static str,
    durable: bool,
}

struct Writer {
    keys: Vec<Key>,
    sets_are_durable: bool,
}

impl Writer {
    fn new(number: u64, sets_are_durable: bool) -> Self {
        let key = |key| Key { name: format!("{number}:{key}"), states: vec![None], floor: 0 };
        Self { keys: (0..KEYS_PER_WRITER).map(key).collect(), sets_are_durable }
    }

    /// Adds a random change to `requests`.
    fn change(&mut self, random: &mut Rng, requests: &mut Vec<u8>) -> Pending {
        let among = if random.u8(0..10) == 0 { KEYS_PER_WRITER } else { BUSY_KEYS_PER_WRITER };
        let key = random.usize(0..among);
        let Key { name, states, .. } = &mut self.keys[key];
        let value = (random.u8(0..12) > 0).then(|| Value::random(random));
        let reply = if let Some(value) = value {
            requests.extend(format!("set {name} 0 0 {}\r\n", value.len).bytes());
            requests.extend(value.bytes());
            "STORED"
        } else {
            requests.extend(format!("delete {name}").bytes());
            if matches!(states.last(), Some(Some(_))) { "DELETED" } else { "NOT_FOUND" }
        };
        requests.extend(b"\r\n");
        states.push(value);
        let durable = self.sets_are_durable || value.is_none();
        Pending { key, state: states.len() - 1, reply, durable }
    }

    /// Sends pipelines of changes until the connection breaks, and announces each reply.
    fn write(&mut self, mut stream: &TcpStream, mut random: Rng, replied: &Sender<()>) {
        let mut replies = BufReader::new(stream);
        for _ in 0..PIPELINES_MAX {
            let (depth, mut requests) = (random.usize(1..=12), Vec::new());
            let pipeline: Vec<_> =
                (0..depth).map(|_| self.change(&mut random, &mut requests)).collect();
            // Even if this fails, replies to the first requests may have come, and they bind.
            let _ = stream.write_all(&requests);
            for pending in pipeline {
                let mut line = String::new();
                let _ = replies.read_line(&mut line);
                let Some(reply) = line.strip_suffix("\r\n") else { return };
                let key = &mut self.keys[pending.key];
                assert_eq!(reply, pending.reply, "for key {}", key.name);
                if pending.durable {
                    key.floor = pending.state;
                }
                let _ = replied.send(());
            }
        }
    }

    /// Checks every key, and counts those that are there. What recovery gave must never be taken
    /// back, so it becomes the oldest state allowed.
    fn verify(&mut self, client: &mut Client, context: &str) -> u64 {
        let mut present = 0;
        for Key { name, states, floor } in &mut self.keys {
            let found = client.get(name);
            let len = found.as_ref().map(Vec::len);
            let position = states.iter().rposition(|state| {
                state.map(|value| value.len) == len && state.map(Value::bytes) == found
            });
            let Some(position) = position.filter(|position| position >= floor) else {
                panic!(
                    "{context}: key {name} has length {len:?}, which is state {position:?}; \
                     those from {floor} on are allowed: {states:?}"
                );
            };
            (*states, *floor) = (vec![states[position]], 0);
            present += u64::from(found.is_some());
        }
        present
    }
}

/// Kills the server in mid-load. Returns the segments it had reclaimed, and the records it had copied.
fn load_and_kill(server: Server, writers: &mut [Writer], random: &mut Rng) -> [u64; 2] {
    std::thread::scope(|scope| {
        let (replied, replies) = channel();
        for writer in writers {
            let (client, random, replied) = (server.client(), random.fork(), replied.clone());
            scope.spawn(move || writer.write(client.stream(), random, &replied));
        }
        drop(replied);
        let await_replies = |count| {
            assert_eq!(replies.iter().take(count).count(), count, "the load ended early");
        };
        await_replies(random.usize(200..4000));
        let stats = server.client().stats();
        let stat = |name: &str| stats[name].parse::<u64>().unwrap();
        assert!(stat("bytes") < DEVICE_BYTES / 2, "so much is live that misses would be allowed");
        assert_eq!(["evictions", "badcrc_from_extstore"].map(stat), [0, 0]);
        await_replies(random.usize(0..50));
        let status = server.stop_with(Signal::KILL);
        assert_eq!(status.signal(), Some(Signal::KILL.as_raw()), "the server ended by itself");
        ["extstore_page_reclaims", "extstore_compact_rescues"].map(stat)
    })
}

fn survives_kills(durability: &str, seed: u64) {
    let (setup, mut random) = (Setup::new(), Rng::with_seed(seed));
    let start = |number: usize| {
        let (cores, paths) = (1 + number % 2, PATHS[number / 2 % 2]);
        let store = format!("--device store:{DEVICE_BYTES} --durability {durability}");
        setup.start(&format!("{store} -t {cores} {paths}"))
    };
    let mut writers: Vec<_> =
        (0..WRITERS).map(|number| Writer::new(number, durability == "always")).collect();
    let (mut reclaims, mut copies) = (0, 0);
    let mut server = start(0);
    for kill in 1..=KILLS {
        let [reclaimed, copied] = load_and_kill(server, &mut writers, &mut random);
        (reclaims, copies) = (reclaims + reclaimed, copies + copied);
        if random.u8(0..4) == 0 {
            // The server listens before it recovers, so this kill tends to land in recovery.
            start(random.usize(0..4)).kill();
        }
        server = start(kill);
        let (mut client, context) = (server.client(), format!("seed {seed}, kill {kill}"));
        let present: u64 =
            writers.iter_mut().map(|writer| writer.verify(&mut client, &context)).sum();
        assert_eq!(client.stat("curr_items"), present, "{context}");
    }
    let segments = DEVICE_BYTES / (256 << 10);
    assert!(reclaims > 5 * segments, "only {reclaims} segments were reclaimed");
    assert!(copies > 1000, "only {copies} records were copied");
}

#[test]
fn always_keeps_every_acknowledged_change() {
    survives_kills("always", 1);
}

#[test]
fn periodic_keeps_every_acknowledged_delete_and_gives_no_wrong_bytes() {
    survives_kills("periodic", 2);
}

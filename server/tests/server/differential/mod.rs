//! Random commands in all three protocols, valid and broken, must get the same replies from windrow
//! and from memcached. `WINDROW_DIFF_COMMANDS` sets how many, and `WINDROW_DIFF_SEED` which.
//!
//! The commands leave out what `docs/compatibility.md` lists as intended differences. An older
//! memcached gets neither broken commands nor newer flags, which the transcripts cover instead.

mod binary;
mod mutation;
mod peer;
mod shapes;
mod text;

use std::time::{Duration, Instant};

use fastrand::Rng;
use peer::{Item, Peer};

use crate::support::{Memcached, Server};

/// The first two may get large values, and take no arithmetic.
const KEYS: [&str; 6] = ["big", "\x01\x7f", "a", "b", "c", "noreply"];
const LARGE_KEYS: usize = 2;
/// The length of 2⁶³ in decimal.
const LARGE_NUMBER_DIGITS: usize = 19;
/// How far apart two times left may be. Each server counts whole seconds, and memcached's Unix time
/// may be a second slow besides.
const CLOCK_SECONDS: u64 = 3;

/// Makes the same requests for each server, but for the CAS values in them.
struct Script<'a> {
    random: Rng,
    /// Each key's item when the round began.
    known: &'a [Item],
    /// The Unix time when the test began.
    started_at: u32,
    /// Whether memcached is the release that windrow follows.
    is_current: bool,
    out: Vec<u8>,
}

impl Script<'_> {
    /// The next command's key, and whether the command is arithmetic.
    fn target(&mut self, first: bool) -> (usize, bool) {
        let arithmetic = first && self.random.bool();
        let key = self.random.usize(if arithmetic { LARGE_KEYS } else { 0 }..KEYS.len());
        // Before 1.6.22, memcached looks for a minus sign in the memory past a number of 2⁶³ or
        // more, and so refuses such a number by chance.
        let is_reliable = self.is_current || self.known[key].value_bytes_max < LARGE_NUMBER_DIGITS;
        (key, arithmetic && is_reliable)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn value(&mut self, key: usize) -> Vec<u8> {
        match self.random.u16(..1000) {
            // These lie on both sides of the default `-I`.
            0 if key < LARGE_KEYS => vec![b'x'; self.random.usize(1_048_505..1_048_520)],
            1..30 if key < LARGE_KEYS => {
                (0..self.random.usize(60_000..140_000)).map(|n| b'A' + (n % 23) as u8).collect()
            }
            30..60 => b"\r\ndelete a\r\ndelete b".into(),
            60..90 => self.pick(&["-0", "-1", "5 x", "5x"]).into(),
            ..500 => self.pick(&["0", "7", "99", "100", " 5", "+3", "18446744073709551615"]).into(),
            _ => (0..self.random.usize(..12)).map(|_| self.random.uppercase() as u8).collect(),
        }
    }

    /// Mostly the key's own, else none, one that is too old, or one that is too new.
    fn cas(&mut self, key: usize) -> u64 {
        let known = self.known[key].cas;
        self.pick(&[known, known, known, 0, 1, 1 << 62])
    }

    /// None comes during the test, as the servers' seconds tick apart.
    fn exptime(&mut self) -> u32 {
        let later = self.started_at + 100_000;
        self.pick(&[0, 0, 0, 1000, 1010, 10_000, 20_000, 2_592_000, 2_592_001, later])
    }

    fn delta(&mut self) -> u64 {
        self.pick(&[0, 1, 9, 1000, u64::MAX])
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Cuts long lines short.
fn show(bytes: &[u8]) -> String {
    let lines = bytes.split_inclusive(|&byte| byte == b'\n');
    lines.map(|line| format!("{}\n", line[..line.len().min(300)].escape_ascii())).collect()
}

#[test]
fn replies_agree_with_memcached() {
    let mut random = Rng::with_seed(setting("WINDROW_DIFF_SEED", 1));
    // Under `always` a round finds its items on the device, and under `periodic` mostly in RAM.
    for (flags, source) in [
        ("--durability always --net uring --hot-cache 0 --compress", "device_reads"),
        ("--durability periodic --net epoll", "hot_cache_hits"),
    ] {
        let (Some(memcached), server) = (Memcached::start(), Server::fresh(flags)) else { return };
        let mut peers = [memcached.address(), server.address()].map(Peer::connect);
        let (is_current, started_at) =
            (memcached.is_current(), server.client().stat("time") as u32);
        let mut left = setting("WINDROW_DIFF_COMMANDS", 40_000) / 2;
        let mut longest_round = Duration::ZERO;
        while left > 0 {
            let (count, is_binary, seed) =
                (random.u64(1..30).min(left), random.u8(..3) == 0, random.u64(..));
            left -= count;
            let began = Instant::now();
            let [(_, theirs), (requests, ours)] = peers.each_mut().map(|peer| {
                let mut script = Script {
                    random: Rng::with_seed(seed),
                    known: &peer.items(),
                    started_at,
                    is_current,
                    out: Vec::new(),
                };
                // memcached pads a number that shrinks only if no reply holding it is still to be
                // sent, so arithmetic comes first in a round or not at all.
                for first in (0..count).map(|number| number == 0) {
                    if is_binary { script.binary(first) } else { script.text(first) }
                }
                let mut replies = peer.exchange(&script.out, is_binary, &mut random);
                replies.extend(peer.inspect());
                (script.out, replies)
            });
            // windrow gets each command later than memcached does, by a round at most.
            longest_round = longest_round.max(began.elapsed());
            let slack_seconds = CLOCK_SECONDS + longest_round.as_secs();
            let agree = |at: usize| {
                let both = theirs.get(at).zip(ours.get(at));
                both.is_some_and(|(theirs, ours)| theirs.agrees_with(ours, slack_seconds))
            };
            if let Some(at) = (0..theirs.len().max(ours.len())).find(|&at| !agree(at)) {
                let (theirs, ours, requests) = (theirs.get(at), ours.get(at), show(&requests));
                panic!("reply {at} is {ours:?}, and memcached's {theirs:?}, to:\n{requests}");
            }
        }
        assert!(server.client().stat(source) > 100);
    }
}

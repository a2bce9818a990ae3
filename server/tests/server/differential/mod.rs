//! Random commands in all three protocols, valid and broken, must get the same replies from windrow
//! and from Debian's memcached. `WINDROW_DIFF_COMMANDS` sets how many, and `WINDROW_DIFF_SEED` which.
//!
//! The commands leave out what `docs/compatibility.md` lists as intended differences.

mod binary;
mod peer;
mod text;

use fastrand::Rng;
use peer::Peer;

use crate::support::{Memcached, Server};

/// The first two may get large values, and take no arithmetic.
const KEYS: [&str; 6] = ["big", "\x01\x7f", "a", "b", "c", "noreply"];
const LARGE_KEYS: usize = 2;

/// Makes the same requests for each server, but for the CAS values in them.
struct Script<'a> {
    random: Rng,
    /// Each key's CAS when the round began.
    known: &'a [u64],
    out: Vec<u8>,
}

impl Script<'_> {
    fn key(&mut self, arithmetic: bool) -> usize {
        self.random.usize(if arithmetic { LARGE_KEYS } else { 0 }..KEYS.len())
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn value(&mut self, key: usize) -> Vec<u8> {
        match self.random.u16(..1000) {
            0 if key < LARGE_KEYS => vec![b'x'; 1_100_000],
            1..30 if key < LARGE_KEYS => {
                (0..self.random.usize(60_000..140_000)).map(|n| b'A' + (n % 23) as u8).collect()
            }
            // None is negative: memcached 1.6.18 looks for a sign in the memory past a large number.
            0..500 => {
                self.pick(&["0", "7", "99", "100", " 5", "+3", "18446744073709551615"]).into()
            }
            _ => (0..self.random.usize(..12)).map(|_| self.random.uppercase() as u8).collect(),
        }
    }

    /// Mostly the key's own, else none, one that is too old, or one that is too new.
    fn cas(&mut self, key: usize) -> u64 {
        let known = self.known[key];
        self.pick(&[known, known, known, 0, 1, 1 << 62])
    }

    fn delta(&mut self) -> u64 {
        self.pick(&[0, 1, 9, 1000, u64::MAX])
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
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
        let mut left = setting("WINDROW_DIFF_COMMANDS", 40_000) / 2;
        while left > 0 {
            let (count, is_binary, seed) =
                (random.u64(1..30).min(left), random.u8(..3) == 0, random.u64(..));
            left -= count;
            let [theirs, ours] = peers.each_mut().map(|peer| {
                let known = peer.cas_values();
                let mut script =
                    Script { random: Rng::with_seed(seed), known: &known, out: Vec::new() };
                // memcached pads a number that shrinks only if no reply holding it is still to be
                // sent, so arithmetic comes first in a round or not at all.
                for first in (0..count).map(|number| number == 0) {
                    if is_binary { script.binary(first) } else { script.text(first) }
                }
                let mut replies = peer.exchange(&script.out, is_binary, &mut random);
                replies.extend(peer.lifetimes());
                (script.out, replies)
            });
            let show = |bytes: &[u8]| bytes[..bytes.len().min(3000)].escape_ascii().to_string();
            if let Some(at) = (0..=theirs.1.len()).find(|&at| theirs.1.get(at) != ours.1.get(at)) {
                let [theirs, ours, requests] = [&theirs.1.get(at), &ours.1.get(at), &Some(&ours.0)]
                    .map(|one| one.map(|one| show(one)));
                panic!("reply {at} is {ours:?}, and memcached's {theirs:?}, to:\n{requests:?}");
            }
        }
        assert!(server.client().stat(source) > 100);
    }
}

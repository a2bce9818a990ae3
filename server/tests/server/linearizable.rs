//! Connections on two cores race on a few keys while reclaim moves records under them.

mod checker;

use std::time::Instant;

use fastrand::Rng;
use windrow_bench::{Dataset, Generator, Until, Workload};

use crate::support::{Client, PATHS, Setup};
use checker::{Action, Operation};

const CONNECTIONS: usize = 6;
const KEYS: usize = 7;
const OPERATIONS_MIN: usize = 2000;
const OPERATIONS_MAX: usize = 50_000;
/// These fill 40% of the device: enough to keep reclaim copying, and too little for it to evict.
const BALLAST_KEYS: u32 = 1600;
const BALLAST_VALUE_BYTES: usize = 4000;
const BALLAST_SETS: u64 = 50_000;

/// One connection, and what it has seen of each key.
struct Racer {
    client: Client,
    random: Rng,
    tokens: [Option<u64>; KEYS],
    histories: [Vec<Operation>; KEYS],
}

impl Racer {
    fn new(client: Client, seed: u64) -> Self {
        let random = Rng::with_seed(seed);
        Self { client, random, tokens: [None; KEYS], histories: Default::default() }
    }

    fn race(&mut self, epoch: Instant, goes_on: impl Fn() -> bool) {
        for _ in (0..OPERATIONS_MAX).take_while(|&done| done < OPERATIONS_MIN || goes_on()) {
            // Key 0 is where changes collide. Each further key changes a third as often, so at any
            // speed some rest long enough for reclaim to reach them while they are being read.
            let key = if self.random.bool() { 0 } else { self.random.usize(1..KEYS) };
            let changes = self.random.u32(0..4 * 3u32.pow(key as u32)) < 3;
            let call_ns = epoch.elapsed().as_nanos();
            let action = if changes { self.change(key) } else { self.read(key) };
            let return_ns = epoch.elapsed().as_nanos();
            self.histories[key].push(Operation { call_ns, return_ns, action });
        }
    }

    fn read(&mut self, key: usize) -> Action {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if self.random.u8(0..4) == 0 {
            return Action::Get(self.client.get(&format!("k{key}")).map(text));
        }
        let found = self.client.gets(&format!("k{key}"));
        self.tokens[key] = found.as_ref().map(|&(_, token)| token);
        Action::Gets(found.map(|(value, token)| (text(value), token)))
    }

    /// Values are digits, so that `incr` and `append` work on each other's results.
    fn change(&mut self, key: usize) -> Action {
        let (client, digit) = (&mut self.client, self.random.u64(1..10));
        let value = self.random.u32(1..).to_string();
        match (self.random.u8(0..16), self.tokens[key].take()) {
            (0..10, Some(token)) => {
                let reply =
                    client.ask(&format!("cas k{key} 0 0 {} {token}\r\n{value}", value.len()));
                Action::Cas { token, value, reply }
            }
            (0..6, _) => {
                Action::Incr { delta: digit, reply: client.ask(&format!("incr k{key} {digit}")) }
            }
            (6..12, _) => {
                let suffix = digit.to_string();
                let reply = client.store(&format!("append k{key} 0 0"), suffix.as_bytes());
                Action::Append { suffix, reply }
            }
            (12..15, _) => {
                client.set(&format!("k{key}"), value.as_bytes());
                Action::Set(value)
            }
            _ => Action::Delete { reply: client.ask(&format!("delete k{key}")) },
        }
    }
}

/// Without races that were both won and lost, a history would pass whatever the server did.
fn assert_contended(connections: &[Vec<Operation>]) {
    for outcome in ["STORED", "EXISTS"] {
        let has_outcome = |operation: &Operation| match &operation.action {
            Action::Cas { reply, .. } => reply == outcome,
            _ => false,
        };
        assert!(connections.iter().flatten().any(has_outcome), "no cas was answered {outcome}");
    }
}

#[test]
fn every_key_is_linearizable_through_two_cores_while_reclaim_copies() {
    for (seed, paths) in (0..).zip(PATHS) {
        let setup = Setup::new();
        let server = setup.start(&format!("--device store:16M -t 2 {paths}"));
        // A connection goes to the core that has the fewest, so these alternate.
        let mut racers: Vec<_> = (0..CONNECTIONS)
            .map(|number| Racer::new(server.client(), seed << 8 | number as u64))
            .collect();
        let mut control = server.client();
        if control.stat("threads") < 2 {
            return windrow_testkit::skip("there is only one CPU");
        }
        let dataset = Dataset::new(BALLAST_KEYS, 16, BALLAST_VALUE_BYTES).unwrap();
        let (mut ballast, address) = (Generator::new(dataset, seed), server.address());
        ballast.run(address, &Workload::fill(0..BALLAST_KEYS)).unwrap();

        let churn = Workload::uniform(0..BALLAST_KEYS / 4, 1.0, Until::Sets(BALLAST_SETS));
        let epoch = Instant::now();
        std::thread::scope(|scope| {
            let churn = scope.spawn(|| ballast.run(address, &churn.pipelined(2, 4)).unwrap());
            std::thread::scope(|scope| {
                for racer in &mut racers {
                    scope.spawn(|| racer.race(epoch, || !churn.is_finished()));
                }
            });
        });
        assert!(control.stat("extstore_page_reclaims") > 500, "the log hardly wrapped");
        assert!(control.stat("extstore_compact_rescues") > 10 * u64::from(BALLAST_KEYS));
        assert_eq!(control.stat("evictions"), 0);
        ballast
            .run(address, &Workload::read_back(0..BALLAST_KEYS))
            .unwrap()
            .check_all_hit()
            .unwrap();

        for key in 0..KEYS {
            let history: Vec<_> =
                racers.iter_mut().map(|racer| std::mem::take(&mut racer.histories[key])).collect();
            checker::check(&history).unwrap_or_else(|why| panic!("k{key}, with {paths}: {why}"));
            if key == 0 {
                assert_contended(&history);
            }
        }
    }
}

//! Connections on two cores race on keys in many partitions while reclaim moves records under them.

mod checker;

use std::time::Instant;

use fastrand::Rng;
use serde_json::Value;
use windrow_bench::{Dataset, Generator, Until, Workload};

use crate::support::{Client, PATHS, Setup};
use checker::{Action, Operation};

const CONNECTIONS: usize = 6;
const KEYS: usize = 40;
/// Key `k` changes a third as often for each step of `k % CHANGE_RATES`.
const CHANGE_RATES: usize = 10;
/// The smallest device that has four partitions.
const DEVICE: &str = "store:128M";
const PARTITIONS_MIN: u64 = 4;
const OPERATIONS_MIN: usize = 2000;
const OPERATIONS_MAX: usize = 50_000;
/// These fill 70% of the device: enough to keep reclaim copying, and too little for it to evict.
const BALLAST_KEYS: u32 = 5800;
const BALLAST_VALUE_BYTES: usize = 16_000;
const BALLAST_SETS: u64 = 14_000;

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
        Self { client, random, tokens: [None; KEYS], histories: [const { Vec::new() }; KEYS] }
    }

    fn race(&mut self, epoch: Instant, goes_on: impl Fn() -> bool) {
        for _ in (0..OPERATIONS_MAX).take_while(|&done| done < OPERATIONS_MIN || goes_on()) {
            // Key 0 is where changes collide. The others change at very different rates, so at any
            // speed some rest long enough for reclaim to reach them while they are being read.
            let key = if self.random.bool() { 0 } else { self.random.usize(1..KEYS) };
            let changes = self.random.u32(0..4 * 3u32.pow((key % CHANGE_RATES) as u32)) < 3;
            self.record(key, epoch, if changes { Self::change } else { Self::read });
        }
    }

    fn record(&mut self, key: usize, epoch: Instant, act: fn(&mut Self, usize) -> Action) {
        let call_ns = epoch.elapsed().as_nanos();
        let action = act(self, key);
        let return_ns = epoch.elapsed().as_nanos();
        self.histories[key].push(Operation { call_ns, return_ns, action });
    }

    fn set(&mut self, key: usize) -> Action {
        let value = self.random.u32(1..).to_string();
        self.client.set(&format!("k{key}"), value.as_bytes());
        Action::Set(value)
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
            (12..15, _) => self.set(key),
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
        let server = setup.start(&format!("--device {DEVICE} -t 2 {paths}"));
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

        let churn = Workload::uniform(0..BALLAST_KEYS, 1.0, Until::Sets(BALLAST_SETS));
        let epoch = Instant::now();
        // A key that seldom changes would otherwise have no record for reclaim to move.
        (0..KEYS).for_each(|key| racers[0].record(key, epoch, Racer::set));
        std::thread::scope(|scope| {
            let churn = scope.spawn(|| ballast.run(address, &churn.pipelined(2, 4)).unwrap());
            std::thread::scope(|scope| {
                for racer in &mut racers {
                    scope.spawn(|| racer.race(epoch, || !churn.is_finished()));
                }
            });
        });
        let (reclaimed, copied) =
            (control.stat("extstore_page_reclaims"), control.stat("extstore_compact_rescues"));
        assert_eq!(control.stat("evictions"), 0);
        ballast
            .run(address, &Workload::read_back(0..BALLAST_KEYS))
            .unwrap()
            .check_all_hit()
            .unwrap();
        server.stop();
        let report: Value =
            serde_json::from_str(&setup.run("inspect --json --device store")).unwrap();
        let figure = |name| report["drives"][0][name].as_u64().unwrap();
        assert!(figure("partitions") >= PARTITIONS_MIN, "{report}");
        assert!(reclaimed > 2 * figure("segments"), "only {reclaimed} segments were reclaimed");
        assert!(copied > u64::from(BALLAST_KEYS), "only {copied} records were copied");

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

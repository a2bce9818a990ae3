//! Clients that race through two proxies, while each copy in turn is killed and returns,
//! with its old items or with none.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::process::{Proxy, THREADS, bring_back, copies, copy};
use crate::support::{Client, eventually};

/// A number that clients raise by one.
#[derive(Default)]
struct Tally {
    /// What each acknowledged change made it.
    acknowledged: Mutex<HashSet<u64>>,
    /// The changes that got an error, and so may or may not have been made.
    in_doubt: AtomicU64,
}

impl Tally {
    fn highest(&self) -> u64 {
        self.acknowledged.lock().unwrap().iter().copied().max().unwrap_or(0)
    }

    fn count(&self) -> u64 {
        self.acknowledged.lock().unwrap().len() as u64
    }

    /// `floor` was the highest before the client began.
    fn record(&self, number: u64, floor: u64) {
        assert!(number > floor, "{number} came after {floor}");
        assert!(self.acknowledged.lock().unwrap().insert(number), "{number} was reached twice");
    }

    fn record_error(&self, reply: &str) {
        assert!(reply.starts_with("SERVER_ERROR "), "{reply}");
        self.in_doubt.fetch_add(1, SeqCst);
    }

    fn check_total(&self, total: u64) {
        let possible = self.count()..=self.count() + self.in_doubt.load(SeqCst);
        assert!(possible.contains(&total) && total >= self.highest(), "{total}, not {possible:?}");
    }
}

/// What the clients share.
#[derive(Default)]
struct Race {
    counter: Tally,
    swapped: Tally,
    held_locks: Mutex<HashSet<String>>,
    lock_attempts: AtomicU64,
    grants: AtomicU64,
}

impl Race {
    fn increment(&self, client: &mut Client, request: &str) {
        let floor = self.counter.highest();
        let mut reply = client.ask(request);
        if reply.starts_with("VA ") {
            reply = client.line();
        }
        match reply.parse() {
            Ok(number) => self.counter.record(number, floor),
            Err(_) => self.counter.record_error(&reply),
        }
    }

    fn compare_and_swap(&self, client: &mut Client) {
        let floor = self.swapped.highest();
        let replies = client.converse("gets swapped|");
        let ["VALUE", _, _, _, token, number, "END", ""] =
            replies.split([' ', '|']).collect::<Vec<_>>()[..]
        else {
            return assert!(replies.contains("changing too fast"), "{replies}");
        };
        let next = number.parse::<u64>().unwrap() + 1;
        assert!(next > floor, "{number} was read after {floor}");
        match &*client.ask(&format!("cas swapped 0 0 20 {token}\r\n{next:020}")) {
            "STORED" => self.swapped.record(next, floor),
            "EXISTS" => {}
            error => self.swapped.record_error(error),
        }
    }

    /// An error may leave a lock taken until it expires. No clock plays a part here, so the clients
    /// move on to another key instead.
    fn lock(&self, client: &mut Client) {
        let key = format!("lock:{}", self.lock_attempts.fetch_add(1, SeqCst) / 20);
        match &*client.store(&format!("add {key} 0 0"), b"held") {
            "STORED" => {}
            "NOT_STORED" => return,
            error => return assert!(error.starts_with("SERVER_ERROR "), "{error}"),
        }
        assert!(self.held_locks.lock().unwrap().insert(key.clone()), "{key} was granted twice");
        assert_eq!(client.store(&format!("add {key} 0 0"), b"again"), "NOT_STORED");
        self.held_locks.lock().unwrap().remove(&key);
        let reply = client.ask(&format!("delete {key}"));
        assert!(["DELETED", "NOT_FOUND"].contains(&&*reply), "{reply}");
        self.grants.fetch_add(1, SeqCst);
    }

    fn step(&self, client: &mut Client, random: &mut fastrand::Rng) {
        match random.u8(..6) {
            0 => self.increment(client, "incr counter 1"),
            1 => self.increment(client, "ma counter v"),
            2 | 3 => self.compare_and_swap(client),
            _ => self.lock(client),
        }
    }

    fn await_progress(&self) {
        let counts = || [self.counter.count(), self.swapped.count(), self.grants.load(SeqCst)];
        let goals = counts().map(|count| count + 15);
        eventually("every kind of change is made", || {
            counts().iter().zip(goals).all(|(&count, goal)| count >= goal)
        });
    }
}

/// Replaces and deletes a key, and reads it back, while `reader` makes the proxies repair it.
fn log_in_and_out(client: &mut Client, reader: &mut Client, round: u64) {
    let (key, value) = (format!("session:{round}"), round.to_string().into_bytes());
    client.set(&key, b"anonymous");
    client.set(&key, &value);
    assert_eq!(reader.get(&key), Some(value));
    reader.send(format!("get {key} {key} {key}\r\nversion\r\n"));
    assert_eq!(client.ask(&format!("delete {key}")), "DELETED");
    assert_eq!(client.get(&key), None);
    reader.replies();
    assert_eq!(reader.get(&key), None);
}

fn number_at(client: &mut Client, key: &str) -> Option<u64> {
    String::from_utf8(client.get(key)?).unwrap().parse().ok()
}

#[test]
fn no_lock_is_granted_twice_and_no_change_is_lost_or_repeated() {
    let Some(mut fleet) = copies() else { return };
    let proxies = [Proxy::start(&fleet), Proxy::start(&fleet)];
    let (race, mut own) = (Race::default(), proxies[0].client());
    own.set("counter", b"0");
    own.set("swapped", b"0");
    let rounds = AtomicU64::new(0);
    let await_progress = || {
        let goal = rounds.load(SeqCst) + 3;
        race.await_progress();
        eventually("sessions begin and end", || rounds.load(SeqCst) >= goal);
    };
    std::thread::scope(|scope| {
        // The load ends when this is dropped, which a failed check does too.
        let running = Arc::new(());
        for seed in 0..3 * THREADS {
            let (race, running) = (&race, Arc::downgrade(&running));
            let mut client = proxies[seed % 2].client();
            let mut random = fastrand::Rng::with_seed(seed as u64);
            scope.spawn(move || {
                while running.strong_count() > 0 {
                    race.step(&mut client, &mut random);
                }
            });
        }
        let (rounds, still_running) = (&rounds, Arc::downgrade(&running));
        let [mut client, mut reader] = proxies.each_ref().map(Proxy::client);
        scope.spawn(move || {
            while still_running.strong_count() > 0 {
                log_in_and_out(&mut client, &mut reader, rounds.load(SeqCst));
                rounds.fetch_add(1, SeqCst);
            }
        });

        for (number, flags) in [(1, ""), (2, "--start-empty"), (3, ""), (1, "--start-empty")] {
            await_progress();
            fleet.kill(number);
            await_progress();
            let floors = [("counter", race.counter.highest()), ("swapped", race.swapped.highest())];
            bring_back(&mut fleet, number, flags, &proxies.each_ref());
            let mut node = copy(&mut fleet, number);
            for (key, floor) in floors {
                eventually("the copy is repaired", || number_at(&mut node, key) >= Some(floor));
            }
        }
        await_progress();
    });
    race.counter.check_total(number_at(&mut own, "counter").unwrap());
    race.swapped.check_total(number_at(&mut own, "swapped").unwrap());
}

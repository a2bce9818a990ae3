//! The stream of requests that follows from a workload and a seed. Times are from the run's start.

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::Zipf;

use super::workload::{Mix, Order, Until, Workload};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verb {
    Get,
    Gets,
    Set,
    Add,
    Cas { token: u64 },
    Delete,
}

/// An endless sequence of keys.
pub(super) struct Keys {
    first: u32,
    count: u32,
    random: SmallRng,
    choice: Choice,
}

enum Choice {
    Uniform,
    Sequential {
        next: u32,
    },
    /// Ranks lie `stride` keys apart, so that hot keys were not stored side by side.
    Zipf {
        ranks: Zipf<f64>,
        stride: u64,
    },
    Trace {
        keys: Arc<[u32]>,
        next: usize,
    },
}

impl Keys {
    pub fn new(workload: &Workload, seed: u64) -> Self {
        let count = workload.keys.len() as u32;
        let choice = match workload.order {
            Order::Uniform => Choice::Uniform,
            Order::Sequential => Choice::Sequential { next: 0 },
            Order::Zipf(alpha) => Choice::Zipf {
                ranks: Zipf::new(count.into(), alpha).expect("a validated workload"),
                stride: stride(count.into()),
            },
            Order::Trace(ref keys) => Choice::Trace { keys: keys.clone(), next: 0 },
        };
        Self { first: workload.keys.start, count, random: SmallRng::seed_from_u64(seed), choice }
    }

    pub fn draw(&mut self) -> u32 {
        let offset = match &mut self.choice {
            Choice::Uniform => self.random.random_range(0..self.count),
            Choice::Sequential { next } => std::mem::replace(next, (*next + 1) % self.count),
            Choice::Zipf { ranks, stride } => {
                (self.random.sample(*ranks) as u64 * *stride % u64::from(self.count)) as u32
            }
            Choice::Trace { keys, next } => {
                keys[std::mem::replace(next, (*next + 1) % keys.len())] - self.first
            }
        };
        self.first + offset
    }
}

/// Near the golden section of `count`, and with no factor in common, so it visits every key.
fn stride(count: u64) -> u64 {
    let coprime = |&candidate: &u64| {
        let (mut a, mut b) = (candidate, count);
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a == 1
    };
    (count * 618 / 1000..count).find(coprime).unwrap_or(1)
}

/// The times and commands of one thread's requests, which its connections draw from in turn.
pub(super) struct Requests<'a> {
    workload: &'a Workload,
    /// Apart from the keys' generator, so that the keys can be replayed alone.
    random: SmallRng,
    interval_ns: Option<f64>,
    sent: u64,
    sets: u64,
}

impl<'a> Requests<'a> {
    pub fn new(workload: &'a Workload, seed: u64) -> Self {
        Self {
            workload,
            random: SmallRng::seed_from_u64(!seed),
            interval_ns: workload.rate.map(|rate| 1e9 / rate),
            sent: 0,
            sets: 0,
        }
    }

    /// When the next request is or was to be sent, or `None` if there are no more.
    pub fn due_ns(&self, now_ns: u64) -> Option<u64> {
        let due_ns = self.interval_ns.map_or(now_ns, |ns| (self.sent as f64 * ns) as u64);
        let (done, all) = self.position(due_ns.max(now_ns));
        (done < all).then_some(due_ns)
    }

    pub fn draw(&mut self) -> Verb {
        let Mix { set, add, delete, gets_then_cas } = self.workload.mix;
        self.sent += 1;
        match self.random.random::<f64>() {
            point if point >= set + add + delete + gets_then_cas => Verb::Get,
            point if point >= set + add + delete => Verb::Gets,
            point if point >= set + add => Verb::Delete,
            point if point >= set => Verb::Add,
            _ => {
                self.sets += 1;
                Verb::Set
            }
        }
    }

    /// How many requests of an open loop fell due and were never sent, now that it is over.
    pub fn unsent(&self) -> u64 {
        match (self.workload.rate, self.workload.until) {
            (Some(rate), Until::Elapsed(all)) => {
                ((all.as_secs_f64() * rate) as u64).saturating_sub(self.sent)
            }
            _ => 0,
        }
    }

    pub fn share_done(&self, now_ns: u64) -> f64 {
        let (done, all) = self.position(now_ns);
        done as f64 / all.max(1) as f64
    }

    fn position(&self, now_ns: u64) -> (u64, u64) {
        match self.workload.until {
            Until::Requests(all) => (self.sent, all),
            Until::Sets(all) => (self.sets, all),
            Until::Elapsed(all) => (now_ns, all.as_nanos().try_into().unwrap_or(u64::MAX)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn zipf_keys_follow_the_law_on_either_side_of_one() {
        const DRAWS: u32 = 200_000;
        for alpha in [0.0, 0.3, 0.9, 1.0, 1.3] {
            let workload = Workload { order: Order::Zipf(alpha), ..Workload::read_back(10..60) };
            let mut keys = Keys::new(&workload, 1);
            let mut counts = [0u32; 50];
            (0..DRAWS).for_each(|_| counts[keys.draw() as usize - 10] += 1);
            let weight = |rank: u64| (rank as f64).powf(-alpha);
            let total: f64 = (1..=50).map(weight).sum();
            for rank in 1..=50 {
                let expected = f64::from(DRAWS) * weight(rank) / total;
                let count = f64::from(counts[(rank * stride(50) % 50) as usize]);
                assert!((count - expected).abs() < 5.0 * expected.sqrt(), "{alpha}, rank {rank}");
            }
        }
    }

    #[test]
    fn a_late_request_of_an_open_loop_keeps_the_time_at_which_it_was_due() {
        let until = Until::Elapsed(Duration::from_millis(10));
        let workload = Workload { rate: Some(1000.0), ..Workload::uniform(0..9, 0.0, until) };
        let mut requests = Requests::new(&workload, 1);
        for due_ns in [0, 1_000_000, 2_000_000] {
            assert_eq!(requests.due_ns(9_000_000), Some(due_ns));
            requests.draw();
        }
        assert_eq!((requests.due_ns(10_000_000), requests.unsent()), (None, 7));
    }
}

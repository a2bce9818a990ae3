//! Writing requests and judging their replies, with no sockets and no clock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::dataset::Dataset;
use super::ledger::{Ledger, Verdict};
use super::reply::{Reply, quote};
use super::report::{Report, Timings};
use super::workload::Request;

/// A request that awaits its reply.
pub(super) struct Pending {
    pub sent: Instant,
    key: u32,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    Get { floor: u32 },
    Set,
}

/// What all the connections of a run share.
pub(super) struct Exchange<'a> {
    dataset: &'a Dataset,
    ledger: &'a mut Ledger,
    /// What follows the key on a set's first line.
    set_suffix: String,
    report: Report,
    hit_timings: Timings,
    set_timings: Timings,
}

impl<'a> Exchange<'a> {
    pub fn new(dataset: &'a Dataset, ledger: &'a mut Ledger) -> Self {
        Self {
            dataset,
            ledger,
            set_suffix: format!(" 0 0 {}\r\n", dataset.value_bytes()),
            report: Report::default(),
            hit_timings: Timings::new(),
            set_timings: Timings::new(),
        }
    }

    /// Adds a request to one connection's `output` and `pipeline`. Latency counts from `sent`.
    pub fn send(
        &mut self,
        request: Request,
        sent: Instant,
        pipeline: &mut VecDeque<Pending>,
        output: &mut Vec<u8>,
    ) {
        let (key, kind) = match request {
            Request::Get { key } => {
                output.extend_from_slice(b"get ");
                self.dataset.push_key(key, output);
                let follows_set = || pipeline.iter().any(|p| p.key == key && p.kind == Kind::Set);
                (key, Kind::Get { floor: self.ledger.floor(key, follows_set) })
            }
            Request::Set { key } => {
                output.extend_from_slice(b"set ");
                self.dataset.push_key(key, output);
                output.extend_from_slice(self.set_suffix.as_bytes());
                self.dataset.push_value(key, self.ledger.begin_set(key), output);
                (key, Kind::Set)
            }
        };
        output.extend_from_slice(b"\r\n");
        pipeline.push_back(Pending { sent, key, kind });
    }

    /// Counts a reply. One of the wrong kind is an error, as the connection is then out of step.
    pub fn receive(&mut self, pending: Pending, reply: Reply<'_>, now: Instant) -> Result<()> {
        let Pending { sent, key, kind } = pending;
        match (kind, reply) {
            (Kind::Set, Reply::Stored) => {
                self.ledger.acknowledge_set(key);
                self.report.sets += 1;
                self.set_timings.record(now - sent);
            }
            (Kind::Get { .. }, Reply::Miss) => self.report.misses += 1,
            (Kind::Get { floor }, Reply::Hit { key: name, flags, value }) => {
                let labelled = flags == 0 && self.dataset.is_key(key, name);
                let version = self.dataset.version_of(key, value).filter(|_| labelled);
                match version.map_or(Verdict::Wrong, |v| self.ledger.judge(key, floor, v)) {
                    Verdict::Right => {
                        self.report.hits += 1;
                        self.hit_timings.record(now - sent);
                        return Ok(());
                    }
                    Verdict::Older => self.report.older += 1,
                    Verdict::Wrong => self.report.wrong += 1,
                }
                self.report.first_fault.get_or_insert_with(|| match version {
                    Some(version) => format!("key {key} had version {version}, not {floor}"),
                    None => format!(
                        "key {key} came back as {} with flags {flags} and {} bytes: {}",
                        quote(name),
                        value.len(),
                        quote(&value[..value.len().min(16)])
                    ),
                });
            }
            (Kind::Set, _) => bail!("it answered a set of key {key} as if it were a get"),
            (Kind::Get { .. }, _) => bail!("it answered a get of key {key} with STORED"),
        }
        Ok(())
    }

    pub fn finish(self, elapsed: Duration) -> Report {
        let seconds = elapsed.as_secs_f64();
        Report {
            seconds,
            requests_per_second: (self.report.sets + self.report.gets()) as f64 / seconds,
            hit_latency: self.hit_timings.summary(),
            set_latency: self.set_timings.summary(),
            ..self.report
        }
    }
}

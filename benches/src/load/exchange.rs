//! Writing requests and judging their replies, with no sockets and no clock.

use std::collections::VecDeque;

use anyhow::{Result, bail};

use super::dataset::Dataset;
use super::ledger::{Ledger, Verdict};
use super::reply::{Full, Item, Reply, quote};
use super::report::Tally;
use super::requests::{Keys, Verb};
use super::workload::{Order, Protocol, Workload};

const KEYS_AHEAD: usize = 32;

/// One connection's requests: their bytes until they are written, and what they wait for.
#[derive(Default)]
pub(super) struct Pipeline {
    pub output: Vec<u8>,
    /// A get has an entry for each key, and then one for its end.
    awaited: VecDeque<Awaited>,
    pub in_flight: usize,
    /// Whether the get at the front has had a hit.
    hit: bool,
}

#[derive(Clone, Copy)]
enum Awaited {
    Value { key: u32, floor: u32, then_cas: bool },
    End { sent_ns: u64 },
    Change { key: u32, verb: Verb, sent_ns: u64 },
}

impl Pipeline {
    /// When the oldest unanswered request was sent.
    pub fn waiting_since_ns(&self) -> Option<u64> {
        self.awaited.iter().find_map(|awaited| match *awaited {
            Awaited::End { sent_ns } | Awaited::Change { sent_ns, .. } => Some(sent_ns),
            Awaited::Value { .. } => None,
        })
    }

    /// Whether a request in flight replaces `key`'s value, whatever that is.
    fn replaces(&self, key: u32) -> bool {
        self.awaited.iter().any(|awaited| {
            matches!(*awaited, Awaited::Change { key: changed, verb: Verb::Set | Verb::Delete, .. }
                if changed == key)
        })
    }
}

/// What all the connections of one thread share.
pub(super) struct Exchange<'a> {
    dataset: &'a Dataset,
    pub workload: &'a Workload,
    ledger: Ledger<'a>,
    keys: Keys,
    /// Keys that were drawn ahead, and how many of them have been used.
    drawn: [u32; KEYS_AHEAD],
    used: usize,
    /// What stands before the first key of a get.
    get_prefix: String,
    /// What stands before and after the key on a set's first lines.
    set_prefix: String,
    set_suffix: String,
    pub tally: Tally,
}

impl<'a> Exchange<'a> {
    pub fn new(
        dataset: &'a Dataset,
        workload: &'a Workload,
        ledger: Ledger<'a>,
        seed: u64,
    ) -> Self {
        let (key_bytes, value_bytes) = (dataset.key_bytes(), dataset.value_bytes());
        let (set_prefix, set_suffix) = match workload.protocol {
            Protocol::Memcached => {
                ("set ".to_owned(), format!(" 0 {} {value_bytes}", workload.ttl_seconds))
            }
            Protocol::Resp => {
                (format!("*3\r\n$3\r\nSET\r\n${key_bytes}\r\n"), format!("\r\n${value_bytes}"))
            }
        };
        let get_prefix = match workload.protocol {
            Protocol::Memcached => "get ".to_owned(),
            Protocol::Resp => format!("*2\r\n$3\r\nGET\r\n${key_bytes}\r\n"),
        };
        Self {
            get_prefix,
            dataset,
            workload,
            ledger,
            set_prefix,
            set_suffix,
            tally: Tally::new(),
            keys: Keys::new(workload, seed),
            drawn: [0; KEYS_AHEAD],
            used: KEYS_AHEAD,
        }
    }

    fn peek_key(&mut self) -> u32 {
        if self.used == KEYS_AHEAD {
            self.drawn.fill_with(|| self.keys.draw());
            self.ledger.prefetch(&self.drawn);
            self.used = 0;
        }
        self.drawn[self.used]
    }

    fn next_key(&mut self) -> u32 {
        let key = self.peek_key();
        self.used += 1;
        key
    }

    /// Whether a trace's next key has a get in flight, whose miss would be followed by a set.
    pub fn must_wait(&mut self, pipeline: &Pipeline) -> bool {
        if !matches!(self.workload.order, Order::Trace(_)) {
            return false;
        }
        let next = self.peek_key();
        let asks =
            |awaited: &Awaited| matches!(*awaited, Awaited::Value { key, .. } if key == next);
        pipeline.awaited.iter().any(asks)
    }

    /// Adds a request to a pipeline. Its latency counts from `sent_ns`.
    pub fn send(&mut self, verb: Verb, sent_ns: u64, pipeline: &mut Pipeline) {
        let (word, count): (&[u8], _) = match verb {
            Verb::Get => (self.get_prefix.as_bytes(), self.workload.multiget),
            Verb::Gets => (b"gets ", 1),
            _ => {
                let key = self.next_key();
                return self.send_change(verb, key, sent_ns, pipeline);
            }
        };
        pipeline.output.extend_from_slice(word);
        for number in 0..count {
            let key = self.next_key();
            pipeline.output.extend((number > 0).then_some(b' '));
            self.dataset.push_key(key, &mut pipeline.output);
            let floor = self.ledger.floor(key, || pipeline.replaces(key));
            pipeline.awaited.push_back(Awaited::Value { key, floor, then_cas: verb == Verb::Gets });
        }
        pipeline.output.extend_from_slice(b"\r\n");
        pipeline.awaited.push_back(Awaited::End { sent_ns });
        pipeline.in_flight += 1;
    }

    fn send_change(&mut self, verb: Verb, key: u32, sent_ns: u64, pipeline: &mut Pipeline) {
        let output = &mut pipeline.output;
        output.extend_from_slice(match verb {
            Verb::Add => b"add ",
            Verb::Cas { .. } => b"cas ",
            Verb::Delete => b"delete ",
            _ => self.set_prefix.as_bytes(),
        });
        self.dataset.push_key(key, output);
        let version = self.ledger.begin_change(key);
        if verb != Verb::Delete {
            output.extend_from_slice(self.set_suffix.as_bytes());
            if let Verb::Cas { token } = verb {
                output.push(b' ');
                output.extend_from_slice(itoa::Buffer::new().format(token).as_bytes());
            }
            output.extend_from_slice(b"\r\n");
            self.dataset.push_value(key, version, output);
        }
        output.extend_from_slice(b"\r\n");
        pipeline.awaited.push_back(Awaited::Change { key, verb, sent_ns });
        pipeline.in_flight += 1;
    }

    /// Counts a reply, and sends what follows from it. A reply of the wrong kind is an error, as
    /// the connection is then out of step.
    pub fn receive(
        &mut self,
        mut reply: Reply<'_>,
        now_ns: u64,
        pipeline: &mut Pipeline,
    ) -> Result<()> {
        loop {
            match (pipeline.awaited.pop_front(), &reply) {
                (Some(Awaited::Value { key, floor, then_cas }), Reply::Value(item)) => {
                    let named = self.dataset.is_key(key, item.key);
                    if !named && self.comes_later(item.key, pipeline) {
                        self.miss(key, now_ns, pipeline);
                        continue;
                    }
                    pipeline.hit |= self.judge(key, floor, item, named);
                    match (then_cas, item.cas) {
                        (false, None) => {}
                        (true, Some(token)) => {
                            self.send_change(Verb::Cas { token }, key, now_ns, pipeline);
                        }
                        _ => bail!("it confused get and gets of key {key}"),
                    }
                    return Ok(());
                }
                (Some(Awaited::Value { key, floor, .. }), &Reply::Bulk(value)) => {
                    match value.map(|value| Item { key: &[], flags: 0, cas: None, value }) {
                        Some(item) => pipeline.hit = self.judge(key, floor, &item, true),
                        None => self.miss(key, now_ns, pipeline),
                    }
                    reply = Reply::End;
                    continue;
                }
                (Some(Awaited::Value { key, .. }), Reply::End) => {
                    self.miss(key, now_ns, pipeline);
                    continue;
                }
                (Some(Awaited::End { sent_ns }), Reply::End) => {
                    let hit = std::mem::take(&mut pipeline.hit);
                    let timings = if hit { &mut self.tally.hits } else { &mut self.tally.misses };
                    timings.record(now_ns - sent_ns);
                }
                (Some(Awaited::Change { key, verb, sent_ns }), _) => {
                    self.end_change(key, verb, &reply)?;
                    self.tally.writes.record(now_ns - sent_ns);
                }
                (Some(Awaited::End { .. }), _) => bail!("it sent {reply} where END was due"),
                (Some(Awaited::Value { key, .. }), _) => {
                    bail!("it answered a get of key {key} with {reply}")
                }
                (None, _) => bail!("it sent {reply} unasked"),
            }
            pipeline.in_flight -= 1;
            self.tally.report.requests += 1;
            return Ok(());
        }
    }

    /// Whether the multiget at the front has `name` among its remaining keys.
    fn comes_later(&self, name: &[u8], pipeline: &Pipeline) -> bool {
        let mut keys = pipeline.awaited.iter().map_while(|awaited| match *awaited {
            Awaited::Value { key, .. } => Some(key),
            _ => None,
        });
        keys.any(|key| self.dataset.is_key(key, name))
    }

    fn miss(&mut self, key: u32, now_ns: u64, pipeline: &mut Pipeline) {
        self.tally.report.misses += 1;
        if self.workload.look_aside {
            self.send_change(Verb::Set, key, now_ns, pipeline);
        }
    }

    /// Counts a value, and says whether it was right.
    fn judge(&mut self, key: u32, floor: u32, item: &Item<'_>, named: bool) -> bool {
        let Item { key: name, flags, value, .. } = *item;
        let report = &mut self.tally.report;
        let version = self.dataset.version_of(key, value).filter(|_| named && flags == 0);
        match version.map_or(Verdict::Wrong, |version| self.ledger.judge(key, floor, version)) {
            Verdict::Right => {
                report.hits += 1;
                return true;
            }
            Verdict::Older => report.older += 1,
            Verdict::Wrong => report.wrong += 1,
        }
        report.first_fault.get_or_insert_with(|| match version {
            Some(version) => format!("key {key} had version {version}, not {floor}"),
            None => format!(
                "key {key} came back as {} with flags {flags} and {} bytes: {}",
                quote(name),
                value.len(),
                quote(&value[..value.len().min(16)])
            ),
        });
        false
    }

    fn end_change(&mut self, key: u32, verb: Verb, reply: &Reply<'_>) -> Result<()> {
        let report = &mut self.tally.report;
        let (count, took_effect) = match (verb, reply) {
            (Verb::Set | Verb::Add | Verb::Cas { .. }, Reply::Stored) => (&mut report.sets, true),
            (Verb::Delete, Reply::Deleted | Reply::NotFound) => (&mut report.deletes, true),
            (Verb::Add, Reply::NotStored) | (Verb::Cas { .. }, Reply::Exists | Reply::NotFound) => {
                (&mut report.declined, false)
            }
            // memcached refuses a set now and then, when its LRU's thread has fallen behind.
            (_, Reply::NoRoom) if matches!(self.workload.order, Order::Trace(_)) => {
                (&mut report.declined, false)
            }
            (_, Reply::NoRoom) => bail!(Full),
            _ => bail!("it answered {verb:?} of key {key} with {reply}"),
        };
        *count += 1;
        self.ledger.end_change(key, took_effect);
        Ok(())
    }
}

//! One client of a crowd: it sends a round at its pace, and checks the replies.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mio::net::TcpStream;

use super::{Common, Link, Round, push_get, push_set};
use crate::load::Protocol;
use crate::load::reply::{self, Reply};

enum Awaited {
    Stored,
    Value { key: u32, version: u32 },
    End,
}

pub(super) struct Client {
    stream: TcpStream,
    number: u32,
    /// Of the value that it last sent.
    version: u32,
    /// When the latest round began.
    began: Option<Instant>,
    output: Vec<u8>,
    sent_bytes: usize,
    input: Vec<u8>,
    received_bytes: usize,
    awaited: VecDeque<Awaited>,
    /// The socket has not refused since its last event.
    may_send: bool,
    may_read: bool,
}

impl Client {
    pub fn new(stream: TcpStream, number: u32) -> Self {
        Self {
            stream,
            number,
            version: 0,
            began: None,
            output: Vec::new(),
            sent_bytes: 0,
            input: Vec::new(),
            received_bytes: 0,
            awaited: VecDeque::new(),
            may_send: true,
            may_read: false,
        }
    }

    pub fn wake(&mut self) {
        (self.may_send, self.may_read) = (true, true);
    }

    /// Does what its pace and its socket allow. Returns false once it is done or has been closed.
    pub fn pump(&mut self, common: &mut Common, duration: Duration, is_tick: bool) -> Result<bool> {
        let link = common.crowd.link;
        let is_over =
            |common: &Common| common.start.is_some_and(|start| start.elapsed() >= duration);
        loop {
            if self.awaited.is_empty() {
                if self.began.is_some() && is_over(common) {
                    return Ok(false);
                } else if link == Link::Pausing && !is_tick {
                    return Ok(true);
                }
                self.begin_round(common);
            }
            let began = self.began.expect("a round has begun");
            let paced = |per_second: u64| match is_tick {
                true => (began.elapsed().as_secs_f64() * per_second as f64) as usize,
                false => 0,
            };
            let (sent_bytes_max, received_bytes_max) = match link {
                Link::Uploads(per_second) => (paced(per_second), usize::MAX),
                Link::Downloads(per_second) => (usize::MAX, paced(per_second)),
                Link::Late(delay) if began.elapsed() < delay => (usize::MAX, 0),
                _ => (usize::MAX, usize::MAX),
            };
            if !self.send(sent_bytes_max) || !self.receive(received_bytes_max, common)? {
                common.dropped += 1;
                return Ok(false);
            } else if !self.awaited.is_empty() {
                return Ok(true);
            }
            common.rounds += 1;
            common.timings.record(began.elapsed().as_nanos() as u64);
        }
    }

    fn begin_round(&mut self, Common { crowd, dataset, random, .. }: &mut Common) {
        let (sets, gets) = match crowd.round {
            Round::GetOrSet if random.bool() => (false, 1),
            Round::Set | Round::GetOrSet => (true, 0),
            Round::SetAndGet => (true, 1),
            Round::Gets(count) => (false, count),
        };
        self.output.clear();
        if sets {
            self.version += 1;
            push_set(dataset, (crowd.first_key + self.number, self.version), &mut self.output);
            self.awaited.push_back(Awaited::Stored);
        }
        for key in (0..gets).map(|step| crowd.first_key + (self.number + step) % crowd.clients) {
            push_get(dataset, key, &mut self.output);
            self.awaited.push_back(Awaited::Value { key, version: self.version });
        }
        (self.sent_bytes, self.received_bytes, self.began) = (0, 0, Some(Instant::now()));
    }

    /// Sends the round up to `end`. Returns whether the connection is still open.
    fn send(&mut self, end: usize) -> bool {
        let end = end.min(self.output.len());
        while self.may_send && self.sent_bytes < end {
            match self.stream.write(&self.output[self.sent_bytes..end]) {
                Ok(count) => self.sent_bytes += count,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.may_send = false,
                Err(_) => return false,
            }
        }
        true
    }

    /// Reads the round's replies up to `end`. Returns whether the connection is still open.
    fn receive(&mut self, end: usize, common: &mut Common) -> Result<bool> {
        while self.may_read && self.received_bytes < end && !self.awaited.is_empty() {
            let len = common.scratch.len().min(end - self.received_bytes);
            match self.stream.read(&mut common.scratch[..len]) {
                Ok(count @ 1..) => {
                    self.received_bytes += count;
                    self.input.extend_from_slice(&common.scratch[..count]);
                    self.check_replies(common)?;
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.may_read = false,
                _ => return Ok(false),
            }
        }
        // The next round's replies will bring an event, and until then the others have their turn.
        self.may_read &= !self.awaited.is_empty();
        Ok(true)
    }

    fn check_replies(&mut self, common: &mut Common) -> Result<()> {
        let mut start = 0;
        while let Some((reply, len)) = reply::parse(&self.input[start..], Protocol::Memcached)? {
            start += len;
            match (self.awaited.pop_front(), reply) {
                (Some(Awaited::Stored), Reply::Stored) | (Some(Awaited::End), Reply::End) => {}
                (Some(Awaited::Value { .. }), Reply::End) => common.misses += 1,
                (Some(Awaited::Value { key, version }), Reply::Value(item)) => {
                    ensure!(
                        common.dataset.is_key(key, item.key)
                            && common.dataset.version_of(key, item.value) == Some(version),
                        "a get of key {key} did not return the value last stored"
                    );
                    self.awaited.push_front(Awaited::End);
                }
                (_, reply) => bail!("the server answered with {reply}, out of turn"),
            }
        }
        self.input.drain(..start);
        Ok(())
    }
}

//! Parses a connection's input into steps, ahead of the step that is being carried out.

use windrow_engine::nonblocking::Worker;

use super::state::Phase;
use super::{Connection, STEPS_MAX};
use crate::command::{Origin, Step};
use crate::instance::Instance;
use crate::net::buffers::BufferPool;
use crate::protocol::{Command, Dialect, Parsed, Protocol, Request, Retrieval, Span, text};

/// How many steps are in flight while memory is tight.
const STEPS_MAX_TIGHT: usize = 8;
/// Steps are added at least this many at a time, so that their cache misses overlap.
const BATCH_STEPS: usize = 8;

/// Where the next step comes from.
#[derive(Default)]
pub(super) enum Parsing {
    /// From the next request in the input.
    #[default]
    Requests,
    /// From the next key of a multiget.
    Multiget(Keys),
    /// There is none until every step has finished, because the last one decides what the input
    /// after it means: it is a login, a value that streams, a `watch`, or the connection's last request.
    Fenced,
}

impl Parsing {
    pub fn lift_fence(&mut self) {
        if matches!(self, Self::Fenced) {
            *self = Self::Requests;
        }
    }
}

/// A multiget whose keys have not all been started.
pub(super) struct Keys {
    next: Span,
    rest: Span,
    dialect: Dialect,
    how: Retrieval,
    request_bytes: usize,
}

impl Connection {
    /// Parses requests and hashes their keys. Doing this for many connections before any is served
    /// lets their cache misses overlap.
    #[inline]
    pub fn parse_ahead(
        &mut self,
        id: usize,
        instance: &Instance,
        worker: &Worker,
        buffers: &BufferPool,
        now_us: u64,
    ) {
        if self.input.bytes().len() == self.parsed_bytes {
            return;
        }
        let steps_max = if buffers.budget.is_tight() { STEPS_MAX_TIGHT } else { STEPS_MAX };
        if self.steps.len() + BATCH_STEPS <= steps_max && self.phase == Phase::Serving {
            let space = self.session.key_space();
            self.add_steps(
                instance,
                steps_max,
                &Origin { worker, space, token: id as u64, now_us },
            );
        }
    }

    /// Drops the steps, and leaves the input so that parsing it gives the same ones again.
    pub(super) fn unparse(&mut self) {
        let (bytes, mut start) = (self.input.bytes_mut(), 0);
        for step in &self.steps {
            step.request().encode_key(&mut bytes[start..]);
            start += step.request_bytes;
        }
        let next_key = match (self.steps.front().map(Step::request), &self.parsing) {
            (Some(Request { command, dialect: Dialect::Text { .. } }), _) => command.key(),
            (None, Parsing::Multiget(keys)) => Some(keys.next),
            _ => None,
        };
        // The keys of a multiget that have been answered become spaces.
        if let Some(key) = next_key
            && let Parsed::Request { request, .. } = text::parse(bytes, 0)
            && let Command::GetMany { keys, .. } = request.command
        {
            bytes[keys.start as usize..key.start as usize].fill(b' ');
        }
        if !self.steps.is_empty() {
            self.skip_bytes = 0;
        }
        self.steps.clear();
    }

    fn add_steps(&mut self, instance: &Instance, steps_max: usize, origin: &Origin<'_>) {
        while self.steps.len() < steps_max && self.rate_limit.may_parse(origin.now_us) {
            let added = match self.parsing {
                Parsing::Fenced => None,
                Parsing::Multiget(_) => self.add_key(origin),
                Parsing::Requests => {
                    self.add_lone_get(origin).or_else(|| self.add_request(instance, origin))
                }
            };
            let Some(request_bytes) = added else { break };
            self.parsed_bytes += request_bytes;
            self.unstarted += 1;
            self.rate_limit.count_operations(&self.session, 1, origin.now_us);
        }
    }

    /// Like the next two, this adds a step if the input holds one, and returns the bytes it uses up.
    #[inline(always)]
    fn add_lone_get(&mut self, origin: &Origin<'_>) -> Option<usize> {
        // A long line that arrives in pieces is not searched twice.
        let is_due = self.protocol == Some(Protocol::Text)
            && self.skip_bytes == 0
            && self.awaited_bytes == 0;
        let bytes = &mut self.input.bytes_mut()[self.parsed_bytes..];
        let (key, len) =
            (is_due && self.session.may_read()).then(|| text::parse_lone_get(bytes))??;
        let command = Command::Get { key, how: Retrieval::default() };
        let request = Request { command, dialect: Dialect::PLAIN };
        self.steps.push_back(Step::new(request, len, true, bytes, origin));
        Some(len)
    }

    /// Only a multiget's last key uses up its line.
    #[inline(always)]
    fn add_key(&mut self, origin: &Origin<'_>) -> Option<usize> {
        let Parsing::Multiget(keys) = &mut self.parsing else { return None };
        let line = &mut self.input.bytes_mut()[self.parsed_bytes..];
        let (key, next) = (keys.next, text::next_word(line, &mut keys.rest));
        let request =
            Request { command: Command::Get { key, how: keys.how }, dialect: keys.dialect };
        let len = if next.is_none() { keys.request_bytes } else { 0 };
        self.steps.push_back(Step::new(request, len, next.is_none(), line, origin));
        match next {
            Some(next) => keys.next = next,
            None => self.parsing = Parsing::Requests,
        }
        Some(len)
    }

    #[inline(never)]
    fn add_request(&mut self, instance: &Instance, origin: &Origin<'_>) -> Option<usize> {
        if self.skip_bytes > 0 {
            // Until its step has finished, the request must stay whole for `unparse`.
            self.steps.is_empty().then_some(())?;
            let len = self.skip_bytes.min(self.input.bytes().len() - self.parsed_bytes);
            self.input.cut(self.parsed_bytes, len);
            self.skip_bytes -= len;
        }
        let bytes = &mut self.input.bytes_mut()[self.parsed_bytes..];
        if bytes.len() < self.awaited_bytes.max(1) {
            return None;
        }
        let protocol = match *self.protocol.get_or_insert_with(|| Protocol::detect(bytes[0])) {
            // Peers speak text even on a port where clients may not.
            Protocol::Binary
                if instance.catch_up.is_some()
                    && bytes.starts_with(text::PEER_COMMAND.as_bytes()) =>
            {
                Protocol::Text
            }
            protocol => protocol,
        };
        let resumed = self.transfer.as_ref().filter(|_| self.steps.is_empty());
        let item_bytes =
            resumed.and_then(|one| one.item_bytes()).unwrap_or(instance.limits.item_bytes);
        let (mut request, len) = match protocol.parse(bytes, item_bytes) {
            Parsed::Request { request, len, skip } => {
                self.skip_bytes = skip;
                (request, len)
            }
            Parsed::Unrecoverable => {
                let dialect = Dialect::Text { noreply: true, with_cas: false };
                (Request { command: Command::Quit, dialect }, 0)
            }
            Parsed::Partial { len } => {
                self.awaited_bytes = len;
                return None;
            }
        };
        self.awaited_bytes = 0;
        self.skip_bytes += self.session.authorize(&mut request, &instance.access);
        if request.command.is_fence() {
            self.parsing = Parsing::Fenced;
        }
        if let Command::GetMany { keys: mut rest, how } = request.command
            && let Some(next) = text::next_word(bytes, &mut rest)
        {
            let dialect = request.dialect;
            self.parsing = Parsing::Multiget(Keys { next, rest, dialect, how, request_bytes: len });
            return self.add_key(origin);
        }
        self.steps.push_back(Step::new(request, len, false, bytes, origin));
        Some(len)
    }
}

//! Parses a connection's input into steps, ahead of the step that is being carried out.

use windrow_engine::nonblocking::Worker;

use super::state::Phase;
use super::{Connection, STEPS_MAX};
use crate::command::Step;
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
    /// after it means: it is a login, a value that streams, or the connection's last request.
    Fenced,
}

impl Parsing {
    pub fn is_fenced(&self) -> bool {
        matches!(self, Self::Fenced)
    }

    pub fn lift_fence(&mut self) {
        if self.is_fenced() {
            *self = Self::Requests;
        }
    }

    /// The next key of a multiget as a step. Only the last one uses up the `line`.
    fn next_key(&mut self, line: &[u8]) -> Option<Step> {
        let Self::Multiget(keys) = self else { return None };
        let command = Command::Get { key: keys.next, how: keys.how };
        let request = Request { command, dialect: keys.dialect };
        if let Some(next) = text::next_word(line, &mut keys.rest) {
            keys.next = next;
            return Some(Step::new(request, 0, false));
        }
        let request_bytes = keys.request_bytes;
        *self = Self::Requests;
        Some(Step::new(request, request_bytes, true))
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
    pub fn parse_ahead(
        &mut self,
        id: usize,
        instance: &Instance,
        worker: &Worker,
        buffers: &BufferPool,
        now_us: u64,
    ) {
        let steps_max = if buffers.budget.is_tight() { STEPS_MAX_TIGHT } else { STEPS_MAX };
        let first = self.steps.len();
        if first + BATCH_STEPS > steps_max || self.phase != Phase::Serving {
            return;
        }
        let mut at = self.parsed_bytes;
        while self.steps.len() < steps_max
            && !self.parsing.is_fenced()
            && self.rate_limit.may_parse(now_us)
            && self.add_step(instance).is_some()
        {
            self.rate_limit.count_operations(&self.session, 1, now_us);
        }
        for step in self.steps.range_mut(first..) {
            step.look_up(
                &mut self.input.bytes_mut()[at..],
                worker,
                self.session.key_space(),
                id as u64,
            );
            step.parsed_at_us = now_us;
            at += step.request_bytes;
        }
        self.unstarted += self.steps.len() - first;
    }

    /// Adds the next step, if the input holds one.
    fn add_step(&mut self, instance: &Instance) -> Option<()> {
        let limits = &instance.limits;
        if self.skip_bytes > 0 {
            let len = self.skip_bytes.min(self.input.bytes().len() - self.parsed_bytes);
            self.input.cut(self.parsed_bytes, len);
            self.skip_bytes -= len;
        }
        let bytes = &self.input.bytes()[self.parsed_bytes..];
        if matches!(self.parsing, Parsing::Requests) {
            if bytes.len() < self.awaited_bytes.max(1) {
                return None;
            }

            let protocol = self.protocol.get_or_insert_with(|| Protocol::detect(bytes[0]));
            let (mut request, len) = match protocol.parse(bytes, limits.item_bytes) {
                Parsed::Request { request, len, skip } => {
                    self.skip_bytes = skip;
                    (request, len)
                }
                Parsed::Unrecoverable => (
                    Request {
                        command: Command::Quit,
                        dialect: Dialect::Text { noreply: true, with_cas: false },
                    },
                    0,
                ),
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
            let first = match request.command {
                Command::GetMany { keys: mut rest, how } => {
                    text::next_word(bytes, &mut rest).map(|next| (next, rest, how))
                }
                _ => None,
            };
            let Some((next, rest, how)) = first else {
                self.steps.push_back(Step::new(request, len, false));
                self.parsed_bytes += len;
                return Some(());
            };
            self.parsing = Parsing::Multiget(Keys {
                next,
                rest,
                dialect: request.dialect,
                how,
                request_bytes: len,
            });
        }
        let step = self.parsing.next_key(bytes)?;
        self.parsed_bytes += step.request_bytes;
        self.steps.push_back(step);
        Some(())
    }
}

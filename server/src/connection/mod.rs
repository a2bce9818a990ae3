//! One client's pipeline of steps. A step is one request, or one key of a multiget.
//!
//! Requests are parsed ahead and their lookups started, so that many reads are in flight. They are
//! carried out and answered strictly in order, and each sees what those before it did.
//!
//! ```text
//! input  │ step │ step │ step │ not yet parsed …
//!           ▲ carried out next        ▲ parsed_bytes
//! ```

mod parsing;
mod rate_limit;
mod state;
mod timings;

use std::collections::VecDeque;
use std::task::Poll;

use parsing::Parsing;
use rate_limit::RateLimit;
use state::{Phase, Reception, Transport};
use timings::Timings;

use crate::access::Session;
use crate::command::{self, Context, Halt, Step, Transfer};
use crate::instance::Instance;
use crate::metrics::{Activity, Counters, Latency};
use crate::net::buffers::{BufferPool, Input, Output};
use crate::net::listen::Service;
use crate::net::{Event, Net, RECEIVE_BYTES};
use crate::protocol::{Fault, Protocol};

/// How many requests, or keys of a multiget, are in flight at once.
const STEPS_MAX: usize = 64;
/// Reads for steps beyond this place in the pipeline have a lower priority than other clients'
/// reads.
const PRIORITY_STEPS: usize = 16;
/// A client that has hung up is not served if its tenant's rate holds it back for longer.
const CLOSED_CLIENT_WAIT_US: u64 = 5_000_000;
/// Input that completes no request and no chunk counts as progress only for this long. Otherwise a
/// client could hold its memory forever by sending a byte now and then.
const TRICKLE_US: u64 = 800_000;

/// When a connection needs its next turn, apart from events on its socket and completed reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// As soon as the other connections have had theirs.
    pub turn: bool,
    /// When the engine has made room in the log, or has finished a flush.
    pub engine: bool,
    /// When buffer memory has been freed.
    pub memory: bool,
    /// After a short delay, because its tenant's rate limit holds it back.
    pub time: bool,
    pub close: bool,
}

#[derive(Default)]
pub struct Connection {
    session: Session,
    transport: Transport,
    reception: Reception,
    parsing: Parsing,
    phase: Phase,
    rate_limit: RateLimit,
    /// When a rate limit first delayed the first step.
    throttled_at_us: Option<u64>,
    timings: Timings,
    /// The listener's, or else detected from the first byte of input.
    protocol: Option<Protocol>,
    input: Input,
    output: Output,
    steps: VecDeque<Step>,
    /// How many of the last steps have yet to start their reads.
    unstarted: usize,
    /// How much of the input belongs to `steps`.
    parsed_bytes: usize,
    /// Parsing is tried again only once the input holds this many bytes after `parsed_bytes`.
    awaited_bytes: usize,
    /// How much of the input to come is the body of a refused request.
    skip_bytes: usize,
    /// The first step's work on a large value.
    transfer: Option<Box<Transfer>>,
    /// The memory use that was last reported to the [`BufferPool`].
    held_bytes: usize,
    /// When the outstanding send was started.
    send_at_us: u64,
    /// When the connection last consumed input, or began to wait for its client.
    awaiting_since_us: u64,
}

impl Connection {
    pub fn new(session: Session, Service { tls, protocol }: Service) -> Self {
        Self { session, transport: Transport::new(tls.is_some()), protocol, ..Self::default() }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    pub fn is_handshaking(&self) -> bool {
        self.transport == Transport::Handshaking
    }

    /// Applies an event from the socket. `counters` are those that the core keeps for the session.
    pub fn handle(
        &mut self,
        event: Event<'_>,
        instance: &Instance,
        counters: &Counters,
        buffers: &mut BufferPool,
        now_us: u64,
    ) {
        match event {
            Event::Secured { certificate } => {
                self.transport.complete_handshake();
                let tenants = instance.access.tenants.as_ref();
                match tenants
                    .zip(certificate)
                    .map(|(tenants, digest)| tenants.log_in_by_certificate(digest))
                {
                    Some(Ok(login)) => self.begin_session(Session::Tenant(login), now_us),
                    Some(Err(Fault::TooManyConnections)) => self.phase.abort(),
                    // The certificate is not a credential, but the client may still log in with a
                    // password.
                    _ => {}
                }
            }
            Event::Received(bytes) => {
                self.rate_limit.count_bytes(&self.session, bytes.len(), now_us);
                counters.bytes_read.add(bytes.len() as u64);
                self.reception.complete();
                if self.input.bytes().is_empty() {
                    self.awaiting_since_us = now_us;
                }
                self.input.push(bytes, buffers);
            }
            Event::Sent(buffer) => {
                counters.bytes_written.add(buffer.len() as u64);
                self.output.sent();
                buffers.recycle(buffer);
            }
            Event::Ended => self.reception.end(),
            Event::Broken => {
                counters.ssl_handshake_errors.add(self.is_handshaking().into());
                self.phase.abort();
            }
        }
    }

    /// Takes no more input, and closes once what has come is answered.
    pub fn stop_receiving(&mut self) {
        self.reception.end();
    }

    /// Runs one turn: carries out requests, sends replies, and asks for more input.
    pub fn serve(&mut self, id: usize, cx: &mut Context<'_>, net: &mut impl Net) -> Needs {
        let (mut needs, input_bytes) = (Needs::default(), self.input.bytes().len());
        let halt = match self.phase {
            _ if self.session.is_revoked() => Halt::Broken,
            Phase::Broken => Halt::Broken,
            Phase::Closing => Halt::Quit,
            Phase::Serving => self.advance(id, cx),
        };
        let has_ended = self.reception == Reception::Ended;
        match halt {
            Halt::Yield => needs.turn = true,
            Halt::LogRoom => needs.engine = true,
            Halt::Memory => needs.memory = true,
            Halt::Time
                if has_ended && self.rate_limit.wait_us(cx.now_us) > CLOSED_CLIENT_WAIT_US =>
            {
                return Needs { close: true, ..needs };
            }
            Halt::Time => {
                self.throttled_at_us.get_or_insert(cx.now_us);
                cx.counters.throttled.add(1);
                needs.time = true;
            }
            Halt::Input(_) if has_ended => self.phase.close_after_replies(),
            Halt::Quit => self.phase.close_after_replies(),
            Halt::Broken => return Needs { close: true, ..needs },
            Halt::Input(_) | Halt::Read | Halt::Output => {}
        }
        // While a read is pending, small replies are held back. The pipeline's other reads are
        // about to finish too, and one send is much cheaper than several.
        if halt != Halt::Read || self.output.backlog_bytes() >= RECEIVE_BYTES {
            match self.output.next(cx.worker) {
                Poll::Ready(Ok(Some(bytes))) => {
                    self.send_at_us = cx.now_us;
                    self.rate_limit.count_bytes(&self.session, bytes.len(), cx.now_us);
                    net.send(id, bytes);
                }
                Poll::Ready(Ok(None)) => {}
                Poll::Ready(Err(_)) => needs.close = true,
                Poll::Pending => needs.engine = true,
            }
        }
        if let Some(latency) = cx.latency.filter(|_| self.output.backlog_bytes() == 0) {
            self.timings.finish(latency);
        }
        if self.reception == Reception::Idle && self.phase == Phase::Serving {
            match self.should_receive(id, halt, cx.buffers) {
                Ok(false) => {}
                Ok(true) => {
                    self.reception.start(cx.now_us);
                    net.receive(id);
                }
                Err(()) => needs.memory = true,
            }
        }
        if self.reception.pending_since_us().is_none() || self.input.bytes().len() < input_bytes {
            self.awaiting_since_us = cx.now_us;
        }
        needs.close |= self.phase == Phase::Closing && self.output.is_empty();
        self.account_memory(id, cx.buffers);
        needs
    }

    /// If the connection holds memory while it waits for its client or its tenant's rate limit,
    /// returns when that wait began.
    pub fn stalled_since_us(&self) -> Option<u64> {
        let is_incomplete =
            self.input.bytes().len() > self.parsed_bytes || self.parsing.is_fenced();
        let receiving = self.reception.pending_since_us().filter(|_| is_incomplete);
        let sending = self.output.is_sending().then_some(self.send_at_us);
        let holds_much = self.transfer.is_some() || self.input.capacity() > 2 * RECEIVE_BYTES;
        let throttled = self.throttled_at_us.filter(|_| holds_much);
        let progress_at_us =
            receiving.map(|since_us| since_us.min(self.awaiting_since_us + TRICKLE_US));
        throttled.or(sending).or(progress_at_us)
    }

    pub fn activity(&self) -> Activity {
        match self.stalled_since_us() {
            Some(_) if self.output.is_sending() => Activity::Sending,
            Some(_) => Activity::Receiving,
            None if self.steps.is_empty() && self.output.is_empty() => Activity::Idle,
            None => Activity::Working,
        }
    }

    pub fn close(self, id: usize, buffers: &mut BufferPool) {
        buffers.report(id as u64, self.held_bytes, 0);
    }

    /// Carries out steps until one cannot go on, and says why.
    fn advance(&mut self, id: usize, cx: &mut Context<'_>) -> Halt {
        self.rate_limit.refresh(&self.session, cx.now_us);
        for _ in 0..cx.instance.limits.requests_per_turn {
            if !self.rate_limit.may_serve(cx.now_us) && !self.input.bytes().is_empty() {
                return Halt::Time;
            }
            self.parse_ahead(id, cx.instance, cx.worker, cx.buffers, cx.now_us);
            let first = self.steps.len() - std::mem::take(&mut self.unstarted);
            for (step, place) in self.steps.range_mut(first..).zip(first..) {
                step.start(cx.worker, place >= PRIORITY_STEPS);
            }
            let Some(step) = self.steps.front_mut() else {
                let is_held_back =
                    !self.rate_limit.may_parse(cx.now_us) && !self.input.bytes().is_empty();
                return if is_held_back { Halt::Time } else { Halt::Input(self.awaited_bytes) };
            };
            let mut call = command::Call {
                cx,
                token: id as u64,
                input: &mut self.input,
                output: &mut self.output,
                transfer: &mut self.transfer,
                new_session: None,
            };
            if let Err(halt) = call.run(step) {
                let is_expensive = self.transfer.as_ref().is_some_and(|one| one.is_expensive());
                if is_expensive && matches!(halt, Halt::Yield | Halt::Read) {
                    self.rate_limit.count_work(&self.session, cx.now_us);
                }
                return halt;
            }
            let new_session = call.new_session;
            if let Some(latency) = cx.latency {
                self.timings.add(Latency::kind_of(step.command()), step.parsed_at_us, latency);
            }
            self.input.consume(step.request_bytes);
            self.parsed_bytes -= step.request_bytes;
            self.steps.pop_front();
            (self.transfer, self.throttled_at_us) = (None, None);
            if self.steps.is_empty() {
                self.parsing.lift_fence();
            }
            if let Some(session) = new_session {
                self.begin_session(session, cx.now_us);
                return Halt::Yield;
            }
        }
        cx.counters.conn_yields.add(1);
        Halt::Yield
    }

    fn begin_session(&mut self, session: Session, now_us: u64) {
        (self.rate_limit, self.session) = (RateLimit::new(&session, now_us), session);
    }

    /// Whether to ask for more input, or an error if that must wait for memory. A client that
    /// does not take its replies is not read from, which is what holds it back.
    fn should_receive(
        &mut self,
        id: usize,
        halt: Halt,
        buffers: &mut BufferPool,
    ) -> Result<bool, ()> {
        match halt {
            Halt::Input(len)
                if len > RECEIVE_BYTES && len + RECEIVE_BYTES > self.input.capacity() =>
            {
                buffers
                    .grants(id as u64, len)
                    .then(|| self.input.reserve(len + RECEIVE_BYTES, buffers))
                    .ok_or(())?;
                Ok(true)
            }
            Halt::Input(_) => Ok(true),
            // Keep receiving while throttled, in order to notice a client that disconnects.
            Halt::Time => Ok(self.input.bytes().len() < RECEIVE_BYTES),
            Halt::Read => Ok(self.steps.len() < STEPS_MAX / 2
                && self.input.bytes().len() < RECEIVE_BYTES
                && !buffers.is_tight()),
            _ => Ok(false),
        }
    }

    fn account_memory(&mut self, id: usize, buffers: &mut BufferPool) {
        self.input.release(buffers);
        self.output.release(buffers);
        if self.steps.is_empty() && buffers.is_tight() {
            (self.steps, self.timings) = Default::default();
        } else if self.steps.is_empty() {
            // The next step then goes to the front, which is the likeliest to be in the CPU's cache.
            self.steps.clear();
        }
        let held_bytes = self.input.capacity()
            + self.output.capacity(self.transport != Transport::Plain)
            + self.timings.capacity()
            + self.steps.capacity() * size_of::<Step>()
            + self.transfer.as_ref().map_or(0, |transfer| transfer.capacity());
        buffers.report(id as u64, std::mem::replace(&mut self.held_bytes, held_bytes), held_bytes);
    }
}

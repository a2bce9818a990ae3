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
mod receiving;
mod spare;
mod state;
mod suspend;
mod timings;
mod watching;

use std::collections::VecDeque;
use std::task::Poll;

use parsing::Parsing;
use rate_limit::RateLimit;
pub use spare::SparePipelines;
use state::{Phase, Reception, Transport};
pub use suspend::Suspended;
use timings::Timings;
use windrow_engine::nonblocking::Worker;

use crate::access::{Digest, Session};
use crate::catch_up::{Arrival, CatchUp};
use crate::command::{self, Context, Halt, Step, Transfer};
use crate::instance::Instance;
use crate::metrics::{Activity, Counters, Latency};
use crate::net::buffers::{BufferPool, Holding, Input, Output};
use crate::net::listen::Service;
use crate::net::{Event, Net, RECEIVE_BYTES, Readiness, readiness};
use crate::protocol::{Command, Fault, Protocol};
use crate::traffic::Watch;

/// How many requests, or keys of a multiget, are in flight at once.
const STEPS_MAX: usize = 64;
/// Reads for steps beyond this place in the pipeline have a lower priority than other clients'
/// reads.
const PRIORITY_STEPS: usize = 16;
/// A request that has moved this much must be admitted again, so that others need not wait for its end.
const ADMISSION_BYTES_MAX: u64 = 256 << 10;
/// A client that has hung up is not served if its tenant's rate holds it back for longer.
const CLOSED_CLIENT_WAIT_US: u64 = 5_000_000;

/// When a connection needs its next turn, apart from events on its socket and completed reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// As soon as the other connections have had theirs.
    pub turn: bool,
    /// When the engine has made room in the log, or has finished a flush.
    pub engine: bool,
    /// When the budget has admitted it.
    pub memory: bool,
    /// After a short delay, because its tenant's rate limit holds it back.
    pub time: bool,
    pub close: bool,
}

#[derive(Default)]
pub struct Connection {
    session: Session,
    refused_certificate: Option<Box<(Digest, Fault)>>,
    transport: Transport,
    reception: Reception,
    parsing: Parsing,
    phase: Phase,
    rate_limit: RateLimit,
    timings: Timings,
    arrival: Arrival,
    is_quorum_client: bool,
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
    watch: Option<Watch>,
    /// The network has left the rest of a TLS record in the kernel.
    is_mid_record: bool,
    /// How much has been sent since the socket was last known to have room.
    unchecked_bytes: usize,
    /// How much has been received and sent.
    moved_bytes: u64,
    /// What `moved_bytes` was when the connection was last without an admission.
    admitted_at_bytes: u64,
    finished_steps: u64,
    activity: Activity,
}

impl Connection {
    pub fn new(session: Session, Service { tls, protocol }: Service) -> Self {
        Self { session, transport: Transport::new(tls.is_some()), protocol, ..Self::default() }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The certificate that has not logged the client in, and why, unless a password has since.
    pub fn refused_certificate(&self) -> Option<(Digest, Fault)> {
        let refused = self.refused_certificate.as_deref().copied();
        refused.filter(|_| matches!(self.session, Session::Anonymous))
    }

    pub fn is_handshaking(&self) -> bool {
        self.transport == Transport::Handshaking
    }

    /// Applies an event from the socket. `counters` are those that the core keeps for the session.
    pub fn handle(
        &mut self,
        id: usize,
        event: Event<'_>,
        instance: &Instance,
        counters: &Counters,
        buffers: &mut BufferPool,
        now_us: u64,
    ) {
        match event {
            Event::Secured { certificate } => {
                self.transport.complete_handshake();
                let tenants = instance.access.tenants.as_ref().filter(|_| !self.session.is_peer());
                if let Some((tenants, digest)) = tenants.zip(certificate) {
                    match tenants.log_in_by_certificate(digest) {
                        Ok(login) => self.begin_session(Session::Tenant(login), now_us),
                        // The client may still log in with a password.
                        Err(fault) => {
                            self.refused_certificate = Some(Box::new((digest, fault)));
                            if fault == Fault::TooManyConnections {
                                self.phase.abort();
                            }
                        }
                    }
                }
            }
            Event::Received(bytes) => {
                self.rate_limit.pay_for_input(&self.session, bytes.len(), now_us);
                self.rate_limit.spend(bytes.len());
                self.count_input(bytes.len(), counters);
                self.reception.complete();
                self.input.push(bytes, buffers);
            }
            Event::Incomplete => {
                self.reception.complete();
                self.is_mid_record = true;
            }
            Event::Sent(buffer) => {
                counters.bytes_written.add(buffer.len() as u64);
                self.moved_bytes += buffer.len() as u64;
                self.output.sent();
                buffers.recycle(buffer);
            }
            Event::Ended => self.reception.end(),
            Event::Broken => {
                counters.ssl_handshake_errors.add(self.is_handshaking().into());
                self.phase.abort();
            }
        }
        let holding = Holding { bytes: self.held_bytes(), is_parked: false, stays_admitted: true };
        buffers.budget.report(id, holding);
    }

    fn count_input(&mut self, bytes: usize, counters: &Counters) {
        counters.bytes_read.add(bytes as u64);
        self.moved_bytes += bytes as u64;
    }

    /// Takes no more input, and closes once what has come is answered. Returns false if it had
    /// stopped already.
    pub fn stop_receiving(&mut self) -> bool {
        let was_receiving = self.reception != Reception::Ended;
        self.reception.end();
        was_receiving
    }

    /// Runs one turn: carries out requests, sends replies, and asks for more input.
    pub fn serve(
        &mut self,
        id: usize,
        cx: &mut Context<'_>,
        (net, readiness): (&mut impl Net, &mut Readiness),
        spare: &mut SparePipelines,
    ) -> Needs {
        let (mut needs, finished_steps) = (Needs::default(), self.finished_steps);
        let is_blocked = self.is_blocked(id, cx.buffers, (net, readiness));
        let catch_up = cx.instance.catch_up.as_deref();
        let gate = catch_up.filter(|catch_up| {
            let has_hung_up = || net.socket(id).is_some_and(readiness::has_hung_up);
            self.arrival.begin_turn(
                catch_up,
                cx.now_us,
                !self.input.bytes().is_empty(),
                has_hung_up,
            )
        });
        let halt = match self.phase {
            _ if self.session.is_revoked() => Halt::Broken,
            Phase::Broken => Halt::Broken,
            Phase::Closing => Halt::Quit,
            Phase::Serving if is_blocked => Halt::Output,
            Phase::Serving if self.is_watching() => self.send_events(id, cx),
            Phase::Serving => self.advance(id, cx, gate),
        };
        let has_ended = self.reception == Reception::Ended;
        match halt {
            Halt::Yield => needs.turn = true,
            Halt::LogRoom | Halt::Peers => needs.engine = true,
            Halt::Memory => needs.memory = true,
            Halt::Time
                if has_ended && self.rate_limit.wait_us(cx.now_us) > CLOSED_CLIENT_WAIT_US =>
            {
                return Needs { close: true, ..needs };
            }
            Halt::Time => needs.time = true,
            Halt::Input(_) if has_ended => self.phase.close_after_replies(),
            Halt::Quit => self.phase.close_after_replies(),
            Halt::Broken => return Needs { close: true, ..needs },
            Halt::Input(_) | Halt::Read | Halt::Output => {}
        }
        // While a read is pending, small replies are held back. The pipeline's other reads are
        // about to finish too, and one send is much cheaper than several.
        if halt != Halt::Read || self.output.backlog_bytes() >= RECEIVE_BYTES {
            match self.output.next(cx.worker, catch_up.map_or(0, CatchUp::finished_round)) {
                Poll::Ready(Ok(Some(bytes))) => {
                    self.unchecked_bytes += bytes.len();
                    if self.unchecked_bytes >= RECEIVE_BYTES
                        && cx.buffers.budget.is_busy()
                        && let Some(socket) = net.socket(id)
                    {
                        readiness.widen(id, socket);
                    }
                    self.rate_limit.count_bytes(&self.session, bytes.len(), cx.now_us);
                    net.send(id, bytes);
                }
                Poll::Ready(Ok(None)) => {}
                Poll::Ready(Err(_)) => needs.close = true,
                Poll::Pending => needs.engine = true,
            }
        }
        if cx.latency.is_some() && self.output.backlog_bytes() == 0 {
            self.timings.finish(cx);
        }
        if self.reception == Reception::Idle && self.phase == Phase::Serving {
            self.receive(id, halt, cx, (net, readiness), &mut needs);
        }
        cx.counters.throttled.add(needs.time.into());
        needs.close |= self.phase == Phase::Closing && self.output.is_empty();

        let awaits_server = needs.turn || needs.memory || needs.time;
        self.activity = match halt {
            _ if is_blocked || self.output.is_sending() => Activity::Sending,
            Halt::Input(_) if awaits_server => Activity::Working,
            Halt::Input(_) if !self.input.bytes().is_empty() => Activity::Receiving,
            Halt::Input(_) if self.output.is_empty() => Activity::Idle,
            _ => Activity::Working,
        };
        let waits = needs.memory || needs.time || is_blocked;
        let goes_on = match halt {
            Halt::Read | Halt::Output => true,
            Halt::LogRoom => self.input.capacity() > RECEIVE_BYTES,
            _ => needs.turn,
        };
        self.release_memory(cx.buffers, spare, waits || self.activity == Activity::Receiving);
        let stays_admitted = goes_on
            && !waits
            && self.finished_steps == finished_steps
            && self.moved_bytes < self.admitted_at_bytes + ADMISSION_BYTES_MAX;
        if !stays_admitted {
            self.admitted_at_bytes = self.moved_bytes;
        }
        let is_parked = waits || self.activity != Activity::Working;
        cx.buffers
            .budget
            .report(id, Holding { bytes: self.held_bytes(), is_parked, stays_admitted });
        needs
    }

    /// What the connection was waiting for at the end of its last turn.
    pub fn activity(&self) -> Activity {
        self.activity
    }

    pub fn moved_bytes(&self) -> u64 {
        self.moved_bytes
    }

    /// Whether no reply is to be made for now, because it would have to wait in memory for the
    /// client to read. The kernel is asked only while much memory is in use.
    fn is_blocked(
        &mut self,
        id: usize,
        buffers: &BufferPool,
        (net, readiness): (&mut impl Net, &mut Readiness),
    ) -> bool {
        if self.unchecked_bytes < RECEIVE_BYTES
            || !buffers.budget.is_busy()
            || self.input.bytes().is_empty()
            || !self.output.is_empty()
        {
            return false;
        }
        let has_room = net.socket(id).is_none_or(|socket| readiness.has_room(id, socket));
        if has_room {
            self.unchecked_bytes = 0;
        }
        !has_room
    }

    /// Carries out steps until one cannot go on, and says why. With a `gate`, they may have to wait for
    /// the peers.
    fn advance(&mut self, id: usize, cx: &mut Context<'_>, gate: Option<&CatchUp>) -> Halt {
        self.rate_limit.refresh(&self.session, cx.now_us);
        for _ in 0..cx.instance.limits.requests_per_turn {
            if !self.rate_limit.may_serve(cx.now_us) && !self.input.bytes().is_empty() {
                return Halt::Time;
            }
            self.parse_ahead(id, cx.instance, cx.worker, cx.buffers, cx.now_us);
            if self.unstarted > 0 {
                self.start_steps(cx.worker);
            }
            let Some(step) = self.steps.front_mut() else {
                let is_held_back =
                    !self.rate_limit.may_parse(cx.now_us) && !self.input.bytes().is_empty();
                return if is_held_back { Halt::Time } else { Halt::Input(self.awaited_bytes) };
            };
            if cx.instance.catch_up.is_some() {
                self.is_quorum_client |= step.request().has_quorum_hint(self.input.bytes());
            }
            if let Some(catch_up) = gate.filter(|_| !self.is_quorum_client)
                && (step.command().key().is_some() || matches!(step.command(), Command::Dump(_)))
                && !self.arrival.admits(catch_up, self.moved_bytes, cx.now_us)
            {
                return Halt::Peers;
            }
            let mut call = command::Call {
                cx,
                token: id as u64,
                input: &mut self.input,
                output: &mut self.output,
                transfer: &mut self.transfer,
                watch: &mut self.watch,
                new_session: None,
                is_abandoned: self.arrival.is_abandoned(),
                is_quorum_client: self.is_quorum_client,
            };
            if let Err(halt) = call.run(step) {
                let is_expensive = self.transfer.as_ref().is_some_and(|one| one.is_expensive());
                if is_expensive && matches!(halt, Halt::Yield | Halt::Read) {
                    self.rate_limit.count_work(&self.session, cx.now_us);
                }
                return halt;
            }
            let new_session = call.new_session;
            if cx.latency.is_some() {
                self.timings.add(Latency::kind_of(step.command()), step.parsed_at_us, cx);
            }
            self.input.consume(step.request_bytes);
            self.parsed_bytes -= step.request_bytes;
            self.steps.pop_front();
            self.transfer = None;
            self.finished_steps += 1;
            if self.steps.is_empty() {
                if self.is_watching() {
                    return Halt::Yield;
                }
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

    fn start_steps(&mut self, worker: &Worker) {
        let first = self.steps.len() - std::mem::take(&mut self.unstarted);
        for (step, place) in self.steps.range_mut(first..).zip(first..) {
            step.start(worker, place >= PRIORITY_STEPS);
        }
    }

    fn begin_session(&mut self, session: Session, now_us: u64) {
        (self.rate_limit, self.session) = (RateLimit::new(&session, now_us), session);
    }

    /// Gives up empty buffers and, before a wait that may be long, the unused room in others.
    fn release_memory(
        &mut self,
        buffers: &mut BufferPool,
        spare: &mut SparePipelines,
        may_wait_long: bool,
    ) {
        self.input.release(buffers);
        self.output.release(buffers);
        self.return_pipeline(spare);
        if may_wait_long {
            self.input.shrink(buffers);
            if self.steps.capacity() > 2 * self.steps.len() {
                self.steps.shrink_to_fit();
                self.timings.shrink();
            }
        }
    }

    fn held_bytes(&self) -> usize {
        self.input.capacity()
            + self.output.capacity(self.transport != Transport::Plain)
            + self.pipeline_bytes()
            + self.transfer.as_ref().map_or(0, |transfer| transfer.capacity())
            + self.watch.as_ref().map_or(0, |_| Watch::MEMORY_BYTES)
    }
}

//! What each command does, written once for all three protocols.
//!
//! A step is retried until it finishes, and until then it changes nothing but its lookup and its
//! [`Transfer`]. So a step whose key was changed by another client simply starts over.

mod change;
mod dump;
mod get;
mod item;
mod join;
mod login;
mod observing;
mod peer;
mod recording;
mod reload;
mod stats;
mod store;
mod suspend;

pub use suspend::SuspendedTransfer;
use windrow_engine::nonblocking::{
    Change, KeySpace, Large, LargeReader, Lookup, Refusal, Upload, Want, Worker,
};

use crate::access::Session;
use crate::catch_up::Answering;
use crate::instance::{Instance, Outcome};
use crate::metrics::{Counters, Latency};
use crate::net::buffers::{BufferPool, Input, Need, Output};
use crate::process::logging;
use crate::protocol::{Command, Fault, Payload, Reply, Request, Span, StoreMode, text};
use crate::traffic::{Sampler, Watch};

/// Once this many bytes of replies are unsent, steps wait for the client to read them.
const BACKLOG_BYTES_MAX: usize = 64 << 10;
/// The same limit, while memory is tight.
const BACKLOG_BYTES_MAX_TIGHT: usize = 4 << 10;
/// A connection need not be admitted for this much of replies.
const UNADMITTED_BYTES_MAX: usize = 2 << 10;
/// Room for a reply without its value. Only the longest meta replies need more.
const FRAMING_BYTES: usize = 320;

/// What a core lends to its connections.
pub struct Context<'a> {
    pub worker: &'a Worker,
    pub instance: &'a Instance,
    /// The core's number.
    pub core: usize,
    /// The connection's session, as of the start of its turn.
    pub session: &'a Session,
    /// This core's counters, or those that it keeps for the session's tenant.
    pub counters: &'a Counters,
    /// Where to record how long requests take. There is none without an admin port.
    pub latency: Option<&'a Latency>,
    /// This core's sampler of the session's key space.
    pub sampler: &'a mut Sampler,
    pub buffers: &'a mut BufferPool,
    pub now_us: u64,
}

/// Why a step has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// It waits for a read.
    Read,
    /// It waits for room in the log.
    LogRoom,
    /// It waits for the record of changes, or for the peers to be asked.
    Peers,
    /// It waits until the input is this long.
    Input(usize),
    /// It waits for the client to take earlier replies.
    Output,
    /// It waits for buffer memory.
    Memory,
    /// It waits for its tenant's rate to allow more.
    Time,
    /// It can go on at once, after others have had a turn.
    Yield,
    /// The client is done.
    Quit,
    /// Part of a reply has been sent and the rest is lost, so the connection must close.
    Broken,
}

/// Ends a step early.
enum Stop {
    Halt(Halt),
    Fault(Fault),
    /// The key changed between the lookup and the commit.
    Retry,
}

impl From<Halt> for Stop {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Conflict => Self::Retry,
            Refusal::Busy => Self::Halt(Halt::LogRoom),
            Refusal::Full => Self::Fault(Fault::OutOfMemory),
            Refusal::Failed => Self::Fault(Fault::DeviceFailed),
        }
    }
}

/// A request in a connection's pipeline.
pub struct Step {
    request: Request,
    /// How much of the input it uses up.
    pub request_bytes: usize,
    pub parsed_at_us: u64,
    /// It is the last key of a multiget, whose list it ends.
    ends_list: bool,
    /// Kept while a large value streams, as the lookup is dropped then.
    is_from_hot_cache: bool,
    lookup: Option<Lookup>,
    /// The memory that it is known to need.
    needed_bytes: usize,
    /// A large value that could not be read to its end.
    lost: Option<Box<Large>>,
}

/// The connection that a step belongs to, and the time.
pub struct Origin<'a> {
    pub worker: &'a Worker,
    pub space: KeySpace,
    pub token: u64,
    pub now_us: u64,
}

impl Step {
    /// Begins the request's lookup, if it has one. `bytes` start with the request.
    #[inline(always)]
    pub fn new(
        request: Request,
        request_bytes: usize,
        ends_list: bool,
        bytes: &mut [u8],
        origin: &Origin<'_>,
    ) -> Self {
        request.decode_key(bytes);
        #[expect(clippy::manual_map, reason = "a closure need not be inlined with the lookup")]
        let lookup = match target(&request.command) {
            Some((key, want)) => {
                Some(origin.worker.lookup(origin.space, key.of(bytes), want, origin.token))
            }
            None => None,
        };
        let parsed_at_us = origin.now_us;
        Self {
            request,
            request_bytes,
            parsed_at_us,
            ends_list,
            is_from_hot_cache: false,
            lookup,
            needed_bytes: 0,
            lost: None,
        }
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn command(&self) -> &Command {
        &self.request.command
    }

    /// Starts the read that it will need.
    #[inline]
    pub fn start(&mut self, worker: &Worker, bulk: bool) {
        if let Some(lookup) = &mut self.lookup {
            worker.start(lookup, bulk);
        }
    }
}

/// A command's key, and how much of the item its lookup must read.
#[inline(always)]
fn target(command: &Command) -> Option<(Span, Want)> {
    let want = match command {
        Command::Get { how, .. } if !how.uncounted => Want::Hit,
        Command::Delete(deletion) if !deletion.marks_stale => Want::Header,
        Command::Store(storage) => match (storage.mode, storage.payload) {
            (StoreMode::Set, _) | (_, Payload::TooLarge(_)) => Want::Header,
            _ => Want::Value,
        },
        // These read the value, so that a damaged one is a miss for them just as for a get.
        _ => Want::Value,
    };
    Some((command.key()?, want))
}

/// The work that a step has done on values too large to buffer.
#[derive(Default)]
pub struct Transfer {
    /// The request's value, as far as it has been written to the log.
    upload: Option<Upload>,
    /// How many bytes of the value and its line end the client has yet to send.
    incoming_bytes: usize,
    /// Why the value was refused, in which case the rest of it is skipped.
    refused: Option<Fault>,
    join: Option<join::Join>,
    /// The value that is being sent.
    outgoing: Option<LargeReader>,
    dumping: Option<Box<dump::Dumping>>,
    answering: Option<Box<Answering>>,
    outcome: Option<Outcome>,
    /// The `-I` under which the request began, if that was before an upgrade.
    item_bytes: Option<u64>,
}

impl Transfer {
    /// Whether the work is out of proportion to the bytes that the client sends and gets.
    pub fn is_expensive(&self) -> bool {
        self.join.is_some() || self.dumping.is_some()
    }

    pub fn capacity(&self) -> usize {
        size_of::<Self>()
            + self.join.as_ref().map_or(0, |_| join::Join::MEMORY_BYTES)
            + self.outgoing.as_ref().map_or(0, |_| LargeReader::MEMORY_BYTES)
            + self.dumping.as_ref().map_or(0, |dumping| dumping.capacity())
            + self.answering.as_ref().map_or(0, |answering| answering.capacity())
    }
}

/// One attempt at a connection's first step, whose request starts the input.
pub struct Call<'a, 'b> {
    pub cx: &'a mut Context<'b>,
    pub token: u64,
    pub input: &'a mut Input,
    pub output: &'a mut Output,
    pub transfer: &'a mut Option<Box<Transfer>>,
    pub watch: &'a mut Option<Watch>,
    /// The session that a login attempt has given the connection.
    pub new_session: Option<Session>,
    /// The client has given the connection up, during an outage of this node.
    pub is_abandoned: bool,
    /// The client outvotes stale copies itself, so nothing is hidden from it or recorded.
    pub is_quorum_client: bool,
}

impl Call<'_, '_> {
    #[inline(always)]
    pub fn run(&mut self, step: &mut Step) -> Result<(), Halt> {
        self.await_output()?;
        if !self.get_at_once(step)? {
            self.run_in_full(step)?;
        }
        if step.ends_list {
            self.output.reserve(text::LIST_END.len(), self.cx.buffers);
            self.output.filling.extend_from_slice(text::LIST_END);
        }
        Ok(())
    }

    #[inline(never)]
    fn run_in_full(&mut self, step: &mut Step) -> Result<(), Halt> {
        if step.lookup.is_none() && step.needed_bytes > 0 {
            self.await_memory(step, step.needed_bytes)?;
        }
        let catch_up = self.cx.instance.catch_up.as_deref().filter(|_| !self.is_quorum_client);
        if let Some(catch_up) = catch_up {
            self.prepare_entry(catch_up, step)?;
        }
        let reply = loop {
            match self.attempt(step) {
                Ok(reply) => break reply,
                Err(Stop::Fault(fault)) => break Some(Reply::Fault(fault)),
                Err(Stop::Halt(halt)) => return Err(halt),
                Err(Stop::Retry) => {}
            }
        };
        if let Some(catch_up) = catch_up {
            self.record(catch_up, step, reply);
        }
        match step.request.command {
            Command::Delete(_) => self.cx.counters.cmd_delete.add(1),
            Command::Arithmetic(_) => self.cx.counters.cmd_arithmetic.add(1),
            _ => {}
        }
        match reply {
            Some(Reply::Fault(Fault::OutOfMemory | Fault::DeviceFailed)) => {
                self.cx.counters.server_errors.add(1)
            }
            Some(Reply::Fault(_)) => self.cx.counters.request_errors.add(1),
            _ => {}
        }
        if let Some(reply) = reply {
            self.observe_change(step, &reply);
            self.output.reserve(FRAMING_BYTES, self.cx.buffers);
            step.request.write_reply(&mut self.output.filling, self.input.bytes(), reply);
        }
        if step.request.command.is_last() { Err(Halt::Quit) } else { Ok(()) }
    }

    fn attempt(&mut self, step: &mut Step) -> Result<Option<Reply>, Stop> {
        Ok(Some(match step.request.command {
            Command::Get { key, how } => return self.get(step, key, how),
            Command::GetMany { .. } => Reply::End,
            Command::Describe { .. } => self.describe(step)?,
            Command::Store(storage) => self.store(step, storage)?,
            Command::Arithmetic(arithmetic) => self.arithmetic(step, arithmetic)?,
            Command::Delete(deletion) => self.delete(step, deletion)?,
            Command::FlushAll { delay } => self.flush_all(delay)?,
            Command::Stats(arguments) => self.stats(step, arguments)?,
            Command::Watch(topics) => self.watch(topics),
            Command::Dump(dump) => return Ok(self.dump(dump).map(|()| None)?),
            Command::Version => Reply::Version,
            Command::Verbosity(level) => {
                logging::set_verbosity(level);
                Reply::Ok
            }
            Command::MemoryLimit(mib) => return self.set_memory_limit(step, mib),
            Command::Login(login) => self.log_in(login),
            Command::Mechanisms => Reply::Mechanisms,
            Command::RefreshCerts => self.refresh_certs()?,
            Command::Nodes => {
                let cluster =
                    self.cx.instance.cluster.as_ref().ok_or(Stop::Fault(Fault::Unknown))?;
                let nodes = cluster.describe();
                self.await_reply_room(step, FRAMING_BYTES + nodes.len())?;
                text::write_nodes(&mut self.output.filling, &nodes);
                Reply::End
            }
            Command::Peer(argument) => return self.answer_peer(argument).map(|()| None),
            Command::Noop => Reply::Noop,
            Command::Quit => Reply::Goodbye,
            Command::Shutdown { .. } if !self.cx.instance.limits.may_shut_down => {
                Reply::Fault(Fault::ShutdownForbidden)
            }
            Command::Shutdown { has_valid_mode: false } => Reply::Fault(Fault::BadShutdownMode),
            Command::Shutdown { .. } => {
                tracing::info!("stopping, at a client's `shutdown`");
                self.cx.instance.cores.stop();
                return Err(Halt::Quit.into());
            }
            Command::Malformed(fault) | Command::Unframed(fault) => Reply::Fault(fault),
        }))
    }

    #[inline]
    fn await_output(&self) -> Result<(), Halt> {
        let budget = &self.cx.buffers.budget;
        let most = match budget.is_tight() {
            false => BACKLOG_BYTES_MAX,
            true if budget.is_admitted(self.token as usize) => BACKLOG_BYTES_MAX_TIGHT,
            true => UNADMITTED_BYTES_MAX - FRAMING_BYTES,
        };
        let has_room = self.output.backlog_bytes() < most && !self.output.is_sending();
        if has_room || self.output.is_withholding() { Ok(()) } else { Err(Halt::Output) }
    }

    /// Whether the connection is admitted to `bytes` of memory. If not, it has joined the queue.
    #[inline]
    fn grants(&mut self, bytes: usize) -> bool {
        bytes <= UNADMITTED_BYTES_MAX
            || self.cx.buffers.grants(
                self.token as usize,
                Need::Window,
                bytes,
                self.input.capacity(),
            )
    }

    /// Halts the step unless a reply of `bytes` may be added to the output, and makes room for it.
    fn await_reply_room(&mut self, step: &mut Step, bytes: usize) -> Result<(), Halt> {
        self.await_memory(step, self.output.filling.len() + bytes)?;
        self.output.reserve(bytes, self.cx.buffers);
        Ok(())
    }

    /// Halts the step unless `bytes` of memory may be taken. A halted step drops its lookup,
    /// because other connections need that read buffer meanwhile.
    #[inline]
    fn await_memory(&mut self, step: &mut Step, bytes: usize) -> Result<(), Halt> {
        if self.grants(bytes) {
            step.needed_bytes = 0;
            return Ok(());
        }
        (step.lookup, step.needed_bytes) = (None, bytes);
        Err(Halt::Memory)
    }

    /// Resolves the step's lookup against the index as it is now, or halts until its read
    /// completes.
    fn resolve<'s>(&self, step: &'s mut Step) -> Result<&'s mut Lookup, Halt> {
        let (key, want) = target(&step.request.command).expect("the command has a key");
        let (worker, key) = (self.cx.worker, key.of(self.input.bytes()));
        let lookup = step.lookup.get_or_insert_with(|| {
            worker.lookup(self.cx.session.key_space(), key, want, self.token)
        });
        if self.is_quorum_client {
            lookup.reveal();
        }
        if worker.resolve(lookup, key) { Ok(lookup) } else { Err(Halt::Read) }
    }

    /// Like [`Self::resolve`], for a command whose outcome depends on whether the item exists. An
    /// item that cannot be read just now is an error, so that it is not mistaken for an absent one.
    /// A hidden item is deleted, or it could come back without the change that has missed it.
    fn resolve_conclusively<'s>(&mut self, step: &'s mut Step) -> Result<&'s mut Lookup, Stop> {
        let key = step.request.command.key();
        let lookup = self.resolve(step)?;
        if let Some(key) = key.filter(|_| lookup.is_withheld()) {
            self.commit(lookup, key, Change::Delete)?;
            return Err(Stop::Retry);
        }
        if lookup.is_inconclusive() { Err(Refusal::Failed.into()) } else { Ok(lookup) }
    }

    fn commit(&mut self, lookup: &Lookup, key: Span, change: Change<'_>) -> Result<u64, Refusal> {
        self.cx.worker.commit(lookup, key.of(self.input.bytes()), change, &mut self.output.barrier)
    }
}

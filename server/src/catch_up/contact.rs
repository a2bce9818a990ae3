//! The thread that keeps in contact with every listed node, with one task for each.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::Duration;

use core_affinity::CoreId;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use rustls::ClientConfig;
use tokio::net::lookup_host;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::dropper::{Job, Order, Pass};
use super::link::{Failure, Link, Received, TIMEOUT};
use super::peer::Node;
use super::peers::Loss;
use super::signals::Gate;
use super::{CatchUp, now_us};

/// How often a peer is asked, or tried again, unless a client waits for that.
const PERIOD: Duration = Duration::from_millis(100);
const PERIOD_MIN: Duration = Duration::from_millis(1);
/// How often a server that keeps no record is tried again, and a name is resolved again.
const SLOW_PERIOD: Duration = Duration::from_secs(2);
/// A peer that is recovering accepts connections and answers nothing, so one is kept this long.
const ATTEMPT_US_MAX: u64 = 5_000_000;
/// How often an attempt checks whether a client waits for a new one.
const ATTEMPT_STEP: Duration = Duration::from_millis(25);
/// How many long answers may be in memory.
const ANSWERS_MAX: usize = 16;
const REMINDER_US: u64 = 60_000_000;

/// How to speak TLS to a port, if it is spoken there.
type TlsForPort = Box<dyn Fn(u16) -> Option<Arc<ClientConfig>> + Send + Sync>;

/// The thread, which ends within a few milliseconds when this is dropped.
pub struct Links(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

struct Shared {
    catch_up: Arc<CatchUp>,
    tls: TlsForPort,
    permits: Semaphore,
}

impl Links {
    pub fn start(
        catch_up: Arc<CatchUp>,
        tls: TlsForPort,
        data_cpus: &[CoreId],
    ) -> io::Result<Self> {
        let mut cpus = sched_getaffinity(None)?;
        data_cpus.iter().for_each(|cpu| cpus.unset(cpu.id));
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(4).build()?;
        let shared = Arc::new(Shared { catch_up, tls, permits: Semaphore::new(ANSWERS_MAX) });
        let (stop, stopped) = oneshot::channel();
        let body = move || {
            // This fails if the data cores have every CPU, and then it shares them.
            let _ = sched_setaffinity(None, &cpus);
            runtime.spawn(supervise(shared));
            let _ = runtime.block_on(stopped);
            // A lookup of a name cannot be cut short.
            runtime.shutdown_background();
        };
        let thread = std::thread::Builder::new().name("peers".to_owned()).spawn(body)?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().expect("a panic aborts");
        }
    }
}

/// Keeps a task for each node of the list.
async fn supervise(shared: Arc<Shared>) {
    let catch_up = &shared.catch_up;
    while !catch_up.is_open() {
        sleep(5 * PERIOD_MIN).await;
    }
    let (mut tasks, mut reminded_us) = (BTreeMap::new(), None);
    loop {
        let ids = catch_up.peers().tick();
        tasks.retain(|_, task: &mut tokio::task::JoinHandle<()>| !task.is_finished());
        for id in ids {
            tasks.entry(id).or_insert_with(|| tokio::spawn(keep_contact(Arc::clone(&shared), id)));
        }
        let awaited = catch_up.peers().awaited().collect::<Vec<_>>().join(", ");
        if awaited.is_empty() {
            reminded_us = None;
        } else if reminded_us.is_none_or(|at_us| now_us() >= at_us + REMINDER_US) {
            reminded_us = Some(now_us());
            tracing::warn!(
                "the items stay hidden until this node hears from {awaited}; take a node that is \
                 gone for good out of the list, and send SIGHUP"
            );
        }
        sleep(PERIOD).await;
    }
}

/// Runs until the node leaves the list, or turns out to be this one.
async fn keep_contact(shared: Arc<Shared>, id: u64) {
    let Some(node) = shared.catch_up.peers().node(id) else { return };
    let demands = shared.catch_up.signals.demands();
    let mut task = Task { shared: &shared, id, node, demands, began_us: 0, resolved: None };
    while shared.catch_up.peers().node(id).is_some() {
        let (failure, pause) = match task.connect().await {
            Ok(link) => {
                let (linked_us, failure) = (now_us(), task.follow(link).await);
                // A refusal tells for sure that a peer is down, so that is sought at once.
                let has_worked = task.began_us > linked_us + PERIOD.as_micros() as u64;
                (failure, if has_worked { 10 * PERIOD_MIN } else { PERIOD })
            }
            Err(failure) if failure.loss == Loss::NoRecord => (Some(failure), SLOW_PERIOD),
            Err(failure) => (Some(failure), PERIOD),
        };
        let Some(failure) = failure else { return };
        task.report(&failure);
        task.rest(pause, false).await;
    }
}

/// Whether drops that a drive has refused need not be tried again. The keys of a drive that has
/// failed are misses for the rest of this run, so it is enough that the next one starts empty.
fn give_up_drops(catch_up: &CatchUp) -> bool {
    let has_failed = catch_up.store.stats().failed_devices > 0;
    if has_failed && !catch_up.is_tainted.swap(true, SeqCst) {
        catch_up.signals.note_news();
    }
    has_failed
}

struct Task<'a> {
    shared: &'a Shared,
    id: u64,
    node: Node,
    demands: watch::Receiver<u64>,
    /// When the last question, or the wait for a connection, began.
    began_us: u64,
    resolved: Option<(u64, Vec<SocketAddr>)>,
}

impl Task<'_> {
    fn report(&self, Failure { loss, cause }: &Failure) {
        self.shared.catch_up.peers().lose(self.id, *loss, self.began_us, cause);
    }

    /// Whether a lost peer must be tried again at once.
    fn is_urgent(&self, since_us: u64) -> bool {
        let signals = &self.shared.catch_up.signals;
        signals.returned_us() > since_us
            || (signals.gate() == Gate::Alone && signals.is_demanded(since_us))
    }

    /// Waits for `period`, or until a client waits for a later question than the last.
    async fn rest(&mut self, period: Duration, is_linked: bool) {
        let wait = async {
            loop {
                sleep(PERIOD_MIN).await;
                let is_demanded = *self.demands.borrow_and_update() > self.began_us;
                if is_demanded && (is_linked || self.is_urgent(self.began_us)) {
                    return;
                }
                let _ = self.demands.changed().await;
            }
        };
        let _ = timeout(period, wait).await;
    }

    async fn connect(&mut self) -> Result<Link, Failure> {
        let (shared, node, started_us) = (self.shared, self.node.clone(), now_us());
        let is_fresh = |&(at_us, _): &(u64, _)| started_us < at_us + SLOW_PERIOD.as_micros() as u64;
        let mut resolved = self.resolved.take().filter(is_fresh);
        self.began_us = started_us;
        let outcome = {
            let mut attempt = pin!(async {
                if resolved.is_none() {
                    let found = lookup_host((&*node.host, node.port)).await;
                    resolved = Some((now_us(), found.into_iter().flatten().collect()));
                }
                let addresses = resolved.as_ref().map_or(&[][..], |(_, addresses)| addresses);
                if addresses.is_empty() {
                    let cause = "its name does not resolve".to_owned();
                    return Err(Failure { loss: Loss::Silence, cause });
                }
                let tls = (shared.tls)(node.port);
                Link::open(&shared.catch_up, (&node, addresses), tls, &shared.permits).await
            });
            loop {
                if let Ok(outcome) = timeout(ATTEMPT_STEP, &mut attempt).await {
                    break outcome;
                }
                let now_us = now_us();
                if now_us >= started_us + ATTEMPT_US_MAX || self.is_urgent(started_us) {
                    break Err(Failure::silence());
                }
                if now_us >= self.began_us + TIMEOUT.as_micros() as u64 {
                    self.report(&Failure::silence());
                    self.began_us = now_us;
                }
            }
        };
        self.resolved = resolved;
        // An attempt that began before a client came says nothing of the network since.
        self.began_us = started_us;
        outcome
    }

    /// Asks until the link fails. Returns none if the node has left the list.
    async fn follow(&mut self, mut link: Link) -> Option<Failure> {
        let Shared { catch_up, permits, .. } = self.shared;
        let mut has_undurable_drops = false;
        loop {
            let asked = catch_up.peers().ask(self.id)?;
            self.began_us = asked.at_us;
            let Received { reply: answer, entries, _permit } =
                match link.ask(asked.question, permits).await {
                    Ok(received) => received,
                    Err(failure) => return Some(failure),
                };
            if let Some(other) = catch_up.peers().other_with(self.id, answer.sender.record) {
                let cause = format!("it has the store of {}; check the list", other.name);
                return Some(Failure { loss: Loss::Refusal, cause });
            }
            let order = catch_up.peers().hear((self.id, link.process), asked, &answer);
            let empties = order.as_ref().is_some_and(|order| order.reason_to_empty.is_some());
            has_undurable_drops |= empties || (order.is_some() && !entries.is_empty());
            let is_needed = |order: &Order| has_undurable_drops || order.pass == Pass::Deferred;
            if let Some(order) = order.filter(is_needed) {
                let (is_last, (done, outcome)) = (order.is_last, oneshot::channel());
                let drops = catch_up.counts.drops.load(SeqCst);
                let is_live = order.pass == Pass::Drop;
                catch_up.jobs.push(Job { order, entries, done });
                if outcome.await != Ok(true) && !give_up_drops(catch_up) {
                    sleep(PERIOD).await;
                    continue;
                }
                has_undurable_drops = !is_last;
                if is_live && catch_up.counts.drops.load(SeqCst) > drops {
                    catch_up.peers().note_drop(self.id);
                }
            }
            drop(_permit);
            if catch_up.peers().advance(self.id, asked, &answer, empties) {
                let seeks_witness = catch_up.signals.holds_replies();
                self.rest(if seeks_witness { 10 * PERIOD_MIN } else { PERIOD }, true).await;
            }
        }
    }
}

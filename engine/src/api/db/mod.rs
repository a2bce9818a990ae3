//! The blocking interface, for programs that use the engine without the server.
//!
//! ```text
//!   a caller's thread:  Handle ──► a free worker ──► Call: lookups, reads, commits
//!   the Db's threads:   one for each drive: recovery, writes, flushes, the superblock, reclaim
//! ```
//!
//! A call borrows a worker and gives it back, so between calls a handle holds nothing that anyone
//! could wait for.

mod call;
mod handle;
mod keys;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

pub use handle::{Handle, Swap};
pub use keys::Keys;

use crate::api::store::{Status, Store};
use crate::api::worker::{Events, UnstartedWorker};
use crate::base::clock::Now;
use crate::base::config::Config;
use crate::base::error::{Doing, Error, Result};

/// A worker that callers take turns on. It is empty once the store is closed.
type SharedWorker = CachePadded<Mutex<Option<UnstartedWorker>>>;

/// An open store, and the threads that write, flush and reclaim for it.
///
/// Dropping it closes it, as [`Self::close`] does, but can only log a failure.
pub struct Db {
    store: Store,
    workers: Arc<[SharedWorker]>,
    handles: AtomicUsize,
    stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl Db {
    /// Opens the store on `config.devices`, or makes one if they are all blank or absent, and
    /// returns when it has recovered. Up to `config.cores` calls can then run at once.
    pub fn open(config: &Config) -> Result<Self> {
        if config.cores == 0 {
            return Err(Error::Invalid("no call can run on 0 cores; give 1 or more".to_owned()));
        }
        if config.tenants {
            return Err(Error::Invalid(
                "a Db has no tenants; unset Config::tenants, or use the non-blocking interface"
                    .to_owned(),
            ));
        }
        // The first workers become the drives' writers, each on a thread of its own.
        let own = config.devices.len();
        let all = Config { cores: config.cores.saturating_add(own), ..config.clone() };
        let (store, mut writers) = Store::open(&all)?;
        let shared = |worker| Mutex::new(Some(worker)).into();
        let workers = writers.split_off(own).into_iter().map(shared).collect();
        let mut db = Self {
            store,
            workers,
            handles: AtomicUsize::new(0),
            stopping: Arc::default(),
            threads: Vec::new(),
        };
        let spawned = writers.into_iter().try_for_each(|worker| db.spawn(worker));
        // A writer stops only once all workers have stopped. The workers without a thread count as
        // stopped from the start, because `stop` drops them before it stops the writers.
        (db.threads.len()..all.cores).for_each(|_| db.store.state().cores().note_stopped());
        spawned?;
        let has_ended = || {
            !matches!(db.store.status(), Status::Recovering { .. })
                || db.store.state().drives().iter().any(|drive| drive.has_failed())
        };
        db.handle().call(|call| {
            call.wait(|_| has_ended().then_some(()));
            Ok(())
        })?;
        match db.store.status() {
            Status::Ready => Ok(db),
            _ => Err(db.close().err().unwrap_or(Error::Closed)),
        }
    }

    /// A handle for one thread. It holds no resources between calls.
    pub fn handle(&self) -> Handle {
        let number = self.handles.fetch_add(1, Ordering::Relaxed);
        Handle::new(Arc::clone(&self.workers), number % self.workers.len())
    }

    /// Waits for the calls in progress, makes everything durable, and releases the devices.
    /// Handles that are left give [`Error::Closed`].
    pub fn close(mut self) -> Result<()> {
        self.stop()
    }

    fn spawn(&mut self, worker: UnstartedWorker) -> Result<()> {
        let (store, stopping) = (self.store.clone(), Arc::clone(&self.stopping));
        let thread = std::thread::Builder::new().name(format!("windrow-{}", self.threads.len()));
        let spawned = thread.spawn(move || serve(worker, FailOnPanic(store), &stopping));
        self.threads.push(spawned.doing(|| "start a thread for the store".to_owned())?);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.workers.iter().for_each(|worker| *worker.lock() = None);
        self.stopping.store(true, Ordering::SeqCst);
        self.store.state().cores().wake_all();
        let panicked = || Err(Error::Failed(self.store.state().drives()[0].name().to_owned()));
        let outcomes =
            self.threads.drain(..).map(|thread| thread.join().unwrap_or_else(|_| panicked()));
        outcomes.fold(Ok(()), Result::and)
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::error!("{error}");
        }
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Db").field("status", &self.store.status()).finish_non_exhaustive()
    }
}

/// The body of one of the store's own threads.
fn serve(worker: UnstartedWorker, _guard: FailOnPanic, stopping: &AtomicBool) -> Result<()> {
    let mut worker = worker.start();
    while !stopping.load(Ordering::SeqCst) {
        if !worker.poll(Now::read(), &mut Events::default()) {
            worker.idle();
        }
    }
    worker.close()
}

/// Turns a thread's panic into errors for the callers, who would otherwise wait for it for ever.
struct FailOnPanic(Store);

impl Drop for FailOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let cause = std::io::Error::other("the store's thread panicked");
            self.0.state().drives().iter().for_each(|drive| drive.fail(&cause));
            self.0.state().cores().wake_all();
        }
    }
}

//! The blocking interface, for programs that use the engine without the server.
//!
//! ```text
//!   a caller's thread:  Handle ──► a free seat ──► Call: lookups, reads, commits
//!   the Db's threads:   one for each drive: recovery, writes, flushes, the root, reclaim
//! ```
//!
//! A call borrows a core and gives it back, so between calls a handle holds nothing that anyone
//! could wait for.

mod call;
mod handle;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;

pub use handle::Handle;

use crate::clock::Now;
use crate::config::Config;
use crate::error::{Doing, Error, Result};
use crate::store::{Status, Store};
use crate::worker::{Core, Events};

/// A core that callers take turns on. It is empty once the store is closed.
type Seat = Mutex<Option<Core>>;

/// An open store, and the threads that write, flush and reclaim for it.
///
/// Dropping it closes it, as [`Self::close`] does, but can only log a failure.
pub struct Db {
    store: Store,
    seats: Arc<[Seat]>,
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
        // The first cores are the drives' writers.
        let own = config.devices.len();
        let all = Config { cores: config.cores.saturating_add(own), ..config.clone() };
        let (store, mut cores) = Store::open(&all)?;
        let seats = cores.split_off(own).into_iter().map(|core| Mutex::new(Some(core))).collect();
        let mut db = Self {
            store,
            seats,
            handles: AtomicUsize::new(0),
            stopping: Arc::default(),
            threads: Vec::new(),
        };
        let spawned = cores.into_iter().try_for_each(|core| db.spawn(core));
        // Writers stop when no core runs. Only the threads count, as the seats are emptied first.
        db.store.0.cores_running.store(db.threads.len(), Ordering::SeqCst);
        spawned?;
        let has_ended = || {
            !matches!(db.store.status(), Status::Recovering { .. })
                || db.store.0.drives.iter().any(|drive| drive.has_failed())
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

    /// A way to the store for one thread. It costs nothing while it makes no call.
    pub fn handle(&self) -> Handle {
        let number = self.handles.fetch_add(1, Ordering::Relaxed);
        Handle::new(Arc::clone(&self.seats), number % self.seats.len())
    }

    /// Waits for the calls in progress, makes everything durable, and releases the devices.
    /// Handles that are left give [`Error::Closed`].
    pub fn close(mut self) -> Result<()> {
        self.stop()
    }

    fn spawn(&mut self, core: Core) -> Result<()> {
        let (store, stopping) = (self.store.clone(), Arc::clone(&self.stopping));
        let thread = std::thread::Builder::new().name(format!("windrow-{}", self.threads.len()));
        let spawned = thread.spawn(move || serve(core, FailOnPanic(store), &stopping));
        self.threads.push(spawned.doing(|| "start a thread for the store".to_owned())?);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.seats.iter().for_each(|seat| *seat.lock() = None);
        self.stopping.store(true, Ordering::SeqCst);
        self.store.0.wake_all();
        let panicked = || Err(Error::Failed(self.store.0.drives[0].name().to_owned()));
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
fn serve(core: Core, _guard: FailOnPanic, stopping: &AtomicBool) -> Result<()> {
    let mut worker = core.start();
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
            self.0.0.drives.iter().for_each(|drive| drive.fail(&cause));
            self.0.0.wake_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::DeviceSpec;

    #[test]
    fn a_failed_drive_makes_every_call_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let device = DeviceSpec::path(folder.path().join("store"), Some(16 << 20));
        let db = Db::open(&Config::new(vec![device])).unwrap();
        let handle = db.handle();
        handle.put(b"k", b"a", None).unwrap();
        db.store.0.drives[0].fail(&std::io::Error::other("a test says so"));
        for outcome in [
            handle.get(b"k").map(drop),
            handle.put(b"k", b"b", None),
            handle.put(b"k", &[0; 100_000], None),
            handle.delete(b"k").map(drop),
            handle.flush(),
        ] {
            assert!(matches!(outcome, Err(Error::OutOfService(_))), "{outcome:?}");
        }
        assert!(matches!(db.close(), Err(Error::Failed(_))));
    }
}

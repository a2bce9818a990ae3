//! Asks for files to be read again, or for another memory limit. Both block, so a thread of its own
//! does them.

use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::task::Poll;
use std::time::{Duration, Instant};

/// How many requests may wait for the thread.
const REQUESTS_MAX: usize = 64;
/// How long a client waits for the thread.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Takes the outcome of a request, and the cause if it has failed.
type Reporter = SyncSender<Result<(), String>>;

pub enum Reload {
    /// What SIGHUP asks for.
    Everything,
    /// What `refresh_certs` asks for.
    Certificates(Reporter),
    /// What `cache_memlimit` asks for, in bytes.
    MemoryLimit(u64, Reporter),
}

pub struct Reloads(SyncSender<Reload>);

impl Reloads {
    /// The requests arrive at the receiver.
    pub fn new() -> (Self, Receiver<Reload>) {
        let (sender, receiver) = sync_channel(REQUESTS_MAX);
        (Self(sender), receiver)
    }

    /// Returns false if too many requests wait already.
    pub fn everything(&self) -> bool {
        self.0.try_send(Reload::Everything).is_ok()
    }

    pub fn ask(&self, request: impl FnOnce(Reporter) -> Reload) -> Outcome {
        let (reporter, receiver) = sync_channel(1);
        // A request that finds no room is dropped, which its receiver sees.
        let _ = self.0.try_send(request(reporter));
        Outcome { receiver, started: Instant::now() }
    }
}

/// The outcome of a client's request, once it is known.
pub struct Outcome {
    receiver: Receiver<Result<(), String>>,
    started: Instant,
}

impl Outcome {
    pub fn poll(&self) -> Poll<Result<(), String>> {
        match self.receiver.try_recv() {
            Ok(outcome) => Poll::Ready(outcome),
            Err(TryRecvError::Empty) if self.started.elapsed() < TIMEOUT => Poll::Pending,
            Err(_) => {
                let cause = "a reload takes too long, and may yet finish; check the file systems";
                tracing::warn!("{cause}");
                Poll::Ready(Err(cause.to_owned()))
            }
        }
    }
}

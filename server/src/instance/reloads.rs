//! Asks for files to be read again. That blocks, so a thread of its own does it.

use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::task::Poll;
use std::time::{Duration, Instant};

/// How many requests may wait for the thread.
const REQUESTS_MAX: usize = 64;
/// How long a client waits for the certificates to be read.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Reload {
    /// What SIGHUP asks for.
    Everything,
    /// What `refresh_certs` asks for. The sender is told whether they could be read.
    Certificates(SyncSender<bool>),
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

    pub fn certificates(&self) -> Refresh {
        let (sender, outcome) = sync_channel(1);
        // A request that finds no room is dropped, which its receiver sees.
        let _ = self.0.try_send(Reload::Certificates(sender));
        Refresh { outcome, started: Instant::now() }
    }
}

/// A refresh of the certificates that has been asked for.
pub struct Refresh {
    outcome: Receiver<bool>,
    started: Instant,
}

impl Refresh {
    /// Whether it has succeeded.
    pub fn poll(&self) -> Poll<bool> {
        match self.outcome.try_recv() {
            Ok(has_succeeded) => Poll::Ready(has_succeeded),
            Err(TryRecvError::Empty) if self.started.elapsed() < REFRESH_TIMEOUT => Poll::Pending,
            Err(_) => {
                tracing::warn!("reading the certificates takes too long; check their file system");
                Poll::Ready(false)
            }
        }
    }
}

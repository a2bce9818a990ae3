//! Notifies systemd of the server's state, if the server runs under it.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

/// How much longer a start may take after each report of progress.
const EXTENSION_US: u32 = 30_000_000;

/// Reports the progress of a start.
pub fn starting(status: &str) {
    tell(&[NotifyState::Status(status), NotifyState::ExtendTimeoutUsec(EXTENSION_US)]);
}

pub fn ready() {
    tell(&[NotifyState::Ready, NotifyState::Status("serving")]);
}

/// Sets the line that `systemctl status` shows.
pub fn status(status: &str) {
    tell(&[NotifyState::Status(status)]);
}

pub fn stopping() {
    tell(&[NotifyState::Stopping, NotifyState::Status("stopping")]);
}

fn tell(states: &[NotifyState<'_>]) {
    if let Err(cause) = sd_notify::notify(states) {
        tracing::warn!("cannot reach the service manager at $NOTIFY_SOCKET: {cause}");
    }
}

/// Sends systemd's keep-alive only while every core's loop is running.
pub struct Watchdog {
    pub period: Duration,
    due: Instant,
    /// Each core's count of turns at the last keep-alive.
    turns: Vec<u64>,
}

impl Watchdog {
    pub fn if_asked_for() -> Option<Self> {
        let timeout = sd_notify::watchdog_enabled()?;
        Some(Self { period: timeout / 4, due: Instant::now(), turns: Vec::new() })
    }

    /// Notifies the manager if that is due and every core's count of `turns` has risen. Returns
    /// whether it did, in which case the caller must wake the cores so that idle ones turn again.
    pub fn poll(&mut self, turns: impl ExactSizeIterator<Item = u64> + Clone) -> bool {
        self.turns.resize(turns.len(), 0);
        let notifies = Instant::now() >= self.due
            && turns.clone().zip(&self.turns).all(|(new, &old)| new > old);
        if notifies {
            tell(&[NotifyState::Watchdog]);
            self.due = Instant::now() + self.period;
            self.turns = turns.collect();
        }
        notifies
    }
}

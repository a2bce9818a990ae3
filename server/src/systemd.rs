//! What a service manager is told, if the server runs under one.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use crate::instance::Instance;

/// How much longer a start may take after each report of progress.
const EXTENSION_US: u32 = 30_000_000;

pub fn recovering(percent: impl std::fmt::Display) {
    let status = format!("recovering: {percent}%");
    tell(&[NotifyState::Status(&status), NotifyState::ExtendTimeoutUsec(EXTENSION_US)]);
}

pub fn ready() {
    tell(&[NotifyState::Ready, NotifyState::Status("serving")]);
}

pub fn stopping() {
    tell(&[NotifyState::Stopping, NotifyState::Status("stopping")]);
}

fn tell(states: &[NotifyState<'_>]) {
    if let Err(cause) = sd_notify::notify(states) {
        tracing::warn!("cannot reach the service manager at $NOTIFY_SOCKET: {cause}");
    }
}

/// Vouches for the server only while every core's loop turns.
pub struct Watchdog {
    pub period: Duration,
    due: Instant,
}

impl Watchdog {
    pub fn if_asked_for() -> Option<Self> {
        let timeout = sd_notify::watchdog_enabled()?;
        Some(Self { period: timeout / 4, due: Instant::now() })
    }

    pub fn poll(&mut self, instance: &Instance) {
        let marks = instance.cores.iter().map(|core| &core.has_turned);
        if Instant::now() >= self.due && marks.clone().all(|mark| mark.load(Ordering::Relaxed)) {
            tell(&[NotifyState::Watchdog]);
            self.due = Instant::now() + self.period;
            marks.for_each(|mark| mark.store(false, Ordering::Relaxed));
            instance.wake_cores();
        }
    }
}

//! Polls the drives' health and wear. The query blocks, so it runs on a thread of its own.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use windrow_engine::host::Health;
use windrow_engine::nonblocking::Store;

const PERIOD: Duration = Duration::from_secs(60);

/// The name and the latest report of each drive that reports its health.
#[derive(Default)]
pub struct HealthMonitor(Mutex<Vec<(String, Health)>>);

impl HealthMonitor {
    pub fn read(&self) -> MutexGuard<'_, Vec<(String, Health)>> {
        self.0.lock().expect("a panic aborts")
    }

    /// Refreshes the reports until the sender of `stop` is dropped.
    pub fn run(&self, store: &Store, stop: &Receiver<()>) {
        loop {
            let new = store.health();
            let old = std::mem::replace(&mut *self.read(), new.clone());
            for (name, health) in &new {
                let before = old.iter().find(|(other, _)| other == name).map(|(_, health)| health);
                report(name, before, health);
            }
            if stop.recv_timeout(PERIOD) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }
}

/// Describes a drive's health for the log, as a phrase that follows the drive's name.
pub fn describe(health: &Health) -> String {
    let Health { used_percent, spare_percent, temperature_celsius, media_errors, .. } = health;
    format!(
        "has used {used_percent}% of its rated life, has {spare_percent}% of its spare flash and \
         {media_errors} media errors, and is at {temperature_celsius} °C"
    )
}

fn report(name: &str, before: Option<&Health>, health: &Health) {
    if before.is_none() {
        tracing::info!("{name} {}", describe(health));
    }
    if health.warnings & !before.map_or(0, |before| before.warnings) != 0 {
        tracing::warn!("{name} warns of: {}; cool or replace it", health.concerns().join(", "));
    }
}

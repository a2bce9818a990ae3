//! Closes connections that are stalled, are idle, or have not logged in.

use std::time::Duration;

use windrow_engine::nonblocking::Worker;

use super::{Core, IDLE_PERIOD_US, STALL_PERIOD_US};
use crate::access::Session;
use crate::metrics::Activity;
use crate::net::{Net, readiness};

/// Closing a connection that holds less would gain too little.
const STALLED_BYTES_MIN: usize = 4 << 10;
/// How long a client has for its TLS handshake, for its login with tenants, and to prove that it is a peer.
const LOGIN_TIMEOUT_US: u64 = 10_000_000;

impl<N: Net> Core<'_, N> {
    /// While memory is short, closes the connections that hold some and have long made no progress.
    pub(super) fn close_stalled(&mut self) {
        if self.now_us < self.stall_check_at_us + STALL_PERIOD_US || !self.buffers.budget.is_short()
        {
            return;
        }
        self.stall_check_at_us = self.now_us;
        for id in 0..self.connections.len() {
            let Some(connection) = &self.connections[id] else { continue };
            let budget = &self.buffers.budget;
            if !matches!(connection.activity(), Activity::Sending | Activity::Receiving)
                || budget.held_by(id) < STALLED_BYTES_MIN
            {
                self.stalls.forget(id);
                continue;
            }
            let [unread, unsent] = self.net.socket(id).map_or([0; 2], readiness::queued_bytes);
            let progress = [connection.moved_bytes(), unread, unsent];
            if self.stalls.is_stalled(id, progress, self.now_us) && budget.is_short() {
                tracing::debug!("closing a stalled connection to free memory");
                self.handle.counters.stalled_kicks.add(1);
                self.close(id);
            }
        }
    }

    /// Closes the connections that have been idle for the idle timeout. As in memcached, one that
    /// is in the middle of a value or a reply is not idle. Also closes those that are late with
    /// their handshake or login, which could otherwise use up the limit on connections.
    pub(super) fn close_idle(&mut self, worker: &Worker) {
        let (timeout, has_tenants) =
            (self.instance.limits.idle_timeout, self.instance.access.tenants.is_some());
        let has_handshakes = self.instance.tls.is_some() || self.instance.catch_up.is_some();
        if (timeout.is_none() && !has_tenants && !has_handshakes)
            || self.now_us < self.idle_check_at_us + IDLE_PERIOD_US
            || !worker.is_ready()
        {
            return;
        }
        self.ready_at_us = self.ready_at_us.min(self.now_us);
        self.idle_check_at_us = self.now_us;
        for id in 0..self.connections.len() {
            let Some(connection) = &self.connections[id] else { continue };
            let is_unidentified = connection.is_handshaking()
                || match connection.session() {
                    Session::Anonymous => has_tenants,
                    session => matches!(session, Session::Surplus | Session::Challenged(_)),
                };
            if is_unidentified
                && self.now_us >= self.opened_at_us[id].max(self.ready_at_us) + LOGIN_TIMEOUT_US
            {
                tracing::debug!(
                    "closing a connection that did not finish its handshake or login in time"
                );
                self.close(id);
            } else if timeout.is_some_and(|timeout| {
                Duration::from_micros(self.now_us - self.served_at_us[id]) >= timeout
            }) && connection.activity() == Activity::Idle
                && !self.runnable.contains(id)
                && !connection.session().is_peer()
                && !connection.is_watching()
            {
                tracing::debug!("closing an idle connection");
                self.handle.counters.idle_kicks.add(1);
                self.close(id);
            }
        }
    }
}

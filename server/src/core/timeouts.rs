//! Closes connections that are stalled, are idle, or have not logged in.

use std::time::Duration;

use windrow_engine::nonblocking::Worker;

use super::{Core, IDLE_PERIOD_US, STALL_PERIOD_US};
use crate::connection::Connection;
use crate::net::Net;

/// When memory runs out, a connection that has waited this long for its client may be closed.
const STALL_US: u64 = 200_000;
/// How long a client has for its TLS handshake, and with tenants for its login too.
const LOGIN_TIMEOUT_US: u64 = 10_000_000;

impl<N: Net> Core<'_, N> {
    /// Frees memory by closing the connections that have been stalled longest, and lets those
    /// that wait for memory try again.
    pub(super) fn close_stalled(&mut self) {
        let due = self.now_us >= self.stall_check_at_us + STALL_PERIOD_US;
        if due && self.buffers.is_exhausted() {
            self.stall_check_at_us = self.now_us;
            let since = |(id, connection): (usize, &Option<Box<Connection>>)| {
                let since_us = connection.as_ref()?.stalled_since_us()?;
                (since_us + STALL_US <= self.now_us).then_some((since_us, id))
            };
            let mut stalled: Vec<_> =
                self.connections.iter().enumerate().filter_map(since).collect();
            stalled.sort_unstable();
            for (_, id) in stalled {
                if self.buffers.is_exhausted() {
                    tracing::debug!("closing a stalled connection to free memory");
                    self.handle.counters.stalled_kicks.add(1);
                    self.close(id);
                }
            }
        }
        if due || !self.buffers.is_exhausted() {
            self.await_memory.drain().for_each(|id| self.runnable.add(id));
        }
    }

    /// Closes the connections that have been idle for the idle timeout. As in memcached, one that
    /// is in the middle of a value or a reply is not idle. Also closes those that are late with
    /// their handshake or login, which could otherwise use up the limit on connections.
    pub(super) fn close_idle(&mut self, worker: &Worker) {
        let (timeout, has_tenants) =
            (self.instance.limits.idle_timeout, self.instance.access.tenants.is_some());
        if (timeout.is_none() && !has_tenants && self.instance.tls.is_none())
            || self.now_us < self.idle_check_at_us + IDLE_PERIOD_US
            || !worker.is_ready()
        {
            return;
        }
        self.ready_at_us = self.ready_at_us.min(self.now_us);
        self.idle_check_at_us = self.now_us;
        for id in 0..self.connections.len() {
            let Some(connection) = &self.connections[id] else { continue };
            let waits = [&self.runnable, &self.await_engine, &self.await_memory, &self.await_time];
            let is_unidentified = connection.is_handshaking()
                || (has_tenants && connection.session().tenant().is_none());
            if is_unidentified
                && self.now_us >= self.opened_at_us[id].max(self.ready_at_us) + LOGIN_TIMEOUT_US
            {
                tracing::debug!(
                    "closing a connection that did not finish its handshake or login in time"
                );
                self.close(id);
            } else if timeout.is_some_and(|timeout| {
                Duration::from_micros(self.now_us - self.served_at_us[id]) >= timeout
            }) && connection.stalled_since_us().is_none()
                && !waits.iter().any(|set| set.contains(id))
            {
                tracing::debug!("closing an idle connection");
                self.handle.counters.idle_kicks.add(1);
                self.close(id);
            }
        }
    }
}

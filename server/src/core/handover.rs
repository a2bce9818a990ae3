//! A core's part in an upgrade in place: it ends what cannot be handed over, suspends its other
//! connections, and in the new program resumes them.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use windrow_engine::nonblocking::Worker;

use super::Core;
use crate::connection::Suspended;
use crate::instance::{Drain, NewConnection};
use crate::net::{Detached, Net, readiness};

/// A connection that a core has given up.
pub type Handed = (OwnedFd, Suspended);

#[derive(Default)]
pub(super) struct Draining {
    pub drain: Drain,
    /// The connections that are to close, and how many steps each had finished at the time.
    pub connections: HashMap<usize, u64>,
}

impl<N: Net> Core<'_, N> {
    /// Closes TLS connections as they reach the end of a request.
    #[cold]
    pub(super) fn drain(&mut self, drain: Drain) {
        let is_new = std::mem::replace(&mut self.draining.drain, drain) != drain;
        if drain == Drain::Nothing {
            self.draining.connections.clear();
        } else if self.instance.tls.is_some() && (is_new || drain == Drain::Everything) {
            for (id, connection) in self.connections.iter().enumerate() {
                if let Some(connection) = connection.as_ref().filter(|one| one.uses_tls())
                    && (drain == Drain::Everything || !connection.is_at_rest())
                {
                    self.draining.connections.entry(id).or_insert(connection.finished_steps());
                }
            }
        }
        if drain == Drain::Everything {
            self.net.plain.stop_receiving();
        }
        for (&id, &finished_steps) in &self.draining.connections {
            if let Some(connection) = &mut self.connections[id]
                && (connection.is_between_requests()
                    || connection.finished_steps() > finished_steps)
                && connection.stop_receiving()
            {
                self.runnable.add(id);
            }
        }
        if self.draining.connections.is_empty()
            && (drain != Drain::Everything || self.net.plain.is_quiet())
        {
            self.handle.note_drained(drain);
        }
    }

    pub(super) fn suspend_connections(mut self) -> Vec<Handed> {
        self.take_new_connections();
        for id in 0..self.connections.len() {
            if self.connections[id].as_ref().is_some_and(|connection| connection.uses_tls()) {
                self.close(id);
            }
        }
        let detached = self.net.detach(|id, event| {
            if let Some(connection) = &mut self.connections[id] {
                let (counters, buffers) = (&self.handle.counters, &mut self.buffers);
                connection.handle(id, event, self.instance, counters, buffers, self.now_us);
            }
        });
        let suspend = |Detached { id, socket, unsent }| {
            Some((socket, self.connections[id].take()?.suspend(unsent, self.instance)?))
        };
        detached.into_iter().filter_map(suspend).collect()
    }

    pub(super) fn resume_connections(
        &mut self,
        inherited: Vec<(NewConnection, Suspended)>,
        worker: &Worker,
    ) {
        for (connection, suspended) in inherited {
            let service = connection.service;
            readiness::clear_low_water(connection.socket.as_fd());
            self.handle.connection_inherited();
            let Some(id) = self.add_socket(connection) else { continue };
            match suspended.resume(
                (id, service),
                self.number,
                self.instance,
                worker,
                &mut self.buffers,
            ) {
                Some(connection) => self.connections[id] = Some(connection.into()),
                None => self.close(id),
            }
        }
    }
}

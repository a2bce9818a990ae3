//! A connection on its way through an upgrade in place: as bytes, which any release can parse.

use serde::{Deserialize, Serialize};
use windrow_engine::nonblocking::{Now, Worker};

use super::Connection;
use super::parsing::Parsing;
use super::state::{Phase, Transport};
use crate::access::Identity;
use crate::catch_up::Arrival;
use crate::command::SuspendedTransfer;
use crate::instance::Instance;
use crate::net::buffers::BufferPool;
use crate::net::listen::Service;
use crate::protocol::Protocol;
use crate::protocol::text::Topics;
use crate::traffic::Watch;

#[derive(Serialize, Deserialize)]
pub struct Suspended {
    identity: Identity,
    protocol: Option<Protocol>,
    /// It ends once its replies are sent.
    is_closing: bool,
    is_quorum_client: bool,
    is_abandoned: bool,
    /// How much of the input, and of what follows, is the body of a refused request.
    skip_bytes: usize,
    /// The work that has been done on the input's first request.
    transfer: Option<SuspendedTransfer>,
    watched: Option<Topics>,
    /// The requests that are not answered, and the replies that are not sent. These may acknowledge
    /// any change, as the store is stopped cleanly before they go.
    #[serde(skip)]
    pub input: Vec<u8>,
    #[serde(skip)]
    pub output: Vec<u8>,
}

impl Connection {
    pub fn uses_tls(&self) -> bool {
        self.transport != Transport::Plain
    }

    /// Whether no part of a request has come that is not yet carried out.
    pub fn is_between_requests(&self) -> bool {
        self.input.bytes().is_empty() && !self.is_mid_record && !self.is_handshaking()
    }

    /// Whether it has no request and no reply under way.
    pub fn is_at_rest(&self) -> bool {
        self.is_between_requests() && self.output.is_empty()
    }

    pub fn finished_steps(&self) -> u64 {
        self.finished_steps
    }

    /// `unsent` is what the network has not sent. Returns none if the connection must close.
    pub fn suspend(mut self, unsent: Vec<u8>, instance: &Instance) -> Option<Suspended> {
        let identity =
            instance.access.identify(&self.session).filter(|_| self.phase != Phase::Broken)?;
        self.unparse();
        if let Some(watch) = &self.watch {
            watch.take_lines(|lines| self.output.filling.extend_from_slice(lines));
        }
        Some(Suspended {
            identity,
            protocol: self.protocol,
            is_closing: self.phase == Phase::Closing,
            is_quorum_client: self.is_quorum_client,
            is_abandoned: self.arrival.is_abandoned(),
            skip_bytes: self.skip_bytes,
            transfer: self.transfer.and_then(|one| one.suspend(instance.limits.item_bytes)),
            watched: self.watch.as_ref().map(Watch::topics),
            input: self.input.bytes().to_vec(),
            output: self.output.into_bytes(unsent),
        })
    }
}

impl Suspended {
    /// Returns none if the new flags do not allow the connection, or its request cannot go on.
    pub fn resume(
        self,
        (id, service): (usize, Service),
        core: usize,
        instance: &Instance,
        worker: &Worker,
        buffers: &mut BufferPool,
    ) -> Option<Connection> {
        let is_foreign = service.protocol.zip(self.protocol).is_some_and(|(new, old)| new != old);
        let session = instance.access.resume(&self.identity).filter(|_| !is_foreign)?;
        let mut connection = Connection::new(Default::default(), service);
        if let Some(transfer) = &self.transfer {
            connection.transfer =
                Some(transfer.resume(worker, session.key_space(), id as u64)?.into());
        }
        if let Some(topics) = self.watched {
            instance.limits.may_watch.then_some(())?;
            connection.watch = Some(instance.watch(&session, topics, core)?);
            connection.parsing = Parsing::Fenced;
        }
        connection.begin_session(session, Now::read().monotonic_us());
        connection.protocol = self.protocol.or(service.protocol);
        connection.skip_bytes = self.skip_bytes;
        connection.is_quorum_client = self.is_quorum_client;
        connection.arrival = Arrival::resumed(self.is_abandoned);
        if self.is_closing {
            connection.phase.close_after_replies();
        }
        connection.input.push(&self.input, buffers);
        connection.output.filling = self.output;
        Some(connection)
    }
}

//! A device's way to its controller, which over TCP outlasts any one connection.
//!
//! ```text
//!   connected ──► disconnected ──► connected …
//!       └───────────────┴──► failed
//! ```
//!
//! Each queue has a port, which holds its queue pair while there is a connection. The link's own
//! thread (`monitor.rs`) takes the pairs away and brings new ones, so no core ever waits for a
//! target.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use spdk_sys::Namespace;

use super::controller::{Controller, can_replace};
use super::lock::Lock;
use super::pair::Pair;
use super::session::Session;
use super::snapshot::Snapshot;
use crate::base::doorbell::Doorbell;
use crate::device::Health;
use crate::device::network::Label;
use crate::device::nvme::loss::Loss;
use crate::device::nvme::reservation::{Reservation, Takeover};

pub(super) struct Port {
    /// Once a pair is gone from here, its commands' buffers are free.
    pub pair: Mutex<Option<Pair>>,
    slots: u16,
    doorbell: Arc<Doorbell>,
}

pub(super) struct Link {
    pub name: String,
    /// As the first connection found it.
    pub namespace: Namespace,
    pub timeout: Duration,
    pub label: Label,
    /// Whoever uses the admin queue holds this. A port's lock comes after it.
    connection: Mutex<Connection>,
    is_disconnected: AtomicBool,
    failure: OnceLock<Loss>,
    /// Declared last, so that it is held until the controller is detached.
    _lock: Lock,
}

struct Connection {
    controller: Option<Arc<Controller>>,
    ports: Vec<Arc<Port>>,
    /// Some once the device has been claimed, whether or not its target has reservations.
    reservation: Option<Reservation>,
}

impl Link {
    pub fn new(name: String, controller: Controller, lock: Lock) -> Self {
        Self {
            name,
            namespace: *controller.namespace(),
            timeout: controller.timeout(),
            label: Label::default(),
            connection: Mutex::new(Connection {
                controller: Some(Arc::new(controller)),
                ports: Vec::new(),
                reservation: None,
            }),
            is_disconnected: AtomicBool::new(false),
            failure: OnceLock::new(),
            _lock: lock,
        }
    }

    pub fn is_disconnected(&self) -> bool {
        self.is_disconnected.load(Ordering::Acquire)
    }

    /// What every request ends with once the link has failed.
    pub fn failure(&self) -> Option<io::Error> {
        self.failure.get().map(Loss::error)
    }

    /// What a read ends with while there is no connection.
    pub fn absence(&self) -> io::Error {
        let passing = || io::Error::new(io::ErrorKind::NotConnected, "it is disconnected");
        self.failure().unwrap_or_else(passing)
    }

    pub fn open_port(&self, slots: u16, doorbell: Arc<Doorbell>) -> io::Result<Arc<Port>> {
        let connection = &mut *self.connection.lock();
        let controller = connection.controller.clone().ok_or_else(|| self.absence())?;
        let pair = Mutex::new(Some(Pair::new(controller, slots)?));
        let port = Arc::new(Port { pair, slots, doorbell });
        connection.ports.push(Arc::clone(&port));
        Ok(port)
    }

    pub fn close_port(&self, port: &Arc<Port>) {
        let connection = &mut *self.connection.lock();
        connection.ports.retain(|other| !Arc::ptr_eq(other, port));
        *port.pair.lock() = None;
    }

    pub fn health(&self) -> Option<Health> {
        self.connection.lock().controller.as_ref()?.health()
    }

    pub fn poll_admin(&self) -> Result<(), Loss> {
        self.connection.lock().controller.as_ref().map_or(Ok(()), |one| one.poll_admin())
    }

    /// Reserves the namespace, if its target can do that and it has not been done.
    pub fn claim(&self, mut reservation: Reservation) -> io::Result<()> {
        let connection = &mut *self.connection.lock();
        if connection.reservation.is_none() {
            let controller = connection.controller.as_ref().ok_or_else(|| self.absence())?;
            if controller.namespace().reservable {
                Session::new(controller)
                    .and_then(|mut session| reservation.take(&mut session, Takeover::AnyWindrow))
                    .map_err(|loss| loss.error())?;
            }
            connection.reservation = Some(reservation);
        }
        Ok(())
    }

    /// Ends the connection, if there is one. With a `failure`, there will be no other.
    pub fn disconnect(&self, failure: Option<Loss>) {
        let connection = &mut *self.connection.lock();
        let controller = connection.controller.take();
        controller.iter().for_each(|controller| controller.cut_off(&self.name));
        match failure {
            Some(failure) => drop(self.failure.set(failure)),
            None => self.is_disconnected.store(true, Ordering::Release),
        }
        for port in &connection.ports {
            *port.pair.lock() = None;
            port.doorbell.ring();
        }
        // Dropping the controller detaches it, which the kernel waits for when a drive is removed.
    }

    /// Goes on with a new connection, if that leads to the namespace as it was left.
    pub fn reconnect(&self, controller: Controller, label: &Snapshot) -> Result<(), Loss> {
        if !can_replace(controller.namespace(), &self.namespace) {
            return Err(Loss { may_pass: false, ..Loss::of_namespace() });
        }
        let controller = Arc::new(controller);
        let mut session = Session::new(&controller)?;
        label.verify(&mut session)?;
        let connection = &mut *self.connection.lock();
        if let Some(reservation) = &mut connection.reservation
            && controller.namespace().reservable
        {
            reservation.take(&mut session, Takeover::Own)?;
        }
        drop(session);
        let pairs =
            connection.ports.iter().map(|port| Pair::new(Arc::clone(&controller), port.slots));
        let pairs: Vec<_> = pairs
            .collect::<io::Result<_>>()
            .map_err(|cause| Loss::passing(cause.kind(), format!("it gives no queue: {cause}")))?;
        for (port, pair) in connection.ports.iter().zip(pairs) {
            *port.pair.lock() = Some(pair);
        }
        connection.controller = Some(controller);
        self.is_disconnected.store(false, Ordering::Release);
        connection.ports.iter().for_each(|port| port.doorbell.ring());
        Ok(())
    }
}

impl Drop for Link {
    /// A reservation that cannot be released is taken over at the next start.
    fn drop(&mut self) {
        let Connection { controller, reservation, .. } = self.connection.get_mut();
        let reserved = controller.as_ref().filter(|one| one.namespace().reservable);
        if let Some((controller, reservation)) = reserved.zip(*reservation) {
            let _ =
                Session::new(controller).and_then(|mut session| reservation.release(&mut session));
        }
    }
}

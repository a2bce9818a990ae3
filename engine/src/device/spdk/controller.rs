//! A connected controller: what its queues share.
//!
//! A controller that fails stays failed. After a reset or a new connection, writes that were
//! acknowledged but not flushed may be gone, and a later flush would vouch for them.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use spdk_sys::Namespace;

use super::env::Env;
use super::lock::Lock;
use super::log;
use crate::device::Health;
use crate::device::health::PAGE_BYTES;

/// How long a target keeps a silent connection. Keep-alives go out at half of this, and only while
/// a queue is polled, so it is long enough to span a slow start or stop.
const KEEP_ALIVE_MS: u32 = 300_000;

/// A stop waits for a query of the drive's health, so that is given up soon.
const HEALTH_TIMEOUT_MS: u32 = 1000;

/// SPDK's lists of controllers and PCI devices may be changed by one thread at a time.
static ATTACHING: Mutex<()> = Mutex::new(());

pub(super) enum Address<'a> {
    Pcie(&'a str),
    Tcp { socket: SocketAddr, nqn: &'a str },
}

pub(super) struct Controller {
    raw: NonNull<spdk_sys::Controller>,
    name: String,
    namespace: Namespace,
    timeout: Duration,
    /// SPDK holds its own lock while it waits for an admin command. This one can be tried, so that
    /// a core never waits behind that.
    admin: Mutex<()>,
    /// Set only once the controller is cut off from memory.
    failure: OnceLock<(io::ErrorKind, String)>,
    lock: Option<Lock>,
}

// SAFETY: SPDK ties a controller to no thread, and locks it in each call that changes it.
unsafe impl Send for Controller {}
// SAFETY: as above.
unsafe impl Sync for Controller {}

impl Controller {
    pub fn connect(_: Env, name: &str, to: Address<'_>, timeout: Duration) -> io::Result<Self> {
        let (address, nqn, port) = match to {
            Address::Pcie(address) => (CString::new(address)?, None, 0),
            Address::Tcp { socket, nqn } => {
                (CString::new(numeric_host(socket))?, Some(CString::new(nqn)?), socket.port())
            }
        };
        let nqn = nqn.as_ref().map_or(ptr::null(), |nqn| nqn.as_ptr());
        let address = spdk_sys::Address { address: address.as_ptr(), nqn, port };
        let raw = log::explained(|| {
            let _attaching = ATTACHING.lock();
            // SAFETY: the environment runs, the strings outlive the call, and the lock is held.
            NonNull::new(unsafe {
                spdk_sys::windrow_connect(&address, timeout.as_millis() as u32, KEEP_ALIVE_MS)
            })
        })?;
        let mut controller = Self {
            raw,
            name: name.to_owned(),
            namespace: Namespace::default(),
            timeout,
            admin: Mutex::new(()),
            failure: OnceLock::new(),
            lock: None,
        };
        // SAFETY: the controller is connected.
        if unsafe { spdk_sys::windrow_namespace(raw.as_ptr(), 0, &mut controller.namespace) } {
            Ok(controller)
        } else {
            Err(io::Error::other("it has no active namespace"))
        }
    }

    /// Keeps `lock` until the controller is detached.
    pub fn hold(&mut self, lock: Lock) {
        self.lock = Some(lock);
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// How long a command may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn queue_count(&self) -> usize {
        // SAFETY: the controller is connected.
        unsafe { spdk_sys::windrow_queue_count(self.raw.as_ptr()) as usize }
    }

    /// The controller, for a call that waits on the admin queue.
    pub fn admin(&self) -> (*mut spdk_sys::Controller, MutexGuard<'_, ()>) {
        (self.raw.as_ptr(), self.admin.lock())
    }

    /// Serves the admin queue and the keep-alive, unless another thread is using them.
    pub fn poll_admin(&self) {
        let Some(_admin) = self.admin.try_lock() else { return };
        // SAFETY: the controller is connected.
        if !self.has_failed() && !unsafe { spdk_sys::windrow_poll_admin(self.raw.as_ptr()) } {
            self.lose();
        }
        self.check_namespace();
    }

    pub fn health(&self) -> Option<Health> {
        let ((raw, _admin), mut page) = (self.admin(), [0; PAGE_BYTES]);
        // SAFETY: the controller is connected.
        let has_come = !self.has_failed()
            && unsafe { spdk_sys::windrow_health(raw, HEALTH_TIMEOUT_MS, &mut page) };
        self.check_namespace();
        Health::decode(&page).filter(|_| has_come)
    }

    /// A target can give a namespace's number to another volume, and SPDK then uses that one.
    fn check_namespace(&self) {
        let (old, mut new) = (&self.namespace, Namespace::default());
        // SAFETY: the controller is connected, and callers hold `admin`.
        let is_there = unsafe { spdk_sys::windrow_namespace(self.raw.as_ptr(), old.id, &mut new) };
        let identity = |one: &Namespace| (one.unique_id, one.sector_bytes, one.metadata_bytes);
        if !is_there || identity(&new) != identity(old) || new.sectors < old.sectors {
            self.fail(io::ErrorKind::NotFound, "has had its namespace removed or replaced");
        }
    }

    /// Fails the controller because it, or the way to it, is gone.
    pub fn lose(&self) {
        self.fail(io::ErrorKind::ConnectionAborted, "is disconnected or has failed");
    }

    /// Gives up on the controller. Once this returns, it no longer reaches memory by itself.
    pub fn fail(&self, kind: io::ErrorKind, what_happened: &str) {
        self.failure.get_or_init(|| {
            let name = &self.name;
            let message = format!("{name} {what_happened}; check it, then restart windrow");
            tracing::error!("{message}");
            // SAFETY: the controller is connected.
            if !unsafe { spdk_sys::windrow_fail(self.raw.as_ptr()) } {
                // The kernel stops the device when the process ends, and nothing else can.
                tracing::error!("{name} cannot be kept from writing to memory, so windrow stops");
                std::process::abort();
            }
            (kind, message)
        });
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// What every request ends with once the controller has failed.
    pub fn failure(&self) -> Option<io::Error> {
        self.failure.get().map(|(kind, message)| io::Error::new(*kind, message.as_str()))
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        let _attaching = ATTACHING.lock();
        // SAFETY: each queue pair keeps the controller, so none is left, and the lock is held.
        unsafe { spdk_sys::windrow_detach(self.raw.as_ptr(), self.timeout.as_millis() as u32) }
    }
}

fn numeric_host(socket: SocketAddr) -> String {
    match socket {
        SocketAddr::V6(socket) if socket.scope_id() != 0 => {
            format!("{}%{}", socket.ip(), socket.scope_id())
        }
        _ => socket.ip().to_string(),
    }
}

//! One connection to a controller, and its admin queue.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::time::Duration;

use parking_lot::Mutex;
use spdk_sys::Namespace;

use super::env::Env;
use super::log;
use crate::device::Health;
use crate::device::health::PAGE_BYTES;
use crate::device::nvme::KEEP_ALIVE_MS;
use crate::device::nvme::loss::Loss;

/// A stop waits for a query of the drive's health, so that is given up soon.
const HEALTH_TIMEOUT_MS: u32 = 1000;

/// SPDK's lists of controllers and PCI devices may be changed by one thread at a time.
static ATTACHING: Mutex<()> = Mutex::new(());

pub(super) enum Address<'a> {
    Pcie(&'a str),
    /// With no `namespace_id`, the first active namespace is taken.
    Tcp {
        socket: SocketAddr,
        nqn: &'a str,
        namespace_id: Option<u32>,
    },
}

/// Why there is no connection.
pub(super) enum Refusal {
    /// The host could not set it up.
    Unreached(io::Error),
    /// The controller was reached, and did not become ready.
    NotReady(io::Error),
    NoNamespace,
}

pub(super) struct Controller {
    raw: NonNull<spdk_sys::Controller>,
    namespace: Namespace,
    timeout: Duration,
}

// SAFETY: SPDK ties a controller to no thread, and locks it in each call that changes it.
unsafe impl Send for Controller {}
// SAFETY: as above.
unsafe impl Sync for Controller {}

impl Controller {
    pub fn connect(_: Env, to: Address<'_>, timeout: Duration) -> Result<Self, Refusal> {
        let text =
            |text: &str| CString::new(text).map_err(|cause| Refusal::Unreached(cause.into()));
        let (address, nqn, port, namespace_id) = match to {
            Address::Pcie(address) => (text(address)?, None, 0, None),
            Address::Tcp { socket, nqn, namespace_id } => {
                (text(&numeric_host(socket))?, Some(text(nqn)?), socket.port(), namespace_id)
            }
        };
        let nqn = nqn.as_ref().map_or(ptr::null(), |nqn| nqn.as_ptr());
        let address = spdk_sys::Address { address: address.as_ptr(), nqn, port };
        let (timeout_ms, mut was_reached) = (timeout.as_millis() as u32, false);
        let raw = log::explained(|| {
            let _attaching = ATTACHING.lock();
            // SAFETY: the environment runs, the strings outlive the call, and the lock is held.
            NonNull::new(unsafe {
                spdk_sys::windrow_connect(&address, timeout_ms, KEEP_ALIVE_MS, &mut was_reached)
            })
        });
        let raw = raw.map_err(if was_reached { Refusal::NotReady } else { Refusal::Unreached })?;
        let mut controller = Self { raw, namespace: Namespace::default(), timeout };
        // SAFETY: the controller is connected.
        if !unsafe {
            spdk_sys::windrow_namespace(
                raw.as_ptr(),
                namespace_id.unwrap_or(0),
                &mut controller.namespace,
            )
        } {
            return Err(Refusal::NoNamespace);
        }
        if controller.namespace.retry_delays_ms != [0; 3] {
            // SAFETY: the controller is connected. One that does not agree asks for no delays.
            unsafe { spdk_sys::windrow_accept_retry_delays(raw.as_ptr(), timeout_ms) };
        }
        Ok(controller)
    }

    pub fn raw(&self) -> *mut spdk_sys::Controller {
        self.raw.as_ptr()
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
        unsafe { spdk_sys::windrow_queue_count(self.raw()) as usize }
    }

    /// Serves the admin queue and the keep-alive. That can change what SPDK knows of the namespace,
    /// so one thread at a time calls this, [`Self::health`], or makes or drops a pair.
    pub fn poll_admin(&self) -> Result<(), Loss> {
        let (old, mut new) = (&self.namespace, Namespace::default());
        // SAFETY: the controller is connected.
        let is_there = unsafe {
            if spdk_sys::windrow_is_removed(self.raw()) {
                return Err(Loss::lasting(io::ErrorKind::NotFound, "it has been removed"));
            }
            if !spdk_sys::windrow_poll_admin(self.raw()) {
                return Err(Loss::of_connection());
            }
            spdk_sys::windrow_namespace(self.raw(), old.id, &mut new)
        };
        // A target can give a namespace's number to another volume, and SPDK then uses that one.
        match is_there && new.unique_id == old.unique_id && can_replace(&new, old) {
            true => Ok(()),
            false => Err(Loss::of_namespace()),
        }
    }

    pub fn health(&self) -> Option<Health> {
        let mut page = [0; PAGE_BYTES];
        // SAFETY: the controller is connected.
        let has_come =
            unsafe { spdk_sys::windrow_health(self.raw(), HEALTH_TIMEOUT_MS, &mut page) };
        Health::decode(&page).filter(|_| has_come)
    }

    /// Gives up on the controller. Once this returns, it no longer reaches memory by itself.
    pub fn cut_off(&self, name: &str) {
        // SAFETY: the controller is connected.
        if !unsafe { spdk_sys::windrow_fail(self.raw()) } {
            // The kernel stops the device when the process ends, and nothing else can.
            tracing::error!("{name} cannot be kept from writing to memory, so windrow stops");
            std::process::abort();
        }
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        let _attaching = ATTACHING.lock();
        // SAFETY: each queue pair keeps the controller, so none is left, and the lock is held.
        unsafe { spdk_sys::windrow_detach(self.raw(), self.timeout.as_millis() as u32) }
    }
}

/// Whether every request that suits `old` suits `new`.
pub(super) fn can_replace(new: &Namespace, old: &Namespace) -> bool {
    let format = |one: &Namespace| (one.sector_bytes, one.metadata_bytes, one.conventional);
    format(new) == format(old) && new.sectors >= old.sectors
}

fn numeric_host(socket: SocketAddr) -> String {
    match socket {
        SocketAddr::V6(socket) if socket.scope_id() != 0 => {
            format!("{}%{}", socket.ip(), socket.scope_id())
        }
        _ => socket.ip().to_string(),
    }
}

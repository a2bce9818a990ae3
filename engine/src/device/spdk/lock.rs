//! Keeps a second process on this host away from a device that has no file to lock.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use siphasher::sip128::SipHasher13;

use crate::base::error::{Doing, Error, Result};

/// Long enough for a process that was just killed to be gone.
const OWNER_WAIT: Duration = Duration::from_secs(1);

/// A name in the abstract socket namespace, which needs no privilege and ends with its process.
pub(super) struct Lock {
    _socket: UnixDatagram,
}

impl Lock {
    /// `identity` must be the same however the device is named.
    pub fn take(name: &str, identity: &str) -> Result<Self> {
        // A socket's name is shorter than an NQN can be.
        let hash = SipHasher13::new().hash(identity.as_bytes()).as_u128();
        let bound = wait_for_owner(name, ErrorKind::AddrInUse, || {
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("windrow/{hash:x}"))?)
        })?;
        Ok(Self { _socket: bound.doing(|| format!("lock {name}"))? })
    }
}

/// Repeats `attempt` for a while if it fails as `busy`, and then reports the device as in use.
pub(super) fn wait_for_owner<T>(
    name: &str,
    busy: ErrorKind,
    attempt: impl Fn() -> std::io::Result<T>,
) -> Result<std::io::Result<T>> {
    let deadline = Instant::now() + OWNER_WAIT;
    loop {
        match attempt() {
            Err(cause) if cause.kind() == busy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(cause) if cause.kind() == busy => return Err(Error::InUse(name.to_owned())),
            outcome => return Ok(outcome),
        }
    }
}

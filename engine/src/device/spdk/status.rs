//! What an NVMe status means: for its command, and for the connection.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::time::Duration;

use spdk_sys::{Finished, Namespace};

use crate::device::nvme::loss::Loss;

// Status code types and status codes, from the NVMe base specification.
const GENERIC: u8 = 0;
const MEDIA: u8 = 2;
const PATH: u8 = 3;
const ABORTED_BY_REQUEST: u8 = 0x07;
const ABORTED_WITH_QUEUE: u8 = 0x08;
const INVALID_NAMESPACE: u8 = 0x0b;
const INTERRUPTED: u8 = 0x21;
const TRANSIENT_TRANSPORT_ERROR: u8 = 0x22;
const NAMESPACE_NOT_READY: u8 = 0x82;
const RESERVATION_CONFLICT: u8 = 0x83;
/// From an unrecovered read error to the last of the failed integrity checks.
const DATA_IS_LOST: std::ops::RangeInclusive<u8> = 0x81..=0x84;

impl Loss {
    pub fn of_connection() -> Self {
        Self::passing(ErrorKind::ConnectionAborted, "its controller is disconnected or has failed")
    }

    /// A target that shuts down in order removes its namespaces first.
    pub fn of_namespace() -> Self {
        Self::passing(ErrorKind::NotFound, "its namespace has been removed or replaced")
    }

    pub fn of_patience(timeout: Duration) -> Self {
        Self::passing(ErrorKind::TimedOut, format!("it has not answered a command in {timeout:?}"))
    }
}

/// That of a command that has failed.
#[derive(Clone, Copy)]
pub(super) struct Status(Finished);

impl Status {
    pub fn of(finished: Finished) -> Result<(), Self> {
        if Self(finished).code() == (GENERIC, 0) { Ok(()) } else { Err(Self(finished)) }
    }

    /// What it tells of all other commands too.
    pub fn loss(self) -> Option<Loss> {
        match self.code() {
            (GENERIC, RESERVATION_CONFLICT) => Some(Loss::of_reservation()),
            (GENERIC, INVALID_NAMESPACE) => Some(Loss::of_namespace()),
            // The driver ends the commands of a lost connection in this way.
            (GENERIC, ABORTED_WITH_QUEUE) => Some(Loss::of_connection()),
            _ => None,
        }
    }

    /// How long the controller wants to be left before the command is sent again, if it may be.
    pub fn retry_delay(self, namespace: &Namespace) -> Option<Duration> {
        let chosen = usize::from(self.0.retry_delay).checked_sub(1);
        let delay_ms = chosen.map_or(0, |index| namespace.retry_delays_ms[index]);
        (!self.0.do_not_retry).then(|| Duration::from_millis(delay_ms.into()))
    }

    /// Whether the command was turned away, as opposed to having gone wrong.
    pub fn was_not_carried_out(self) -> bool {
        matches!(
            self.code(),
            (PATH, _)
                | (GENERIC, ABORTED_BY_REQUEST | INTERRUPTED)
                | (GENERIC, TRANSIENT_TRANSPORT_ERROR | NAMESPACE_NOT_READY)
        )
    }

    pub fn error(self) -> io::Error {
        let (kind, code) = self.code();
        // SAFETY: every status has a static, terminated string.
        let text = unsafe { CStr::from_ptr(spdk_sys::windrow_status_text(kind, code)) };
        let message = format!(
            "the device answered {} (NVMe status {kind:x}/{code:02x})",
            text.to_string_lossy()
        );
        match kind == MEDIA && DATA_IS_LOST.contains(&code) && self.0.do_not_retry {
            true => io::Error::new(ErrorKind::InvalidData, message),
            false => io::Error::other(message),
        }
    }

    fn code(self) -> (u8, u8) {
        (self.0.status_type, self.0.status_code)
    }
}

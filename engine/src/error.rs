//! Why a store cannot be opened or has stopped working.

use std::io;

/// A failure of a whole store. Each message names the thing, the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings cannot work.
    #[error("{0}")]
    Invalid(String),

    /// The operating system or the device refused an operation.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was tried, and on which device.
        action: String,
        /// The refusal.
        cause: io::Error,
    },

    /// Something else has the device.
    #[error(
        "{0} is in use by another process or is mounted; stop that user or name another device"
    )]
    InUse(String),

    /// A write or a flush failed while the store ran.
    #[error(
        "a write to {0} failed, so it was not stopped cleanly; check the device, and start again"
    )]
    Failed(String),

    /// The device holds neither zeros nor a store.
    #[error(
        "{device} holds data that is not a windrow store (at byte {offset}) and was left \
         untouched; name another device, or erase it with `windrow format --force --device {device}`"
    )]
    Foreign {
        /// The device's name.
        device: String,
        /// The first byte that is not zero.
        offset: u64,
    },

    /// A later release wrote the store.
    #[error(
        "{device} holds a store of format {found}, newer than this release's format {known}; \
         upgrade windrow, or erase it with `windrow format --force --device {device}`"
    )]
    NewerFormat {
        /// The device's name.
        device: String,
        /// The store's format version.
        found: u32,
        /// The newest version that this release reads.
        known: u32,
    },

    /// The store's root cannot be read.
    #[error(
        "both copies of the store's root on {0} are damaged; restore the device, or erase it with \
         `windrow format --force --device {0}`"
    )]
    DamagedRoot(String),

    /// The size asked for is not the store's.
    #[error(
        "{device} holds a store of {stored_bytes} bytes, but its size is given as {given_bytes} \
         bytes; leave the size out, enlarge the store with `windrow resize`, or erase it with \
         `windrow format --force --device {device}:{given_bytes}`"
    )]
    SizeMismatch {
        /// The device's name.
        device: String,
        /// The size that the store was formatted with.
        stored_bytes: u64,
        /// The size that was asked for.
        given_bytes: u64,
    },

    /// The device is shorter than the store on it.
    #[error(
        "{device} holds a store of {stored_bytes} bytes, but is only {device_bytes} bytes long; \
         restore the whole device, or erase it with `windrow format --force --device {device}`"
    )]
    Truncated {
        /// The device's name.
        device: String,
        /// The size that the store was formatted with.
        stored_bytes: u64,
        /// The device's present size.
        device_bytes: u64,
    },
}

/// The result of an operation on a whole store.
pub type Result<T> = std::result::Result<T, Error>;

/// Adds what was being done to an operating-system error.
pub(crate) trait Doing<T> {
    /// `action` completes the sentence "cannot …".
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action(), cause: cause.into() })
    }
}

//! Why a store cannot be opened, has stopped working, or refuses a call.

use std::io;

use crate::base::limits::KEY_BYTES_MAX;

/// A failure of a store, or of a call on it. Each message names the thing, the cause and the way out.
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
        /// The operating system's error.
        cause: io::Error,
    },

    /// A device is not there, or does not answer.
    #[error("{0}")]
    Unavailable(String),

    /// Another process or host is using the device, or it is mounted.
    #[error(
        "{0} is in use by another process or host, or is mounted; stop that user or name another device"
    )]
    InUse(String),

    /// A device failed while the store ran.
    #[error("{0} has failed, so it was not stopped cleanly; check the device, and start again")]
    Failed(String),

    /// The device is neither blank nor a store.
    #[error(
        "{device} holds data that is not a windrow store (at byte {offset}) and was left \
         untouched; name another device, or erase it with `windrow format --force --device {device}`"
    )]
    Foreign {
        /// The device's name.
        device: String,
        /// The first byte that is not blank.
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

    /// The store's superblock cannot be read.
    #[error(
        "both copies of the store's superblock on {0} are damaged; restore the device, or erase it with \
         `windrow format --force --device {0}`"
    )]
    DamagedRoot(String),

    /// The store is encrypted, and the key is missing or wrong.
    #[error(
        "{device} holds an encrypted store, and {}; it was left untouched. Give its key with \
         --key-file, and after a change of keys the one before with --old-key-file",
        if *has_key { "the key does not open it" } else { "no key was given" }
    )]
    Locked {
        /// The device's name.
        device: String,
        /// Whether a key was tried.
        has_key: bool,
    },

    /// The size asked for is not the store's.
    #[error(
        "{device} holds a store of {stored_bytes} bytes, but its size is given as {given_bytes} \
         bytes; leave the size out, change it with `windrow resize`, or erase it with \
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

    /// A key is empty or too long. This is its length.
    #[error("a key of {0} bytes cannot be used; give one of 1 to {KEY_BYTES_MAX} bytes")]
    KeyLength(usize),

    /// A value is longer than the store takes.
    #[error(
        "a value of {value_bytes} bytes is over this store's limit of {limit_bytes} bytes; split \
         it, or use larger devices"
    )]
    ValueTooLarge {
        /// The value's length.
        value_bytes: u64,
        /// The longest that the store takes.
        limit_bytes: u64,
    },

    /// A device or its index has no room, and the store may not evict.
    #[error(
        "{0} or its index is full; delete items, enlarge the store with `windrow resize`, or raise \
         the memory limit"
    )]
    Full(String),

    /// A device has failed, is disconnected, or cannot read the key's record.
    #[error(
        "{0} has failed, is disconnected or cannot be read; check the device, and if it has \
         failed, reopen the store"
    )]
    OutOfService(String),

    /// A scan of the keys has ended, but damage or a read error may have hidden some.
    #[error(
        "some keys may be missing from the list, as part of the log could not be read; run `windrow check`"
    )]
    IncompleteScan,

    /// A handle has outlived its store.
    #[error("the store has been closed; open it again, and take a new handle")]
    Closed,
}

impl Error {
    /// Turns this into [`Error::Unavailable`] with the same message, for a failure of the device
    /// rather than of the host.
    pub(crate) fn unavailable(self) -> Self {
        Self::Unavailable(self.to_string())
    }
}

/// The result of an operation on a store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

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

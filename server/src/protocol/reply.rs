//! What a client can be told.

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Unknown,
    UnknownStats,
    BadFormat,
    BadExptime,
    BadShutdownMode,
    /// A value does not end where its length says.
    BadChunk,
    /// A malformed line, with the words that memcached has for it.
    Client(&'static str),
    /// A binary request that its opcode does not allow.
    BadPacket,
    /// A binary request whose parts are longer than its body.
    BadLengths,
    NotNumeric,
    TooLarge,
    OutOfMemory,
    DeviceFailed,
    FlushForbidden,
    ShutdownForbidden,
    /// The connection has yet to log in.
    Unauthenticated,
    BadLogin,
    LoginTooLong,
    LoginFailed,
    /// The tenant has reached its limit on connections.
    TooManyConnections,
    /// The login is right, but its tenant is suspended.
    Suspended,
    TooManyWatchers,
    /// The server has reached `-c`.
    ServerFull,
    /// Its credential does not allow that.
    Forbidden,
    /// The certificates could not be read again. The cause is in the server's log.
    CertsNotRefreshed,
}

/// Who may refresh an item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub stale: bool,
    /// Another client has the lease.
    pub taken: bool,
    /// This client now has it.
    pub won: bool,
}

/// What is known of an item after a command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub flags: u32,
    pub cas: u64,
    pub value_bytes: u64,
    /// None if it does not expire.
    pub seconds_left: Option<u32>,
    /// The seconds that were left before the command.
    pub seconds_left_before: Option<u32>,
    /// The command created the item.
    pub created: bool,
    pub was_read: bool,
    pub age_seconds: u32,
    pub lease: Lease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// With `value_follows`, the caller appends the value and its terminator.
    Hit {
        metadata: Metadata,
        value_follows: bool,
    },
    Miss,
    Stored(Metadata),
    NotStored,
    Exists,
    NotFound,
    Deleted,
    Number {
        number: u64,
        metadata: Metadata,
    },
    Ok,
    /// Ends a list of values or of statistics.
    End,
    Reset,
    Noop,
    Goodbye,
    Version,
    LoggedIn,
    Mechanisms,
    Fault(Fault),
}

impl Reply {
    pub(super) fn is_about_login(&self) -> bool {
        matches!(
            self,
            Self::LoggedIn
                | Self::Fault(
                    Fault::BadLogin
                        | Fault::LoginTooLong
                        | Fault::LoginFailed
                        | Fault::TooManyConnections
                        | Fault::Suspended
                )
        )
    }
}

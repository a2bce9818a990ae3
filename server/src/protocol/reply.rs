//! What a client can be told.

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Unknown,
    UnknownStats,
    BadFormat,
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
    LoginFailed,
    /// Of the tenant that it has logged in as.
    TooManyConnections,
    /// Its credential does not allow that.
    Forbidden,
    /// The log says why.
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
pub struct Facts {
    pub flags: u32,
    pub cas: u64,
    pub value_bytes: u64,
    /// None if it does not expire.
    pub seconds_left: Option<u32>,
    /// The same, before the command.
    pub seconds_left_before: Option<u32>,
    /// The command made it.
    pub created: bool,
    pub was_read: bool,
    pub age_seconds: u32,
    pub lease: Lease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// With `value_follows`, the caller adds the value and what ends one.
    Hit {
        facts: Facts,
        value_follows: bool,
    },
    Miss,
    Stored(Facts),
    NotStored,
    Exists,
    NotFound,
    Deleted,
    Number {
        number: u64,
        facts: Facts,
    },
    Ok,
    /// Of a list of values or of statistics.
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
                | Self::Fault(Fault::BadLogin | Fault::LoginFailed | Fault::TooManyConnections)
        )
    }
}

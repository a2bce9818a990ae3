//! Requests and replies, apart from how any protocol spells them.

pub mod text;

/// What `version` answers. Clients parse it, and choose their features by it.
pub const MEMCACHED_VERSION: &str = "1.6.18";

/// What a connection speaks. Meta commands are part of the text protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Text,
    Binary,
}

/// Part of a request, counted from the request's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    pub fn of(self, request: &[u8]) -> &[u8] {
        &request[self.start as usize..][..self.len as usize]
    }
}

/// memcached's expiry: 0 for never, seconds from now up to 30 days, a Unix time above that, and
/// at once if negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exptime(pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreMode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Cas(u64),
}

/// Where a value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    Inline(Span),
    /// This many bytes and a line end follow the request. They are too many to buffer.
    Streamed(u32),
    /// This many bytes and a line end follow the request, and must be passed over.
    TooLarge(u32),
}

impl Payload {
    pub fn size_bytes(self) -> u64 {
        let (Self::Inline(Span { len, .. }) | Self::Streamed(len) | Self::TooLarge(len)) = self;
        len.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retrieval {
    pub with_cas: bool,
    pub touch: Option<Exptime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub key: Span,
    pub mode: StoreMode,
    pub flags: u32,
    pub exptime: Exptime,
    pub payload: Payload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Get {
        key: Span,
        how: Retrieval,
    },
    /// A `Get` for each of the keys, which are apart by spaces, and then the end of the list.
    GetMany {
        keys: Span,
        how: Retrieval,
    },
    Store(Storage),
    Arithmetic {
        key: Span,
        delta: u64,
        increment: bool,
    },
    Touch {
        key: Span,
        exptime: Exptime,
    },
    Delete {
        key: Span,
    },
    FlushAll {
        delay: Exptime,
    },
    Stats,
    Version,
    Verbosity(u32),
    Quit,
    Malformed(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub command: Command,
    /// Nothing is sent back, not even an error.
    pub noreply: bool,
}

/// What the start of a client's input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed {
    Request {
        request: Request,
        len: usize,
    },
    /// Not a whole request yet. It will be at least `len` long.
    Partial {
        len: usize,
    },
    /// Nothing that the client could be brought back in step after.
    Hopeless,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Unknown,
    BadFormat,
    BadDelete,
    BadChunk,
    BadExptime,
    BadDelta,
    NotNumeric,
    TooLarge,
    OutOfMemory,
    DeviceFailed,
}

/// Every reply but a value and a statistic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Stored,
    NotStored,
    Exists,
    NotFound,
    Deleted,
    Touched,
    Number(u64),
    Ok,
    End,
    Version,
    Fault(Fault),
}

/// An item's size as memcached counts it against `-I`, so that the same values fit.
pub fn item_bytes(key_bytes: usize, flags: u32, value_bytes: u64) -> u64 {
    const OVERHEAD_BYTES: u64 = 59;
    OVERHEAD_BYTES + key_bytes as u64 + if flags == 0 { 0 } else { 4 } + value_bytes
}

//! What a client can ask for.

use windrow_engine::nonblocking::INLINE_BYTES_MAX;

use super::{Fault, item_bytes};

/// Part of a request, counted from the request's first byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    #[inline]
    pub fn of(self, request: &[u8]) -> &[u8] {
        &request[self.start as usize..][..self.len as usize]
    }
}

/// memcached's expiry: 0 for never, seconds from now up to 30 days, a Unix time above that, and
/// at once if negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exptime(pub i64);

/// A read of one key, and what it does to the item besides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retrieval {
    /// Only the metadata are wanted.
    pub without_value: bool,
    /// The value is wanted only if the CAS is not this.
    pub unless_cas: Option<u64>,
    /// The read does not count towards keeping the item.
    pub uncounted: bool,
    pub touch: Option<Exptime>,
    /// The client is told whether the item is stale, and whether its lease is taken.
    pub sees_lease: bool,
    /// It can be given the lease to refresh the item.
    pub leases: bool,
    /// A miss makes an empty item with this expiry and `new_cas`, and wins its lease.
    pub vivify: Option<Exptime>,
    pub new_cas: Option<u64>,
    /// The lease is won if the item expires before this.
    pub recache: Option<Exptime>,
    /// `recache` is compared with the new expiry that `touch` gives, and not with the old one.
    pub recache_after_touch: bool,
}

impl Retrieval {
    /// Whether it only reads, and always wants the value.
    #[inline]
    pub fn is_plain(&self) -> bool {
        let changes = self.touch.is_some() || self.vivify.is_some() || self.leases;
        !changes && !self.sees_lease && !self.without_value && self.unless_cas.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreMode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    /// A `Replace` that tells a miss from a CAS that does not match.
    Cas,
}

/// Where a value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    Inline(Span),
    /// This many bytes follow the request. They are too many to buffer.
    Streamed(u32),
    /// This many bytes follow the request, and are passed over.
    TooLarge(u32),
}

impl Payload {
    /// Classifies by its size a value that starts at offset `start`.
    pub fn new(start: usize, bytes: u32, key: Span, flags: u32, item_bytes_max: u64) -> Self {
        if item_bytes(key.len as usize, flags, bytes.into()) > item_bytes_max {
            Self::TooLarge(bytes)
        } else if bytes as usize > INLINE_BYTES_MAX {
            Self::Streamed(bytes)
        } else {
            Self::Inline(Span { start: start as u32, len: bytes })
        }
    }

    pub fn size_bytes(self) -> u64 {
        let (Self::Inline(Span { len, .. }) | Self::Streamed(len) | Self::TooLarge(len)) = self;
        len.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub key: Span,
    pub mode: StoreMode,
    pub flags: u32,
    pub exptime: Exptime,
    pub payload: Payload,
    /// The CAS that the item must have. It is 0 for none, which no `Cas` matches.
    pub cas: u64,
    pub new_cas: Option<u64>,
    /// A `Cas` older than the item's stores the value all the same, marked as stale.
    pub accepts_stale: bool,
    /// An `Append` or a `Prepend` that misses makes the item.
    pub vivify: bool,
    /// If the new value is refused for its size, the old one is deleted.
    pub drops_old: bool,
}

impl Storage {
    pub fn new(key: Span, mode: StoreMode, flags: u32, exptime: Exptime, payload: Payload) -> Self {
        let drops_old = mode == StoreMode::Set;
        Self {
            key,
            mode,
            flags,
            exptime,
            payload,
            cas: 0,
            new_cas: None,
            accepts_stale: false,
            vivify: false,
            drops_old,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arithmetic {
    pub key: Span,
    pub delta: u64,
    pub increment: bool,
    /// The CAS that the item must have, or 0.
    pub cas: u64,
    pub new_cas: Option<u64>,
    pub touch: Option<Exptime>,
    /// A miss makes an item with this number and expiry.
    pub vivify: Option<(u64, Exptime)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deletion {
    pub key: Span,
    pub cas: Option<u64>,
    /// The item stays, marked as stale.
    pub marks_stale: bool,
    /// The item stays, with no value and with these flags.
    pub empties: Option<u32>,
    /// A new expiry for an item that stays.
    pub touch: Option<Exptime>,
    pub new_cas: Option<u64>,
}

/// A name and a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Login {
    /// The value of a `set`: the name, a space and the password.
    Words(Span),
    /// SASL PLAIN's message: an identity to act as, a name and a password, separated by zero bytes.
    Plain(Span),
    /// A SASL mechanism other than PLAIN.
    Unsupported,
}

impl Login {
    /// The name and the password, unless the message is malformed.
    pub fn parts(self, request: &[u8]) -> Option<(&[u8], &[u8])> {
        let split = |bytes, separator| {
            let at = memchr::memchr(separator, bytes)?;
            Some((&bytes[..at], &bytes[at + 1..]))
        };
        match self {
            Self::Words(words) => split(words.of(request), b' '),
            // The identity is ignored, as in memcached, because clients put all sorts of things
            // there.
            Self::Plain(message) => split(split(message.of(request), 0)?.1, 0),
            Self::Unsupported => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Get {
        key: Span,
        how: Retrieval,
    },
    /// A `Get` for each of the space-separated keys, and then the end of the list.
    GetMany {
        keys: Span,
        how: Retrieval,
    },
    /// The metadata of an item, for people to read.
    Describe {
        key: Span,
    },
    Store(Storage),
    Arithmetic(Arithmetic),
    Delete(Deletion),
    FlushAll {
        /// None if it is malformed. That is said only if flushing is allowed.
        delay: Option<Exptime>,
    },
    /// `stats`, with its arguments.
    Stats(Span),
    Dump(super::text::Dump),
    Watch(super::text::Topics),
    Version,
    Verbosity(u32),
    /// `cache_memlimit`, with its number of MiB.
    MemoryLimit(u32),
    Login(Login),
    /// The list of SASL mechanisms.
    Mechanisms,
    RefreshCerts,
    /// ElastiCache's `config get cluster`.
    Nodes,
    /// A request of another node of the fleet, still encoded.
    Peer(Span),
    Noop,
    Quit,
    Shutdown {
        has_valid_mode: bool,
    },
    Malformed(Fault),
    /// A malformed request whose end cannot be found, so that nothing after it can be trusted.
    Unframed(Fault),
}

impl Command {
    pub fn key(&self) -> Option<Span> {
        match *self {
            Self::Get { key, .. }
            | Self::Describe { key }
            | Self::Store(Storage { key, .. })
            | Self::Arithmetic(Arithmetic { key, .. })
            | Self::Delete(Deletion { key, .. }) => Some(key),
            _ => None,
        }
    }

    /// Whether nothing that follows the request may be parsed until it has been carried out.
    pub fn is_fence(&self) -> bool {
        matches!(
            self,
            Self::Store(Storage { payload: Payload::Streamed(_), .. })
                | Self::Login(_)
                | Self::Watch(_)
                | Self::Peer(_)
        ) || self.is_last()
    }

    /// Whether the connection ends with the reply.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Quit | Self::Unframed(_))
    }
}

/// How a request's reply is spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Text {
        /// Nothing is sent back, not even an error.
        noreply: bool,
        with_cas: bool,
    },
    Meta {
        /// The request's flags. Some ask for metadata, which is returned in their order.
        flags: Span,
        quiet: bool,
        /// The key as it came in base64. The command's key is then where it will be once decoded.
        encoded_key: Option<Span>,
    },
    Binary {
        opcode: u8,
        opaque: u32,
    },
}

impl Dialect {
    /// That of a classic command with no options.
    pub const PLAIN: Self = Self::Text { noreply: false, with_cas: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub command: Command,
    pub dialect: Dialect,
}

impl Request {
    /// Whether it has the meta flag `Lquorum`, which memcached ignores. `input` starts with it.
    #[inline]
    pub fn has_quorum_hint(&self, input: &[u8]) -> bool {
        let Dialect::Meta { flags, .. } = self.dialect else { return false };
        flags.of(input).split(|&byte| byte == b' ').any(|flag| flag == b"Lquorum")
    }
}

/// What the start of a client's input holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed {
    /// A request of `len` bytes. The `skip` bytes after it are discarded as they arrive.
    Request { request: Request, len: usize, skip: usize },
    /// Not a whole request yet. It will be at least `len` long.
    Partial { len: usize },
    /// Input so malformed that the next request cannot be found, so the connection must close.
    Unrecoverable,
}

impl Parsed {
    /// A request whose line or header is `len` long, with the value that its command takes.
    pub(super) fn with_value(input: &[u8], mut request: Request, mut len: usize) -> Self {
        let (end, mut skip) = (request.value_end(), 0);
        match request.command {
            Command::Store(Storage { payload: Payload::TooLarge(bytes), .. }) => {
                skip = bytes as usize + end.len()
            }
            Command::Store(Storage { payload: Payload::Inline(value), .. })
            | Command::Login(Login::Plain(value)) => {
                len += value.len as usize + end.len();
                match input.get(..len) {
                    None => return Self::Partial { len },
                    Some(whole) if whole.ends_with(end) => {}
                    Some(_) => request.command = Command::Malformed(Fault::BadChunk),
                }
            }
            _ => {}
        }
        Self::Request { request, len, skip }
    }
}

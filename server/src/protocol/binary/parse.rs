//! From a packet to a request: a pure function.

use windrow_engine::KEY_BYTES_MAX;
use zerocopy::FromBytes;

use super::{Header, Operation, REQUEST_MAGIC, operation};
use crate::protocol::{
    Arithmetic, Command, Deletion, Dialect, Exptime, Fault, Login, Parsed, Payload, Request,
    Retrieval, Span, Storage, StoreMode,
};

const HEADER_BYTES: usize = size_of::<Header>();
/// No `-I` allows a longer body.
const BODY_BYTES_MAX: u32 = 1 << 30;
const LOGIN_BYTES_MAX: u32 = 4096;

/// Reads the request that starts `input`. `item_bytes_max` is `-I`.
pub fn parse(input: &[u8], item_bytes_max: u64) -> Parsed {
    let Ok((header, rest)) = Header::ref_from_prefix(input) else {
        return Parsed::Partial { len: HEADER_BYTES };
    };
    if header.magic != REQUEST_MAGIC {
        return Parsed::Unrecoverable;
    }
    let extras_bytes = usize::from(header.extras_bytes);
    let key =
        Span { start: (HEADER_BYTES + extras_bytes) as u32, len: header.key_bytes.get().into() };
    let len = (key.start + key.len) as usize;
    if input.len() < len {
        return Parsed::Partial { len };
    }
    let dialect = Dialect::Binary { opcode: header.opcode, opaque: header.opaque.get() };
    let refuse = |command, skip: u32| Parsed::Request {
        request: Request { command, dialect },
        len,
        skip: skip as usize,
    };
    let body_bytes = header.body_bytes.get();
    let Some(value_bytes) = body_bytes.checked_sub((len - HEADER_BYTES) as u32) else {
        return refuse(Command::Unframed(Fault::BadLengths), 0);
    };
    if body_bytes > BODY_BYTES_MAX || key.len as usize > KEY_BYTES_MAX {
        return refuse(Command::Unframed(Fault::BadPacket), 0);
    }
    let Some((operation, _)) = operation(header.opcode) else {
        return refuse(Command::Malformed(Fault::Unknown), value_bytes);
    };
    let packet = Packet { extras: &rest[..extras_bytes], key, value_bytes, cas: header.cas.get() };
    match packet.command(operation, item_bytes_max) {
        Some(Command::Login(_)) if key.of(input) != b"PLAIN" || value_bytes > LOGIN_BYTES_MAX => {
            refuse(Command::Login(Login::Unsupported), value_bytes)
        }
        Some(command) => Parsed::with_value(input, Request { command, dialect }, len),
        None => refuse(Command::Unframed(Fault::BadPacket), 0),
    }
}

struct Packet<'a> {
    extras: &'a [u8],
    key: Span,
    value_bytes: u32,
    cas: u64,
}

impl Packet<'_> {
    /// None if the packet has other parts than the operation takes.
    fn command(&self, operation: Operation, item_bytes_max: u64) -> Option<Command> {
        let key = self.key;
        let store = |mode, flags, exptime| {
            let payload = Payload::new(
                (key.start + key.len) as usize,
                self.value_bytes,
                key,
                flags,
                item_bytes_max,
            );
            let storage = Storage::new(key, mode, flags, exptime, payload);
            let compares = self.cas != 0 && !matches!(mode, StoreMode::Append | StoreMode::Prepend);
            Command::Store(Storage {
                cas: self.cas,
                mode: if compares { StoreMode::Cas } else { mode },
                ..storage
            })
        };
        let store_anew = |mode| store(mode, self.number(0..4) as u32, self.exptime(4));
        let get = |touch, without_value| Command::Get {
            key,
            how: Retrieval { touch, without_value, ..Retrieval::default() },
        };
        // The length of the extras, and whether there is a key and whether a value.
        Some(match (operation, self.extras.len(), key.len > 0, self.value_bytes > 0) {
            (Operation::Get { touches: false, .. }, 0, true, false) => get(None, false),
            (Operation::Get { touches: true, .. }, 4, true, false) => {
                get(Some(self.exptime(0)), false)
            }
            (Operation::Touch, 4, true, false) => get(Some(self.exptime(0)), true),
            (Operation::Set, 8, true, _) => store_anew(StoreMode::Set),
            (Operation::Add, 8, true, _) => store_anew(StoreMode::Add),
            (Operation::Replace, 8, true, _) => store_anew(StoreMode::Replace),
            (Operation::Append, 0, true, _) => store(StoreMode::Append, 0, Exptime(0)),
            (Operation::Prepend, 0, true, _) => store(StoreMode::Prepend, 0, Exptime(0)),
            (Operation::Delete, 0, true, false) => Command::Delete(Deletion {
                key,
                cas: Some(self.cas).filter(|&cas| cas != 0),
                ..Deletion::default()
            }),
            (Operation::Increment | Operation::Decrement, 20, true, false) => {
                Command::Arithmetic(Arithmetic {
                    key,
                    delta: self.number(0..8),
                    increment: operation == Operation::Increment,
                    cas: self.cas,
                    // An expiry of all ones means that a miss must not create the item.
                    vivify: Some((self.number(8..16), self.exptime(16)))
                        .filter(|(_, exptime)| exptime.0 != i64::from(u32::MAX)),
                    ..Arithmetic::default()
                })
            }
            (Operation::Flush, 0, false, false) => Command::FlushAll { delay: Some(Exptime(0)) },
            (Operation::Flush, 4, false, false) => {
                Command::FlushAll { delay: Some(self.exptime(0)) }
            }
            (Operation::Stat, 0, _, false) => Command::Stats(key),
            (Operation::Mechanisms, 0, false, false) => Command::Mechanisms,
            (Operation::Login, 0, true, _) => Command::Login(Login::Plain(Span {
                start: key.start + key.len,
                len: self.value_bytes,
            })),
            (Operation::Noop, 0, false, false) => Command::Noop,
            (Operation::Version, 0, false, false) => Command::Version,
            (Operation::Quit, 0, false, false) => Command::Quit,
            _ => return None,
        })
    }

    fn number(&self, range: std::ops::Range<usize>) -> u64 {
        self.extras[range].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    fn exptime(&self, at: usize) -> Exptime {
        Exptime(self.number(at..at + 4) as i64)
    }
}

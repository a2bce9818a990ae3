//! memcached's binary protocol: a header of 24 bytes, then extras, a key and a value.

mod parse;
mod reply;

pub use parse::parse;
pub(super) use reply::{write_reply, write_stat};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) const REQUEST_MAGIC: u8 = 0x80;
const REPLY_MAGIC: u8 = 0x81;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: u8,
    opcode: u8,
    key_bytes: U16,
    extras_bytes: u8,
    data_type: u8,
    /// Unused in a request.
    status: U16,
    /// The total length of the extras, the key and the value.
    body_bytes: U32,
    opaque: U32,
    cas: U64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Get { with_key: bool, touches: bool },
    Touch,
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Delete,
    Increment,
    Decrement,
    Flush,
    Noop,
    Version,
    Stat,
    Quit,
    Mechanisms,
    Login,
}

/// What an opcode does, and whether it is the quiet form.
fn operation(opcode: u8) -> Option<(Operation, bool)> {
    let operation = match opcode {
        0x00 | 0x09 => Operation::Get { with_key: false, touches: false },
        0x0c | 0x0d => Operation::Get { with_key: true, touches: false },
        0x1d | 0x1e => Operation::Get { with_key: false, touches: true },
        0x23 | 0x24 => Operation::Get { with_key: true, touches: true },
        0x01 | 0x11 => Operation::Set,
        0x02 | 0x12 => Operation::Add,
        0x03 | 0x13 => Operation::Replace,
        0x04 | 0x14 => Operation::Delete,
        0x05 | 0x15 => Operation::Increment,
        0x06 | 0x16 => Operation::Decrement,
        0x07 | 0x17 => Operation::Quit,
        0x08 | 0x18 => Operation::Flush,
        0x0e | 0x19 => Operation::Append,
        0x0f | 0x1a => Operation::Prepend,
        0x0a => Operation::Noop,
        0x0b => Operation::Version,
        0x10 => Operation::Stat,
        0x1c => Operation::Touch,
        0x20 => Operation::Mechanisms,
        // PLAIN has one step, so a further one is a new attempt.
        0x21 | 0x22 => Operation::Login,
        _ => return None,
    };
    Some((operation, matches!(opcode, 0x09 | 0x0d | 0x11..=0x1a | 0x1e | 0x24)))
}

//! memcached's classic text protocol.

mod dump;
pub(super) mod numbers;
mod parse;
mod refusal;
mod reply;
mod watch;
pub(super) mod words;

pub use dump::{Dump, DumpFault, Listing, encode_key};
pub use numbers::lenient_unsigned;
pub use parse::{PEER_COMMAND, parse, parse_lone_get};
pub(super) use reply::{LINE_END, push_number, write_reply, write_stat, write_value_line};
pub use reply::{LIST_END, SERVER_FULL, write_nodes};
pub use watch::Topics;
pub use words::{next_word, words};

//! memcached's classic text protocol.

mod dump;
mod parse;
mod reply;
pub(super) mod words;

pub use dump::{Dump, DumpFault, Listing};
pub use parse::parse;
pub use reply::write_nodes;
pub(super) use reply::{LINE_END, push_number, write_reply, write_stat};
pub use words::{next_word, unsigned};

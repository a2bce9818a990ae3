//! memcached's classic text protocol.

mod dump;
pub(super) mod numbers;
mod parse;
mod refusal;
mod reply;
pub(super) mod words;

pub use dump::{Dump, DumpFault, Listing};
pub use numbers::lenient_unsigned;
pub use parse::parse;
pub use reply::write_nodes;
pub(super) use reply::{LINE_END, push_number, write_reply, write_stat};
pub use words::next_word;

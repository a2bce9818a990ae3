//! memcached's classic text protocol.

mod parse;
mod reply;
mod words;

pub use parse::parse;
pub use reply::{LINE_END, write_reply, write_stat, write_value_header};
pub use words::{next_word, unsigned};

//! What the cores count and record, for `stats` and for the admin port to report.

mod connection_table;
mod counters;
mod counts;

pub use connection_table::{Activity, ConnectionInfo, ConnectionTable, Endpoint, as_word};
pub use counters::{Counters, Latency};
pub use counts::{Baseline, Counts};

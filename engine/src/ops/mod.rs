//! The operations on keys. None blocks: one that needs a read, room or a flush says so, and is
//! called again later.

pub mod barrier;
pub mod clear;
pub mod commit;
pub mod item;
pub mod key_scan;
pub mod large;
pub mod lookup;
pub mod refusal;
pub mod tenants;

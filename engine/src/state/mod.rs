//! What an open store keeps in RAM, and the locks that guard it.
//!
//! ```text
//!   StoreState ─┬─ Drive ─── Partition: an index, two logs, and the counts of both
//!               ├─ Tenants ─ Account
//!               └─ Cores
//!
//!   CoreContext ── DriveContext: one core's view of the store, and of one drive
//! ```

pub mod context;
pub mod cores;
pub mod drive;
pub mod fullness;
mod index_pressure;
pub mod live_data;
pub mod partition;
pub mod service;
pub mod sizes;
pub mod store;
pub mod tenant;
pub mod upkeep;

//! NVMe commands other than reads and writes.
//!
//! ```text
//!   reservation.rs ─┬─ spdk/session.rs    through SPDK
//!                   └─ passthrough.rs     through the kernel, driven by keeper.rs
//! ```

pub(super) mod keeper;
pub(super) mod loss;
pub(super) mod passthrough;
pub(super) mod reservation;

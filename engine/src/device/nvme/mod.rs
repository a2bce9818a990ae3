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

use std::time::Duration;

/// How long a target is asked to keep a silent connection. Linux asks for 5 s, and SPDK's target
/// grants no less than this.
pub(super) const KEEP_ALIVE_MS: u32 = 10_000;
/// For how long a target may still take commands from a host that has died. It may look for silent
/// connections only once in each keep-alive time.
pub(super) const LATE_WRITE_WINDOW: Duration = Duration::from_millis(2 * KEEP_ALIVE_MS as u64);

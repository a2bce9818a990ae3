//! Writes to a device whose target can crash, or change its volume, while this host runs on.
//!
//! ```text
//!   write_through.rs ─┬─ spdk/queue.rs                       through SPDK
//!      witness.rs     └─ read_back.rs ── uring.rs, aio.rs    through the kernel
//!      label.rs
//! ```

mod label;
mod read_back;
#[cfg(test)]
mod tests;
mod witness;
mod write_through;

pub(super) use label::Label;
#[cfg(feature = "spdk")]
pub(super) use label::Pages;
pub(super) use read_back::{RESTART_TIME_MIN, ReadBack};
pub(super) use write_through::WriteThrough;

use crate::device::Queue;
use crate::device::nvme::loss::Loss;

// The tags of this folder's own requests. The engine's are small numbers.
const FLUSH_TAG: u64 = u64::MAX;
const WITNESS_TAG: u64 = u64::MAX - 1;
const READ_BACK_TAG: u64 = u64::MAX - 2;

/// A queue that leads to a target.
pub(super) trait TargetQueue: Queue {
    /// How many requests it takes at once.
    fn depth(&self) -> usize;

    /// All queues of a device have the same one.
    fn label(&self) -> &Label;

    /// Counts the times that the target may have lost its cache. A flush covers only the writes that
    /// ended under the same count.
    fn cache_losses(&self) -> u64;

    /// Whether a read that failed like this leaves the writes before it in no doubt.
    fn is_harmless(&self, read_error: &std::io::Error) -> bool;

    /// Ends the connection for every queue, if that is up to this process.
    fn fail(&self, _loss: Loss) {}
}

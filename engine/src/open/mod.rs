//! From a configuration to a store that is ready to recover.
//!
//! ```text
//!   discovery.rs ──► quorum.rs ──► memory_plan.rs ──► assemble.rs
//!   opens devices,   may these      how much RAM      builds the state
//!   reads their      drives serve?  each part gets    and the queues
//!   superblocks      (placement.rs)
//! ```
//!
//! `unlock.rs` opens the secrets of an encrypted store, and `catalog.rs` finds the list of tenants.
//! `inheritance.rs` leads a store that is taken over from a running one through the same steps.

pub mod assemble;
mod catalog;
pub mod discovery;
pub mod inheritance;
pub mod memory_plan;
pub mod outline;
pub mod placement;
pub mod provision;
pub mod quorum;
pub mod unlock;

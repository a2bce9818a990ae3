//! From a configuration to a store that is ready to recover.
//!
//! ```text
//!   discovery.rs ──► quorum.rs ──► memory_plan.rs ──► assemble.rs
//!   opens devices,   may these      how much RAM      builds the state
//!   reads their      drives serve?  each part gets    and the queues
//!   superblocks      (placement.rs)
//! ```

pub mod assemble;
pub mod discovery;
pub mod memory_plan;
pub mod placement;
pub mod provision;
pub mod quorum;

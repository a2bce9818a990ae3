//! Limits that several layers share.

/// The longest key.
pub const KEY_BYTES_MAX: usize = 250;
/// The most drives that a store can have.
pub(crate) const DRIVES_MAX: usize = 16;
/// The most tenants that a store can have.
pub const TENANTS_MAX: usize = 1024;

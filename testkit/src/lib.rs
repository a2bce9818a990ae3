//! Devices and servers that windrow's tests set up, and take down again.

mod loop_device;
mod skip;

pub use loop_device::LoopDevice;
pub use skip::{skip, skip_spdk, tool};

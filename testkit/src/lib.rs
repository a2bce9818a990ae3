//! Devices and servers that windrow's tests set up, and take down again.

mod guest;
mod initramfs;
mod loop_device;
mod nvmf_target;
mod skip;

pub use guest::{Drive, Guest, GuestRun};
pub use loop_device::LoopDevice;
pub use nvmf_target::NvmfTarget;
pub use skip::{skip, skip_spdk, tool};

//! Devices and servers that windrow's tests set up, and take down again.

mod debian;
mod guest;
mod initramfs;
mod loop_device;
mod nvmf_target;
mod qemu;
mod skip;

pub use debian::{Debian, Running};
pub use guest::Guest;
pub use loop_device::LoopDevice;
pub use nvmf_target::{NvmfTarget, TargetSetup};
pub use qemu::{Drive, GuestRun, Slot};
pub use skip::{skip, skip_spdk, tool};

//! What windrow's tests share: devices, servers, guests, and a check of a crate's layers.

mod debian;
mod guest;
mod initramfs;
mod layers;
mod loop_device;
mod nvmf_target;
mod qemu;
mod skip;

pub use debian::{Debian, Running};
pub use guest::Guest;
pub use layers::check_layers;
pub use loop_device::LoopDevice;
pub use nvmf_target::{NvmfTarget, TargetSetup};
pub use qemu::{Drive, GuestRun, PciSlot};
pub use skip::{skip, skip_spdk, tool};

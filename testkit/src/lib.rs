//! What windrow's tests share: devices, servers, guests, and a check of a crate's layers.

mod debian;
mod guest;
mod initiator;
mod initramfs;
mod layers;
mod loop_device;
mod nvmf_target;
mod qemu;
mod running;
mod skip;

pub use debian::Debian;
pub use guest::Guest;
pub use initiator::Initiator;
pub use layers::check_layers;
pub use loop_device::LoopDevice;
pub use nvmf_target::{NvmfTarget, TargetSetup};
pub use qemu::{Drive, GuestRun, PciSlot};
pub use running::Running;
pub use skip::{skip, skip_spdk, tool};

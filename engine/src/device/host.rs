//! All that opening a store takes from the world, so that a simulator can stand in for it.

use std::sync::Arc;
use std::time::Duration;

use crate::base::clock::Now;
use crate::base::device_spec::DeviceSpec;
use crate::base::error::{Doing, Result};
use crate::device::{self, Device, OpenOptions};
use crate::format::superblock::Superblock;

pub(crate) trait Host {
    fn open(&self, spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>>;

    /// Never zero.
    fn random(&self) -> Result<u64>;

    fn now(&self) -> Now;

    fn sleep(&self, duration: Duration);

    /// Whether this process wrote the superblock before it became this program. Nobody else has then
    /// taken the drive, so it goes on as its owner.
    fn has_written(&self, _superblock: &Superblock) -> bool {
        false
    }
}

/// The real machine.
pub(crate) struct System;

impl Host for System {
    fn open(&self, spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>> {
        device::open(spec, options)
    }

    fn random(&self) -> Result<u64> {
        let bits = getrandom::u64().map_err(|cause| std::io::Error::other(cause.to_string()));
        bits.map(|bits| bits.max(1)).doing(|| "get random bytes".to_owned())
    }

    fn now(&self) -> Now {
        Now::read()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

//! A key-value log on flash with a compact index in RAM.
#![allow(dead_code)]

mod device;
mod doorbell;
mod error;
mod memory;

pub use device::{DeviceSpec, KernelBackend, parse_size};
pub use doorbell::Doorbell;
pub use error::{Error, Result};

//! The seam between the engine and storage.
//!
//! ```text
//!                      ┌─ file.rs ─┬─ uring.rs
//!   Device ── Queue ───┤           └─ aio.rs
//!   (shared)  (a core) └─ spdk/
//! ```
//!
//! A buffer moves into a [`Request`] and comes back in its [`Completion`], so memory that a device
//! may touch is never freed or reused early.

mod aio;
mod buffer;
mod discard;
mod file;
mod health;
#[cfg(feature = "spdk")]
mod spdk;
mod spec;
pub mod sysfs;
#[cfg(test)]
mod tests;
mod uring;

use std::io;
use std::sync::Arc;

pub(crate) use buffer::{BUFFER_BYTES_MAX, Buffer, PAGE_BYTES, Pool, Region};
pub use health::Health;
pub use spec::{DeviceSpec, KernelBackend, parse_size};
use sysfs::Disk;

use crate::doorbell::Doorbell;
use crate::error::Result;
use spec::Place;

/// What does not change about an open device.
#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    /// As the operator names it, without a size.
    pub name: String,
    /// `spdk`, `uring` or `aio`.
    pub backend: &'static str,
    /// The size at opening. Only a file can grow, through [`Device::reserve`].
    pub size_bytes: u64,
    /// The unit of a read's offset and length: a power of two from 512 to 4096.
    pub sector_bytes: u32,
    /// Whether a finished write can still be lost until a flush.
    pub volatile_cache: bool,
    /// Whether [`Operation::Discard`] reaches the device.
    pub discards: bool,
    /// The back end's own use of RAM, besides what [`Device::allocate`] hands out.
    pub overhead_bytes: usize,
}

/// An open device, held by this process alone.
pub(crate) trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Zeroed, page-aligned memory that this device can transfer to and from without a copy.
    fn allocate(&self, bytes: usize) -> Result<Region>;

    /// A queue for one core. It may be made on one thread and used on another.
    fn queue(&self, setup: QueueSetup<'_>) -> Result<Box<dyn Queue>>;

    /// Grows the device to `size_bytes` if it is a file. Returns the size that it then has.
    fn reserve(&self, _size_bytes: u64) -> Result<u64> {
        Ok(self.info().size_bytes)
    }

    /// What the drive says of itself, if it can be asked. This blocks.
    fn health(&self) -> Option<Health> {
        None
    }

    /// The first offset from `offset` on that may hold a byte other than zero.
    fn next_data(&self, offset: u64) -> Option<u64> {
        Some(offset)
    }
}

pub(crate) struct QueueSetup<'a> {
    /// How many requests the caller would like in flight.
    pub depth: usize,
    /// Where most buffers will come from, the busiest pool first.
    pub pools: &'a [Arc<Pool>],
    pub doorbell: Arc<Doorbell>,
}

/// One core's way to a device. No call blocks. Requests finish in any order, and dropping the
/// queue waits for those in flight.
pub(crate) trait Queue: Send {
    /// Takes a request, or hands it back if the queue is full. An empty queue always takes it.
    fn submit(&mut self, request: Request) -> std::result::Result<(), Request>;

    /// Passes submitted requests to the device, and adds finished ones to `done`. Every request
    /// finishes once, with an error if need be. Must be called at least once a second.
    fn poll(&mut self, done: &mut Vec<Completion>);

    /// Asks that the next completion ring the doorbell. False means that the caller must not
    /// sleep, but poll again.
    fn arm(&mut self) -> bool;
}

/// Offsets and lengths are multiples of the sector size.
pub(crate) enum Operation {
    /// Fills the whole buffer. Bytes past the end of a file read as zeros.
    Read { offset: u64, buffer: Buffer },
    /// Writes the whole buffer, which others may read meanwhile.
    Write { offset: u64, buffer: Arc<Buffer> },
    /// Makes durable every write that finished, on any queue, before this was submitted.
    Flush,
    /// Tells the device that a range is unused. What it then reads as is undefined.
    Discard { offset: u64, bytes: u64 },
}

pub(crate) struct Request {
    /// The caller's name for the request.
    pub tag: u64,
    pub operation: Operation,
}

pub(crate) struct Completion {
    pub request: Request,
    pub result: io::Result<()>,
}

/// What will be done to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Other readers may have a file too, but no writer.
    Read,
    Write,
    /// As `Write`, and a file that does not exist is made.
    Create,
}

/// What a back end must know before it opens a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenOptions {
    pub access: Access,
    pub backend: KernelBackend,
    /// The most that will be asked of [`Device::allocate`] in all.
    pub dma_bytes: usize,
    /// The most queues that will exist at once.
    pub queues: usize,
}

/// The most huge pages that a PCIe device takes, or none in a build without SPDK.
pub(crate) fn huge_pages(options: OpenOptions) -> Option<usize> {
    #[cfg(feature = "spdk")]
    return Some(spdk::huge_pages(options));
    #[cfg(not(feature = "spdk"))]
    {
        let _ = (options.dma_bytes, options.queues);
        None
    }
}

/// Opens and locks a device.
pub(crate) fn open(spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>> {
    match &spec.place {
        Place::Path(path) => Ok(Arc::new(file::FileDevice::open(path, options)?)),
        #[cfg(feature = "spdk")]
        Place::Spdk(target) => spdk::open(target, options),
        #[cfg(not(feature = "spdk"))]
        Place::Spdk(target) => Err(crate::Error::Invalid(format!(
            "{target} needs SPDK, which this build lacks; install SPDK 26.05 \
                 (https://spdk.io/doc/getting_started.html), then build with \
                 `cargo build --release --features spdk`"
        ))),
    }
}

//! The seam between the engine and storage.
//!
//! ```text
//!                      ┌─ file.rs ─┬─ uring.rs
//!   Device ── Queue ───┤           └─ aio.rs
//!   (shared)  (a core) └─ spdk/
//! ```
//!
//! A queue to a device on a network is wrapped in `network/`, which makes it write through.
//!
//! A buffer moves into a [`Request`] and comes back in its [`Completion`], so memory that a device
//! may touch is never freed or reused early.

mod aio;
mod buffer;
mod discard;
mod file;
mod health;
pub mod host;
pub mod io;
mod network;
mod nvme;
pub mod resources;
#[cfg(feature = "spdk")]
mod spdk;
pub mod sysfs;
#[cfg(test)]
mod tests;
mod transfer;
mod uring;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use buffer::{BUFFER_BYTES_MAX, Buffer, PAGE_BYTES, Pool, Region};
pub use health::Health;
use sysfs::Disk;

use crate::base::device_spec::{DeviceSpec, KernelBackend, Place, SpdkTarget};
use crate::base::doorbell::Doorbell;
use crate::base::error::{Error, Result};

/// QLC drives have units of 16 to 64 KiB. A larger figure is more likely a stripe's.
const WRITE_UNIT_BYTES_MAX: usize = 64 << 10;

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
    /// Whether other hosts can write to it too, so that no lock of this host's keeps them out.
    pub shared: bool,
    /// Whether the back end ends a request that the device does not answer.
    pub times_out: bool,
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

    /// Shuts other hosts out, if the device can. It comes before the first write, while no queue
    /// exists, and once the device is known not to be in use.
    fn claim(&self) -> Result<()> {
        Ok(())
    }

    /// For how long after [`Device::claim`] the writes of an owner that crashed may still arrive.
    /// None if they cannot.
    fn late_write_window(&self) -> Option<Duration> {
        None
    }

    /// Reports a failure that requests may not show, such as a file that has been deleted.
    fn check(&self) -> std::io::Result<()> {
        Ok(())
    }

    /// Whether the connection to it is being made again. Meanwhile reads end with
    /// [`std::io::ErrorKind::NotConnected`], and all else waits. A change rings every queue's doorbell.
    fn is_disconnected(&self) -> bool {
        false
    }

    /// The unit in which the drive would rather be written: a power of two, and at least 4 KiB. A
    /// smaller write wears it as much as a whole unit.
    fn write_unit_bytes(&self) -> usize {
        PAGE_BYTES
    }

    /// The monotonic clock at this instant. A turn's own time will not do for a lease, as the
    /// process can be paused within a turn.
    fn now_us(&self) -> u64 {
        crate::base::clock::Now::read().monotonic_us
    }

    /// What the drive says of itself, if it can be asked. This blocks.
    fn health(&self) -> Option<Health> {
        None
    }

    /// Copies of the descriptors that hold it open and locked, if it has any.
    fn descriptors(&self) -> std::io::Result<Option<Descriptors>> {
        Ok(None)
    }

    /// The first offset from `offset` on that may hold a byte other than zero.
    fn next_data(&self, offset: u64) -> Option<u64> {
        Some(offset)
    }
}

/// The descriptor that marks a kernel device's owner, and the one that does its I/O.
pub(crate) type Descriptors = [OwnedFd; 2];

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
    /// finishes once, with an error if need be.
    fn poll(&mut self, done: &mut Vec<Completion>);

    /// Asks that the next completion ring the doorbell. False means that the caller must not
    /// sleep, but poll again.
    fn arm(&mut self) -> bool;

    /// Gives the device up. Dropping the queue then does not wait for it, and leaks the buffers
    /// that it may still touch.
    fn abandon(&mut self) {}
}

/// Whether the drive itself says that it cannot recover the data, as opposed to an error on the
/// way to it.
pub(crate) fn is_media_error(cause: &std::io::Error) -> bool {
    // Linux's block layer gives the first two for medium errors and failed integrity checks.
    cause.kind() == std::io::ErrorKind::InvalidData
        || matches!(cause.raw_os_error(), Some(libc::ENODATA | libc::EILSEQ | libc::EBADMSG))
}

/// The write unit of a drive that says that it prefers `stated_bytes`.
fn write_unit_from(stated_bytes: usize) -> usize {
    let is_in_range = (PAGE_BYTES..=WRITE_UNIT_BYTES_MAX).contains(&stated_bytes);
    if is_in_range && stated_bytes.is_power_of_two() { stated_bytes } else { PAGE_BYTES }
}

/// Offsets and lengths are multiples of the sector size.
pub(crate) enum Operation {
    /// Fills the whole buffer. Bytes past the size that a file is known to have read as zeros.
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
    pub result: std::io::Result<()>,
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

/// The most that a PCIe device takes of huge pages, or none in a build without SPDK.
pub(crate) fn pinned_bytes(options: OpenOptions) -> Option<usize> {
    #[cfg(feature = "spdk")]
    return Some(spdk::pinned_bytes(options));
    #[cfg(not(feature = "spdk"))]
    {
        let _ = (options.dma_bytes, options.queues);
        None
    }
}

/// Takes over a device that the program before this one had open, even if this one may not open it.
pub(crate) fn adopt(
    spec: &DeviceSpec,
    descriptors: Descriptors,
    options: OpenOptions,
) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(file::FileDevice::new(spec.to_string(), descriptors.map(Into::into), options)?))
}

/// Refuses a back end that cannot be used here, without opening a device.
pub(crate) fn check_backend(spec: &DeviceSpec, backend: KernelBackend) -> Result<()> {
    match &spec.place {
        Place::Path(_) => file::choose_uring(backend).map(drop),
        Place::Spdk(_) if cfg!(feature = "spdk") => Ok(()),
        Place::Spdk(target) => Err(lacks_spdk(target)),
    }
}

fn lacks_spdk(target: &SpdkTarget) -> Error {
    Error::Invalid(format!(
        "{target} needs SPDK, which this build lacks; install SPDK 26.05 \
         (https://spdk.io/doc/getting_started.html), then build with \
         `cargo build --release --features spdk`"
    ))
}

/// Opens and locks a device. Only [`Error::Unavailable`] means that it may have died.
pub(crate) fn open(spec: &DeviceSpec, options: OpenOptions) -> Result<Arc<dyn Device>> {
    let device: Arc<dyn Device> = match &spec.place {
        Place::Path(path) => Arc::new(file::FileDevice::open(path, options)?),
        #[cfg(feature = "spdk")]
        Place::Spdk(target) => spdk::open(target, options)?,
        #[cfg(not(feature = "spdk"))]
        Place::Spdk(target) => return Err(lacks_spdk(target)),
    };
    tracing::debug!("{spec} has a write unit of {} KiB", device.write_unit_bytes() >> 10);
    Ok(device)
}

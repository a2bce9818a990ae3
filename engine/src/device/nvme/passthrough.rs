//! NVMe commands sent through the kernel's driver.
//!
//! Reservations go this way too, and not through the `IOC_PR_*` ioctls. On all but the newest
//! kernels those cannot tell who holds a reservation. `IOC_PR_REGISTER` also insists that it
//! outlast a power cut, which SPDK's target refuses unless it has been given a file for that.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use super::loss::Loss;
use super::reservation::{Command, Commands};
use crate::device::PAGE_BYTES;

const NVME_IOCTL_ID: u32 = 0x4e40;
const NVME_IOCTL_ADMIN_CMD: u32 = 0xc048_4e41;
const NVME_IOCTL_IO_CMD: u32 = 0xc048_4e43;
const TIMEOUT_MS: u32 = 30_000;

// From the NVMe base specification.
const GET_LOG_PAGE: u8 = 0x02;
const IDENTIFY: u8 = 0x06;
const OF_NAMESPACE: u32 = 0;
const OF_CONTROLLER: u32 = 1;
const ALL_NAMESPACES: u32 = u32::MAX;
/// Leaves a pending event for whoever else watches the drive.
const RETAIN_EVENT: u32 = 1 << 15;
/// A byte of the controller's description (ONCS), and its bit.
const HAS_RESERVATIONS: (usize, u8) = (520, 1 << 5);
/// A byte of the namespace's description (RESCAP), and its bit.
const HAS_WRITE_EXCLUSIVE: (usize, u8) = (31, 1 << 1);
/// The type and the code of a status, without its flags.
const STATUS_MASK: i32 = 0x7ff;
const RESERVATION_CONFLICT: i32 = 0x83;

/// The kernel's `nvme_passthru_cmd`.
#[repr(C)]
#[derive(Default)]
struct RawCommand {
    opcode: u8,
    _flags: [u8; 3],
    namespace: u32,
    _words: [u32; 2],
    _metadata: u64,
    data: u64,
    _metadata_bytes: u32,
    data_bytes: u32,
    /// Command dwords 10 to 15.
    arguments: [u32; 6],
    timeout_ms: u32,
    _result: u32,
}

const _: () = assert!(size_of::<RawCommand>() == (NVME_IOCTL_ADMIN_CMD as usize >> 16) & 0x3fff);

/// The block device of an NVMe namespace. Every call blocks.
pub(crate) struct Passthrough {
    device: File,
    namespace: u32,
    page: Box<[u8; PAGE_BYTES]>,
}

impl Passthrough {
    /// Fails for any other kind of device.
    pub fn new(device: &File) -> io::Result<Self> {
        // SAFETY: the descriptor is open, and the call takes no argument.
        match unsafe { libc::ioctl(device.as_raw_fd(), NVME_IOCTL_ID as _) } {
            -1 => Err(io::Error::last_os_error()),
            id => Ok(Self {
                device: device.try_clone()?,
                namespace: id as u32,
                page: Box::new([0; PAGE_BYTES]),
            }),
        }
    }

    /// The first `bytes` of one of the whole controller's logs.
    pub fn log_page(&mut self, id: u32, bytes: usize) -> Result<&[u8], Loss> {
        let command = (GET_LOG_PAGE, (bytes as u32 / 4 - 1) << 16 | RETAIN_EVENT | id, 0);
        self.fetch(NVME_IOCTL_ADMIN_CMD, ALL_NAMESPACES, command, bytes)
    }

    /// Whether the namespace can be reserved as Write Exclusive.
    pub fn is_reservable(&mut self) -> Result<bool, Loss> {
        let namespace = self.namespace;
        let mut has = |namespace, subject, (byte, bit): (usize, u8)| {
            self.fetch(NVME_IOCTL_ADMIN_CMD, namespace, (IDENTIFY, subject, 0), PAGE_BYTES)
                .map(|description| description[byte] & bit != 0)
        };
        Ok(has(0, OF_CONTROLLER, HAS_RESERVATIONS)?
            && has(namespace, OF_NAMESPACE, HAS_WRITE_EXCLUSIVE)?)
    }

    fn fetch(
        &mut self,
        ioctl: u32,
        namespace: u32,
        command: Command,
        bytes: usize,
    ) -> Result<&[u8], Loss> {
        self.page.fill(0);
        self.run(ioctl, namespace, command, bytes).map(|()| &self.page[..bytes])
    }

    fn run(
        &mut self,
        ioctl: u32,
        namespace: u32,
        (opcode, word_10, word_11): Command,
        bytes: usize,
    ) -> Result<(), Loss> {
        let mut command = RawCommand {
            opcode,
            namespace,
            data: self.page[..bytes].as_mut_ptr() as u64,
            data_bytes: bytes as u32,
            arguments: [word_10, word_11, 0, 0, 0, 0],
            timeout_ms: TIMEOUT_MS,
            ..RawCommand::default()
        };
        // SAFETY: the descriptor is an NVMe namespace's. The call writes only `command` and the first
        // `bytes` of the page, and returns once the command has ended.
        match unsafe { libc::ioctl(self.device.as_raw_fd(), ioctl as _, &mut command) } {
            0 => Ok(()),
            ..0 => {
                let cause = io::Error::last_os_error();
                Err(Loss::passing(cause.kind(), cause.to_string()))
            }
            status if status & STATUS_MASK == RESERVATION_CONFLICT => Err(Loss::of_reservation()),
            status => {
                let (kind, code) = ((status & STATUS_MASK) >> 8, status & 0xff);
                let message = format!("the device answered with NVMe status {kind:x}/{code:02x}");
                Err(Loss::passing(ErrorKind::Other, message))
            }
        }
    }
}

impl Commands for Passthrough {
    fn send(&mut self, command: Command, data: &[u8]) -> Result<(), Loss> {
        self.page[..data.len()].copy_from_slice(data);
        self.run(NVME_IOCTL_IO_CMD, self.namespace, command, data.len())
    }

    fn receive(&mut self, command: Command) -> Result<&[u8], Loss> {
        self.fetch(NVME_IOCTL_IO_CMD, self.namespace, command, PAGE_BYTES)
    }
}

//! An NVMe queue pair: requests become commands.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use spdk_sys::{Finished, Namespace};

use super::controller::Controller;
use super::log;
use super::status::Status;
use crate::device::nvme::loss::Loss;
use crate::device::{BUFFER_BYTES_MAX, Operation};

/// The most that one command deallocates, so that it ends well within the time-out.
const DISCARD_STEP_BYTES_MAX: u64 = 1 << 30;

static PAIRS_MADE: AtomicU64 = AtomicU64::new(0);

pub(super) struct Pair {
    raw: NonNull<spdk_sys::Queue>,
    /// No other pair has it, and none has 0.
    pub id: u64,
    controller: Arc<Controller>,
    sector_shift: u32,
    finished: Box<[Finished]>,
}

// SAFETY: SPDK asks only that one thread use a queue pair at a time, which `&mut self` ensures.
unsafe impl Send for Pair {}

impl Pair {
    pub fn new(controller: Arc<Controller>, slots: u16) -> io::Result<Self> {
        let namespace = *controller.namespace();
        // An empty queue must take the largest transfer, however finely the driver splits it.
        let piece_bytes = namespace.unsplit_bytes.max(namespace.sector_bytes);
        let pieces = (BUFFER_BYTES_MAX as u32).div_ceil(piece_bytes) + 1;
        let requests = 2 * (u32::from(slots) + pieces);
        let raw = log::explained(|| {
            // SAFETY: the controller is connected, and the pair keeps it so.
            NonNull::new(unsafe {
                spdk_sys::windrow_queue_open(controller.raw(), namespace.id, slots, requests)
            })
        })?;
        let finished = vec![Finished::default(); slots.into()].into();
        let id = PAIRS_MADE.fetch_add(1, Ordering::Relaxed) + 1;
        Ok(Self { raw, id, controller, sector_shift: namespace.sector_bytes.ilog2(), finished })
    }

    pub fn namespace(&self) -> &Namespace {
        self.controller.namespace()
    }

    /// How much of a discard one command does.
    pub fn discard_step_bytes(&self) -> u64 {
        let stated = u64::from(self.namespace().deallocate_sectors_max) << self.sector_shift;
        stated.min(DISCARD_STEP_BYTES_MAX)
    }

    /// Queues the operation, or a discard's step that starts `discarded_bytes` into its range.
    /// [`io::ErrorKind::OutOfMemory`] means that the driver has no room until something finishes.
    ///
    /// # Safety
    /// `slot` must be one of the pair's, and free. The operation's buffer must be left alone until
    /// `poll` returns the slot, or until the pair is dropped and a PCIe controller is cut off.
    pub unsafe fn start(
        &mut self,
        slot: u16,
        operation: &mut Operation,
        discarded_bytes: u64,
    ) -> io::Result<()> {
        let (raw, shift) = (self.raw.as_ptr(), self.sector_shift);
        // SAFETY: the pair is open, no transfer is longer than its buffer, and the rest is the
        // caller's promise.
        let result = unsafe {
            match operation {
                Operation::Read { offset, buffer } => {
                    let (start, sectors) = (buffer.as_mut_ptr(), (buffer.len() >> shift) as u32);
                    spdk_sys::windrow_read(raw, slot, start, *offset >> shift, sectors)
                }
                Operation::Write { offset, buffer } => {
                    let (start, sectors) = (buffer.as_ptr(), (buffer.len() >> shift) as u32);
                    spdk_sys::windrow_write(raw, slot, start, *offset >> shift, sectors)
                }
                Operation::Flush => spdk_sys::windrow_flush(raw, slot),
                Operation::Discard { offset, bytes } => {
                    let first = (*offset + discarded_bytes) >> shift;
                    let step_bytes = (*bytes - discarded_bytes).min(self.discard_step_bytes());
                    spdk_sys::windrow_deallocate(raw, slot, first, (step_bytes >> shift) as u32)
                }
            }
        };
        checked(result)
    }

    /// Queues a command by its opcode and its dwords 10 and 11.
    ///
    /// # Safety
    /// As for [`Self::start`], and the command must move no more than the buffer holds.
    pub unsafe fn start_raw(
        &mut self,
        slot: u16,
        (opcode, word_10, word_11): (u8, u32, u32),
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let (raw, start, bytes) = (self.raw.as_ptr(), buffer.as_mut_ptr(), buffer.len() as u32);
        // SAFETY: the pair is open, and the rest is the caller's promise.
        checked(unsafe {
            spdk_sys::windrow_command(raw, slot, opcode, word_10, word_11, start, bytes)
        })
    }

    /// Sends what was queued, with one doorbell write or system call, and adds the slots whose
    /// commands have ended to `ended`.
    pub fn poll(&mut self, ended: &mut Vec<(usize, Result<(), Status>)>) -> Result<(), Loss> {
        // SAFETY: the pair is open, and `finished` has room for every slot.
        let count =
            unsafe { spdk_sys::windrow_queue_poll(self.raw.as_ptr(), self.finished.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| Loss::of_connection())?;
        ended.extend(
            self.finished[..count].iter().map(|&done| (done.slot.into(), Status::of(done))),
        );
        Ok(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // SAFETY: the pair is open, and is not used again.
        unsafe { spdk_sys::windrow_queue_close(self.raw.as_ptr()) }
    }
}

fn checked(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-result)) }
}

//! An NVMe queue pair: requests become commands, and statuses become results.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use spdk_sys::Finished;

use super::controller::Controller;
use super::log;
use crate::device::{BUFFER_BYTES_MAX, Operation};

/// The most that one command deallocates, so that it ends well within the time-out.
pub(super) const DISCARD_STEP_BYTES: u64 = 1 << 30;

pub(super) struct Pair {
    raw: NonNull<spdk_sys::Queue>,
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
            let (raw, _admin) = controller.admin();
            // SAFETY: the controller is connected, and the pair keeps it so.
            NonNull::new(unsafe {
                spdk_sys::windrow_queue_open(raw, namespace.id, slots, requests)
            })
        })?;
        let finished = vec![Finished::default(); slots.into()].into();
        Ok(Self { raw, controller, sector_shift: namespace.sector_bytes.ilog2(), finished })
    }

    /// Queues the operation, or a discard's step that starts `discarded_bytes` into its range.
    /// [`io::ErrorKind::OutOfMemory`] means that the driver has no room until something finishes.
    ///
    /// # Safety
    /// `slot` must be one of the pair's, and free. The operation's buffer must be left alone until
    /// `poll` returns the slot, or until the controller has failed and the pair is dropped.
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
                    let step_bytes = (*bytes - discarded_bytes).min(DISCARD_STEP_BYTES);
                    spdk_sys::windrow_deallocate(raw, slot, first, (step_bytes >> shift) as u32)
                }
            }
        };
        if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-result)) }
    }

    /// Sends what was queued, with one doorbell write or system call, and adds the slots whose
    /// commands have ended to `ended`. A dead pair fails its controller.
    pub fn poll(&mut self, ended: &mut Vec<(usize, io::Result<()>)>) {
        // SAFETY: the pair is open, and `finished` has room for every slot.
        let count =
            unsafe { spdk_sys::windrow_queue_poll(self.raw.as_ptr(), self.finished.as_mut_ptr()) };
        let Ok(count) = usize::try_from(count) else { return self.controller.lose() };
        ended.extend(self.finished[..count].iter().map(|done| (done.slot.into(), result(done))));
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        let _admin = self.controller.admin();
        // SAFETY: the pair is open, and is not used again.
        unsafe { spdk_sys::windrow_queue_close(self.raw.as_ptr()) }
    }
}

fn result(&Finished { status_type, status_code, .. }: &Finished) -> io::Result<()> {
    if (status_type, status_code) == (0, 0) {
        return Ok(());
    }
    // SAFETY: every status has a static, terminated string.
    let text = unsafe { CStr::from_ptr(spdk_sys::windrow_status_text(status_type, status_code)) };
    Err(io::Error::other(format!(
        "the device answered {} (NVMe status {status_type:x}/{status_code:02x})",
        text.to_string_lossy()
    )))
}

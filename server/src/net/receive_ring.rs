//! Buffers that the kernel picks from as data arrives, so that an idle socket holds none.

#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::io;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

use super::RECEIVE_BYTES;

pub const GROUP: u16 = 0;

/// The ring's entries, then its buffers. It must be dropped after the [`IoUring`]'s last receive.
pub struct ReceiveRing {
    memory: *mut u8,
    layout: Layout,
    /// A power of two.
    count: u16,
    tail: u16,
}

impl ReceiveRing {
    pub fn register(ring: &IoUring, count: u16) -> io::Result<Self> {
        assert!(
            count.is_power_of_two()
                && usize::from(count) * size_of::<BufRingEntry>() <= RECEIVE_BYTES
        );
        let bytes = (1 + usize::from(count)) * RECEIVE_BYTES;
        let layout =
            Layout::from_size_align(bytes, rustix::param::page_size()).map_err(io::Error::other)?;
        // SAFETY: the layout's size is not zero.
        let memory = unsafe { alloc_zeroed(layout) };
        if memory.is_null() {
            handle_alloc_error(layout);
        }
        let mut this = Self { memory, layout, count, tail: 0 };
        // SAFETY: the memory is page-aligned and holds `count` entries. The kernel pins its pages.
        unsafe { ring.submitter().register_buf_ring_with_flags(memory as u64, count, GROUP, 0)? };
        (0..count).for_each(|id| this.provide(id, RECEIVE_BYTES));
        Ok(this)
    }

    /// Shows the first `len` bytes of a buffer that a completion has named.
    pub fn show(&self, id: u16, len: usize, look: impl FnOnce(&[u8])) {
        assert!(id < self.count && len <= RECEIVE_BYTES);
        // SAFETY: the range is within the allocation, and the kernel leaves a buffer alone from its
        // completion until it is provided again.
        look(unsafe { std::slice::from_raw_parts(self.buffer(id), len) });
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add((1 + usize::from(id)) * RECEIVE_BYTES)
    }

    /// Hands a buffer to the kernel, which may fill `len` bytes of it.
    pub fn provide(&mut self, id: u16, len: usize) {
        assert!(id < self.count && len <= RECEIVE_BYTES);
        let entries = self.memory.cast::<BufRingEntry>();
        // SAFETY: the index is within the ring, and the kernel reads no entry from the tail on.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail % self.count)) };
        entry.set_addr(self.buffer(id) as u64);
        entry.set_len(len as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the first entry, which only this thread writes.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}

impl Drop for ReceiveRing {
    fn drop(&mut self) {
        // SAFETY: the memory came from `alloc_zeroed` with this layout, and no receive is left.
        unsafe { dealloc(self.memory, self.layout) };
    }
}

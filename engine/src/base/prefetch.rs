//! Asks the processor for cache lines ahead of their use.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;

pub(crate) const LINE_BYTES: usize = 64;

/// Prefetches the cache line of `address`.
#[inline]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address has no effect on the program's state, and every x86-64
    // has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch of any address has no effect on the program's state.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches that are collected and then issued back to back. A prefetch that misses the TLB
/// stalls the processor, but page-table walks that start together overlap.
pub(crate) struct Prefetches {
    addresses: [Cell<*const u8>; 64],
    len: Cell<usize>,
}

impl Default for Prefetches {
    fn default() -> Self {
        Self { addresses: [const { Cell::new(ptr::null()) }; _], len: Cell::new(0) }
    }
}

impl Prefetches {
    #[inline]
    pub fn add<T, const COUNT: usize>(&self, addresses: [*const T; COUNT]) {
        if self.len.get() > self.addresses.len() - COUNT {
            self.issue();
        }
        let places = &self.addresses[self.len.replace(self.len.get() + COUNT)..][..COUNT];
        places.iter().zip(addresses).for_each(|(place, address)| place.set(address.cast()));
    }

    #[inline]
    pub fn issue(&self) {
        if self.len.get() > 0 {
            self.addresses[..self.len.take()].iter().for_each(|address| prefetch(address.get()));
        }
    }
}

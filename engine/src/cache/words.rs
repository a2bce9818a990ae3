//! Copies between bytes and words that another core may be reading or writing.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use crate::base::shared::{AtomicU64, IS_REAL};

pub(super) const WORD_BYTES: usize = size_of::<u64>();
/// A string instruction takes about as long to start as a loop takes for this many.
const STRING_WORDS_MIN: usize = 32;

/// Fills `out`, which must be as long as `words`.
#[inline]
pub(super) fn load(words: &[AtomicU64], out: &mut [[u8; WORD_BYTES]]) {
    assert_eq!(words.len(), out.len());
    // SAFETY: both are that long, and `out` is borrowed alone.
    if !unsafe { copy_string(words.as_ptr().cast(), out.as_mut_ptr().cast(), out.len()) } {
        out.iter_mut().zip(words).for_each(|(out, word)| *out = word.load(Relaxed).to_ne_bytes());
    }
}

/// Writes `bytes` to the start of `out`, and fills their last word up with zeros.
#[inline]
pub(super) fn store(bytes: &[u8], out: &[AtomicU64]) {
    let (whole, rest) = bytes.as_chunks();
    let words = &out[..whole.len()];
    // SAFETY: both are that long, and atomics may be written through a shared reference.
    if !unsafe { copy_string(bytes.as_ptr(), words.as_ptr().cast_mut().cast(), whole.len()) } {
        words
            .iter()
            .zip(whole)
            .for_each(|(word, bits)| word.store(u64::from_ne_bytes(*bits), Relaxed));
    }
    if !rest.is_empty() {
        let last = rest.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        out[whole.len()].store(u64::from_le(last), Relaxed);
    }
}

/// Copies `count` words with one instruction, if that pays. Rust has no atomic bulk copy, but the
/// instruction moves each aligned word whole, and is ordered with the loads and stores around it.
///
/// # Safety
/// `from` and `to` must be valid for `count` words, and must not overlap.
#[inline]
unsafe fn copy_string(from: *const u8, to: *mut u8, count: usize) -> bool {
    let pays = cfg!(target_arch = "x86_64") && IS_REAL && count >= STRING_WORDS_MIN;
    if pays {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller has promised that.
        unsafe {
            std::arch::asm!(
                "rep movsq",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") count => _,
                options(nostack, preserves_flags),
            );
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (from, to);
    }
    pays
}

//! The allocator's free memory.

#![allow(unsafe_code)]

/// Hands free memory back to the kernel. glibc would keep what lies below any block that is in use.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

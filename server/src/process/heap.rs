//! The process's memory, and the allocator's free part of it.

#![allow(unsafe_code)]

/// Hands free memory back to the kernel. glibc would keep what lies below any block that is in use.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The RAM that the process holds, with its huge pages. It is 0 without `/proc`.
pub fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = |line: &str| match line.split_once(':')? {
        ("VmRSS" | "HugetlbPages", size) => size.split_whitespace().next()?.parse::<u64>().ok(),
        _ => None,
    };
    status.lines().filter_map(kib).sum::<u64>() << 10
}

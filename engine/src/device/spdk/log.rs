//! SPDK's and DPDK's logs.
//!
//! They go to `tracing` at the debug level, because one fault yields many lines, and windrow's own
//! message says more. A call that fails often tells why only in its log, so that is kept.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;

thread_local! {
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// # Safety
/// `text` must point to `bytes` readable bytes.
pub(super) unsafe extern "C" fn receive(is_error: bool, text: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text, bytes) });
    let text = text.trim_end();
    // DPDK may log while the process exits, when the thread's variables are gone.
    let _ = FIRST_ERROR.try_with(|first| {
        tracing::debug!(target: "spdk", "{text}");
        if is_error {
            // The driver's lines start with its own names for the queue, in brackets.
            let rest = text.strip_prefix('[').and_then(|text| text.split_once("] "));
            first
                .borrow_mut()
                .get_or_insert_with(|| rest.map_or(text, |(_, rest)| rest).to_owned());
        }
    });
}

/// Runs a call into SPDK, and explains a failure by the first error that it logged.
pub(super) fn explained<T>(call: impl FnOnce() -> Option<T>) -> io::Result<T> {
    FIRST_ERROR.set(None);
    call().ok_or_else(|| match FIRST_ERROR.take() {
        Some(text) => io::Error::other(format!("SPDK says {text:?}")),
        None => io::Error::other("SPDK gives no reason"),
    })
}

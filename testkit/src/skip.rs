//! Saying that a test did not run.

use std::io::Write;
use std::path::PathBuf;

/// Reports that the calling test cannot run here. Under CI that is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test may not be skipped in CI: {reason}");
    skip_spdk(reason);
}

/// Reports that the calling test cannot run here, which CI allows only of tests that need SPDK or a guest.
pub fn skip_spdk(reason: &str) {
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    // The test harness hides what `eprintln!` prints in a test that passes.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Finds a program on the search path, or in the system's folders.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}

//! `hw-setup/` and the Debian package.
//!
//! Whatever changes a machine runs in a QEMU guest. The rest only reads and unpacks.

mod drive_facts;
mod drive_faults;
mod hw_setup;
mod machine;
mod package;
mod service;

use std::path::PathBuf;

use crate::support::{Setup, WINDROW, installed, output_of};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Packages the binary under test, or reports the test as skipped.
fn build_package(setup: &Setup) -> Option<PathBuf> {
    installed("dpkg-shlibdeps")?;
    let mut script = std::process::Command::new(format!("{SOURCE}/scripts/package-deb"));
    script.args(["--fast", "--binary", WINDROW, "--output"]).arg(setup.path(""));
    Some(output_of(&mut script).trim_end().into())
}

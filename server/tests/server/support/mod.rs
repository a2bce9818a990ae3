//! A server to test, and a client for it.

mod admin;
mod certificates;
mod client;
mod confinement;
mod fleet;
mod image;
mod memcached;
mod model;
mod routers;
mod server;

use std::process::Command;
use std::time::{Duration, Instant};

pub use admin::{Admin, Login, TENANTS, TOKEN};
pub use certificates::{TLS, make_certificates};
pub use client::{Client, packet};
pub use confinement::{Tmpfs, in_private_mounts, in_private_network, without_io_uring};
pub use fleet::Fleet;
pub use image::Image;
pub use memcached::Memcached;
pub use model::Model;
pub use routers::{Php, Router, Twemproxy};
pub use server::{CODE_MIB, Server, Setup, WINDROW, status_field};
use windrow_testkit::{skip, tool};

/// The flags of each pair of storage and network paths that the tests cover. Without the hot
/// cache every get reads the device, and with a small one both sources are mixed.
pub const PATHS: [&str; 2] =
    ["--backend uring --net uring --hot-cache 0", "--backend aio --net epoll --hot-cache 256K"];

/// Where a drive has the two copies of its superblock, unless it was made in format 1.
pub const SUPERBLOCKS: [u64; 2] = [0, 8 << 20];

/// The top of the source tree.
pub const TREE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// How long anything is waited for.
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns once `condition` holds. `what` names it, for when it never does.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Bytes that differ with the seed and along their length.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A command for an installed tool, or none if the test is skipped for want of it.
pub fn installed(name: &str) -> Option<Command> {
    let found = tool(name).map(Command::new);
    found.or_else(|| {
        skip(&format!("{name} is not installed"));
        None
    })
}

/// The path of memcached's own script, or none if the test is skipped for want of it.
pub fn memcached_tool() -> Option<&'static str> {
    let path = "/usr/share/memcached/scripts/memcached-tool";
    Some(path).filter(|path| std::path::Path::new(path).exists()).or_else(|| {
        skip("memcached-tool is not installed");
        None
    })
}

/// Has memaslap verify every value that it gets from 128 connections.
pub fn memaslap_verifies(server: &Server, flags: &str) {
    let Some(mut memaslap) = installed("memcaslap") else { return };
    let address = server.address().to_string();
    let arguments = ["-s", &address, "-T", "1", "-c", "128", "-v", "1.0", "-x", "25000"];
    let output = memaslap.args(arguments).args(flags.split_whitespace()).output().unwrap();
    assert!(output.status.success());
    check_memaslap_report(&String::from_utf8_lossy(&output.stdout));
    let source = match server.client().stat("hot_cache_bytes") {
        0 => "device_reads",
        _ => "hot_cache_hits",
    };
    assert!(server.client().stat(source) > 5000, "there were few {source}");
}

/// Runs a program of `tests/clients` in the Python that `scripts/test` makes, if that has `module`.
pub fn python(module: &str, program: &str) -> Option<Command> {
    const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/venv/bin/python");
    let check = Command::new(PYTHON).args(["-c", &format!("import {module}")]).output();
    if !check.is_ok_and(|output| output.status.success()) {
        skip(&format!("{module} is not in target/venv, where scripts/test installs it"));
        return None;
    }
    let mut command = Command::new(PYTHON);
    // `-B` keeps compiled modules out of the source tree.
    command.arg("-B").arg(format!("{}/tests/clients/{program}", env!("CARGO_MANIFEST_DIR")));
    Some(command)
}

/// Runs a command that must succeed, and returns its standard output.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn check_memaslap_report(report: &str) {
    let figure = |name: &str| -> u64 {
        let line = report.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        line.unwrap_or_else(|| panic!("no {name} in:\n{report}")).trim().parse().unwrap()
    };
    assert!(figure("cmd_get") > 1000, "{report}");
    assert_eq!(["get_misses", "verify_misses", "verify_failed"].map(figure), [0; 3], "{report}");
}

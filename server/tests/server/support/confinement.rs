//! What a container does to a process: a filter on its system calls, and a network of its own.

use std::collections::BTreeMap;
use std::process::Command;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use windrow_testkit::skip;

use super::{installed, output_of};

/// Runs `body` with io_uring denied, as in a default container, to it and to what it starts.
pub fn without_io_uring(body: impl FnOnce() + Send) {
    let rules = BTreeMap::from([(libc::SYS_io_uring_setup, Vec::new())]);
    let (denied, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, denied, arch.try_into().unwrap());
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    // A filter binds its thread for good.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            seccompiler::apply_filter(&program).unwrap();
            body();
        });
    });
}

/// Runs `body` where loopback is the only interface, so that a server may listen on all of them
/// and on any port. It must be all that its test does, as the test is run again in a new process.
pub fn in_private_network(body: impl FnOnce()) {
    const INSIDE: &str = "WINDROW_TEST_IN_PRIVATE_NETWORK";
    let (Some(unshare), Some(mut ip)) = (installed("unshare"), installed("ip")) else { return };
    if std::env::var_os(INSIDE).is_some() {
        output_of(ip.args(["link", "set", "lo", "up"]));
        return body();
    }
    let private = || {
        let mut command = Command::new(unshare.get_program());
        if !rustix::process::geteuid().is_root() {
            command.args(["--map-current-user", "--keep-caps"]);
        }
        command.arg("--net");
        command
    };
    if !private().arg("true").output().unwrap().status.success() {
        return skip("this user may not make a network namespace");
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut again = private();
    again.arg(std::env::current_exe().unwrap()).args(["--exact", &test]).env(INSIDE, "1");
    // Its standard error is this one's, so that a skip is seen.
    let output = again.stderr(std::process::Stdio::inherit()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

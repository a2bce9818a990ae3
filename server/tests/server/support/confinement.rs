//! What a container does to a process: it filters its system calls, and gives it its own network
//! and mounts.

use std::collections::BTreeMap;
use std::path::PathBuf;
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
    let Some(mut ip) = installed("ip") else { return };
    in_namespace("--net", || {
        output_of(ip.args(["link", "set", "lo", "up"]));
        body();
    });
}

/// Like [`in_private_network`], for a test whose mounts nobody else may see.
pub fn in_private_mounts(body: impl FnOnce()) {
    match rustix::process::geteuid().is_root() {
        true => in_namespace("--mount", body),
        false => skip("only root can mount"),
    }
}

/// A file system in RAM, for [`in_private_mounts`]. It is unmounted when dropped.
pub struct Tmpfs(PathBuf);

impl Tmpfs {
    pub fn mount(folder: PathBuf, options: &str) -> Self {
        std::fs::create_dir_all(&folder).unwrap();
        output_of(Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(&folder));
        Self(folder)
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// `kind` is the namespace's flag for `unshare`.
fn in_namespace(kind: &str, body: impl FnOnce()) {
    const INSIDE: &str = "WINDROW_TEST_IN_NAMESPACE";
    let Some(unshare) = installed("unshare") else { return };
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let private = || {
        let mut command = Command::new(unshare.get_program());
        if !rustix::process::geteuid().is_root() {
            command.args(["--map-current-user", "--keep-caps"]);
        }
        command.arg(kind);
        command
    };
    if !private().arg("true").output().unwrap().status.success() {
        return skip("this user may not make a namespace");
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut again = private();
    again.arg(std::env::current_exe().unwrap()).args(["--exact", &test]).env(INSIDE, "1");
    // Its standard error is this one's, so that a skip is seen.
    let output = again.stderr(std::process::Stdio::inherit()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

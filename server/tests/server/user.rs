//! `-u`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use rustix::process::Signal;
use windrow_testkit::skip;

use crate::support::{Server, Setup, WINDROW, installed, noise, status_field};

const NOBODY: u32 = 65534;

#[test]
fn root_becomes_the_user_that_it_is_given() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can change its user");
    }
    let server = Server::fresh("-u nobody --durability always");
    server.client().set("k", b"value");
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    for field in ["Uid", "Gid"] {
        assert!(status_field(&status, field).split('\t').all(|id| id == "65534"), "{status}");
    }
    server.stop();
    assert!(Setup::new().refusal("-p -1 -u no-such-user").contains("no user \"no-such-user\""));
}

#[test]
fn under_memcacheds_systemd_unit_the_users_own_files_are_opened() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can change its user");
    }
    // The user must be able to reach the folders.
    let (own, roots) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::write(own.path().join("users"), "ann:secret").unwrap();
    fs::write(own.path().join("ext"), noise(1, 1 << 20)).unwrap();
    for (name, mode) in [("users", 0o600), ("ext", 0o600), ("", 0o700)] {
        fs::set_permissions(own.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
        chown(own.path().join(name), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let (own, roots) = (own.path().display(), roots.path().display());
    for store in [
        format!("-o ext_path={own}/ext:32M"),
        format!("-o ext_path={own}/ext:16M"),
        format!("-o ext_path={own}/ext"),
        format!("-m 24 -e {own}/memory"),
        format!("--device {roots}/store:16M"),
    ] {
        let Some(mut command) = installed("setpriv") else { return };
        command.args(["--no-new-privs", "--bounding-set=-all,+setgid,+setuid", WINDROW]);
        command.args(format!("-p -1 -u nobody -Y {own}/users {store}").split(' '));
        let mut server = Server::spawn(command);
        assert_eq!(
            server.client().converse("set x 0 0 10|ann secret|set k 0 0 1|v|"),
            "STORED|STORED|"
        );
        let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        assert!(status_field(&status, "Uid").split('\t').all(|id| id == "65534"), "{status}");
        server.signal(Signal::HUP);
        server.await_log("read the users again");
        server.stop();
    }
}

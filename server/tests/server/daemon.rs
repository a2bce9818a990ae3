//! `-d` and `-P`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, getsid, pidfd_open, pidfd_send_signal};

use crate::support::{Client, Setup, WINDROW, eventually, output_of};

/// A process that is not the test's child. It is killed when dropped.
struct Daemon(std::os::fd::OwnedFd);

impl Daemon {
    fn stop(&self) {
        pidfd_send_signal(&self.0, Signal::TERM).unwrap();
        let patience = Duration::from_secs(60).try_into().unwrap();
        assert_eq!(poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&patience)), Ok(1));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

#[test]
fn debians_flags_leave_a_daemon_that_is_ready() {
    let setup = Setup::new();
    // The user must be able to reach the folder of the file, and write in it.
    let run = tempfile::tempdir().unwrap();
    fs::set_permissions(run.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let pid_file = run.path().join("pid");
    let flags = "-d -m 64 -p -1 -u nobody -l 127.0.0.1 --logfile log --device store:64M -P";
    // This returns only once the daemon has let go of its output.
    let output = setup.command(flags).arg(&pid_file).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{said}");
    let id: u32 = fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap();
    let pid = Pid::from_raw(id as i32).unwrap();
    let daemon = Daemon(pidfd_open(pid, PidfdFlags::empty()).unwrap());

    assert_eq!(getsid(Some(pid)), Ok(pid));
    let address = said.lines().find_map(|line| line.split_once("listening on ")).unwrap().1;
    assert_eq!(Client::connect(address.parse().unwrap()).stat("pid"), u64::from(id));
    daemon.stop();
    assert!(!pid_file.exists());
    assert!(fs::read_to_string(setup.path("log")).unwrap().contains("stopped cleanly"));
}

#[test]
fn sighup_makes_a_daemon_go_on_in_a_new_log_file() {
    let setup = Setup::new();
    setup.run("-d -p -1 --logfile log --device store:16M -P pid");
    let id = fs::read_to_string(setup.path("pid")).unwrap().trim().parse().unwrap();
    let daemon = Daemon(pidfd_open(Pid::from_raw(id).unwrap(), PidfdFlags::empty()).unwrap());
    let holds =
        |name, text| fs::read_to_string(setup.path(name)).is_ok_and(|log| log.contains(text));
    fs::rename(setup.path("log"), setup.path("log.1")).unwrap();
    pidfd_send_signal(&daemon.0, Signal::HUP).unwrap();
    eventually("the log is reopened", || holds("log", "reopened the log file"));
    daemon.stop();
    assert!(holds("log", "stopped cleanly") && !holds("log.1", "stopped cleanly"));
}

#[test]
fn a_daemon_that_has_left_root_and_its_folder_is_upgraded_in_place() {
    // The user must be able to run the binary, and to write the pid file. The store is root's alone.
    let (setup, run) = (Setup::new(), tempfile::tempdir().unwrap());
    fs::set_permissions(run.path(), fs::Permissions::from_mode(0o777)).unwrap();
    output_of(Command::new("cp").arg(WINDROW).arg(run.path()));
    fs::write(run.path().join("conf"), "-u nobody\n-P pid\n").unwrap();
    let mut command = Command::new("./windrow");
    command.args("-d --logfile log --config conf -p -1 --device".split(' '));
    command.arg(setup.path("store:16M"));
    let said = String::from_utf8(command.current_dir(&run).output().unwrap().stderr).unwrap();
    let id = fs::read_to_string(run.path().join("pid")).unwrap().trim().parse().unwrap();
    let daemon = Daemon(pidfd_open(Pid::from_raw(id).unwrap(), PidfdFlags::empty()).unwrap());
    let address = said.lines().find_map(|line| line.split_once("listening on ")).unwrap().1;
    let mut client = Client::connect(address.parse().unwrap());
    client.set("k", b"value");

    let log = || fs::read_to_string(run.path().join("log")).unwrap();
    for upgrades in 1..=2 {
        pidfd_send_signal(&daemon.0, Signal::USR2).unwrap();
        eventually("the upgrade ends", || log().matches("upgraded").count() == upgrades);
        assert_eq!(log().matches("the index was kept").count(), upgrades, "{}", log());
    }
    assert_eq!((client.get("k").unwrap(), client.stat("pid")), (b"value".to_vec(), id as u64));
    assert_eq!(fs::read_link(format!("/proc/{id}/cwd")).unwrap().as_os_str(), "/");
    daemon.stop();
    assert!(!run.path().join("pid").exists());
}

#[test]
fn a_daemon_that_cannot_start_says_why_and_fails() {
    assert!(Setup::new().refusal("-d -p -1 --device absent/store").contains("No such file"));
}

#[test]
fn a_pid_file_that_cannot_be_written_is_only_logged() {
    let setup = Setup::new();
    let mut server = setup.start("--device store:64M -P absent/pid");
    server.await_log("cannot write absent/pid");
    server.client().set("k", b"value");
}

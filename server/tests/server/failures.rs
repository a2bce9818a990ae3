//! A store's file that is taken from under a running server.

use std::fs::{self, File};
use std::process::Command;

use windrow_testkit::LoopDevice;

use crate::support::{PATHS, Server, Setup, WINDROW, eventually};

/// Checks that a server ends by itself with a failure, for this cause.
fn expect_exit(server: Server, cause: &str) {
    let (status, log) = server.await_exit();
    assert!(status.code() == Some(1) && log.contains(cause), "{status}: {log}");
}

#[test]
fn a_server_whose_only_file_is_deleted_truncated_or_overwritten_exits_and_says_so() {
    let open = |setup: &Setup| File::options().write(true).open(setup.path("store")).unwrap();
    type Harm<'a> = &'a dyn Fn(&Setup);
    let harms: [(Harm<'_>, &str); 3] = [
        (&|setup| fs::remove_file(setup.path("store")).unwrap(), "its file has been deleted"),
        (&|setup| open(setup).set_len(8 << 20).unwrap(), "truncated from 16777216 bytes"),
        // At its old size, only its contents tell. Either may be noticed first.
        (
            &|setup| [0, 16 << 20].iter().for_each(|&len| open(setup).set_len(len).unwrap()),
            "store has failed",
        ),
    ];
    for ((harm, cause), paths) in harms.into_iter().zip(PATHS.into_iter().cycle()) {
        let setup = Setup::new();
        let server = setup.start(&format!("-M --device store:16M {paths}"));
        server.client().set("k", b"value");
        harm(&setup);
        expect_exit(server, cause);
    }
}

#[test]
fn the_other_drives_serve_on_and_nothing_is_decided_on_a_failed_ones_keys() {
    let setup = Setup::new();
    let mut server = setup.start("-M --device a:16M --device b:16M");
    let mut client = server.client();
    (0..40).for_each(|number| client.set(&format!("k{number}"), b"1"));
    fs::remove_file(setup.path("b")).unwrap();
    server.await_log("b has failed: its file has been deleted");
    eventually("the drive counts as failed", || client.stat("devices_failed") == 1);

    let (kept, lost): (Vec<_>, Vec<_>) =
        (0..40).map(|number| format!("k{number}")).partition(|key| client.get(key).is_some());
    assert_eq!(client.ask(&format!("incr {} 1", kept[0])), "2");
    for request in [
        "set K 0 0 1|2",
        "add K 0 0 1|2",
        "replace K 0 0 1|2",
        "incr K 1",
        "touch K -1",
        "delete K",
    ] {
        let reply = client.converse(&format!("{}|", request.replace('K', &lost[0])));
        assert_eq!(reply, "SERVER_ERROR storage device failed|", "{request}");
    }
    // A miss would say that the item has been expired, and a list of values cannot hold an error.
    assert_eq!(client.ask(&format!("gat 100 {}", lost[0])), "END");
    client.send(format!("gat -1 {}\r\n", lost[0]));
    assert_eq!(client.rest(), b"");
}

#[test]
fn a_writer_that_no_lock_stops_is_noticed() {
    let Some(disk) = LoopDevice::attach(32 << 20, 512) else { return };
    let setup = Setup::new();
    let mut server = setup.start(&format!("--device {}", disk.path().display()));
    server.await_log("ready after");
    // The server may write its own superblock over the first try.
    eventually("the server has stopped", || {
        setup.run(&format!("format --force --device {}", disk.backing().display()));
        std::net::TcpStream::connect(server.address()).is_err()
    });
    expect_exit(server, "another windrow has written to it");
}

#[test]
fn a_limit_on_the_size_of_files_gives_a_message() {
    let setup = Setup::new();
    let limited = |arguments: &str| {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("ulimit -f 1024; exec {WINDROW} {arguments}"));
        shell.current_dir(setup.path(""));
        Server::launch(shell)
    };
    expect_exit(limited("-p -1 --device store:16M"), "raise `ulimit -f`");
    let server = setup.start("--device store:16M");
    server.client().set("k", b"value");
    server.stop();
    expect_exit(limited("-p -1 --device store"), "raise `ulimit -f`");

    let mut server = setup.start("--device store");
    server.await_log("ready after");
    let limit = rustix::process::Rlimit { current: Some(0), maximum: None };
    let pid = rustix::process::Pid::from_raw(server.pid() as i32);
    rustix::process::prlimit(pid, rustix::process::Resource::Fsize, limit).unwrap();
    expect_exit(server, "File too large");
}

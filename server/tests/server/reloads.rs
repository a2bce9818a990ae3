//! SIGHUP, and that neither a reload nor the log holds a client up.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::Signal;

use crate::support::{Client, Server, Setup, TLS, TOKEN, eventually, make_certificates};

fn logs_in(server: &Server, login: &str) -> bool {
    server.client().store("set x 0 0", login.as_bytes()) == "STORED"
}

#[test]
fn sighup_replaces_the_users_unless_their_file_is_malformed() {
    let setup = Setup::new();
    fs::write(setup.path("users"), "ann:old\n").unwrap();
    let mut server = setup.start("--device store:16M -Y users");
    let mut earlier = server.client();
    assert_eq!(earlier.store("set x 0 0", b"ann old"), "STORED");
    for (text, logged, outcomes) in [
        ("ann:new\n", "read the users again", [false, true]),
        ("ann:old\noops\n", "keeping the old users: line 2", [false, true]),
    ] {
        fs::write(setup.path("users"), text).unwrap();
        server.signal(Signal::HUP);
        server.await_log(logged);
        assert_eq!(["ann old", "ann new"].map(|login| logs_in(&server, login)), outcomes);
    }
    fs::write(setup.path("users"), "").unwrap();
    server.signal(Signal::HUP);
    eventually("the last user is gone", || !logs_in(&server, "ann new"));
    earlier.set("k", b"value");
}

#[test]
fn sighup_replaces_the_admin_token_unless_its_file_is_empty() {
    let setup = Setup::new();
    let (mut server, admin) = setup.start_with_tenants("--device store:64M");
    for (text, logged) in [("new\n", "read the admin token again"), ("", "keeping the old admin")] {
        fs::write(setup.path("token"), text).unwrap();
        server.signal(Signal::HUP);
        server.await_log(logged);
        let status = |token| admin.request("GET /v1/tenants", Some(token), "").0;
        assert_eq!([TOKEN, "new", ""].map(status), [401, 200, 401]);
    }
}

#[test]
fn a_core_serves_on_while_a_certificate_is_slow_to_read() {
    let setup = Setup::new();
    let Some(()) = make_certificates(&setup) else { return };
    let server = setup.start(&format!("--device store:16M -t 1 {TLS} -l notls:127.0.0.1"));
    let path = setup.path("server.key");
    let key = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();

    let mut asker = server.client();
    asker.send("refresh_certs\r\nmn\r\n");
    // This returns once the server has begun to read.
    let mut pipe = fs::File::options().write(true).open(&path).unwrap();
    server.client().set("k", b"value");
    std::io::Write::write_all(&mut pipe, &key).unwrap();
    drop(pipe);
    assert_eq!([asker.line(), asker.line()], ["OK", "MN"]);
}

/// Kills its process when dropped.
struct Child(std::process::Child);

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_holds_no_client_up() {
    let setup = Setup::new();
    let mut command = setup.command("-p -1 --device store:16M -t 1 -vv -A");
    let mut child = Child(command.stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(child.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.contains("listening on ")).unwrap();
    let address = line.rsplit(' ').next().unwrap().parse().unwrap();
    // Each is logged, and together they overflow the pipe and the queue.
    for _ in 0..3000 {
        assert_eq!(Client::connect(address).ask("mn"), "MN");
    }
    // The core logs this command, and then closes the connection.
    let mut last = Client::connect(address);
    last.send("shutdown\r\n");
    assert_eq!(last.rest(), b"");
    assert!(lines.any(|line| line.contains("lines were dropped")));
}

//! What a service manager hears.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use crate::support::{Server, Setup};

#[test]
fn an_idle_server_reports_ready_feeds_its_watchdog_and_reports_an_upgrade_and_its_stop() {
    let setup = Setup::new();
    // A socket's path must be short.
    let folder = tempfile::tempdir().unwrap();
    let manager = UnixDatagram::bind(folder.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let await_state = |state: &str| loop {
        let mut message = [0; 256];
        let len = manager.recv(&mut message).unwrap();
        if String::from_utf8_lossy(&message[..len]).lines().any(|line| line == state) {
            break;
        }
    };
    let mut command = setup.command("-p -1 --device store:64M");
    command.env("NOTIFY_SOCKET", folder.path().join("notify")).env("WATCHDOG_USEC", "400000");
    let server = Server::spawn(command);

    await_state("READY=1");
    assert!(server.client().ask("version").starts_with("VERSION"));
    (0..4).for_each(|_| await_state("WATCHDOG=1"));
    server.signal(rustix::process::Signal::USR2);
    for state in ["STATUS=upgrading", "READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        await_state(state);
    }
    server.signal(rustix::process::Signal::TERM);
    await_state("STOPPING=1");
    assert!(server.whole_log().contains("stopped cleanly"));
}

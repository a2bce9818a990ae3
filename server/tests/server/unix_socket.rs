//! `-s` and `-a`.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use crate::support::{PATHS, Server, Setup};

#[test]
fn it_serves_a_socket_and_replaces_only_a_dead_one() {
    for paths in PATHS {
        // A socket's path must be short, which one in the build's folder may not be.
        let (setup, folder) = (Setup::new(), tempfile::tempdir().unwrap());
        let path = folder.path().join("socket");
        let flags = format!("-s {} {paths}", path.display());
        let start = |more: &str| {
            let mut server = Server::launch(setup.command(&format!("{flags} {more}")));
            assert!(server.await_log("listening").contains("listening at"), "TCP is on");
            server
        };
        let converse = |requests: &str| {
            let (mut stream, mut replies) = (UnixStream::connect(&path).unwrap(), String::new());
            stream.write_all(format!("{requests}quit\r\n").as_bytes()).unwrap();
            stream.read_to_string(&mut replies).unwrap();
            replies
        };
        let permissions = || fs::metadata(&path).unwrap().permissions().mode() & 0o777;

        let server = start("--durability always");
        assert_eq!(converse("set k 0 0 1\r\na\r\n"), "STORED\r\n");
        assert_eq!(permissions(), 0o700);
        assert!(setup.refusal(&format!("{flags} --device other:16M")).contains("another server"));
        server.kill();

        let server = start("-a 766");
        assert_eq!(converse("get k\r\n"), "VALUE k 0 1\r\na\r\nEND\r\n");
        assert_eq!(permissions(), 0o766);
        server.stop();
        assert!(!path.exists());

        fs::write(&path, "precious").unwrap();
        assert!(setup.refusal(&flags).contains("not a socket"));
        assert_eq!(fs::read(&path).unwrap(), b"precious");
    }
}
